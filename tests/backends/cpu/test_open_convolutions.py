"""Convolutions over batches, images and signals of open sizes."""

from unittest import mock

import pytest

from tests.backends.cpu.test_bottleneck import conv, depthwise, pixels_input
from tests.backends.cpu.test_bottleneck import wherever_possible as fusing
from tests.backends.cpu.test_direct import wherever_possible
from tests.backends.cpu.test_winograd import always
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tvmdeploy.backends.cpu.clipped import CpuClippedConv
from tvmdeploy.backends.cpu.dots import CpuDots
from tvmdeploy.backends.cpu.gemm import CpuGemm, CpuPlanarConv
from tvmdeploy.backends.cpu.narrow_groups import CpuNarrowGroups
from tvmdeploy.backends.template import Kernel

SIZES = {
    "n": [1, 1, 2, 1, 3, 1],
    "d": [1, 4, 2],
    "h": [1, 2, 7, 12, 33, 5],
    "w": [1, 9, 4, 13, 30, 131],
}
slow = pytest.mark.slow
# An odd seed draws configurations at random.
seeds = pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in (1, 3, 5))])


def layer(net, rank, channels, filters, taps, stride=1, dilation=1, groups=1):
    """With a residual, which its result overwrites, where the sizes allow."""
    axes = ["d", "h", "w"][-rank:]
    attributes = {
        "strides": [stride] * rank,
        "dilations": [dilation] * rank,
        "pads": [taps // 2 * dilation] * (2 * rank),
    }
    y = conv(
        net, net.input("n", channels, *axes), channels, filters, [taps] * rank, groups, **attributes
    )
    if stride > 1:
        return y
    other = net.op(
        "Transpose", net.input("n", *axes, filters), perm=[0, rank + 1, *range(1, rank + 1)]
    )
    return net.op("Add", y, net.op("Softmax", other, axis=1))


def templates_of(net, result):
    with mock.patch("tvmdeploy.compiler.steps.Kernel", side_effect=Kernel) as made:
        net.check(result, sizes=SIZES)
    return {type(call.args[0]) for call in made.call_args_list}


@seeds
@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((2, 3, 20, 7, 2), CpuGemm),
        pytest.param((2, 20, 30, 1, 2), CpuGemm, marks=slow),
        pytest.param((2, 12, 40, 3, 1, 1, 2), CpuGemm, marks=slow),
        ((2, 22, 21, 3, 1, 6), CpuClippedConv),
        pytest.param((2, 16, 16, 3, 2), CpuClippedConv, marks=slow),
        pytest.param((1, 16, 16, 3, 1, 9), CpuClippedConv, marks=slow),
        pytest.param((2, 34, 1, 3), CpuDots, marks=slow),
        pytest.param((1, 34, 6, 3), CpuDots, marks=slow),
        ((1, 3, 2, 5), CpuPlanarConv),
        pytest.param((2, 20, 20, 3, 1, 1, 10), CpuNarrowGroups, marks=slow),
    ],
    ids=str,
)
def test_direct(shape, wanted, seed):
    net = OpenNet()
    with wherever_possible(seed):
        assert wanted in templates_of(net, layer(net, *shape))


@seeds
@pytest.mark.parametrize(
    "shape",
    [
        (2, 9, 33, 3),
        pytest.param((1, 16, 40, 7, 1, 3), marks=slow),
        pytest.param((2, 3, 20, 7, 2), marks=slow),
        pytest.param((2, 8, 9, 3, 2), marks=slow),
        pytest.param((2, 16, 32, 3, 1, 2, 2), marks=slow),
        pytest.param((3, 8, 9, 3), marks=slow),
    ],
    ids=str,
)
def test_winograd(shape, seed):
    net = OpenNet()
    with always, any_config(seed):
        assert "winograd" in net.check(layer(net, *shape), sizes=SIZES, tolerance=5e-5)


@seeds
@pytest.mark.parametrize(("stride", "projects"), [(1, True), pytest.param(2, False, marks=slow)])
def test_bottleneck(stride, projects, seed):
    net = OpenNet()
    y = net.op("Relu", conv(net, pixels_input(net, "n", 12, "h", "w"), 12, 70))
    y = depthwise(net, y, 70, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
    y = conv(net, net.op("Relu", y), 70, 20)
    with fusing(projects), any_config(seed):
        templates = net.check(y, sizes=SIZES)
    assert "bottleneck" in templates
    assert ("conv" not in templates) == projects


@slow
def test_computed_weights():
    net = OpenNet()
    y = net.op("Conv", net.input("n", 5, "w"), net.input("f", 5, 3), pads=[1, 1])
    net.check(y, sizes={**SIZES, "f": [1, 30, 7]})
