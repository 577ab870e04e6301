"""Compiling for OpenCL: what runs where, the fallback plan, and fitting a driver."""

import json
import math

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.backends.opencl.test_templates import SimulatedNet
from tests.compiler.test_random_graphs import RandomGraph
from tests.reference import Net, assert_close

GPU = "opencl -device=generic, llvm"


def placed(net):
    nodes = net.manifest["metadata"]["placement"]["nodes"]
    return {node["name"]: (node["device"], node["reason"]) for node in nodes}


def devices(net):
    return [device for device, _ in placed(net).values()]


def two_products(net, side=160):
    first = net.op("MatMul", net.input(side, side), net.random(side, side) / side)
    return net.op("MatMul", net.op("Softmax", first), net.random(side, side))


@pytest.fixture
def small(tmp_path):
    net = Net()
    result = net.op("Softmax", net.op("MatMul", net.input(64, 256), net.random(256, 256) / 16))
    return net, result, net.save(tmp_path, result)


@pytest.mark.parametrize("pin", ["Softmax", "Softmax1", "Soft*"])
def test_a_pinned_node_splits_the_model(pin):
    net = Net()
    templates = net.check(two_products(net), target=GPU, pin_cpu=[pin])
    assert templates == ["gemm", "copy", "softmax", "copy", "gemm"]
    assert devices(net) == ["opencl", "cpu", "opencl"]
    assert "pinned" in placed(net)["Softmax1"][1]


def test_a_small_island_stays_on_the_cpu_but_the_largest_does_not():
    net = SimulatedNet()
    net.check(two_products(net, side=8), target=GPU, pin_cpu=["Softmax"])
    assert devices(net) == ["opencl", "cpu", "cpu"]
    assert "too little work" in placed(net)["MatMul2"][1]


def test_what_opencl_cannot_run_goes_to_the_cpu_with_its_reason():
    net = SimulatedNet()
    ids = net.feed(np.int64([3, -1, 0]))
    x = net.op("MatMul", net.op("Relu", net.op("Gather", net.random(5, 8), ids)), net.random(8, 8))
    scattered = net.op("ScatterND", x, np.int64([[1, 2]]), net.random(1))
    outputs = net.op("TopK", x, [2], outputs=2)[1], net.op("Cast", x, to=onnx.TensorProto.DOUBLE)
    net.check(scattered, *outputs, target=GPU)
    assert devices(net) == ["cpu", "cpu", "opencl", "cpu", "cpu", "cpu"]
    reasons = [reason for _, reason in placed(net).values()]
    for reason, word in zip(
        reasons, ["indices", "inputs", "can run", "serial", "sorting", "float64"], strict=True
    ):
        assert word in reason


def test_a_model_that_is_wholly_on_the_cpu_still_runs():
    net = Net()
    assert net.check(net.op("Exp", net.input(5, dtype="float64")), target=GPU) == ["elementwise"]
    assert devices(net) == ["cpu"]
    assert [plan["device"] for plan in net.manifest["metadata"]["plans"]] == ["opencl", "cpu"]


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_graphs_split_at_random(seed, monkeypatch):
    # Every island stays, so that values cross as often as possible.
    monkeypatch.setattr(
        "tvmdeploy.compiler.passes.placement._return_small_islands", lambda *_, **__: None
    )
    graph = RandomGraph(seed, SimulatedNet)
    graph.grown(10)
    outputs = [name for name in graph.shapes if not any(name in n.input for n in graph.net.nodes)]
    pins = [node.name for node in graph.pick.sample(graph.net.nodes, seed % 4)]
    graph.net.check(*outputs, target=GPU, pin_cpu=pins, tolerance=2e-4)


def test_the_summary_and_the_report(cli, tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("Identity", two_products(net)))
    flags = ["compile", model, "--target", GPU, "--pin-cpu", "Softmax", "--dump-offloads"]
    summary = cli(*flags, "report.json").stdout
    assert "2 on OpenCL, 1 on the CPU, 1 folded away" in summary
    assert "1 Softmax: it is pinned to the CPU" in summary
    report = json.loads((tmp_path / "report.json").read_text())
    assert report == json.loads(cli(*flags, "-").stdout)
    assert report["devices"] == {
        "opencl": {"nodes": 2, "operators": {"MatMul": 2}},
        "cpu": {"nodes": 1, "operators": {"Softmax": 1}},
        "none": {"nodes": 1, "operators": {"Identity": 1}},
    }


def test_bad_options(cli, small):
    _, _, model = small
    cli("compile", model, "--target", GPU, "--pin-cpu", "Sofmax").assert_refused(
        4, "'Sofmax'", "Softmax"
    )
    cli("compile", model, "--cpu-fallback").assert_refused(2, "opencl, llvm")
    cli("compile", model, "-o", "same", "--dump-offloads", "same").assert_refused(2, "two outputs")


def test_the_fallback_plan_is_the_cpu_build(small, tmp_path):
    net, result, model = small
    both = tvmdeploy.compile(model, tmp_path / "both.tar", target=GPU, cpu_fallback=True)
    alone = tvmdeploy.compile(model, tmp_path / "cpu.tar")
    assert (
        both.graph["metadata"]["plans"][1]["kernels"]
        == alone.graph["metadata"]["plans"][0]["kernels"]
    )
    for library, device in ((None, "opencl"), ("/absent/libOpenCL.so", "cpu")):
        outcome = tvmdeploy.run(both, net.feeds, opencl_library=library, pre_compiled=False)
        assert outcome.report.device == device
        assert_close(outcome.outputs[result], net.expected(result)[0])


def test_precompiled_programs_hit_on_the_first_start(small, tmp_path):
    net, result, model = small
    package = tvmdeploy.compile(model, tmp_path / "net.tar", target="opencl, llvm", precompile=True)
    outcome = tvmdeploy.run(package, net.feeds, pre_compiled=False)
    assert outcome.report.program_cache == "hit"
    assert_close(outcome.outputs[result], net.expected(result)[0])


@pytest.mark.parametrize("limit", ["POCL_MAX_WORK_GROUP_SIZE", "SHIM_KERNEL_LIMIT"])
def test_work_groups_fit_the_device_and_each_kernel(
    small, tmp_path, monkeypatch, limit, shim_library
):
    net, result, model = small
    blind = tvmdeploy.compile(model, tmp_path / "blind.tar", target=GPU)
    driver = {"opencl_library": str(shim_library)}
    monkeypatch.setenv(limit, "12")
    with pytest.raises(tvmdeploy.DeviceError, match=r"gemm_0.*--on"):
        tvmdeploy.run(blind, net.feeds, pre_compiled=False, **driver)
    fitted = tvmdeploy.compile(model, tmp_path / "fitted.tar", target=GPU, on="local", **driver)
    kernels = fitted.graph["metadata"]["plans"][0]["kernels"]
    assert [math.prod(kernel["launches"][0]["local"]) for kernel in kernels] == [8, 8]
    outputs = tvmdeploy.run(fitted, net.feeds, pre_compiled=False, **driver).outputs
    assert_close(outputs[result], net.expected(result)[0])


def test_equal_weights_on_both_devices():
    net = SimulatedNet()
    scale = net.random(8)
    x = net.op("Mul", net.op("Gather", net.random(5, 8), net.feed(np.int64([3, 0]))), scale)
    x = net.op("Softmax", net.op("MatMul", x, net.random(8, 8)))
    net.check(net.op("Mul", x, scale), target=GPU)
    assert devices(net) == ["cpu", "cpu", "opencl", "opencl", "opencl"]


def test_running_a_model_asks_the_named_driver_for_its_limits_once(
    small, tmp_path, monkeypatch, shim_library
):
    net, result, model = small
    monkeypatch.setenv("TVMDEPLOY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SHIM_KERNEL_LIMIT", "2")
    options = {"device": "cl", "opencl_library": str(shim_library), "verify": False}
    tvmdeploy.run(model, net.feeds, **options)
    monkeypatch.setenv("SHIM_NO_COMPILER", "1")
    outcome = tvmdeploy.run(model, net.feeds, **options)
    assert outcome.report.program_cache == "hit"
    assert_close(outcome.outputs[result], net.expected(result)[0])


def test_the_flags_of_the_old_adreno_recipe(cli, small):
    flags = [
        "--target=opencl, llvm",
        "--target-opencl-device",
        "adreno",
        "--desired-layout",
        "NCHW",
    ]
    outcome = cli("compile", *flags, "--target-llvm-mtriple", "aarch64-linux-gnu", small[2])
    assert outcome.status == 0, outcome.stderr
    assert "opencl -device=adreno, llvm -mtriple=aarch64-linux-gnu" in outcome.stdout
