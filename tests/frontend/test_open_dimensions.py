"""What an import makes of open dimensions: their ranges, and the formulas that follow from them."""

import sys

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

from tests.open_sizes import OpenNet
from tvmdeploy import InputError
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.sizes import evaluate, symbols_in

NO_LIMIT = float("inf")


@pytest.fixture
def imported(tmp_path):
    def load(net, *outputs, **options):
        graph = import_model(open_model(net.save(tmp_path, *outputs), **options))
        graph.remove_dead_nodes()
        return graph

    return load


def ranges(graph):
    symbols = symbols_in([value.shape for value in graph.inputs.values()])
    return {each.name: (each.low, each.high, each.typical) for each in symbols}


def length(net, x, axis):
    return net.op("Gather", net.op("Shape", x), [axis])


def test_roles_and_names(imported):
    net = OpenNet()
    image, past, new = net.input("?", 3, "h", "#1"), net.input(1, "past"), net.input(1, "new")
    state = net.op(
        "RNN", net.input("t", "b", 2), net.random(1, 2, 2), net.random(1, 2, 2), hidden_size=2
    )
    joined = net.op("Concat", past, new, axis=1)
    masked = net.op("Mul", joined, net.input(1, "total"))
    assert ranges(imported(net, image, state, masked, net.op("Neg", new))) == {
        "input0.0": (1, NO_LIMIT, 1),
        "h": (1, NO_LIMIT, 224),
        "1": (1, NO_LIMIT, 224),
        "past": (0, NO_LIMIT, 128),
        "new": (1, NO_LIMIT, 128),
        "total": (1, NO_LIMIT, 256),
        "t": (1, NO_LIMIT, 128),
        "b": (1, NO_LIMIT, 1),
    }


def test_what_one_branch_reads_may_be_empty_and_is_not_narrowed(imported):
    net = OpenNet()
    x, past, flag = net.input(1, "n"), net.input(1, "m"), net.input(dtype="bool")

    def branch(name, *inputs):
        nodes = [helper.make_node("Gather", inputs, [name], axis=1)]
        return helper.make_graph(nodes, name, [], [ValueInfoProto(name=name)])

    first, second = branch("a", x, net.weight([3])), branch("b", x, net.weight([0]))
    first.node.append(helper.make_node("Add", ["a", past], ["sum"]))
    first.output[0].name = "sum"
    graph = imported(net, net.op("If", flag, then_branch=first, else_branch=second))
    assert ranges(graph) == {"n": (1, NO_LIMIT, 128), "m": (0, NO_LIMIT, 128)}


def test_given_sizes(imported):
    net = OpenNet()
    result = net.op("Add", net.input("n", "m"), net.input("n", "m"))
    shapes = {"input0": (range(2, sys.maxsize), None)}
    graph = imported(net, result, input_shapes=shapes, dims={"m": range(9)})
    assert ranges(graph) == {"n": (2, NO_LIMIT, 2), "m": (0, 8, 8)}
    for options, message in [
        ({"dims": {"k": 1}}, "no open dimension named 'k'. Use one of 'n', 'm'"),
        ({"dims": {"n": 1}, "input_shapes": shapes}, "'n' contradict each other: 1 and 2.."),
    ]:
        with pytest.raises(InputError, match=message):
            imported(net, result, **options)


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_table_of_positions_limits_the_length(imported, is_sliced):
    net = OpenNet()
    x, table = net.input(1, "n", 4), net.random(50, 4)
    if is_sliced:
        rows = net.op("Slice", table, [2], net.op("Add", length(net, x, 1), [2]))
    else:
        end = net.op("Squeeze", net.op("Add", length(net, x, 1), [2]))
        rows = net.op("Gather", table, net.op("Range", 2, end, 1))
    graph = imported(net, net.op("Add", x, rows))
    assert (ranges(graph), graph.checks) == ({"n": (1, 48, 48)}, [])


def test_dimensions_are_merged_and_fixed(imported):
    net = OpenNet()
    x = net.op("Add", net.input("?", "?"), net.input("unk__1", "?"))
    graph = imported(net, net.op("MatMul", x, net.random(5, 2)))
    assert str([value.shape for value in graph.inputs.values()]) == "[(unk__1, 5), (unk__1, 5)]"


def test_raw_audio_is_long(imported):
    net = OpenNet()
    frames = net.op("Conv", net.input(1, 1, "n"), net.random(2, 1, 400), strides=[160])
    assert ranges(imported(net, frames)) == {"n": (400, NO_LIMIT, 128 * 160)}


def test_the_typical_size_passes_the_checks(imported):
    net = OpenNet()
    blocks = net.op("Reshape", net.input("n"), [-1, 5])
    assert ranges(imported(net, blocks)) == {"n": (5, NO_LIMIT, 130)}


def test_a_squeeze_that_the_model_relies_on_fixes_the_batch(imported):
    net = OpenNet()
    x = net.op("Squeeze", net.input("n", 3, 4))
    assert imported(net, net.op("Transpose", x, perm=[1, 0])).inputs["input0"].shape == (1, 3, 4)


def test_an_operator_that_needs_a_number_names_the_flag(imported):
    net = OpenNet()
    with pytest.raises(InputError, match=r"Det: .* is n\. Fix that with --dim n=N"):
        imported(net, net.op("Det", net.input("n", "n")))


def test_arithmetic_on_shapes_gives_formulas(imported):
    net = OpenNet()
    shape = net.op("Shape", net.input("n", "m"))
    signed, floats = net.op("Sub", shape, [6, 3]), net.op("Cast", shape, to=1)
    is_less = net.op("Less", signed, 0)
    quotients = net.op("Div", net.op("Sub", floats, 4.0), 3.0)
    rounded = [
        quotients,
        net.op("Floor", net.op("Add", quotients, 1.0)),
        net.op("Mul", net.op("Ceil", net.op("Div", floats, 32.0)), 32.0),
        net.op("Max", net.op("Mul", floats, 1.5), 4.0),
    ]
    outputs = [
        *(net.op(op, signed, [4, -4]) for op in ("Div", "Mod", "Min", "Max", "Equal", "Mul")),
        *(net.op(op, signed) for op in ("Abs", "Neg", "Sign", "ReduceProd", "ReduceMin")),
        *(net.op("Cast", each, to=7) for each in rounded),
        net.op("Mod", signed, 4, fmod=1),
        net.op("Div", signed, net.op("Gather", shape, [1, 0])),
        net.op("Clip", signed, -1, 2),
        net.op("Where", is_less, shape, 7),
        net.op("Or", net.op("Not", is_less), net.op("Cast", net.op("Mod", shape, 2), to=9)),
        net.op("ScatterND", [1, 2, 3], [[2], [0]], shape),
        net.op("Pad", net.op("Tile", shape, [2]), [1, 0]),
    ]
    graph = imported(net, *outputs)
    for n, m in [(1, 1), (2, 7), (6, 3), (13, 4), (32, 33), (1000, 97)]:
        net.resize(n=n, m=m)
        for name, wanted in zip(outputs, net.expected(*outputs), strict=True):
            formulas = graph.outputs[name].as_sizes
            assert [evaluate(each, {"n": n, "m": m}) for each in formulas] == list(wanted), name


def test_a_float_that_rounding_may_change_is_read(imported):
    net = OpenNet()
    floats = net.op("Cast", net.op("Shape", net.input("n")), to=1)
    shape = net.op("Cast", net.op("Mul", floats, np.float32(0.7)), to=7)
    net.check(net.op("ConstantOfShape", shape), sizes={"n": [1, 10, 90, 170]})


def test_only_the_unknown_sizes_are_read_and_only_once(imported):
    net = OpenNet()
    x, count = net.input("n", 1, 3), net.input(dtype="int64")
    outputs = []
    for _ in range(2):
        shape = net.op("Concat", length(net, x, 0), net.op("Unsqueeze", count, [0]), [-1], axis=0)
        outputs.append(net.op("Expand", x, net.op("Where", net.op("Equal", shape, -1), 1, shape)))
    shapes = [value.shape for value in imported(net, *outputs).outputs.values()]
    assert str(shapes) == "[(n, #1, 3), (n, #1, 3)]"
