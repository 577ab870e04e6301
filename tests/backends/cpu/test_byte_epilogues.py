"""Tables, requantisation, sums and pooling on bytes, against ONNX Runtime's float operators."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cpu.test_open_bounds import run_between_fences
from tests.open_sizes import OpenNet
from tests.quantized import Quantized
from tests.reference import runnable_targets
from tvmdeploy.backends.cpu.llvm_target import tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.build import machine_of
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner import build_runner
from tvmdeploy.toolchain.target import parse_target

slow = pytest.mark.slow
SIZES = {"n": [1, 5, 19], "m": [3, 37, 300]}
UNDER_QEMU = {
    "aarch64": ("qemu-aarch64", "llvm -mtriple=aarch64-linux-gnu -mattr=+dotprod"),
    "armv7": ("qemu-arm", "llvm -mtriple=armv7l-linux-gnueabihf"),
}


class ByteNet(OpenNet, Quantized):
    """Each output has a share of elements that may be one step off, because they are near ties."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.misses = {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def grid(self, size, dtype=None):
        """A scale for values of about `size`, and a zero point."""
        dtype = dtype or self.pick("int8", "uint8")
        zero = np.iinfo(dtype).min + self.rng.integers(60, 200)
        return np.float32(self.rng.uniform(1, 2) * size / 128), np.array(zero, dtype)

    def source(self, *shape, size=4, values=None):
        scale, zero = self.grid(size)

        def make(shape, _):
            return self.bytes(zero.dtype, *shape) if values is None else values.view(zero.dtype)

        x = self.input(*shape, dtype=zero.dtype, make=make)
        return self.op("DequantizeLinear", x, scale, zero)

    def rounded(self, x, size=4):
        grid = self.grid(size)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def output(self, x, misses, size=4, grid=None):
        self.misses[self.op("QuantizeLinear", x, *(grid or self.grid(size)))] = misses

    def assert_right(self, outputs, results, tolerance=None):
        for name, got, wanted in zip(outputs, results, self.expected(*outputs), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1, err_msg=name, strict=True)
            assert (got != wanted).sum() <= np.ceil(self.misses[name] * got.size), name


def tables(net):
    def every_byte(count):
        return net.source(count, values=np.arange(count).astype(np.uint8))

    x = every_byte(256 + net.pick(0, 1, 7, 21))
    net.output(net.op("Mul", x, net.rounded(net.op("Sigmoid", x), 1)), 0)
    for name in ("HardSwish", "Gelu", net.pick("Tanh", "LeakyRelu", "Elu", "Softplus")):
        net.output(net.op(name, every_byte(259)), 0)
    net.output(net.op("Sigmoid", net.source("n", "m")), 0, size=1)
    net.output(net.op("Tanh", net.source()), 0, size=1)


def pairs(net):
    """All pairs of bytes, then broadcast and open operands."""
    rows, columns = np.indices((256, 256), np.uint8)
    for name in ("Add", "Sub", "Mul"):
        y = net.op(name, *(net.source(256, 256, values=each) for each in (rows, columns)))
        net.output(net.op("Relu", y) if name == "Add" else y, 2e-4, size=net.pick(3, 9))
    channels = net.pick(3, 24, 45)
    net.output(net.op("Mul", net.source("n", "m", channels), net.source(channels)), 1e-3)
    net.output(net.op("Add", net.source("n", "m"), net.source("m")), 1e-3)


def sums(net):
    channels = net.pick(5, 40, 83)
    image = net.op("Transpose", net.source(2, "n", "m", channels), perm=[0, 3, 1, 2])
    net.output(net.op("GlobalAveragePool", image), 1e-2, size=2)
    net.output(net.op("ReduceSum", net.source(3, "m"), [1]), 1e-2, size=400)
    net.output(net.op("ReduceMean", net.source(net.pick(49, 900), 80), [0]), 1e-2, size=2)
    net.output(net.op("AveragePool", image, kernel_shape=[3, 3], pads=[1] * 4), 1e-3)
    window = [net.pick(2, 12)] * 2
    fixed = net.source(1, channels, 13, 14)
    net.output(net.op("AveragePool", fixed, kernel_shape=window, pads=[1] * 4), 1e-3, size=2)


def layers(net):
    """Each later grid is coarse enough not to magnify a step of the one before."""
    channels, filters = net.pick(8, 19), net.pick(12, 16, 40, 53)
    x = net.source(1, channels, 9, "m")
    y = net.rounded(net.conv(x, channels, filters, net.pick(1, 3)))
    net.output(net.op("Clip", y, -1.0, 2.0), 1e-3, size=8)
    z = net.rounded(net.conv(net.source(1, filters, 9, "m"), filters, filters, 3, group=filters))
    net.output(net.op("Add", z, y), 1e-3, size=8)
    z = net.rounded(net.conv(x, channels, filters, 1), 2)
    net.output(net.op("HardSwish", z), 1e-3, size=6)

    for _ in range(2):  # they share a kernel, which takes their scales as operands
        net.output(net.op("Tanh", net.conv(net.source(1, 8, 6, 6), 8, 8, 1)), 1e-3, size=1)

    # Filters whose scale is next to nothing, or negative, and sums at both ends of their range.
    weight = net.bytes("int8", net.pick(20, 250, 600), 21)
    scales = np.float32([1e-12, 3e-9, -1e-3, *net.rng.uniform(1e-4, 1e-3, 18)])
    ends = np.where(weight.T > 0, 255, 0).astype(np.uint8)
    rows = np.concatenate([ends, ~ends, net.bytes("uint8", 200, len(weight))])
    x = net.dequantized(net.feed(rows), 0.0213, np.uint8(110))
    y = net.op("MatMul", x, net.op("DequantizeLinear", weight, scales, axis=1))
    net.output(net.op("Add", y, net.random(21)), 1e-3)


def ties(net):
    """Scales that are powers of two put results on ties, which go to even before the zero point."""
    x = net.dequantized(net.feed(net.bytes("int8", 50, 3)), 0.25, np.int8(1))
    y = net.op("MatMul", x, net.dequantized(net.bytes("int8", 3, 20) // 32, 0.5, np.int8(0)))
    for zero in (np.int8(3), np.uint8(100)):
        net.output(y, 0, grid=(np.float32(1), zero))
        net.output(x, 0, grid=(np.float32(0.5), zero))


def quotients(net):
    """Floats on and next to every tie, under scales that are known early or late."""
    near = np.arange(-3, 4, dtype=np.int32)[:, None]
    for scale in np.float32([net.rng.uniform(0.01, 3), 2 - 2**-23, 3e-39, 1e36, -0.37]):
        halves = (np.arange(-140, 140, dtype=np.float32) + 0.5) * scale
        x = (halves.view(np.int32) + near).view(np.float32)
        x[0, :4] = np.inf, -np.inf, 3e38, 1e-44
        x = net.feed(x)
        for place in (net.feed, net.weight):
            net.output(x, 0, grid=(place(scale), net.grid(1)[1]))
    pixels = net.op("Transpose", net.input(3, "n", "m"), perm=[1, 2, 0])
    net.output(net.op("Mul", net.rounded(pixels), net.random(3)), 1e-3)


BUILDS = (tables, pairs, sums, layers, ties, quotients)


def built(seed, builds=BUILDS):
    net = ByteNet(seed)
    for build in builds:
        build(net)
    return net


def planned(net, folder, machine):
    graph, options = import_model(open_model(net.save(folder, *net.misses))), PassOptions(machine)
    optimize_graph(graph, options)
    return plan_variant(graph, options).calls_on("cpu")


@pytest.mark.parametrize("build", BUILDS)
def test_results_are_those_of_the_float_operators(build):
    net = built(0, [build])
    net.check(*net.misses, sizes=SIZES)


@slow
@pytest.mark.parametrize(
    "target", [*runnable_targets()[1:], "llvm -mcpu=x86-64", "opencl -device=generic, llvm"]
)
def test_on_other_targets(target):
    # OpenCL's division may be a few units in the last place off.
    net = built(len(target), BUILDS[:-1] if "opencl" in target else BUILDS)
    net.check(*net.misses, sizes=SIZES, target=target)


@slow
def test_arm_kernels_when_emulated(monkeypatch):
    machine = replace(Machine.of("aarch64", frozenset(["dotprod"])), is_emulated=True)
    monkeypatch.setattr(Machine, "of", lambda *_, **__: machine)
    net = built(1)
    net.check(*net.misses, sizes=SIZES)


@pytest.mark.parametrize(
    ("arch", "builds"),
    [
        ("aarch64", (tables, pairs)),
        pytest.param("aarch64", BUILDS[::-1], marks=slow),
        # Its vector unit flushes the smallest scale to zero.
        pytest.param("armv7", BUILDS[:-1], marks=slow),
    ],
)
def test_under_qemu(arch, builds, tmp_path):
    (emulator, target), runner = UNDER_QEMU[arch], build_runner(ZigBuild(arch, static=True))
    net = built(2, builds)

    def execute(package, threads):
        np.savez(tmp_path / "in.npz", **net.feeds)
        flags = [f"--model={package.path}", "--device=cpu", "--input=in.npz", "--output=out.npz"]
        subprocess.run([emulator, runner, *flags], cwd=tmp_path, check=True)
        return dict(np.load(tmp_path / "out.npz"))

    net.execute = execute
    net.check(*net.misses, sizes=SIZES, target=target)


@slow
def test_no_access_outside_a_tensor(tmp_path):
    host = parse_target("llvm")
    for call in planned(built(3), tmp_path, machine_of(host)):
        print(call.label, call.sources)
        arguments = [region.argument for region in call.reads + call.writes]
        in_child(run_between_fences, call.job(call.symbol_for(0)), str(tvm_target(host)), arguments)


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
def test_gated_blocks_stay_on_bytes_and_share_their_kernels(arch, tmp_path):
    net = ByteNet()
    x = net.rounded(net.input(1, 32, 8, 8))
    for _ in range(4):
        y = net.rounded(net.conv(x, 32, 32, 1))
        y = net.rounded(net.op("Mul", y, net.rounded(net.op("Sigmoid", y), 1)))
        gate = net.rounded(net.conv(net.rounded(net.op("GlobalAveragePool", y)), 32, 32, 1))
        x = net.rounded(net.op("Mul", y, net.rounded(net.op("Sigmoid", gate), 1)))
    net.output(x, 0)
    calls = planned(net, tmp_path, Machine.of(arch, frozenset(["avx2", "fma", "ssse3"])))
    first = [call.label for call in calls].index("int_conv")
    blocks = calls[first : first + 12]
    assert [call.label for call in blocks] == [
        "int_conv",
        "byte_sum",
        "int_conv",
        "elementwise",
    ] * 3
    assert not any("float" in call.writes[0].block.dtype for call in blocks)
    assert blocks[4].kernel == blocks[8].kernel and blocks[3].kernel == blocks[7].kernel
