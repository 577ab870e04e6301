"""Element-wise work, copies and padding whose sizes only a run knows."""

import numpy as np
import pytest

from tests.open_sizes import OpenNet

SIDES = {"n": [1, 3, 0, 17, 8, 2, 70], "m": [1, 7, 5, 16, 33, 2051, 300]}
FROM_ZERO = {"n": "0..", "m": "0.."}


def test_broadcasts_and_in_place_sums():
    net = OpenNet()
    x, column, row = net.input("n", "m"), net.input("n", 1), net.input("m")
    y = net.op("Tanh", net.op("Mul", x, column))
    total = net.op("Add", net.op("Add", y, row), net.op("ReduceMax", y, [1]))
    choice = net.op("Where", net.input("n", "m", dtype="bool"), x, row)
    net.check(total, choice, net.op("Add", net.input("n", 5), column), sizes=SIDES, dims=FROM_ZERO)


def test_transpositions():
    net = OpenNet()
    both = net.op("Transpose", net.input(2, "n", "m"), perm=(0, 2, 1))
    both = net.op("Add", both, net.input(2, "m", "n"))
    narrow = net.op("Transpose", net.input("n", 20, "m", dtype="uint8"), perm=(0, 2, 1))
    net.check(both, narrow, sizes=SIDES, dims=FROM_ZERO)


def test_short_rows_and_strides():
    net = OpenNet()
    pixels = net.op("Transpose", net.input("n", 3, "m"), perm=(0, 2, 1))
    planes = net.op("Transpose", net.input("n", "m", 3), perm=(0, 2, 1))
    flipped = net.op("Slice", net.input("n", "m"), [-1], [-(2**40)], [1], [-2])
    net.check(pixels, planes, flipped, sizes=SIDES, dims=FROM_ZERO)


def test_lookups_read_no_index_past_the_end():
    net = OpenNet()
    picks = net.input("n", "m", dtype="int64", make=lambda s, _: net.rng.integers(-s[1], s[1], s))
    data = net.input("n", "m")
    net.check(net.op("GatherElements", data, picks, axis=1), sizes=SIDES, dims=FROM_ZERO)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("uint8", marks=pytest.mark.slow)])
def test_padding(dtype):
    net = OpenNet()
    x = net.input("n", 2, "m", dtype=dtype)
    net.check(net.op("Pad", x, [1, 0, 2, 3, 1, 0], np.array(7, dtype)), sizes=SIDES, dims=FROM_ZERO)
