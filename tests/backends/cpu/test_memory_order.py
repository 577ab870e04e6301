"""Kernels that reorder their work for the memory system or the scheduler give the same results."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.test_bottleneck import conv, depthwise, pixels_input
from tests.backends.cpu.test_strassen import any_strassen_config
from tests.backends.cpu.test_winograd import always
from tests.backends.drawing import any_config, seeds
from tests.open_sizes import OpenNet
from tests.reference import Net, targets

slow = pytest.mark.slow
SAME = {"kernel_shape": (3, 3), "pads": [1] * 4}


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


@settings(max_examples=3)
@given(st.integers(32, 150), st.integers(4, 7), seeds, targets)
def test_strassen_with_interleaved_rows(rows, runs, seed, target):
    net, depth = Net(seed=seed), 32 * runs
    y = net.op("MatMul", net.input(rows, depth), net.random(depth, 160) / np.float32(12))
    with any_strassen_config(seed):
        assert net.check(net.op("Gelu", y), target=target) == ["gemm"]


@slow
@pytest.mark.parametrize("seed", range(2))
def test_strassen_with_open_interleaved_rows(seed):
    net = OpenNet()
    y = net.op("MatMul", net.input(1, "n", 160), net.random(160, 160) / np.float32(12))
    with any_strassen_config(seed), mock.patch("tvmdeploy.compiler.lowering.products._SPREAD", 1):
        net.check(y, sizes={"n": [1, 2, 5, 11, 13, 27, 64, 701]})


@pytest.mark.parametrize(
    ("spatial", "groups", "seed"),
    [((47, 45), 1, 0), ((9, 11), 2, 1), pytest.param((4, 9, 7), 1, 3, marks=slow)],
)
def test_winograd_with_interleaved_rows(spatial, groups, seed):
    """The first is large enough to prefetch its pixels."""
    net, rank = Net(seed=seed), len(spatial)
    x = net.input(1, 32 * groups, *spatial)
    y = conv(net, x, 32 * groups, 48 * groups, (3,) * rank, groups, pads=[1] * 2 * rank)
    with always, any_config(seed):
        assert "winograd" in net.check(silu(net, y), tolerance=5e-5)


@slow
@pytest.mark.parametrize("seed", range(2))
def test_winograd_with_open_interleaved_rows(seed):
    net = OpenNet()
    y = conv(net, pixels_input(net, 1, 48, "h", "w"), 48, 40, **SAME)
    with always, any_config(seed):
        ran = net.check(y, sizes={"h": [1, 5, 30, 61], "w": [1, 26, 9, 70]}, tolerance=5e-5)
    assert "winograd" in ran


@settings(max_examples=4)
@given(st.integers(1, 4), st.integers(500, 530), st.integers(20, 130), seeds, targets)
def test_a_lone_tile_reads_its_weights_in_streams(rows, depth, columns, seed, target):
    net = Net(seed=seed)
    y = net.op("MatMul", net.input(rows, depth), net.random(depth, columns) / np.float32(23))
    assert net.check(net.op("Add", y, net.random(columns)), target=target) == ["gemm"]


@settings(max_examples=3)
@given(st.integers(3, 14), st.sampled_from([8, 27, 49, 72]), seeds, targets)
def test_activations_of_several_vectors(width, channels, seed, target):
    net = Net(seed=seed)
    y = silu(net, conv(net, pixels_input(net, 1, 12, 5, width), 12, channels))
    y = net.op("Tanh", depthwise(net, y, channels, **SAME))
    with any_config(seed):
        net.check(y, target=target)


def test_a_large_bias_rounds_a_sum_only_once():
    net = Net()
    x, weight, bias = net.random(9, 48), net.random(48, 24), net.random(24) + np.float32(1e5)
    (got,) = net.run(net.op("Add", net.op("MatMul", net.feed(x), weight), bias))
    assert np.abs(got - (x.astype(float) @ weight + bias)).max() < 0.51 * np.spacing(bias.max())
