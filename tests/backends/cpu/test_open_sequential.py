"""Recurrent layers, rankings and selections whose sizes only a run knows."""

import numpy as np
import pytest

from tests.open_sizes import OpenNet


@pytest.mark.parametrize(
    ("op", "gates"),
    [
        ("LSTM", 4),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("GRU", 3), ("RNN", 1))),
    ],
)
def test_recurrent(op, gates):
    net, hidden = OpenNet(), 20
    weights = [net.random(2, gates * hidden, n) / 4 for n in (5, hidden)]
    lengths = net.input("n", dtype="int32", make=lambda s, at: net.rng.integers(1, at["t"] + 1, s))
    options = {"hidden_size": hidden, "direction": "bidirectional"}
    results = net.op(op, net.input("t", "n", 5), *weights, "", lengths, outputs=2, **options)
    assert "recurrent" in net.check(*results, sizes={"t": [1, 2, 9], "n": [1, 2, 3, 7, 8, 23]})


def test_top_k():
    net = OpenNet()
    k = net.input(1, dtype="int64", make=lambda _, at: [at["k"]])
    results = net.op("TopK", net.input("n", "m", dtype="int32"), k, outputs=2)
    net.check(*results, sizes={"n": [1, 3], "m": [1, 5, 5, 300, 4000], "k": [1, 0, 5, 17, 4000]})


@pytest.mark.slow
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_skips_no_better_number(largest):
    net = OpenNet()
    results = net.op("TopK", net.input(2, "m"), [3], largest=largest, outputs=2)
    net.check(*results, sizes={"m": [3, 18, 19, 35, 5000]})


@pytest.mark.slow
def test_threads_share_the_steps_of_a_large_layer():
    net, hidden = OpenNet(), 300
    weights = [net.random(1, 4 * hidden, n) / 16 for n in (5, hidden)]
    results = net.op("LSTM", net.input("t", "n", 5), *weights, outputs=3, hidden_size=hidden)
    net.check(*results, sizes={"t": [1, 4], "n": [1, 2, 7]})


def test_compaction():
    net = OpenNet()
    found = net.op("NonZero", net.op("Relu", net.input("n", 3)))
    net.check(found, sizes={"n": [0, 1, 7, 500]}, dims={"n": "0.."})


def test_suppression():
    net = OpenNet()
    limits = [np.array([50]), np.float32([0.4]), np.float32([0.1])]
    kept = net.op("NonMaxSuppression", net.input("n", "m", 4), net.input("n", 3, "m"), *limits)
    net.check(kept, sizes={"n": [1, 2], "m": [0, 1, 9, 700]}, dims={"m": "0.."})
