"""A package passes for checked only if it ran, and says where."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tvmdeploy
from tests.reference import Net
from tvmdeploy.api.checking import levels
from tvmdeploy.compiler import pipeline
from tvmdeploy.graph import ops
from tvmdeploy.package.sealing import is_sealed
from tvmdeploy.verification import subject

FAULTS = {"crash": "__builtin_trap();", "hang": "for (;;) {}"}
AVX512 = "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4"
UNCHECKED = "own aarch64 code remains unchecked"


@pytest.fixture
def model(tmp_path):
    net = Net()
    return net.save(
        tmp_path, net.op("Relu", net.op("MatMul", net.input(3, 64), net.random(64, 16)))
    )


def levels_of(package):
    return package.graph["metadata"]["checks"]


def linking(fault, folder):
    """Options that link the fault into mod.so, to strike when that is loaded."""
    source = folder / "fault.c"
    source.write_text(f"__attribute__((constructor)) static void f(void) {{ {FAULTS[fault]} }}")
    return ["--cross-compiler=cc", f"--cross-compiler-options={source}"]


@pytest.mark.parametrize("where", ["local", "phone"])
@pytest.mark.parametrize(("fault", "phrase"), [("crash", "with SIG"), ("hang", "within 0.3 s")])
def test_a_crash_or_a_hang_fails_the_compile(cli, model, tmp_path, request, where, fault, phrase):
    on = "local" if where == "local" else request.getfixturevalue(where).on
    flags = linking(fault, tmp_path) + ["--check-timeout=0.3"] * (fault == "hang")
    place = "" if on == "local" else " on adb:"
    cli("compile", model, "--on", on, *flags).assert_refused(1, phrase, place, "--no-verify")
    assert not list(tmp_path.glob("module.tar*"))


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        ("kill -ABRT $$", "SIGABRT"),
        ("exit 3", "status 3"),
        # Only the run that dumps the kernels' results fails.
        ('case "$*" in *--dump-steps*) kill -ABRT $$;; esac; exec "RUNNER" "$@"', "SIGABRT"),
    ],
)
def test_no_unexplained_ending_is_excused(model, tmp_path, monkeypatch, script, phrase):
    runner = tmp_path / "rtvm"
    runner.write_text(
        "#!/bin/sh\nulimit -c 0\n" + script.replace("RUNNER", str(subject.host_runner()))
    )
    runner.chmod(0o700)
    monkeypatch.setattr(subject, "host_runner", lambda: runner)
    with pytest.raises(tvmdeploy.CheckError, match=f"ended with {phrase}"):
        tvmdeploy.compile(model, tmp_path / "n.tar", weight_dtype="float16")


def test_too_low_an_sqnr_fails_until_it_is_accepted(cli, tmp_path):
    # The two products differ by less than bfloat16's rounding.
    net = Net()
    x, weight = net.input(8, 64), net.random(64, 16)
    near = weight * (1 + net.random(64, 16) / 500)
    products = [net.op("Abs", net.op("MatMul", x, each)) for each in (weight, near)]
    command = ["compile", net.save(tmp_path, net.op("Sub", *products)), "--weight-dtype=bfloat16"]
    refused = cli(*command)
    refused.assert_refused(1, "below 20 dB", "accepts this loss")
    assert not (tmp_path / "module.tar").exists()
    (stated,) = (word for word in refused.stderr.split() if word.startswith("--min-sqnr="))
    assert "SQNR" in cli(*command, stated).stdout
    higher = int(stated.partition("=")[2]) + 1
    cli(*command, f"--min-sqnr={higher}").assert_refused(1, f"below {higher} dB")
    cli(*command, stated, "--no-verify").assert_refused(2, "Keep one")
    with pytest.raises(tvmdeploy.UsageError, match="finite"):
        tvmdeploy.compile(command[1], min_sqnr=math.nan)


def test_a_cross_build_says_what_is_unchecked_every_time(cli, model, monkeypatch, caplog):
    monkeypatch.delenv("TVMDEPLOY_NO_CACHE")
    command = ["compile", model, "--target=android-arm64", "--cache-dir=cache"]
    first, again = cli(*command), cli(*command)
    assert "Checked against ONNX Runtime" in first.stdout and UNCHECKED in first.stdout
    assert "from the cache" in again.stdout and UNCHECKED in again.stdout
    assert "its own code has not run" in cli("inspect", "module.tar").stdout
    caplog.clear()
    package = tvmdeploy.compile(model, target="android-arm64", cache_dir="cache")
    assert levels_of(package) == {"cpu": "emulated"} and UNCHECKED in caplog.text
    assert levels_of(tvmdeploy.compile(model, verify=False, cache=False)) == {"cpu": "none"}


def test_a_wrong_cross_build_fails(model, tmp_path, monkeypatch):
    def miscompiled(graph, **_):
        (product,) = (node for node in graph.nodes if isinstance(node.op, ops.Matmul))
        product.inputs[1] = type(product.inputs[1]).constant(product.inputs[1].data * 2)

    monkeypatch.setattr(pipeline, "simplify", miscompiled)
    with pytest.raises(tvmdeploy.CheckError, match=r"diverges is .*MatMul"):
        tvmdeploy.compile(model, tmp_path / "n.tar", target="android-arm64")


@pytest.mark.parametrize(
    ("target", "largest"),
    [
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+dotprod", 127),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+dotprod,+i8mm", 127),
        ("llvm -mtriple=armv7-linux-gnueabihf", 127),
        (f"{AVX512} -mattr=+avx512vnni", 127),
        (AVX512, 127),
        (AVX512, 63),  # pairs of such weights cannot saturate
    ],
)
def test_each_dot_product_is_emulated_exactly(tmp_path, monkeypatch, target, largest):
    monkeypatch.setattr(levels, "host_cpu_features", lambda: ("another", frozenset()))
    net, random = Net(), np.random.default_rng(0)
    weight = random.integers(-largest, largest + 1, (24, 16), np.int8)
    model = net.save(tmp_path, net.op("MatMulInteger", net.input(2, 24, dtype="uint8"), weight))
    assert levels_of(tvmdeploy.compile(model, tmp_path / "n.tar", target=target)) == {
        "cpu": "emulated"
    }


def test_the_device_checks_and_the_cache_knows_which(cli, model, phone, board, monkeypatch):
    monkeypatch.delenv("TVMDEPLOY_NO_CACHE")
    command = ["compile", model, "--target=linux-x86-64", "--cache-dir=cache"]
    assert "Checked against ONNX Runtime: " in cli(*command).stdout
    assert "Checked against ONNX Runtime on adb:" in cli(*command, "--on=adb").stdout
    found = levels_of(tvmdeploy.Package("module.tar"))
    assert found["cpu"] == found["cpu-avx2"] == "device"
    has_vnni = "avx512vnni" in levels.host_cpu_features()[1]
    assert found["cpu-avx512"] == ("device" if has_vnni else "emulated")
    assert f"ONNX Runtime on {board.on}" in cli(*command, "--on", board.on).stdout
    again = cli(*command, "--on=adb").stdout
    assert "from the cache" in again and "ONNX Runtime on adb:" in again


def test_without_a_driver_the_graph_of_an_opencl_plan_is_checked(
    model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "none"))
    target = "opencl -device=adreno, llvm -mtriple=aarch64-linux-android"
    package = tvmdeploy.compile(model, tmp_path / "n.tar", target=target)
    assert levels_of(package) == {"opencl": "graph"}
    assert "The OpenCL kernels remain unchecked" in caplog.text


def test_sums_in_float16_may_round_at_every_term(tmp_path):
    # The clip hides how large the sums are.
    net = Net()
    y = net.op("Clip", net.op("MatMul", net.input(256, 64), net.random(64, 64) * 4), 0.0, 6.0)
    options = {"target": "raspberry-pi-5", "mixed_precision": True}
    package = tvmdeploy.compile(net.save(tmp_path, y), tmp_path / "n.tar", **options)
    assert levels_of(package) == {"cpu": "emulated"}


def test_a_device_that_cannot_run_the_target_is_not_said_to_have(cli, model, phone, monkeypatch):
    probe = levels.probe_link
    monkeypatch.setattr(
        levels, "probe_link", lambda link: replace(probe(link), cpu_features=frozenset())
    )
    assert "checked on this machine instead: adb:" in cli("compile", model, "--on=adb").stdout
    assert levels_of(tvmdeploy.Package("module.tar")) == {"cpu": "host"}
    assert "is not fully checked" in cli("run", model, "--on=adb").stderr


def test_a_device_checks_a_sealed_draft(model, tmp_path, phone, monkeypatch):
    deploy, sent = levels.deploy, []

    def watched(link, info, package, *others, **options):
        sent.append(is_sealed(package.path))
        return deploy(link, info, package, *others, **options)

    monkeypatch.setattr(levels, "deploy", watched)
    (key := tmp_path / "key").write_text("5a" * 32)
    options = {"on": "adb", "key_file": key, "weight_dtype": "float16"}
    assert levels_of(tvmdeploy.compile(model, tmp_path / "n.sealed", **options)) == {
        "cpu": "device"
    }
    assert sent == [True]
