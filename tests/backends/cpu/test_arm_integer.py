"""ARM's 8-bit products: under qemu, and on this machine with their instructions emulated."""

import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.backends.cpu.test_assembly import assembly, innermost_loops
from tests.backends.cpu.test_open_bounds import run_between_fences
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.quantized import Quantized
from tvmdeploy.backends.cpu import arm_tiles, integer_dots
from tvmdeploy.backends.cpu.integer_dots import as_type
from tvmdeploy.backends.cpu.llvm_target import tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner import build_runner
from tvmdeploy.toolchain.target import parse_target

slow = pytest.mark.slow
FEATURES = {"smmla": ["dotprod", "i8mm"], "sdot": ["dotprod"], "neon": []}
SIZES = {"n": [1, 2, 5, 7, 12, 100], "m": [9, 3, 14]}


class IntegerNet(OpenNet, Quantized):
    def expected(self, *outputs):
        """ONNX Runtime saturates on some CPUs."""
        return ReferenceEvaluator(self.model(*outputs)).run(None, self.feeds)

    def extreme(self, *shape, lowest=-128):
        return self.rng.choice(np.int8([lowest, lowest, 127, -3, 50]), shape)

    def signed(self, *shape):
        return self.input(*shape, dtype="int8", make=lambda shape, _: self.extreme(*shape))


def random_product(net, pick):
    """Depths of every remainder. With weights of -128, two products can overflow 16 bits."""
    filters, lowest = pick.choice([1, 6, 16, 24, 37, 72]), pick.choice([-127, -127, -128])
    if pick.random() < 0.5:
        rows, depth = pick.choice([1, 3, 8, 49, 230, "n", "n"]), pick.randint(1, 70)
        batch = pick.choice([(), (), (2,)])
        weight = net.extreme(*batch, depth, filters, lowest=lowest)
        return net.op("MatMulInteger", net.signed(*batch, rows, depth), weight, np.int8(-7))
    channels, groups = pick.choice([1, 3, 3, 5, 16, 22]), pick.choice([1, 1, 1, 2])
    kernel, width = [pick.choice([1, 2, 3, 3, 4, 7]) for _ in range(2)], pick.choice([13, 18, "m"])
    dilation = 1 if width == "m" else pick.choice([1, 1, 2])
    is_padded = width == "m" or pick.random() < 0.7
    images = pick.choice([1, 1, 3])
    x = net.op("Transpose", net.signed(images, 7, width, groups * channels), perm=[0, 3, 1, 2])
    return net.op(
        "ConvInteger",
        pick.choice([x, net.signed(images, groups * channels, 7, width)]),
        net.extreme(groups * filters, channels, *kernel, lowest=lowest),
        np.int8(11),
        group=groups,
        strides=[pick.choice([1, 2])] * 2,
        dilations=[1, dilation],
        pads=[n // 2 * is_padded for n in kernel] * 2,
    )


def random_products(seed, count):
    net, pick = IntegerNet(seed=seed), random.Random(seed)
    return net, [random_product(net, pick) for _ in range(count)]


def emulated(level):
    return replace(Machine.of("aarch64", frozenset(FEATURES[level])), is_emulated=True)


def under_qemu(net, level, folder):
    """Have the net run there, and give the target."""
    if level == "armv7":
        arch, emulator, target = level, ["qemu-arm"], "llvm -mtriple=armv7l-linux-gnueabihf"
    else:
        arch, emulator = "aarch64", ["qemu-aarch64", "-cpu", "max"]
        attributes = ",".join(f"+{each}" for each in ["neon", *FEATURES[level]])
        target = f"llvm -mtriple=aarch64-linux-gnu -mcpu=generic -mattr={attributes}"
    runner = build_runner(ZigBuild(arch, static=True))

    def execute(package, threads):
        np.savez(folder / "in.npz", **net.feeds)
        flags = [f"--model={package.path}", "--device=cpu", "--input=in.npz", "--output=out.npz"]
        subprocess.run([*emulator, runner, *flags, "--threads=3"], cwd=folder, check=True)
        return dict(np.load(folder / "out.npz"))

    net.execute = execute
    return target


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in range(1, 4))])
@pytest.mark.parametrize("level", [*FEATURES, pytest.param("armv7", marks=slow)])
def test_sums_are_exact_under_qemu(level, seed, tmp_path):
    net, outputs = random_products(seed, 12 if seed else 4)
    with any_config(seed):
        net.check(*outputs, sizes=SIZES, target=under_qemu(net, level, tmp_path))


@slow
@pytest.mark.parametrize("level", [*FEATURES, "armv7"])
def test_sums_start_from_the_bias(level, tmp_path):
    net = Quantized()
    x = net.dequantized(net.feed(net.bytes("uint8", 1, 3, 23, 19)), 0.05137, np.uint8(3))
    x = net.requantized(net.op("Relu", net.conv(x, 3, 70, 3)), 0.04391, "uint8")
    y = net.requantized(net.conv(x, 70, 70, 1), 0.06173, "uint8")
    y = net.requantized(net.op("Add", x, y), 0.1, "uint8")
    (got,), (wanted,) = net.run(y, target=under_qemu(net, level, tmp_path)), net.expected(y)
    assert np.abs(got - wanted).max() < 0.21 and (got != wanted).mean() < 0.01


@pytest.mark.parametrize("depth", [16, 24])
def test_short_products_keep_their_sums_in_registers(depth, tmp_path):
    net = IntegerNet()
    x = net.feed(net.extreme(600, depth))
    model = net.save(tmp_path, net.op("MatMulInteger", x, net.extreme(depth, 96)))
    text = assembly(model, "-mtriple=aarch64-linux-android -mattr=+dotprod", "int_gemm")
    loops = ["\n".join(loop) for loop in innermost_loops(text)]
    tiles = [loop for loop in loops if "sdot" in loop]
    assert sum(loop.count("sdot") for loop in tiles) == 6 * depth
    assert not any("[sp" in loop for loop in tiles)


@slow
@pytest.mark.parametrize("seed", [4, 5])
@pytest.mark.parametrize("level", FEATURES)
def test_emulated_sums_are_exact(level, seed, monkeypatch):
    machine = emulated(level)
    monkeypatch.setattr(Machine, "of", lambda *_, **__: machine)
    net, outputs = random_products(seed, 6)
    with any_config(seed):
        net.check(*outputs, sizes=SIZES)


@slow
@pytest.mark.parametrize("seed", [6, 7])
@pytest.mark.parametrize("level", FEATURES)
def test_no_access_outside_a_tensor(level, seed, tmp_path, monkeypatch):
    def uses_both(left, right, lanes=4):
        """The emulated instructions are calls, which only a linked package can make."""
        return as_type(left, "int32") * as_type(right, "int32")

    monkeypatch.setattr(arm_tiles, "emulated_dot", uses_both)
    for name in ("emulated_dot", "emulated_matrices"):
        monkeypatch.setattr(integer_dots, name, uses_both)
    net, outputs = random_products(seed, 6)
    graph, options = (
        import_model(open_model(net.save(tmp_path, *outputs))),
        PassOptions(emulated(level)),
    )
    optimize_graph(graph, options)
    with any_config(seed):
        calls = plan_variant(graph, options).calls_on("cpu")
    host = str(tvm_target(parse_target("llvm")))
    for call in (call for call in calls if call.label in ("int_gemm", "int_conv")):
        print(call.kernel.template, call.kernel.config)
        arguments = [region.argument for region in call.reads + call.writes]
        in_child(run_between_fences, call.job(call.symbol_for(0)), host, arguments)
