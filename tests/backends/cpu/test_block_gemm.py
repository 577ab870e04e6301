import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmdeploy
from tests.backends.drawing import any_config, finish, seeds
from tests.block_weights import BlockNet
from tests.reference import runnable_targets

ROWS = {"n": [1, 2, 3, 7, 8, 13, 29, 300]}
X86 = [*runnable_targets(), "llvm -mcpu=x86-64"]
ARM = "llvm -mtriple=aarch64-linux-gnu"


def every_form(net):
    """Both widths and kinds of activations, with tails, zero points and several parts of depth."""
    forms = [
        (4, (1056, 48, 4, 32), {"short": True}),
        (4, (72, 21, 4, 16, "packed"), {}),
        (4, (300, 35, 8, 128, "packed"), {"short": True}),
        (0, (300, 19, 4, 64, "float"), {}),
        (0, (64, 16, 8, 32), {"short": True}),
    ]
    return [
        net.product(net.input("n", shape[0]), net.matrix(*shape, **options), level)
        for level, shape, options in forms
    ]


def check_any_product(draw):
    net, pick = BlockNet(seed=draw(seeds)), lambda *choices: draw(st.sampled_from(choices))
    depth, columns = pick(32, 5, 40, 256, 700, 1100), pick(16, 1, 7, 24, 41, 160)
    rows, level, bits = pick("n", 1, 3, 8, 50, 270), pick(4, 0), pick(4, 8, 2)
    zeros = pick(None, "packed", *["float"] * (bits == 4))
    block, short = pick(32, 16, 64, 256), draw(st.booleans())
    x = net.input(*pick([], [2]), rows, depth)
    matrix = net.matrix(depth, columns, bits, block, zeros, short=short)
    y = net.product(x, matrix, level, pick(None, net.random(columns)))
    with any_config(draw(seeds)):
        kernels = net.check(finish(net, draw, y, [columns]), sizes=ROWS, target=pick(*X86))
    assert kernels[-1] == ("int_block_gemm" if level else "block_gemm")


@settings(max_examples=5)
@given(st.data())
def test_products(data):
    check_any_product(data.draw)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data())
def test_many_products(data):
    check_any_product(data.draw)


@pytest.mark.parametrize(
    "target", [None, *(pytest.param(t, marks=pytest.mark.slow) for t in X86[1:])]
)
def test_the_most_extreme_sums_do_not_overflow(target):
    net, outputs = BlockNet(), []
    x = net.input(9, 64, make=lambda shape, _: np.resize([1, -1, 1], shape[::-1]).T)
    for bits in (4, 8):
        (levels, scales), attributes = net.matrix(64, 16, bits, 64)
        levels[::2], levels[1::2] = 255, 0
        outputs.append(net.product(x, ([levels, scales], attributes)))
    net.check(*outputs, target=target)


def test_zeros_stay_zeros_and_a_row_that_is_not_finite_spoils_no_other():
    net = BlockNet()
    x = net.random(5, 64)
    x[0], x[1, 3], x[2, 40], x[3] = 0, np.nan, np.inf, x[3] * 1e-38
    (y,) = net.run(net.product(net.feed(x), net.matrix(64, 16)))
    assert not y[0].any() and not np.isfinite(y[1:3]).any()
    assert np.abs(y[3]).max() < 1e-30 and np.isfinite(y[4]).all()
