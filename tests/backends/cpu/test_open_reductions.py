"""Reductions, scans and normalisations whose sizes only a run knows."""

import numpy as np
import pytest

from tests.open_sizes import OpenNet

SIDES = {"n": [1, 3, 17, 8, 2, 600, 70], "m": [1, 7, 32, 45, 8300, 9, 300]}
WITH_EMPTY = {
    "sizes": {"n": [*SIDES["n"], 0, 4], "m": [*SIDES["m"], 4, 0]},
    "dims": {"n": "0..", "m": "0.."},
}


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("ReduceMean", "float32"),
        ("ReduceMax", "float32"),
        pytest.param("ReduceMin", "int32", marks=pytest.mark.slow),
    ],
)
def test_reductions(op, dtype):
    net = OpenNet()
    x = net.op("Sub", net.input("n", 2, "m", dtype=dtype), np.array(3, dtype))
    net.check(*(net.op(op, x, axes) for axes in ([0], [2], [0, 2])), **WITH_EMPTY)


def test_threads_split_the_terms_however_few_there_are():
    net = OpenNet()
    total = net.op("ReduceSum", net.input(1, "length", 600), [1])
    net.check(total, sizes={"length": [0, 1, 9, 4099]}, dims={"length": "0..5000"})
    (step,) = (node for node in net.manifest["nodes"] if node["op"] != "null")
    assert step["attrs"]["num_outputs"] == "2"  # the pieces' totals are scratch


def test_scans():
    net = OpenNet()
    x = net.input("n", "m")
    net.check(*(net.op("CumSum", x, np.array(axis)) for axis in (0, 1)), **WITH_EMPTY)


def test_softmax():
    net = OpenNet()
    rows, short = net.input("n", "m"), net.input("n", 10)
    results = [net.op("Softmax", rows), net.op("LogSoftmax", rows), net.op("Softmax", short)]
    assert net.check(*results, sizes=SIDES) == ["softmax"] * 3


def test_layer_norm():
    net = OpenNet()
    rows = net.op("LayerNormalization", net.input("n", "m"), net.input("m"))
    tokens = net.op("LayerNormalization", net.input("n", 36), net.random(36))
    assert net.check(rows, tokens, sizes=SIDES, tolerance=1e-4) == ["layer_norm"] * 2


def test_moments_weigh_uneven_pieces():
    def rising(shape, _):
        return net.random(*shape) + np.linspace(0, 9, shape[1])[:, None]

    net = OpenNet()
    x = net.op("Transpose", net.input("n", "m", 36, make=rising), perm=(0, 2, 1))
    y = net.op("InstanceNormalization", x, net.random(36), net.random(36))
    sizes = {"n": [1, 3], "m": [2, 7, 256, 257, 1031]}
    assert "moments" in net.check(y, sizes=sizes, tolerance=1e-4)
