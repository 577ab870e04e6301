"""Work that is done before a tensor is enlarged."""

import pytest

from tests.compiler.rewrite.graphs import conv, shapes
from tests.reference import Net


def enlarged(net, x, mode="linear", scale=2.0):
    return net.op("Resize", x, "", [1.0, 1.0, scale, scale], mode=mode)


@pytest.mark.parametrize(("mode", "channels"), [("nearest", 8), ("linear", 8), ("linear", 35)])
def test_a_pointwise_convolution_runs_on_the_small_tensor(mode, channels):
    net = Net()
    y = conv(net, enlarged(net, net.input(2, channels, 5, 7), mode), channels, 6)
    assert shapes(net, "conv", y) == [(2, 6, 5, 7)]
    net.check(y)


def test_it_stays_if_the_large_tensor_is_needed_or_not_a_mix_of_pixels():
    net = Net()
    x = enlarged(net, net.input(1, 4, 5, 7))
    for outputs in (
        [conv(net, x, 4, 4), x],
        [conv(net, net.op("Relu", x), 4, 4)],
        [conv(net, x, 4, 4, taps=3)],
        [conv(net, net.op("Add", x, net.input(1, 4, 10, 14)), 4, 4)],
    ):
        assert shapes(net, "conv", *outputs) == [(1, 4, 10, 14)]


def test_scores_are_transposed_before_they_are_enlarged_into_an_output():
    net = Net()
    y = enlarged(net, conv(net, net.input(1, 4, 5, 7), 4, 21), scale=8.0)
    net.check(y)
    attrs = net.manifest["attrs"]
    assert [1, 40, 56, 21] not in attrs["shape"][1]
