"""Tensors that a run makes empty, or too large."""

import numpy as np
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.reference import Net


def test_a_slice_may_start_beyond_its_axis():
    net = OpenNet()
    x, table = net.input(4, "n"), net.input(4, 6)
    tail = net.op("Slice", x, [100], [2**63 - 1], [1])
    rest = net.op("Slice", table, net.op("Shape", x, start=1), [2**63 - 1], [1])
    sums = (net.op("ReduceSum", each, [1]) for each in (tail, rest))
    net.check(*sums, sizes={"n": [3, 6, 120]})


def test_the_first_row_broadcasts_even_where_there_is_none():
    net = OpenNet()
    x = net.input(5, make=lambda _, sizes: np.arange(5) - 4 + sizes["kept"])
    kept = net.op("Compress", x, net.op("Greater", x, np.float32(0)))
    net.check(net.op("Sub", kept, net.op("Slice", kept, [0], [1])), sizes={"kept": [3, 0, 1]})


def test_a_broadcast_that_no_kernel_can_index_is_refused():
    net = Net()
    filled = net.op("Expand", np.float32(1), net.feed(np.int64([2**20, 2**20])))
    with pytest.raises(tvmdeploy.InputError, match="too many elements"):
        net.run(net.op("ReduceSum", filled))
