"""Depthwise convolution and pooling on images whose sizes only a run knows."""

import numpy as np
import pytest

import tvmdeploy
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet

IMAGES = {"n": [1, 2], "h": [3, 4, 9, 3, 30], "w": [3, 8, 9, 18, 41]}


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), pytest.param(5, 1, 2, marks=pytest.mark.slow)]
)
def test_depthwise(taps, stride, dilation):
    net = OpenNet()
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    window["pads"] = [taps // 2 * dilation] * 4
    x, weight = net.input("n", 12, "h", "w"), net.random(12, 1, taps, taps)
    assert "depthwise" in net.check(net.op("Conv", x, weight, group=12, **window), sizes=IMAGES)


@pytest.mark.parametrize("pad", [pytest.param(0, marks=pytest.mark.slow), 15])
def test_long_windows(pad):
    net = OpenNet()
    y = net.op("Conv", net.input(1, 8, "t"), net.random(8, 1, 31), group=8, pads=[pad, pad])
    net.check(y, sizes={"t": [31 - 2 * pad, 33, 38, 100]})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_tile_and_uneven_padding(seed):
    net = OpenNet(seed=seed)
    taps, pads = [2, (2, 7, 17)[seed % 3]], [1, 9, 0, 8 + seed]
    x, weight = net.input("n", 9, "h", "w"), net.random(9, 1, *taps)
    y = net.op("Conv", x, weight, group=9, pads=pads, strides=[1, 1 + seed // 2])
    with any_config(seed):
        net.check(y, sizes=IMAGES)


def test_integer_depthwise():
    net = OpenNet()
    x, weight = net.input("n", 8, "h", "w", dtype="uint8"), net.random(8, 1, 3, 3, dtype="int8")
    y = net.op("ConvInteger", x, weight, np.uint8(5), group=8, pads=[1] * 4)
    assert "int_depthwise" in net.check(y, sizes=IMAGES)


def test_pooling_with_open_channels():
    net = OpenNet()
    x, window = net.input("n", "c", "h", "w"), {"kernel_shape": [3, 3], "strides": [2, 2]}
    largest = net.op("MaxPool", x, pads=[1] * 4, **window)
    net.check(largest, net.op("AveragePool", x, **window), sizes=IMAGES | {"c": [1, 8, 13]})


@pytest.mark.slow
def test_16_bit_kernels_for_arm_are_checked_here(tmp_path):
    net = OpenNet()
    x = net.op("Conv", net.input(1, 8, "h", "w"), net.random(8, 1, 3, 3) / 4, group=8, pads=[1] * 4)
    model = net.save(tmp_path, net.op("Conv", x, net.random(8, 8, 1, 1) / 4))
    tvmdeploy.compile(model, tmp_path / "n.tar", target="raspberry-pi-5", mixed_precision=True)
