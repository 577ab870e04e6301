"""The OpenCL templates on sizes that only a run knows, under Oclgrind and on PoCL."""

import numpy as np
import pytest

from tests.backends.cpu.test_attention import attend, heads, zero_nan
from tests.backends.cpu.test_winograd import always
from tests.backends.opencl.test_half import ARITHMETIC, STORAGE
from tests.backends.opencl.test_templates import SimulatedNet, random_configs
from tests.open_sizes import OpenNet
from tvmdeploy.backends.opencl import winograd
from tvmdeploy.backends.opencl.builder import OpenClBuilder

slow = pytest.mark.slow
SIZES = {"n": [3, 1, 2, 1, 2], "h": [9, 1, 4, 22, 16], "w": [7, 1, 34, 301, 16]}
EMPTY = {"n": [2, 0, 2], "h": [0, 3, 5], "w": [5, 2, 0]}


class OpenSimulatedNet(OpenNet, SimulatedNet):
    pass


def elementwise(net):
    x, row = net.input("n", "h", "w"), net.input("w")
    scaled = net.op("Tanh", net.op("Mul", x, net.input("h", 1)))
    return (
        net.op("Where", net.input("h", "w", dtype="bool"), scaled, row),
        net.op("Add", net.op("Transpose", x, perm=[0, 2, 1]), net.input("w", "h")),
        net.op("Transpose", net.input("n", 3, "w", dtype="uint8"), perm=[0, 2, 1]),
        net.op("Slice", x, [-1, -1], [-(2**40)] * 2, [1, 2], [-1, -2]),
        net.op("Pad", x, [1, 0, 2, 0, 3, 1], np.float32(7)),
    )


def numbers(net):
    x = net.input("n", 5, "h", "w")
    shape = net.op("Shape", x)
    positions = net.op("Range", np.int64(0), net.op("Gather", shape, np.int64(3)), np.int64(1))
    return (
        net.op("Add", x, net.op("Cast", positions, to=1)),
        net.op("Mul", net.input(4), net.op("Cast", shape, to=1)),
        net.op("Resize", x, "", [1.0, 1.0, 2.0, 1.5], mode="linear"),
    )


def products(net):
    x = net.input("n", "h", "w")
    tokens = net.op("Add", net.op("MatMul", net.input("w", 24), net.random(24, 19)), net.random(19))
    return (
        net.op("Relu", tokens),
        net.op("MatMul", x, net.input("w", 16)),
        net.op("MatMul", net.op("Transpose", x, perm=[0, 2, 1]), x),
    )


def convolutions(net):
    x = net.input("n", 6, "h", "w")
    window = {"pads": [1, 2, 1, 2], "strides": [2, 1], "dilations": [1, 2]}
    return (
        net.op("Conv", x, net.random(5, 6, 3, 3), net.random(5), **window),
        net.op("Conv", x, net.random(8, 3, 1, 1), group=2),
    )


def windows(net):
    x, window = net.input("n", 6, "h", "w"), {"kernel_shape": [3, 3], "pads": [1] * 4}
    return (
        net.op("Conv", x, net.random(6, 1, 3, 3), group=6, **window),
        net.op("Conv", net.input(1, 4, "w"), net.random(4, 1, 19), group=4, pads=[9, 9]),
        net.op("MaxPool", net.input(1, "h", "n", "w"), strides=[2, 2], **window),
        net.op("AveragePool", x, **window),
    )


def reductions(net):
    x = net.input("n", "h", "w")
    return (
        net.op("ReduceMean", x, [1]),
        net.op("ReduceMax", x, [0, 2]),
        net.op("ReduceSum", net.input("w", "h", 8), [0, 1]),
        net.op("CumSum", x, np.int64(1)),
    )


def rows(net):
    def rising(shape, _):
        return net.random(*shape) + np.linspace(0, 9, shape[1])[:, None]

    x = net.input("h", "w")
    planes = net.op("Transpose", net.input("n", "w", 6, make=rising), perm=[0, 2, 1])
    return (
        net.op("Softmax", x),
        net.op("LayerNormalization", x, net.input("w")),
        net.op("LogSoftmax", net.input("w", 70)),
        net.op("InstanceNormalization", planes, net.random(6), net.random(6)),
    )


def attention(net):
    q, v = heads(net, ("n", "h", 2, 6)), heads(net, ("n", "w", 2, 12))
    k = heads(net, ("n", "w", 2, 6), (0, 2, 3, 1))
    visible = net.input("h", "w", dtype="bool", make=lambda s, _: net.rng.random(s) < 0.7)
    return (attend(net, q, k, v, lambda x: net.op("Where", visible, x, -np.inf), zero_nan(net)),)


CASES = {
    elementwise: {"elementwise", "border"},
    numbers: {"positions", "sizes"},
    products: {"gemm"},
    convolutions: {"conv", "border"},
    windows: {"depthwise", "pool"},
    reductions: {"reduce", "scan"},
    rows: {"softmax", "layer_norm", "moments"},
    attention: {"attention"},
}


def target(family):
    return f"opencl -device={family}, llvm"


def check(net, case, family, sizes=SIZES, **options):
    ran = net.check(*case(net), sizes=sizes, target=target(family), tolerance=1e-4, **options)
    assert all("launches" in kernel for kernel in net.kernels)
    assert CASES[case] <= set(ran)


@pytest.mark.parametrize("case", CASES)
def test_small_odd_sizes_under_oclgrind(case):
    check(OpenSimulatedNet(), case, "adreno", {"n": [2, 1], "h": [9, 2], "w": [7, 21]})


@slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["mali", "cpu"])
@pytest.mark.parametrize("net", [OpenSimulatedNet, OpenNet])
def test_defaults(case, family, net):
    check(net(), case, family)


@slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", range(2))
def test_any_configuration(case, seed):
    with random_configs(seed):
        check(OpenSimulatedNet(seed=seed), case, "generic")


@pytest.mark.parametrize(
    "case",
    [products, *(pytest.param(each, marks=slow) for each in (elementwise, reductions, attention))],
)
def test_axes_that_turn_out_empty(case):
    check(OpenSimulatedNet(), case, "generic", EMPTY, dims=dict.fromkeys(EMPTY, "0.."))


@slow
@pytest.mark.parametrize(("family", "bands"), [("adreno", 1), ("mali", 3), ("cpu", 2)])
def test_winograd(family, bands, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 1)
    monkeypatch.setattr(winograd, "_MAX_BANDS", bands)
    net = OpenSimulatedNet()
    y = net.op("Conv", net.input("n", 9, "h", "w"), net.random(11, 9, 3, 3), pads=[1] * 4)
    sizes = SIZES | {"w": [7, 1, 13]}
    with always, random_configs(bands):
        net.check(net.op("Relu", y), sizes=sizes, target=target(family), tolerance=5e-5)
    (kernel,) = (each for each in net.kernels if each["template"] == "winograd")
    assert len(kernel["launches"]) == 3 * bands


@slow
@pytest.mark.parametrize("case", [products, convolutions, windows])
@pytest.mark.parametrize("half_target", [STORAGE, ARITHMETIC])
def test_halves(case, half_target, monkeypatch):
    """Oclgrind runs the half tile's loops and accesses with floats in place of its halves."""
    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(OpenClBuilder, "computes_in_half", never, raising=False)
    net = OpenSimulatedNet()
    sizes = SIZES | {"w": [7, 1, 70]}
    net.check(*case(net), sizes=sizes, target=half_target, mixed_precision=True, tolerance=4e-3)
