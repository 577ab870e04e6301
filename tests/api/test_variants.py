"""A preset's package, which has a variant for each CPU level that runs other kernels."""

import json
import subprocess

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.quantized import Quantized, assert_exact
from tests.reference import Net
from tvmdeploy.backends.cpu import codegen
from tvmdeploy.compiler.build import Model, build_code, machine_of
from tvmdeploy.compiler.packaging import write_build
from tvmdeploy.compiler.pipeline import PassOptions
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner import build_runner, host_cpu_features, host_runner
from tvmdeploy.toolchain.target import parse_target

needs_avx2 = pytest.mark.skipif("avx2" not in host_cpu_features()[1], reason="needs AVX2")


def requirements(package):
    return {v.name: set(v.requires.cpu_features) for v in package.methods[0].variants}


def mixed_net():
    net = Quantized()
    rows, x = net.feed(net.bytes("int8", 16, 256)), net.input(5, 40)
    sums = net.op("MatMulInteger", rows, net.bytes("int8", 256, 512))
    return net, [sums, net.op("Neg", x)]


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    folder, (net, outputs) = tmp_path_factory.mktemp("portable"), mixed_net()
    np.savez(folder / "in.npz", **net.feeds)
    return tvmdeploy.compile(net.save(folder, *outputs), folder / "net.tar", target="linux-arm64")


def under_qemu(package, cpu, *flags):
    runner = build_runner(ZigBuild("aarch64", static=True))
    files = [f"--model={package.path}", "--input=in.npz", "--output=out.npz", "--json=report.json"]
    command = ["qemu-aarch64", "-cpu", cpu, runner, *files, "--device=cpu", *flags]
    return subprocess.run(command, cwd=package.path.parent, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cpu", "flags", "variant"),
    [
        ("cortex-a53", [], "cpu"),
        ("cortex-a76", [], "cpu-dotprod"),
        ("max", [], "cpu-i8mm"),
        ("max", ["--variant=cpu"], "cpu"),
    ],
)
def test_each_core_runs_its_best_variant_exactly(portable, cpu, flags, variant):
    ended, folder = under_qemu(portable, cpu, *flags), portable.path.parent
    assert ended.returncode == 0, ended.stderr
    assert json.loads((folder / "report.json").read_text())["variant"] == variant
    net, outputs = mixed_net()
    assert_exact(net, outputs, [np.load(folder / "out.npz")[name] for name in outputs])


def test_a_forced_variant_is_refused_by_a_core_that_lacks_its_instructions(portable):
    ended = under_qemu(portable, "cortex-a76", "--variant=cpu-i8mm")
    assert ended.returncode == tvmdeploy.InputError.exit_code and "lacks: i8mm" in ended.stderr


def test_variants_require_what_they_use_and_share_the_rest(portable):
    needs = requirements(portable)
    assert list(needs) == ["cpu-i8mm", "cpu-dotprod", "cpu"]
    assert needs["cpu"] == set() and needs["cpu-dotprod"] == {"dotprod"}
    assert {"i8mm"} <= needs["cpu-i8mm"] <= {"dotprod", "i8mm"}
    assert portable.target.cpu_features == ("neon",)
    kernels = [{step.function for step in v.plan.steps} for v in portable.methods[0].variants]
    assert len(set.intersection(*kernels)) >= 1
    assert portable.members["mod.params"].size < 1.1 * 256 * 512
    assert portable.manifest.checks == dict.fromkeys(needs, "emulated")


def test_the_name_that_suits_one_method_suits_the_others(tmp_path):
    """A generator runs its encoder as the variant that was chosen for its decoder."""
    plain, product = Net(), Quantized()
    rows = product.feed(product.bytes("int8", 4, 16))
    outputs = {
        "decode": (plain, plain.op("Neg", plain.input(3))),
        "encode": (product, product.op("MatMulInteger", rows, product.bytes("int8", 16, 8))),
    }
    graphs = {n: import_model(open_model(net.save(tmp_path, y))) for n, (net, y) in outputs.items()}
    target = parse_target("linux-arm64")
    build = build_code(Model(graphs), target, PassOptions(machine_of(target)), None)
    package = write_build(build, tmp_path / "net.tar")
    np.savez(tmp_path / "in.npz", **plain.feeds)
    ended = under_qemu(package, "cortex-a53")
    assert ended.returncode == 0, ended.stderr
    assert json.loads((tmp_path / "report.json").read_text())["variant"] == "cpu"


@pytest.mark.parametrize(
    ("options", "variants", "everywhere"),
    [
        ({"target": "android-arm64"}, {"cpu": set()}, ["neon"]),
        ({"target": "android-arm64 -mcpu=cortex-a710"}, {"cpu": set()}, ["neon"]),
        (
            {"target": "android-arm64", "mixed_precision": True},
            {"cpu-dotprod": {"fullfp16"}, "cpu": set()},
            ["neon"],
        ),
        (
            {"target": "raspberry-pi-5", "mixed_precision": True},
            {"cpu": set()},
            ["fullfp16", "neon"],
        ),
    ],
)
def test_a_float_model_needs_no_dot_products(tmp_path, options, variants, everywhere):
    net = Net()
    model = net.save(tmp_path, net.op("MatMul", net.input(6, 32), net.random(32, 48)))
    package = tvmdeploy.compile(model, tmp_path / "net.tar", **options)
    assert requirements(package) == variants
    assert list(package.target.cpu_features) == everywhere


@pytest.mark.parametrize(
    ("text", "levels"),
    [
        ("android-arm64", ["i8mm", "dotprod", ""]),
        ("opencl -device=adreno, linux-arm64", ["i8mm", "dotprod", ""]),
        ("android-x86-64", ["avx512", "avx2", ""]),
        ("linux-x86-64 -keys=amd", ["avx512", "avx2", ""]),
        ("android-arm64 -mcpu=generic", [""]),
        ("android-arm64 -mattr=+dotprod", [""]),
        ("llvm -mtriple=aarch64-linux-gnu", [""]),
        ("raspberry-pi-4", [""]),
        ("android-armv7", [""]),
    ],
)
def test_levels_survive_in_the_recorded_target(text, levels):
    target = parse_target(text)
    assert list(target.levels()) == levels
    assert parse_target(str(target)) == target


@needs_avx2
def test_a_variant_is_named_and_forced_from_the_command_line(cli, tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("MatMul", net.input(6, 32), net.random(32, 48)))
    assert cli("compile", model, "--target=linux-x86-64").status == 0
    assert list(requirements(tvmdeploy.Package("module.tar"))) == ["cpu-avx512", "cpu-avx2", "cpu"]
    assert tvmdeploy.Package("module.tar").target.cpu_features == ()
    assert ", as cpu-avx" in cli("run", "module.tar").stdout
    assert "Variant: cpu-avx2" in cli("run", "module.tar", "--variant=cpu-avx2", "--profile").stdout
    assert tvmdeploy.run("module.tar", variant="cpu").report.variant == "cpu"
    checked = tvmdeploy.verify(model, "module.tar", variant="cpu")
    assert checked.passed and checked.document["variant"] == "cpu"
    cli("run", "module.tar", "--variant=cpu-i8mm").assert_refused(4, "cpu-i8mm", "cpu-avx2")
    cli("run", "module.tar", "--variant=cpu", "--device=all").assert_refused(2, "Keep one")


@needs_avx2
def test_the_baseline_rounds_to_float16_without_the_code_of_a_higher_level(tmp_path):
    net = Net()
    y = net.op("Cast", net.input(37), to=onnx.TensorProto.FLOAT16)
    model = net.save(tmp_path, y)
    tvmdeploy.compile(model, tmp_path / "net.tar", target="linux-x86-64", verify=False)
    np.savez(tmp_path / "in.npz", **net.feeds)
    flags = ["--model=net.tar", "--device=cpu", "--input=in.npz", "--output=out.npz"]
    command = ["qemu-x86_64", "-cpu", "qemu64", host_runner(), *flags]
    subprocess.run(command, cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[y], *net.expected(y))


@needs_avx2
def test_a_fault_in_a_variant_that_this_machine_would_not_choose_is_found(tmp_path, monkeypatch):
    lower = codegen.lower_kernel

    def without_a_body(job, target):
        with monkeypatch.context() as patch:
            if "avx2" not in job.processor.features:
                patch.setattr(type(job.kernel.template), "emit", lambda *_: None)
            return lower(job, target)

    monkeypatch.setattr(codegen, "in_child", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(codegen, "lower_kernel", without_a_body)
    net = Net()
    model = net.save(tmp_path, net.op("Neg", net.input(6, 32)))
    with pytest.raises(tvmdeploy.CheckError, match=r"the cpu plan compiled from .* does not match"):
        tvmdeploy.compile(model, tmp_path / "net.tar", target="linux-x86-64")
