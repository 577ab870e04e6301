"""TVM's own clients on our server, and our client on TVM's own server."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
from tvm import rpc

import tvmdeploy
from tests import tiny_models
from tests.open_sizes import OpenNet
from tests.reference import Net, assert_close
from tests.rig import PATIENCE_S, wait_until
from tests.rpc import samples
from tests.runner.open_packages import counting_loop
from tests.runner.packages import Graph
from tvmdeploy.errors import InputError
from tvmdeploy.rpc import existing_farm
from tvmdeploy.rpc.tracker_client import TrackerClient
from tvmdeploy.toolchain.commands import zig_path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return samples.stock_library(tmp_path_factory.mktemp("stock") / "stock.so")


@pytest.fixture(scope="module")
def stock_farm(tracker):
    server = rpc.Server(
        "127.0.0.1", 20000, 30000, key="stock", tracker_addr=tracker.address, silent=True
    )
    try:
        with TrackerClient(tracker.address) as client:
            wait_until(lambda: "stock" in client.summary().servers)
        yield existing_farm(tracker.name, "stock")
    finally:
        server.terminate()


@pytest.fixture
def serve(tracker):
    """In a process of its own: TVM's client frees things while it holds Python's lock, which a
    tunnel in this process would need in order to carry the request.
    """
    with contextlib.ExitStack() as stack:

        def add(on, *flags, key="lab"):
            command = [sys.executable, "-m", "tvmdeploy", "serve", "--on", on, *flags]
            command += ["--rpc-tracker", tracker.name, "--rpc-key", key]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            assert server.stdout.readline().startswith(b"Serving")
            with TrackerClient(tracker.address) as client:
                wait_until(lambda: client.summary().free.get(key))

        yield add


def test_a_stock_client_and_query_reach_a_phone(serve, tracker, phone, library):
    serve(phone.on, key="phone")
    query = [sys.executable, "-m", "tvm.exec.query_rpc_tracker", "--host=127.0.0.1"]
    listing = subprocess.check_output([*query, f"--port={tracker.address[1]}"], timeout=PATIENCE_S)
    assert [b"phone", b"1", b"1", b"0"] in [line.split() for line in listing.splitlines()]
    session = rpc.connect_tracker(*tracker.address).request("phone", session_timeout=PATIENCE_S)
    samples.assert_stock_client_works(session, library)


@pytest.mark.parametrize("kind", ["phone", "board"], ids=["static", "glibc"])
def test_cross_built_servers_load_stock_libraries(serve, tracker, kind, request, tmp_path):
    triple = "aarch64-linux-android" if kind == "phone" else "aarch64-linux-gnu"

    def link(output, objects, **_):
        subprocess.run([zig_path(), "ld.lld", "-shared", *objects, "-o", output], check=True)

    library = samples.stock_library(tmp_path / "arm.so", {"kind": "llvm", "mtriple": triple}, link)
    serve(request.getfixturevalue(kind).on, f"--target=llvm -mtriple={triple}")
    samples.assert_stock_client_works(rpc.connect_tracker(*tracker.address).request("lab"), library)


@pytest.mark.slow
def test_meta_schedules_runner(serve, tracker, phone, library):
    from tvm.s_tir import meta_schedule as ms

    serve(phone.on)
    config = ms.runner.RPCConfig(*tracker.address, "lab", session_timeout_sec=PATIENCE_S)
    runner = ms.runner.RPCRunner(config, ms.runner.EvaluatorConfig(2, 3, 1, True), max_workers=1)
    arguments = [ms.arg_info.TensorInfo("float32", samples.STOCK_SHAPE)] * 2
    (future,) = runner.run([ms.runner.RunnerInput(str(library), "cpu", arguments)])
    result = future.result()
    assert result.error_msg is None
    assert [float(seconds) > 0 for seconds in result.run_secs] == [True] * 3


def test_packages_run_on_a_stock_server(stock_farm, classifier, adder, tmp_path):
    assert stock_farm.is_on_host
    inputs = tiny_models.classifier_inputs()
    graph = Graph()
    length = graph.copy(graph.input("n", "int64", []))
    graph.output("y", graph.copy(graph.input("x", "float32", [2, 4])), length, axis=1)
    shortener = samples.write(tmp_path / "short.tar", graph.build(), {})
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    with stock_farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S) as worker:
        assert worker.describe()["arch"] == classifier.target.arch
        assert worker.temperature_c() is None
        result = samples.run(worker, classifier, inputs, threads=1, repeat=3, kernel_times=True)
        samples.assert_adds(worker, adder, evict_weights=True)
        short = samples.run(worker, shortener, {"x": x, "n": np.int64(3)}).outputs["y"]
        with pytest.raises(InputError, match="only CPU plans"):
            samples.run(worker, adder, device="opencl")
    np.testing.assert_array_equal(short, x[:, :3])
    tiny_models.assert_classifier_outputs(result.outputs, inputs)
    assert [sample > 0 for sample in result.samples_ms] == [True] * 3
    assert any(tiny_models.DENSE_NODE in kernel.sources for kernel in result.kernels)


def test_timing_does_not_repeat_a_sum_that_overwrites_its_operand(stock_farm, tracker, tmp_path):
    net = Net()
    x = net.input(1, 16, 8, 8)

    def convolve(value):
        return net.op("Conv", value, net.random(16, 16, 1, 1) / 4)

    skipped = convolve(x)
    y = convolve(net.op("Add", convolve(convolve(skipped)), skipped))
    package = tvmdeploy.compile(net.save(tmp_path, y), tmp_path / "net.tar")
    result = tvmdeploy.run(package, net.feeds, rpc_tracker=tracker.name, rpc_key="stock", repeat=3)
    assert_close(result.outputs[y], net.expected(y)[0], 1e-4)


def test_a_stock_server_derives_a_preset_s_weights(stock_farm, tracker, tmp_path):
    net = Net()
    y = net.op("Conv", net.input(1, 32, 24, 24), net.random(48, 32, 3, 3) / 16, pads=[1] * 4)
    model = net.save(tmp_path, y)
    package = tvmdeploy.compile(model, tmp_path / "net.tar", target="linux-x86-64", verify=False)
    assert "derived_weights" in package.methods[0].variants[-1].requires.runner_features
    result = tvmdeploy.run(package, net.feeds, rpc_tracker=tracker.name, rpc_key="stock")
    assert_close(result.outputs[y], net.expected(y)[0], 1e-4)


def test_a_stock_server_runs_bounded_sizes_and_refuses_a_loop(stock_farm, tracker, tmp_path):
    net = OpenNet()
    x = net.input("n", 3)
    y = net.op("NonZero", net.op("Greater", net.op("MatMul", x, net.random(3, 5)), 0.0))
    leased = {"rpc_tracker": tracker.name, "rpc_key": "stock"}
    with net.compiled(y, dims={"n": "1..16"}) as package:
        for count in (9, 1):
            net.resize(n=count)
            result = tvmdeploy.run(package, net.feeds, profile=True, **leased)
            np.testing.assert_array_equal(result.outputs[y], net.expected(y)[0])
        assert tvmdeploy.run(package, fill_mode="zeros", **leased).outputs[y].shape == (2, 0)
    looping = samples.write(tmp_path / "loop.tar", counting_loop().build(), {})
    with pytest.raises(InputError, match=r"a branch, a loop.*`tvmdeploy serve`"):
        tvmdeploy.run(looping, **leased)
