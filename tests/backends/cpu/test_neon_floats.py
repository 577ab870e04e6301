"""What only ARM's float kernels do, under qemu: sums from the bias, and float16 arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvmdeploy
from tests.backends.cpu.test_bottleneck import (
    SAME,
    conv,
    depthwise,
    pixels_input,
    wherever_possible,
)
from tests.backends.drawing import any_config
from tests.reference import Net, assert_close
from tvmdeploy.backends.tir.half_sums import HalfSums, steps_of
from tvmdeploy.backends.tir.halves import MAX_HALF_TERMS

ARMV82 = "android-arm64 -mcpu=generic -mattr=+fullfp16"
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 3, 5))]


@pytest.fixture
def on_arm(phone, tmp_path):
    def run(net, outputs, target=ARMV82, variant=None, **options):
        model, path = net.save(tmp_path, *outputs), tmp_path / "net.tar"
        package = tvmdeploy.compile(model, path, target=target, verify=False, **options)
        results = tvmdeploy.run(package, net.feeds, on=phone.on, threads=2, variant=variant).outputs
        kernels = package.graph["metadata"]["plans"][0]["kernels"]
        return [results[name] for name in outputs], [kernel["template"] for kernel in kernels]

    return run


def mobile_block(net):
    """A planar first layer, and sums of one part and of several, with tails everywhere."""
    x = conv(net, net.input(1, 3, 29, 27), 3, 10, (3, 3), strides=[2, 2], pads=[1] * 4)
    x = net.op("Tanh", x)
    y = net.op("Clip", conv(net, x, 10, 77), 0.0, 6.0)
    y = depthwise(net, y, 77, **SAME)
    y = conv(net, net.op("Mul", y, net.op("Sigmoid", y)), 77, 10)
    return conv(net, net.op("Add", x, y), 10, 5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("is_half", "tolerance"), [(False, 2e-5), (True, 3e-3)])
def test_an_inverted_residual(on_arm, is_half, tolerance, seed):
    net = Net(seed=seed)
    result = mobile_block(net)
    with wherever_possible(), any_config(seed):
        (got,), ran = on_arm(net, [result], mixed_precision=is_half)
    assert_close(got, *net.expected(result), tolerance)
    assert "bottleneck" in ran and "depthwise" not in ran


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["cpu", "cpu-dotprod"])
def test_each_variant_runs_the_float16_model(on_arm, variant):
    net = Net()
    outputs = [mobile_block(net), conv(net, pixels_input(net, 1, 64, 16, 16), 64, 64, **SAME)]
    results, _ = on_arm(net, outputs, "android-arm64", variant, mixed_precision=True)
    for got, wanted in zip(results, net.expected(*outputs), strict=True):
        assert_close(got, wanted, 3e-3)


def test_activations_in_float16(on_arm):
    """Of every finite float16 number, between two products that change nothing."""
    net, same = Net(), np.eye(8, dtype=np.float32)[::-1].copy()
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    numbers = halves[np.isfinite(halves)].astype(np.float32).reshape(-1, 8)
    x = net.op("MatMul", net.feed(numbers), same)
    gated = [net.op("Gelu", x, approximate=form) for form in ("none", "tanh")]
    gated += [net.op("Mul", x, net.op("Sigmoid", net.op("Mul", x, n))) for n in (1.0, 1.702)]
    outputs = [net.op("MatMul", each, same) for each in gated]
    results, _ = on_arm(net, outputs, mixed_precision=True)
    for got, wanted in zip(results, net.expected(*outputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1.5e-3, atol=4e-4)
        np.testing.assert_array_equal(
            got[abs(numbers) > 12], np.maximum(numbers, 0)[abs(numbers) > 12]
        )


def test_a_mean_reads_float16_in_place(on_arm):
    net = Net()
    x = conv(net, pixels_input(net, 1, 8, 9, 9), 8, 21)
    gate = conv(net, net.op("GlobalAveragePool", x), 21, 21)
    result = conv(net, net.op("Mul", x, gate), 21, 5)
    (got,), ran = on_arm(net, [result], mixed_precision=True)
    assert_close(got, *net.expected(result), 3e-3)
    assert ran[ran.index("reduce") - 1] == "conv"


def test_a_bias_that_is_there_to_round_is_added_last(on_arm):
    net, shifts = Net(), np.float32(12582912) + np.arange(20, dtype=np.float32)
    product = net.op("MatMul", net.input(9, 40), net.random(40, 20))
    rounded = net.op("Add", net.op("Add", product, shifts), -shifts)
    (got,), _ = on_arm(net, [rounded])
    np.testing.assert_array_equal(got, *net.expected(rounded))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=3))
def test_no_term_is_rounded_more_often_than_promised(lengths):
    sums = HalfSums.of([(length, 1) for length in lengths])
    terms = sums.piece * steps_of(sums.dims[sums.axis + 1 :])
    parts = steps_of(sums.dims[: sums.axis]) * -(-lengths[sums.axis] // sums.piece)
    assert terms < MAX_HALF_TERMS
    assert sums.is_short or sums.is_widened or terms + parts <= MAX_HALF_TERMS
