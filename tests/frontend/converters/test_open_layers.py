"""Products, reductions, recurrent layers and transforms on open sizes, against ONNX Runtime."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from tests.open_sizes import OpenNet
from tests.reference import assert_close
from tvmdeploy.backends.cpu.integer_lstm import CpuIntegerLstm, LstmConfig
from tvmdeploy.backends.cpu.machine import Machine

slow = pytest.mark.slow
TOKENS = {"n": [1, 3, 2], "t": [5, 1, 37]}


@slow
def test_products():
    net = OpenNet()
    x, square = net.input("n", "t", 6), net.input("t", "t")
    net.check(
        net.op("Gemm", square, net.input(4, "t"), net.random(4), transB=1, alpha=0.5),
        net.op("MatMul", net.input("t"), x),
        net.op("Einsum", x, x, equation="bik,bjk->bij"),
        net.op("Einsum", square, x, equation="ii,bik->bk"),
        sizes=TOKENS,
    )


@slow
def test_reductions_over_an_axis_that_may_be_empty():
    net = OpenNet()
    x = net.input(3, "t")
    kinds = ["Sum", "Mean", "Max", "Prod", "L2", "LogSumExp"]
    net.check(
        *(net.op(f"Reduce{kind}", x, [1]) for kind in kinds),
        net.op("CumSum", x, np.int64(1), reverse=1, exclusive=1),
        net.op("Softmax", x),
        sizes={"t": [0, 1, 19]},
        dims={"t": "0..32"},
    )


@slow
def test_norms_take_open_channels_from_their_scales():
    net = OpenNet()
    x, (scale, bias) = net.input("n", "c", "t"), net.random(2, 6)
    net.check(
        net.op("InstanceNormalization", x, scale, bias),
        net.op("GroupNormalization", x, scale, bias, num_groups=2),
        net.op("BatchNormalization", x, scale, bias, bias, abs(scale)),
        net.op("LayerNormalization", net.op("Transpose", x, perm=[0, 2, 1]), scale, bias),
        net.op("ArgMax", x, axis=2, select_last_index=1),
        net.op("Hardmax", x),
        sizes={"n": [1, 3], "t": [5, 37], "c": [6]},
    )


@slow
def test_quantized_operators():
    net = OpenNet()
    x = net.input("n", 4, "t")
    levels, _, zero = net.op("DynamicQuantizeLinear", x, outputs=3)
    weight = net.rng.integers(-63, 64, (5, 4, 3)).astype("int8")
    steps = (np.float32([0.1, 0.2, 0.3, 0.4]), np.uint8([100, 110, 120, 130]))
    net.check(
        net.op("ConvInteger", levels, weight, zero, strides=[2], auto_pad="SAME_UPPER"),
        net.op("MatMulInteger", net.op("Transpose", levels, perm=[0, 2, 1]), weight[0], zero),
        net.op("DequantizeLinear", net.op("QuantizeLinear", x, *steps), *steps),
        sizes={"n": [1, 3], "t": [5, 2, 36]},
    )


def lengths_of(net):
    def make(shape, sizes):
        return net.rng.integers(0, sizes["t"] + 1, shape)

    return net.input("n", dtype="int32", make=make)


@slow
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers(op, gates):
    net = OpenNet()
    weights = [net.random(2, 5 * gates, n) / 2 for n in (3, 5)] + [net.random(2, 10 * gates)]
    layer = functools.partial(
        net.op, op, net.input("t", "n", 3), *weights, hidden_size=5, direction="bidirectional"
    )
    full = layer(lengths_of(net), net.input(2, "n", 5), outputs=2)
    net.check(layer(), *full, sizes={"n": [1, 9, 2], "t": [5, 1, 37]})


def quantized_lstm(net, dtype, per_column, hidden, direction):
    count = 1 + (direction == "bidirectional")
    middle, columns = 128 * (dtype == "uint8"), (count, 4 * hidden)
    # With larger weights, ONNX Runtime's sums saturate on some CPUs.
    weights = [middle + net.rng.integers(-63, 64, (count, n, 4 * hidden)) for n in (7, hidden)]
    shape = columns if per_column else (count,)
    zero = np.full(shape, middle and middle - 9, dtype)
    scales = net.rng.uniform(0.002, 0.006, (2, *shape)).astype("float32")
    return net.op(
        "DynamicQuantizeLSTM",
        net.input("t", "n", 7),
        *(each.astype(dtype) for each in weights),
        net.random(count, 8 * hidden) / 4,
        lengths_of(net) if direction != "forward" else "",
        *(net.input(count, "n", hidden) for _ in range(2)),
        net.random(count, 3 * hidden) / 4 if per_column else "",
        *(scales[0], zero, scales[1], zero),
        outputs=3,
        domain="com.microsoft",
        hidden_size=hidden,
        direction=direction,
    )


@pytest.mark.parametrize(
    "form",
    [
        ("int8", True, 21, "bidirectional"),
        pytest.param(("uint8", False, 32, "reverse"), marks=slow),
        pytest.param(("int8", False, 3, "forward"), marks=slow),
    ],
)
def test_quantized_lstm(form):
    net = OpenNet()
    templates = net.check(*quantized_lstm(net, *form), sizes={"n": [1, 7, 2], "t": [6, 4, 9]})
    assert {"int_gemm", "int_lstm"} <= set(templates)


@slow
@pytest.mark.parametrize(
    ("arch", "features", "splits_steps"),
    [
        ("x86_64", {"avx512f", "avx512vnni"}, True),
        ("x86_64", set(), False),
        ("aarch64", {"dotprod"}, False),
        ("armv7", set(), True),
    ],
)
def test_quantized_lstm_with_each_dot_product(arch, features, splits_steps, monkeypatch):
    machine = replace(Machine.of(arch, frozenset(features)), is_emulated=True)
    config = LstmConfig(machine.integer_lanes, splits_steps)
    monkeypatch.setattr(Machine, "of", lambda *_, **__: machine)
    monkeypatch.setattr(CpuIntegerLstm, "default_config", lambda *_: config)
    net = OpenNet()
    results = quantized_lstm(net, "uint8", False, 21, "bidirectional")
    net.check(*results, sizes={"n": [1, 7], "t": [6, 4]})


@slow
def test_short_time_transforms():
    net = OpenNet()
    x = net.input("n", "t", 1)
    net.check(
        net.op("STFT", x, np.int64(5), net.random(20)),
        net.op("STFT", x, np.int64(1), net.random(18), onesided=0),
        sizes={"n": [1, 2], "t": [20, 24, 131]},
    )


@slow
def test_each_bin_of_a_constant_signal_has_a_phase():
    net = OpenNet()
    x = net.feed(net.random(5000, 1, 1).repeat(20, 1))
    (bins,) = net.run(net.op("STFT", x, np.int64(5), np.hanning(21)[:20].astype("float32")))
    assert bins.any(-1).all()


@slow
def test_transforms_of_open_length():
    """Against numpy, since ONNX Runtime is less exact at odd lengths."""
    net = OpenNet(20)
    real, complex_ = net.input("n", "t", 1), net.input("n", "t", 2)
    names = [
        net.op("DFT", real, onesided=1),
        net.op("DFT", complex_, inverse=1),
        net.op("DFT", real, np.int64(16)),
    ]
    with net.compiled(*names) as package:
        for length in (1, 16, 97, 7, 3001):
            net.resize(n=1 + length % 2, t=length)
            results, x = net.execute(package, 2), net.feeds[real][..., 0]
            inverse = np.fft.ifft(net.feeds[complex_] @ [1, 1j])
            for name, y in zip(names, [np.fft.rfft(x), inverse, np.fft.fft(x, 16)], strict=True):
                assert_close(results[name], np.stack([y.real, y.imag], -1).astype("float32"))


@slow
def test_fused_attention():
    net = OpenNet()
    op = functools.partial(net.op, domain="com.microsoft", num_heads=2)
    x = net.input("n", "t", 8)
    inputs = (x, net.random(8, 24) / 3, net.random(24))
    padding = net.input("n", "t", dtype="int32", make=lambda s, _: np.tri(*s, 2))
    ends = net.input("n", dtype="int32", make=lambda s, at: net.rng.integers(0, at["t"], s) + 1)
    past, cached = net.input(2, "n", 2, "p", 4), net.input("n", 2, "p", 4)
    net.check(
        *(op("Attention", *inputs, mask) for mask in (padding, ends)),
        *op("Attention", *inputs, "", past, unidirectional=1, outputs=2),
        *op("MultiHeadAttention", x, x, x, *[""] * 3, cached, cached, unidirectional=1, outputs=3),
        sizes={**TOKENS, "p": [3, 9, 1]},
    )


def test_embeddings_with_their_norm():
    net = OpenNet()
    op = functools.partial(net.op, domain="com.microsoft")
    ids, segments = (
        net.input("n", "t", dtype="int32", make=lambda s, _, n=n: net.rng.integers(0, n, s))
        for n in (11, 2)
    )
    mask = net.input("n", "t", dtype="int32", make=lambda s, _: np.tri(*s, 2))
    tables = [net.random(rows, 8) for rows in (11, 40, 2)]
    results = op(
        "EmbedLayerNormalization", ids, segments, *tables, *net.random(2, 8), mask, outputs=3
    )
    skipped = op("SkipLayerNormalization", results[0], results[2], *net.random(2, 8))
    net.check(*results, skipped, sizes=TOKENS)
