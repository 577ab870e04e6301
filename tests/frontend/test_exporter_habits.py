"""ONNX as exporters really write it."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tvmdeploy
from tests.reference import Net, assert_close
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model


def saved(model, folder):
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def results(model, folder, feeds, **options):
    package = tvmdeploy.compile(saved(model, folder), folder / "net.tar", **options)
    return tvmdeploy.run(package, feeds).outputs


def check(model, folder, feeds, **options):
    got = results(model, folder, feeds, **options)
    names = [info.name for info in model.graph.output]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feeds)
    assert list(got) == list(dict.fromkeys(names))
    for name, wanted in zip(names, expected, strict=True):
        assert_close(got[name], wanted)


def declare(info, *dims):
    info.CopyFrom(helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, dims))


@pytest.mark.parametrize(
    "opset",
    [
        opset if opset in (7, 11, 13, 18) else pytest.param(opset, marks=pytest.mark.slow)
        for opset in range(7, onnx.defs.onnx_opset_version() + 1)
    ],
)
def test_the_same_network_in_each_opset(opset):
    """Its arguments move from attributes to inputs as the opsets go by."""

    def build(opset):
        net = Net(opset)

        def op(name, x, moved_in, **arguments):
            if opset < moved_in:
                return net.op(name, x, **arguments)
            return net.op(name, x, *arguments.values())

        x = net.op("Conv", net.input(1, 3, 6, 6), net.random(4, 3, 3, 3), auto_pad="SAME_UPPER")
        x = op("Clip", x, 11, min=0.0, max=6.0)
        x = op("Pad", x, 11, pads=[0, 0, 1, 0, 0, 0, 0, 1])
        x = op("Slice", x, 10, starts=[1], ends=[2**63 - 1], axes=[2])
        x = op("ReduceMean", net.op("Dropout", x), 18, axes=[2, 3])
        x = op("Unsqueeze", op("Squeeze", x, 13, axes=[2, 3]), 13, axes=[0])
        return net, net.op("Softmax", x, axis=2)

    (net, result), (reference, _) = build(opset), build(21)
    assert_close(net.run(result)[0], reference.expected(result)[0])


def test_untidy_graph(tmp_path):
    net = Net(13)
    x, scalar, empty = net.input(2, 3), net.input(), net.input(0, 3)
    net.input(5)  # unused
    weight = net.weight(net.random(3))
    total = net.op("Add", net.op("Mul", net.op("Concat", empty, x, axis=0), scalar), weight)
    odd = ["/layer.0/Add:0", "../a b", "-x", "名前 [1]", 'q"\\$(x)']
    net.nodes += [helper.make_node("Identity", [total], [name]) for name in odd]
    constant = net.op("Constant", value_float=2.0)
    others = net.op("Neg", scalar), net.op("Relu", empty), net.op("Shape", x)
    model = net.model(total, total, x, scalar, empty, weight, constant, *others, *odd)
    for info in model.graph.output[2:5]:
        declare(info, *net.feeds[info.name].shape)
    declare(model.graph.output[5], 3)
    model.graph.input.append(model.graph.output[5])
    model.graph.initializer.append(
        helper.make_tensor("unused", onnx.TensorProto.STRING, [], [b"a"])
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    check(model, tmp_path, net.feeds)


def test_stale_annotations_and_repeated_node_names(tmp_path):
    net = Net()
    first = net.op("Exp", net.input(2, 3))
    result = net.op("Neg", net.op("Abs", net.op("Softmax", first)))
    model = net.model(result)
    model.graph.value_info.append(helper.make_tensor_value_info(first, 7, [9]))
    declare(model.graph.output[0], 1, 3)
    for node, name in zip(model.graph.node, ["same", "same", "", "same#2"], strict=True):
        node.name = name
    assert_close(results(model, tmp_path, net.feeds)[result], net.expected(result)[0])
    operators = import_model(open_model(tmp_path / "net.onnx")).operators
    assert operators == {"same": "Exp", "same#2": "Softmax", "Abs2:0": "Abs", "same#2#2": "Neg"}


def test_tf2onnx_and_paddle_habits(tmp_path):
    net = Net(11)
    x = net.input(2, 4, 4, 3)
    y = net.op("Conv", net.op("Transpose", x, perm=[0, 3, 1, 2]), net.random(5, 3, 1, 1))
    nothing = np.zeros(0, np.float32)
    sizes = net.op("Concat", net.op("Slice", net.op("Shape", y), [0], [2]), [8, 8], axis=0)
    y = net.op("Resize", y, nothing, nothing, sizes, mode="linear")
    batch = net.op("Slice", net.op("Cast", net.op("Shape", x), to=6), [0], [1], [0])
    minus_one = net.op("Constant", value=numpy_helper.from_array(np.int32([-1])))
    shape = net.op("Cast", net.op("Concat", batch, minus_one, axis=0), to=7)
    y = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 3, 1]), shape)
    model = net.model(net.op("Identity", net.op("Reshape", y, [0, 0, -1])))
    declare(model.graph.input[0], "unk__6", -1, None, 3)
    check(model, tmp_path, net.feeds, input_shapes={x: (2, 4, 4, 3)})


@pytest.mark.parametrize("dim", [-1, "?", None, "-1", "batch", 0])
def test_open_dimensions(tmp_path, dim):
    net = Net()
    model = net.model(net.op("Neg", net.input(2, 3)), net.op("Neg", net.input(2, 3)))
    for info in model.graph.input:
        declare(info, dim, 3)
    path = saved(model, tmp_path)

    def shapes(**given):
        return [v.shape for v in import_model(open_model(path, input_shapes=given)).inputs.values()]

    assert shapes(input0=(4, 3), input1=(0, 3)) == [(4, 3), (0, 3)]
    if dim in ("batch", 0):
        assert shapes(input0=(4, 3)) == [(4, 3), (4 if dim else 0, 3)]
    else:
        assert str(shapes(input0=(4, 3))) == "[(4, 3), (input1.0, 3)]"


def test_sparse_weights(tmp_path):
    def sparse(name, indices):
        values = numpy_helper.from_array(np.float32([5, 7]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])

    net = Net()
    constant = net.op("Constant", sparse_value=sparse("", [[0, 2], [1, 0]]))
    result = net.op("Add", net.op("Mul", net.input(2, 3), "w"), constant)
    model = net.model(result)
    model.graph.sparse_initializer.append(sparse("w", [1, 5]))
    wanted = net.feeds["input0"] * np.float32([[0, 5, 0], [0, 0, 7]])
    wanted += np.float32([[0, 0, 5], [7, 0, 0]])
    assert_close(results(model, tmp_path, net.feeds)[result], wanted)


@pytest.mark.parametrize("opset", [18, 11])
def test_local_functions(tmp_path, opset):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "own": 1]>
        net (float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b, float[2,3,4] c) {{
            a = own.Outer<slope = 0.5>(x)
            b = own.Outer(x)
            c = own.Leak(x)
        }}
        <domain: "own", opset_import: ["": {opset}, "own": 1]>
        Outer <slope: float = 0.25> (x, top) => (y) {{
            leaked = own.Leak<alpha: float = @slope>(x)
            clipped = Clip(leaked, , top)
            y = Softmax<axis = 1>(clipped)
        }}
        <domain: "own", opset_import: ["": 18]>
        Leak <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}
    """)
    x = Net().random(2, 3, 4)
    got = results(model, tmp_path, {"x": x})
    for name, slope in (("a", 0.5), ("b", 0.25)):
        powers = np.exp(np.maximum(x, x * slope))
        axes = 1 if opset >= 13 else (1, 2)
        assert_close(got[name], powers / powers.sum(axes, keepdims=True))
    assert_close(got["c"], np.maximum(x, x * 0.01))


@pytest.mark.slow
def test_a_model_of_more_than_2_gb(tmp_path):
    rows, columns, count = 150_000, 1024, 4
    size = rows * columns * 4
    net = Net()
    picks = net.feed(np.array([0, rows - 1]))
    result = net.op("Concat", *(net.op("Gather", f"t{i}", picks) for i in range(count)), axis=0)
    model, wanted = net.model(result), net.random(2 * count, columns)
    with (tmp_path / "net.data").open("wb") as file:
        for i in range(count):
            table = model.graph.initializer.add(name=f"t{i}", data_type=1, dims=[rows, columns])
            table.data_location = table.EXTERNAL
            for key, value in {"location": "net.data", "offset": i * size, "length": size}.items():
                table.external_data.add(key=key, value=str(value))
            file.write(wanted[2 * i].tobytes())
            file.seek((i + 1) * size - columns * 4)
            file.write(wanted[2 * i + 1].tobytes())
    package = tmp_path / "net.tar"
    script = "import sys, tvmdeploy; tvmdeploy.compile(*sys.argv[1:])"
    child = subprocess.Popen([sys.executable, "-c", script, saved(model, tmp_path), package])
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    assert usage.ru_maxrss * 1024 < 2.5 * count * size
    assert_close(tvmdeploy.run(package, net.feeds).outputs[result], wanted)
    package.unlink()
