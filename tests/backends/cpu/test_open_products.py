"""Matrix products whose rows, depth or columns only a run knows."""

from unittest import mock

import numpy as np
import pytest

from tests.backends.cpu.test_direct import wherever_possible
from tests.backends.cpu.test_integer import X86
from tests.backends.cpu.test_strassen import any_strassen_config
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.quantized import Quantized

# Short last tiles, alone and after others, and several blocks.
ROWS = [1, 2, 4, 5, 7, 11, 64, 701]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("depth", "columns", "activation"),
    [(520, 301, "Relu"), pytest.param(19, 37, "Tanh", marks=slow)],
)
def test_constant_weights(depth, columns, activation):
    net = OpenNet()
    x = net.input("batch", "n", depth)
    y = net.op("MatMul", x, net.random(depth, columns) / np.float32(depth**0.5))
    y = net.op(activation, net.op("Add", y, net.input("batch", "n", columns)))
    assert net.check(y, sizes={"batch": [1, 1, 1, 1, 3], "n": ROWS}) == ["gemm"]


@pytest.mark.parametrize("is_transposed", [pytest.param(False, marks=slow), True])
def test_two_computed_matrices(is_transposed):
    net = OpenNet()
    right = net.input(2, "n", "k") if is_transposed else net.input(2, "k", "n")
    right = net.op("Transpose", right, perm=[0, 2, 1]) if is_transposed else right
    y = net.op("MatMul", net.input(2, "m", "k"), right)
    sizes = {"m": ROWS, "k": [1, 7, 16, 33, 130], "n": [1, 5, 8, 23, 24, 49, 131]}
    assert net.check(y, sizes=sizes) == ["gemm"]


@slow
def test_few_rows_read_a_computed_matrix_in_place():
    net = OpenNet()
    y = net.op("MatMul", net.input(1, "k"), net.input("k", "n"))
    net.check(y, sizes={"k": [1, 7, 33], "n": [1, 5, 8, 63, 64, 131]})


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in range(1, 4))])
def test_strassen(seed):
    net = OpenNet()
    y = net.op("MatMul", net.input(1, "tokens", 130), net.random(130, 160) / np.float32(12))
    with any_strassen_config(seed), mock.patch("tvmdeploy.compiler.lowering.products._SPREAD", 1):
        net.check(net.op("Add", y, net.input("tokens", 160)), sizes={"tokens": ROWS})


@slow
@pytest.mark.parametrize("columns", [1, 5])
def test_few_columns(columns):
    net = OpenNet()
    y = net.op("MatMul", net.input("n", 70), net.random(70, columns))
    with wherever_possible(0):
        net.check(y, sizes={"n": ROWS})


@pytest.mark.parametrize("target", [X86[0], *(pytest.param(t, marks=slow) for t in X86[1:])])
def test_integers(target):
    net, weights = OpenNet(), Quantized()
    rows = net.input("n", 77, dtype="uint8", make=lambda shape, _: weights.bytes("uint8", *shape))
    image = net.input(1, 5, "h", "n", dtype="uint8")
    outputs = [
        net.op("MatMulInteger", rows, weights.bytes("int8", 77, 131) // 2),
        net.op("ConvInteger", image, weights.bytes("uint8", 21, 5, 3, 3), pads=[1] * 4),
    ]
    templates = net.check(*outputs, sizes={"n": ROWS, "h": [1, 2, 5]}, target=target)
    assert {"int_gemm", "int_conv"} <= set(templates)


@slow
@pytest.mark.parametrize("seed", range(1, 12, 2))
def test_any_config(seed):
    net = OpenNet()
    x = net.input("m", 33)
    right = net.input(33, "n")
    outputs = [
        net.op("MatMul", x, net.random(33, 96)),
        net.op("MatMul", x, right),
        net.op("MatMul", x, net.input(33, 45)),
        net.op("MatMul", net.input(3, 33), right),
        net.op("MatMul", net.input(3, 33), net.op("Transpose", x)),
        net.op("MatMul", net.op("Transpose", x), x),
    ]
    with any_config(seed):
        net.check(*outputs, sizes={"m": ROWS, "n": [1, 5, 8, 23, 24, 49, 131]})


@slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights(dtype):
    net = OpenNet()
    y = net.op("MatMul", net.input("m", 300), net.random(300, 45))
    net.check(y, sizes={"m": ROWS}, tolerance=1e-2, weight_dtype=dtype)


def test_a_depth_that_turns_out_empty():
    net = OpenNet()
    x = net.input(5, "k")
    kept = net.op(
        "Compress", x, net.input("k", dtype="bool", make=lambda s, _: np.arange(*s) > 1), axis=1
    )
    net.check(net.op("MatMul", kept, net.op("Transpose", kept)), sizes={"k": [1, 3, 20]})
