"""What the compiler removes, merges and shares. Each result is also checked for its values."""

import tarfile

import numpy as np
import pytest
import tvm

import tvmdeploy
from tests.reference import Net


def batch_norm(net, x, channels):
    scale, bias, mean = (net.random(channels) for _ in range(3))
    return net.op("BatchNormalization", x, scale, bias, mean, net.random(channels) ** 2 + 1)


def channels_last_input(net, side, channels):
    return net.op("Transpose", net.input(1, side, side, channels), perm=[0, 3, 1, 2])


def channels_last_output(net, x):
    return net.op("Transpose", x, perm=[0, 2, 3, 1])


def tensors(net, key):
    return net.manifest["attrs"][key][1]


def test_bias_batch_norm_residual_and_activation_are_one_kernel():
    net = Net()
    x = channels_last_input(net, 9, 20)
    y = batch_norm(net, net.op("Conv", x, net.random(20, 20, 1, 1), net.random(20)), 20)
    y = net.op("Clip", net.op("Add", y, x), 0.0, 6.0)
    assert net.check(channels_last_output(net, y)) == ["conv"]
    assert net.kernels[0]["sources"] == ["Conv1", "BatchNormalization2", "Add3", "Clip4"]
    # The input, the packed weights and one bias are all that is stored.
    assert len(net.manifest["arg_nodes"]) == 3


def test_a_scale_is_not_folded_into_weights_whose_result_is_also_used_unscaled():
    net = Net()
    product = net.op("MatMul", net.input(5, 8), net.random(8, 8))
    biased = net.op("Add", product, net.random(8))
    net.check(net.op("Mul", biased, net.random(8)), product)
    net.check(net.op("Mul", biased, net.random(8)), biased)


def test_shape_arithmetic_folds_and_reshapes_are_free():
    net = Net()
    x = net.input(2, 3, 8)
    rows = net.op("Unsqueeze", net.op("Gather", net.op("Shape", x), np.int64(1)), [0])
    shape = net.op("Concat", net.op("Mul", rows, [2]), [-1], axis=0)
    y = net.op("MatMul", net.op("Reshape", x, shape), net.op("Exp", net.random(8, 5)))
    assert net.check(net.op("Flatten", net.op("Unsqueeze", net.op("Relu", y), [0]))) == ["gemm"]


def test_producers_write_straight_into_padded_and_joined_tensors():
    net = Net()
    x = channels_last_input(net, 10, 16)
    parts = [net.op("Relu", net.op("Conv", x, net.random(n, 16, 1, 1))) for n in (7, 25)]
    y = net.op("Conv", net.op("Concat", *parts, axis=1), net.random(16, 32, 1, 1))
    y = net.op("Pad", y, [0, 0, 0, 0, 0, 0, 1, 1])
    y = net.op("Conv", y, net.random(9, 16, 3, 3), strides=[2, 2])
    assert net.check(channels_last_output(net, y)) == ["conv", "conv", "conv", "border", "conv"]


def test_spelled_out_layer_norm_and_gelu():
    net = Net(opset=11)
    x = net.input(7, 40)
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, 2.0), axes=[-1])
    y = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-5)))
    y = net.op("MatMul", net.op("Mul", y, net.random(40)), net.random(40, 50))
    gate = net.op("Add", net.op("Erf", net.op("Div", y, 2**0.5)), 1.0)
    assert net.check(net.op("Mul", net.op("Mul", y, gate), 0.5)) == ["layer_norm", "gemm"]


def test_a_division_before_rounding_stays_exact():
    net = Net()
    multiples = net.feed(np.arange(200, dtype=np.float32) * 41)
    net.check(net.op("Floor", net.op("Div", multiples, 41.0)), tolerance=0)


def test_a_deep_chain_reuses_its_code_weights_and_memory():
    net = Net()
    x, weight = net.input(32, 64), net.random(64, 64) / 8
    for _ in range(12):
        x = net.op("Tanh", net.op("MatMul", x, weight))
    assert net.check(x) == ["gemm"] * 12
    functions = {node["attrs"]["func_name"] for node in net.manifest["nodes"] if "attrs" in node}
    assert len(functions) == 1
    assert len(net.manifest["arg_nodes"]) == 2
    assert set(tensors(net, "storage_offset")) == {0, 32 * 64 * 4}


def test_a_residual_is_overwritten_only_by_its_last_reader():
    net = Net()
    first = net.op("MatMul", net.input(40, 30), net.random(30, 30))
    second = net.op("Add", net.op("MatMul", net.op("Softmax", first), net.random(30, 30)), first)
    third = net.op("Add", net.op("MatMul", net.op("Softmax", second), net.random(30, 30)), second)
    net.check(net.op("MatMul", net.op("Transpose", third), first))


@pytest.mark.parametrize("kind", ["input", "constant", "twice", "empty", "scalar"])
def test_unusual_outputs(kind):
    net = Net()
    x = net.input(3, 4)
    y = net.op("Relu", x)
    other = {
        "input": lambda: x,
        "constant": lambda: net.op("Neg", net.random(2)),
        "twice": lambda: net.op("Identity", y),
        "empty": lambda: net.op("Slice", y, [2], [2]),
        "scalar": lambda: net.op("ReduceSum", y, keepdims=0),
    }[kind]()
    net.check(y, other)


def test_tvm_reads_the_weights_and_builds_are_reproducible(tmp_path, real_llvm):
    net = Net()
    model = net.save(tmp_path, net.op("Conv", net.input(1, 4, 9, 9), net.random(8, 4, 3, 3)))
    first, second = (tvmdeploy.compile(model, tmp_path / name).path for name in ("a.tar", "b.tar"))
    assert first.read_bytes() == second.read_bytes()
    with tarfile.open(first) as archive:
        weights = tvm.runtime.load_param_dict(archive.extractfile("mod.params").read())
    assert weights["p0"].shape == (8 * 4 * 3 * 3,)
