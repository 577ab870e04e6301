"""Fused attention: when it is used, and that it gives what the separate operators give."""

import contextlib
import random

import numpy as np
import onnx
import pytest

from tests.backends.drawing import any_config
from tests.backends.opencl.test_templates import SimulatedNet, random_configs
from tests.reference import Net, assert_close, runnable_targets

LOWEST = np.finfo(np.float32).min


def heads(net, shape, order=(0, 2, 1, 3)):
    """An input of [batch, position, head, feature], with its heads moved out as models do."""
    return net.op("Transpose", net.input(*shape), perm=order)


def attend(net, q, k, v, score=lambda x: x, weigh=lambda x: x):
    return net.op("MatMul", weigh(net.op("Softmax", score(net.op("MatMul", q, k)))), v)


def zero_nan(net):
    return lambda x: net.op("Where", net.op("IsNaN", x), 0.0, x)


def random_attention(net, pick):
    batch, count = pick.choice([1, 2]), pick.choice([1, 3])
    rows, keys = pick.choice([1, 2, 5, 13, 49]), pick.choice([2, 7, 16, 49, 130, 197])
    depth, width = pick.choice([1, 3, 16, 24, 40]), pick.choice([1, 5, 16, 24, 32, 72])
    shared = pick.choice([count, count, 1])
    q = heads(net, (batch, rows, count, depth))
    k = heads(net, (batch, keys, shared, depth), (0, 2, 3, 1))
    v = heads(net, (batch, keys, shared, width))
    if pick.random() < 0.3:  # channels first
        q = heads(net, (batch, count, depth, rows), (0, 1, 3, 2))
        k = net.input(batch, shared, depth, keys)
        v = heads(net, (batch, shared, width, keys), (0, 1, 3, 2))
    visible = net.rng.random((rows, keys)) < 0.7
    visible[:, -1] = True
    score = pick.choice(
        [
            lambda x: x,
            lambda x: net.op("Add", net.op("Div", x, 3.0), net.input(batch, 1, 1, keys)),
            lambda x: net.op("Add", x, net.random(count, rows, keys)),
            lambda x: net.op("Where", net.feed(visible), x, -np.inf),
            lambda x: net.op("Mul", net.op("Tanh", net.op("Div", x, 5.0)), 5.0),
        ]
    )
    gates = [zero_nan(net), lambda x: x]
    if shared == count:
        gates.append(lambda x: net.op("Mul", x, net.input(count, 1, 1)))
        gates.append(lambda x: net.op("Where", net.feed(visible[:, :1]), x, 0.0))
    result = attend(net, q, k, v, score, pick.choice(gates))
    if pick.random() < 0.5:
        return net.op("Relu", net.op("Add", result, net.input(batch, count, rows, width)))
    return net.op("Transpose", result, perm=(0, 2, 1, 3))


def check_random(net, seed, target, count, configs):
    pick = random.Random(seed)
    outputs = [random_attention(net, pick) for _ in range(count)]
    with configs:
        templates = net.check(*outputs, target=target)
    assert templates.count("attention") == count


def seeds(quick, total):
    return [pytest.param(n, marks=[] if n < quick else pytest.mark.slow) for n in range(total)]


@pytest.mark.parametrize("seed", seeds(3, 36))
def test_awkward_shapes(seed):
    targets = runnable_targets()
    check_random(Net(seed=seed), seed, targets[seed % len(targets)], 5, any_config(seed))


@pytest.mark.parametrize("seed", seeds(2, 24))
def test_awkward_shapes_under_oclgrind(seed):
    family = ["mali", "generic", "cpu", "cpu", "adreno", "mali -max_num_threads=2"][seed % 6]
    configs = random_configs(seed) if seed % 2 else contextlib.nullcontext()
    check_random(SimulatedNet(seed=seed), seed, f"opencl -device={family}, llvm", 2, configs)


def special_values(net, keys):
    """With and without PyTorch's guard against NaN."""
    rows = 9
    mask = np.zeros((rows, keys), np.float32)
    mask[0], mask[1], mask[2, :-1], mask[3, 1:] = -np.inf, LOWEST, -np.inf, -np.inf
    mask[4, 0], mask[5, -1], mask[6, 3] = np.nan, np.nan, np.inf
    mask[7] = np.linspace(-300, 300, keys)
    values = net.random(2, keys, 20)
    values[1, 2, 3], values[1, -2, 17] = np.nan, np.nan
    mask, values = net.feed(mask), net.feed(values)
    return [
        attend(net, q, k, values, lambda x: net.op("Add", x, mask), weigh)
        for weigh in (zero_nan(net), lambda x: x)
        for q, k in [(net.input(2, rows, 8), net.input(2, 8, keys))]
    ]


@pytest.mark.parametrize(
    ("keys", "target"),
    [
        (21, None),
        (2100, None),
        pytest.param(43, "opencl -device=mali, llvm", marks=pytest.mark.slow),
        pytest.param(2100, "opencl -device=cpu, llvm", marks=pytest.mark.slow),
    ],
)
def test_masked_rows_and_special_values(keys, target):
    net = Net()
    outputs = special_values(net, keys)
    guarded, plain = net.run(*outputs, target=target)
    assert [kernel["template"] for kernel in net.kernels] == ["attention"] * 2
    assert not guarded[0, [0, 4, 5, 6]].any()
    assert np.isnan(plain[0, [0, 4, 5, 6]]).all()
    for got, wanted in zip((guarded, plain), net.expected(*outputs), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("rows", [3, 5, 7, 13])
def test_one_key_on_a_driver_for_a_cpu(rows):
    """Unpadded, the array of scores is so short that PoCL's LLVM loses its first element."""
    net = Net(seed=rows)
    q, k, v = net.input(2, 1, rows, 16), net.input(2, 1, 16, 1), net.input(2, 1, 1, 16)
    result = attend(net, q, k, v, lambda x: net.op("Div", x, 4.0))
    assert net.check(result, target="opencl -device=cpu, llvm") == ["attention"]


def test_memory_does_not_hold_the_scores():
    net, length = Net(), 1500
    q, v = net.input(1, length, 8), net.input(1, length, 8)
    assert net.check(attend(net, q, net.input(1, 8, length), v)) == ["attention"]
    (plan,) = net.manifest["metadata"]["plans"]
    assert plan["workspace_bytes"] < 200_000
    assert plan["kernels"][0]["flops"] == 4 * length * length * 8


def test_windows_with_a_reshaped_mask_need_no_copies():
    net = Net()
    q, k, v = (heads(net, (8, 9, 3, 16), o) for o in [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])

    def score(x):
        x = net.op("Reshape", net.op("Add", x, net.random(3, 9, 9)), [2, 4, 3, 9, 9])
        return net.op("Reshape", net.op("Add", x, net.random(4, 1, 9, 9)), [8, 3, 9, 9])

    result = net.op("Transpose", attend(net, q, k, v, score), perm=(0, 2, 1, 3))
    result = net.op("MatMul", net.op("Reshape", result, [8, 9, 48]), net.random(48, 8))
    assert net.check(result) == ["attention", "gemm"]


@pytest.mark.parametrize("opset", [23, 24])
def test_the_attention_operator(opset):
    net = Net(opset)
    q, k, v = net.input(2, 5, 64), net.input(2, 5, 32), net.input(2, 5, 32)
    mask = net.feed(np.tri(5, k=-1, dtype=bool))
    result = net.op("Attention", q, k, v, mask, q_num_heads=4, kv_num_heads=2, softcap=9.0)
    # Only the mask is prepared: nothing is scaled, or repeated for each head.
    assert net.check(result) == ["elementwise", "reduce", "attention"]


def test_scales_that_cannot_wait_stay_before_the_product():
    net = Net()
    shown = net.op("Mul", net.input(3, 5, 4), 0.3)
    tiny, huge = net.op("Mul", net.feed(net.random(5, 4) * 1e30), 1e-30), net.random(4, 5) * 1e30
    outputs = [
        shown,
        attend(net, shown, net.op("Div", 2.0, net.input(3, 4, 5)), net.input(3, 5, 4)),
        attend(net, tiny, net.op("Div", net.feed(huge), 1e30), net.op("Mul", net.input(5, 4), 3.0)),
        attend(net, net.op("Div", net.input(5, 4), 3.0), net.input(4, 5), net.input(5, 4)),
    ]
    assert sorted(net.check(*outputs)) == ["attention"] * 3 + ["elementwise"] * 5


def test_microsofts_operator():
    class MicrosoftNet(Net):
        def model(self, *outputs):
            model = super().model(*outputs)
            model.graph.node[0].domain = "com.microsoft"
            model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
            return model

    net = MicrosoftNet()
    weights, lengths = net.random(16, 48) / 4, net.feed(np.array([4, 7], np.int32))
    x = net.input(2, 7, 16)
    result = net.op("Attention", x, weights, net.random(48), lengths, num_heads=2, unidirectional=1)
    assert "attention" in net.check(result)


def test_other_patterns_stay_apart():
    net = Net()

    def scores():
        return net.op("MatMul", net.input(2, 6, 4), net.input(2, 4, 6))

    def mixed(weights):
        return net.op("MatMul", weights, net.input(2, 6, 3))

    shown, reused = net.op("Softmax", scores()), scores()
    results = [
        *(shown, mixed(shown)),
        *(net.op("Neg", reused), mixed(net.op("Softmax", reused))),
        mixed(net.op("Softmax", scores(), axis=1)),
        mixed(net.op("LogSoftmax", scores())),
        mixed(net.op("Mul", *[net.op("Softmax", scores())] * 2)),
        mixed(net.op("Transpose", net.op("Softmax", scores()), perm=(0, 2, 1))),
        mixed(net.op("Mul", net.op("Softmax", scores()), net.input(6))),
        mixed(net.op("Add", net.op("Softmax", scores()), 1.0)),
        mixed(
            net.op("Where", net.feed(np.eye(6, 1, dtype=bool)), 1.0, net.op("Softmax", scores()))
        ),
        mixed(net.op("Softmax", net.op("Transpose", scores(), perm=(0, 2, 1)))),
        net.op("MatMul", net.input(2, 3, 6), net.op("Softmax", scores())),
        net.op("MatMul", net.op("Softmax", scores()), net.input(2, 6, 600)),
    ]
    assert "attention" not in net.check(*results)


def test_it_is_part_of_the_fuse_pass():
    net = Net()
    result = attend(net, net.input(4, 4), net.input(4, 4), net.input(4, 4))
    assert net.check(result, opt_level=0) == ["gemm", "softmax", "gemm"]


def test_each_weight_is_as_accurate_as_its_score():
    """The values pick out the weights, down to the smallest normal numbers."""
    net, scores = Net(), -np.random.default_rng(0).uniform(0, 85, (1, 40, 64)).astype(np.float32)
    scores[..., 0] = 0
    ones = np.eye(64, dtype=np.float32)[None]
    (got,) = net.run(attend(net, net.feed(scores), net.feed(ones), net.feed(ones)))
    assert [kernel["template"] for kernel in net.kernels] == ["attention"]
    wanted = np.exp(scores.astype(float))
    error = np.abs(got * wanted.sum(-1, keepdims=True) / wanted - 1)
    assert (error < 6e-7 - scores * 2.0**-23).all()
