"""Fused attention whose queries, keys and heads only a run counts."""

import random

import numpy as np
import pytest

from tests.backends.cpu.test_attention import attend, heads, seeds, zero_nan
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.reference import runnable_targets

SIZES = {"n": [1, 2], "q": [1, 2, 4, 7, 65, 3, 530, 13], "k": [1, 40, 7, 0, 65, 1100, 9, 2100]}


def test_a_masked_layer_is_one_step():
    net = OpenNet()
    q, v = heads(net, ("n", "q", 3, 16)), heads(net, ("n", "k", 3, 24))
    k = net.op("Mul", heads(net, ("n", "k", 3, 16), (0, 2, 3, 1)), 0.25)
    mask = net.input("n", 1, 1, "k")
    result = attend(net, q, k, v, lambda scores: net.op("Add", scores, mask))
    result = net.op("Transpose", result, perm=(0, 2, 1, 3))
    assert net.check(result, sizes=SIZES, dims={"k": "0.."}) == ["attention"]
    assert isinstance(net.kernels[0].get("workspace_bytes", 0), int)


@pytest.mark.parametrize("seed", seeds(0, 16))
def test_awkward_layouts(seed):
    net, pick, targets = OpenNet(seed=seed), random.Random(seed), runnable_targets()
    rows, keys = pick.choice([("q", "k"), ("q", "k"), ("q", 21), (5, "k")])
    depth, width, shared = pick.choice([3, 16, 40]), pick.choice([5, 16, 72]), pick.choice([1, 3])
    if seed % 2:
        q, v = heads(net, ("n", rows, 3, depth)), heads(net, ("n", keys, shared, width))
        k = heads(net, ("n", keys, shared, depth), (0, 2, 3, 1))
    else:  # channels first
        q, k = heads(net, ("n", 3, depth, rows), (0, 1, 3, 2)), net.input("n", shared, depth, keys)
        v = heads(net, ("n", shared, width, keys), (0, 1, 3, 2))
    visible = net.input(rows, keys, dtype="bool", make=lambda s, _: net.rng.random(s) < 0.7)
    result = attend(net, q, k, v, lambda x: net.op("Where", visible, x, -np.inf), zero_nan(net))
    dims = {"k": pick.choice(["0..", "0..2100"])} if keys == "k" else {}
    with any_config(seed):
        templates = net.check(result, sizes=SIZES, dims=dims, target=targets[seed % len(targets)])
    assert "attention" in templates
