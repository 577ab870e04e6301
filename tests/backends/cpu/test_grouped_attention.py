"""Attention in a model with state is one step however it is spelled, and right for any mask."""

import random
from unittest import mock

import numpy as np
import pytest

from tests.backends.cpu.test_attention import LOWEST, attend, heads, seeds, zero_nan
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.reference import runnable_targets
from tvmdeploy.compiler import pipeline
from tvmdeploy.compiler.passes.attention import attend_in_place

SIZES = {"q": [1, 1, 1, 2, 5, 17, 70, 9, 300], "k": [1, 67, 700, 2, 133, 17, 401, 3, 330]}


def as_if_with_state():
    """A plain graph can be given any mask and any cache, so the pass runs on one."""
    forced = pipeline.Pass("attention", lambda module, _: attend_in_place(module.graph))
    passes = tuple(forced if each.name == forced.name else each for each in pipeline.PASSES)
    return mock.patch.object(pipeline, "PASSES", passes)


@pytest.fixture(autouse=True)
def _with_state():
    with as_if_with_state():
        yield


def cache(net, keys, shared, group, size, dtype="float32"):
    """[1, head, key, feature], with each head repeated as transformers does it."""
    x = net.op("Cast", net.input(1, shared, keys, size, dtype=dtype), to=1)
    x = net.op("Expand", net.op("Unsqueeze", x, [2]), [1, 1, group, 1, 1])
    return net.op("Reshape", x, [1, shared * group, -1, size])


def transposed(net, x):
    return net.op("Transpose", x, perm=(0, 1, 3, 2))


def band(shape, window):
    """A causal mask whose last row sees the last key. With more rows than keys, some see none."""
    rows, keys = shape[-2:]
    behind = np.arange(keys - rows, keys)[:, None] - np.arange(keys)
    return np.broadcast_to((behind >= 0) & (behind < window), shape)


def random_scoring(net, kind, count, rows, keys):
    op = net.op

    def visible(make):
        return net.input(rows, keys, dtype="bool", make=lambda shape, _: make(shape))

    def bias(make, *shape):
        return net.input(*shape, make=lambda shape, _: make(shape))

    def holes(shape):
        return band(shape, 150) & (net.rng.random(shape) < 0.7)

    def by_head(shape):
        hidden = ~band(shape, 10**4) | (net.rng.random((*shape[:-1], 1)) < 0.1)
        return np.where(hidden, LOWEST, net.random(*shape))

    def capped(x):
        return op("Mul", op("Tanh", op("Div", x, 5.0)), 5.0)

    def both(x):
        x = op("Where", visible(lambda shape: ~band(shape, 10**4)), LOWEST, x)
        padding = bias(lambda shape: np.where(np.arange(shape[-1]) < 2, LOWEST, 0), keys)
        return op("Max", op("Add", padding, x), LOWEST)

    return [
        lambda x: op("Where", visible(lambda shape: band(shape, 10**4)), x, -np.inf),
        lambda x: op(
            "Add", capped(x), bias(lambda s: np.where(band(s, 37), 0, LOWEST), rows, keys)
        ),
        lambda x: op("Where", visible(holes), x, -np.inf),
        lambda x: op("Add", x, bias(by_head, count, rows, keys)),
        lambda x: op("Div", op("Add", x, bias(lambda s: -9.0 * ~band(s, 5), rows, keys)), 3.0),
        both,
        lambda x: op("Add", x, net.input(count, rows, 1)),
        lambda x: x,
    ][kind]


def random_attention(net, seed, rows="q", keys="k"):
    pick = random.Random(seed)
    shared, group = pick.choice([1, 2, 3]), pick.choice([1, 2, 3, 4, 7])
    depth, width = pick.choice([3, 16, 40, 64]), pick.choice([5, 16, 64, 72])
    dtype = pick.choice(["float16", "float32"])
    q = net.op("Mul", heads(net, (1, rows, shared * group, depth)), 0.5)
    k = net.op("Mul", transposed(net, cache(net, keys, shared, group, depth, dtype)), 0.7)
    v = cache(net, keys, shared, group, width, dtype)
    score = random_scoring(net, seed % 8, shared * group, rows, keys)
    result = attend(net, q, k, v, score, pick.choice([zero_nan(net), lambda x: x]))
    return net.op("Transpose", result, perm=(0, 2, 1, 3))


@pytest.mark.parametrize("seed", seeds(3, 32))
def test_masks_groups_and_types(seed):
    net, pick, targets = OpenNet(seed=seed), random.Random(~seed), runnable_targets()
    rows, keys = pick.choice([("q", "k")] * 4 + [("q", 150), (1, "k"), (40, "k"), (29, 131)])
    result = random_attention(net, seed, rows, keys)
    with any_config(seed // 3):
        templates = net.check(result, sizes=SIZES, target=pick.choice(targets))
    assert "grouped_attention" in templates
    assert not {"gemm", "softmax", "attention"} & set(templates)


@pytest.mark.parametrize(
    "target", [None, pytest.param("llvm -mcpu=x86-64", marks=pytest.mark.slow)]
)
def test_no_other_step_touches_a_float16_cache(target):
    if target and len(runnable_targets()) == 1:
        pytest.skip("this is no x86 machine")
    net = OpenNet()
    k = net.op("Mul", transposed(net, cache(net, "k", 2, 3, 16, "float16")), 0.5)
    result = attend(net, heads(net, (1, "q", 6, 16)), k, cache(net, "k", 2, 3, 16, "float16"))
    result = net.op("Transpose", result, perm=(0, 2, 1, 3))
    assert net.check(result, sizes=SIZES, target=target) == ["grouped_attention"]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 30])
def test_a_constant_mask_over_a_batch(rows):
    net = OpenNet()
    q, v = heads(net, (2, rows, 3, 8)), net.input(2, 3, 50, 8)
    k, seen = transposed(net, net.input(2, 3, 50, 8)), band((2, 1, rows, 50), 7).copy()
    result = attend(net, q, k, v, lambda x: net.op("Where", seen, x, LOWEST))
    assert "grouped_attention" in net.check(result)


def test_hidden_keys_are_not_read():
    net = OpenNet()
    q, k, v = heads(net, (1, "q", 2, 8)), net.input(1, 2, "k", 8), net.input(1, 2, "k", 8)
    seen = net.input("q", "k", dtype="bool", make=lambda s, _: band((s[0], s[1] - 9), 20))
    result = attend(net, q, transposed(net, k), v, lambda x: net.op("Where", seen, x, -np.inf))
    with net.compiled(result) as package:
        for rows in (1, 50):
            net.resize(q=rows, k=200)
            net.feeds[seen] = np.pad(net.feeds[seen], [(0, 0), (0, 9)])
            (wanted,) = net.expected(result)
            net.feeds[v][:, :, ~net.feeds[seen].any(axis=0)] = np.nan
            np.testing.assert_allclose(net.execute(package, 2)[result], wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "score",
    [
        lambda net, x: net.op("Where", net.input("q", "k", dtype="bool"), x, -3.0),
        lambda net, x: net.op("Tanh", net.op("Add", x, net.input("k"))),
        lambda net, x: net.op("Mul", x, net.input("k")),
    ],
)
def test_other_scoring_is_left_to_fusion(score):
    net = OpenNet()
    k, v = (cache(net, "k", 2, 2, 8) for _ in "kv")
    result = attend(net, heads(net, (1, "q", 4, 8)), transposed(net, k), v, lambda x: score(net, x))
    assert "grouped_attention" not in net.check(result, sizes=SIZES)


@pytest.mark.parametrize(("second", "steps"), [(-1.0, 2), (1.0, 3)])
def test_a_rotary_embedding_is_one_step_after_its_tables(second, steps):
    net = OpenNet()
    op, x = net.op, net.input(1, 3, "q", 12)
    halves = [op("Slice", x, [start], [start + 6], [3]) for start in (0, 6)]
    turned = op("Concat", op("Mul", halves[1], second), halves[0], axis=3)
    result = op("Add", op("Mul", x, net.input("q", 12)), op("Mul", turned, net.input("q", 12)))
    assert len(net.check(result, sizes={"q": [1, 9]})) == steps
