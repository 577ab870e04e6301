"""An open axis that a run makes 1 broadcasts, as in ONNX Runtime."""

import numpy as np
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet


def test_two_named_dimensions():
    net = OpenNet()
    y = net.op("Sub", net.input("a", 3), net.input("b", 3))
    net.check(y, net.op("ReduceSum", y), sizes={"a": [1, 5, 9, 1], "b": [4, 1, 9, 1]})
    with net.compiled(y) as package, pytest.raises(tvmdeploy.InputError, match="broadcast"):
        net.resize(a=2, b=3)
        net.execute(package, 1)


def test_counts_from_the_data():
    net = OpenNet()
    x = net.input(6)
    masks = [net.input(6, dtype="bool", make=lambda _, n, k=k: np.arange(6) < n[k]) for k in "ab"]
    first, second = (net.op("Compress", x, mask) for mask in masks)
    outputs = net.op("Add", first, second), net.op("Mul", x, net.op("Slice", x, [0], [1]))
    net.check(*outputs, sizes={"a": [1, 4, 0, 1, 0, 3], "b": [5, 1, 1, 0, 0, 3]})
