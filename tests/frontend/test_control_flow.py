"""If, Loop, Scan and SequenceMap."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.reference import Net, assert_close
from tvmdeploy.frontend.blockers import BlockedError
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.graph import ops

TRUE = np.bool_(True)
STEP = "int64 i, bool go"


def body(inputs, outputs, code, **weights):
    """A subgraph in ONNX's text syntax. Quoted names reach the graph around it."""
    graph = onnx.parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {code} }}")
    graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return graph


def summing(condition="Identity(go)"):
    code = f"on = {condition} sum = Add(s, s) row = Neg(s)"
    return body(f"{STEP}, float[3] s", "bool on, float[3] sum, float[3] row", code, two=np.int64(2))


def blocked(net, folder, *outputs):
    with pytest.raises(BlockedError) as caught:
        import_model(open_model(net.save(folder, *outputs)))
    return caught.value


def test_loops():
    net = Net()
    x, count = net.input(3), np.int64(4)
    results = net.op("Loop", count, TRUE, x, body=summing(), outputs=2)
    results += net.op("Loop", count, "", x, body=summing(), outputs=2)
    results += net.op("Loop", np.int64(0), TRUE, x, body=summing(), outputs=2)
    results += net.op("Loop", count, ~TRUE, x, body=summing(), outputs=2)
    results += net.op("Loop", "", TRUE, x, body=summing("Less(i, two)"), outputs=2)
    results += net.op("Loop", np.int64(2**63 - 1), TRUE, x, body=summing("Less(i, two)"), outputs=2)
    growing = body(
        f"{STEP}, float[] s",
        "bool on, float[] longer, int64 at",
        f"on = Identity(go) e = Gather({x}, i) t = Mul({x}, e) at = Identity(i) "
        "longer = Concat<axis=0>(s, t)",
    )
    results += net.op("Loop", net.op("Size", x), TRUE, x, body=growing, outputs=2)
    nested = body("int64 j, bool ok, float[3] a", "bool ok2, float[3] b, float[] rows", "")
    nested.node.append(helper.make_node("Identity", ["ok"], ["ok2"]))
    nested.node.append(helper.make_node("Loop", ["n", "", "a"], ["b", "rows"], body=summing()))
    nested.initializer.append(numpy_helper.from_array(np.int64(2), "n"))
    nested.output[2].type.tensor_type.ClearField("shape")
    results += net.op("Loop", count, TRUE, x, body=nested, outputs=2)
    net.check(*results)


def test_sequences_and_optionals():
    net = Net()
    x = net.input(3, 2)
    append = body(
        f"{STEP}, seq(float[2]) s",
        "bool on, seq(float[2]) more",
        f"on = Identity(go) r = Gather({x}, i) e = Exp(r) more = SequenceInsert(s, e)",
    )
    rows = net.op("Loop", np.int64(3), TRUE, net.op("SequenceEmpty"), body=append)
    scale = body("float[2] a, float[2] b", "float[2] c", "c = Mul(a, b)")
    scaled = net.op("SequenceMap", rows, net.input(2), body=scale)
    optional = net.op("Optional", x)
    result = net.op(
        "If",
        net.op("OptionalHasElement", optional),
        then_branch=body("", "float[3,2] y", f'y = OptionalGetElement("{optional}")'),
        else_branch=body("", "float[3,2] y", f"y = Neg({x})"),
    )
    net.check(net.op("ConcatFromSequence", scaled, axis=1, new_axis=1), result)


CELL = body(
    "float[2] h, float[2] a, float[2] b",
    "float[2] next, float[2] y",
    "m = Mul(h, a) next = Add(m, b) y = Tanh(next)",
)


@pytest.mark.parametrize("opset", [9, 21])
def test_scan(opset):
    net = Net(opset)
    h, a = net.input(2), net.input(5, 2)
    results = net.op("Scan", h, a, a, body=CELL, num_scan_inputs=2, outputs=2)
    turned = {
        "scan_input_axes": [0, 1],
        "scan_input_directions": [1, 0],
        "scan_output_axes": [1 if opset < 11 else -1],
        "scan_output_directions": [1],
    }
    results += net.op(
        "Scan", h, a, net.input(2, 5), body=CELL, num_scan_inputs=2, outputs=2, **turned
    )
    net.check(*results)


def test_scan_of_opset_8():
    net = Net(8)
    inputs = net.input(2, 2), net.input(2, 4, 2), net.input(2, 4, 2)
    common = {"body": CELL, "num_scan_inputs": 2, "outputs": 2}
    results = net.op("Scan", "", *inputs, **common)
    results += net.op("Scan", np.array([4, 2]), *inputs, directions=[1, 0], **common)
    net.check(*results)


def test_a_loop_keeps_one_copy_of_its_weights_and_lends_no_names(tmp_path):
    net = Net()
    code = "on = Identity(go) t = Transpose(w) m = MatMul(s, t) r = Tanh(m)"
    cell = body(f"{STEP}, float[1,8] s", "bool on, float[1,8] r", code, w=net.random(8, 8))
    result = net.op("Loop", np.int64(5), TRUE, net.input(1, 8), body=cell)
    graph = import_model(open_model(net.save(tmp_path, result)))
    products = [node for node in graph.nodes if isinstance(node.op, ops.Matmul)]
    assert (len(products), len({node.inputs[1] for node in products})) == (5, 1)
    assert {node.output.name for node in graph.nodes} == {"", result}


@pytest.mark.parametrize("flag", [True, False])
def test_an_if_on_data_selects_between_safe_branches(flag):
    net = Net()
    x = net.feed(np.float32([-1, 2, 3]))
    then = body("", "float[3] y, int64 n", f"y = Exp({x}) n = Constant<value_int=1>()")
    other = body("", "float[3] y, int64 n", f"y = Sqrt({x}) n = Constant<value_int=2>()")
    net.check(*net.op("If", net.feed([flag]), then_branch=then, else_branch=other, outputs=2))


def test_an_if_does_not_run_a_layer_on_lengths_that_it_guards():
    net = Net()
    x, w, lengths = net.input(1, 1, 3), net.weight(net.random(1, 3, 3)), net.feed(np.int32([9]))
    code = f'all, y = RNN<hidden_size=3>({x}, {w}, {w}, "", {lengths})'
    then, other = body("", "float[1,1,3] y", code), body("", "float[1,1,3] y", f"y = Neg({x})")
    net.check(net.op("If", net.feed(False), then_branch=then, else_branch=other))


def setting(net, name):
    """An int64 input whose value a test lists among its sizes."""
    return net.input(dtype="int64", make=lambda _, sizes: sizes[name])


def test_branches_differ_in_shape_and_only_one_runs():
    net = OpenNet()
    x, k = net.op("Exp", net.input("n", 3)), setting(net, "k")
    code = f'y = Concat<axis=0>("{x}", "{x}") z = Gather("{x}", {k})'
    then = body("", "float[] y, float[] z", code)
    code = f'm = Greater("{x}", one) at = NonZero(m) y = Cast<to=1>(at) z = Neg(row)'
    other = body("", "float[] y, float[] z", code, one=np.float32(1), row=net.random(3))
    is_small = net.op("Less", k, np.int64(5))
    y, z = net.op("If", is_small, then_branch=then, else_branch=other, outputs=2)
    sizes = {"n": [5, 2, 40, 9], "k": [4, 99, 0, 7]}
    net.check(net.op("Neg", y), y, net.op("Add", x, z), sizes=sizes)


def test_an_if_on_sizes_that_changes_the_rank_takes_the_usual_branch():
    net = OpenNet()
    x = net.input(2, "n")
    is_one = net.op("Equal", net.op("Shape", x, start=1), [1])
    then = body("", "float[] y", f"y = Squeeze({x}, axis)", axis=np.int64([1]))
    y = net.op("If", is_one, then_branch=then, else_branch=body("", "float[] y", f"y = Neg({x})"))
    with net.compiled(y) as package:
        net.resize(n=3)
        assert_close(net.execute(package, 1)[y], net.expected(y)[0])
        net.resize(n=1)
        with pytest.raises(tvmdeploy.InputError, match="--dim"):
            net.execute(package, 1)


def test_a_run_decides_how_long_a_loop_takes():
    net = OpenNet()
    x, trips, stop = net.input("n", 3), setting(net, "trips"), setting(net, "stop")
    # The states swap, one grows, and `scale` is the same in every iteration.
    code = f"""
        on = Less(i, {stop})  scale = Sigmoid({x})  product = MatMul(a, w)  c = Mul(product, scale)
        longer = Concat<axis=0>(list, b)  same = Identity(a)  step = Cast<to=1>(i)
        row = Add(c, step)"""
    states = "float[?,3] a, float[?,3] b, float[?,3] list"
    results = (
        "bool on, float[?,3] c, float[?,3] same, float[?,3] longer, float[?,3] row, float step"
    )
    cell = body(f"{STEP}, {states}", results, code, w=net.random(3, 3))
    empty = np.zeros((0, 3), "float32")
    outputs = net.op("Loop", trips, TRUE, x, net.op("Neg", x), empty, body=cell, outputs=5)
    sizes = {"n": [2, 1, 9, 3], "trips": [1, 4, 2**63 - 1, 70], "stop": [9, 9, 2, 99]}
    net.check(*outputs, net.op("ReduceSum", outputs[2]), sizes=sizes)
    net.check(*outputs, sizes={"n": [2], "trips": [0, -3], "stop": [5]})


def test_a_length_that_control_flow_decides_broadcasts_where_it_is_one():
    net = OpenNet()
    x, trips = net.input(5), setting(net, "trips")
    code = f"on = Identity(go) sum = Add(s, {x})"
    cell = body(f"{STEP}, float[?] s", "bool on, float[?] sum", code)
    total = net.op("Loop", trips, TRUE, np.float32([0]), body=cell)
    then, other = (body("", "float[?] y", f"y = {op}({x})") for op in ("ReduceSum", "Neg"))
    y = net.op("If", net.op("Less", trips, np.int64(2)), then_branch=then, else_branch=other)
    net.check(total, net.op("Add", x, y), sizes={"trips": [0, 1, 3]})


def test_loops_nest_and_work_out_sizes():
    net = OpenNet()
    x = net.input("n")
    code = 'on = Identity(go)  u = Mul(t, half)  r = Add(u, "part")'
    inner = body(f"{STEP}, float[?] t", "bool on, float[?] r", code, half=np.float32(0.5))
    code = f"""
        more = Identity(going)  end = Unsqueeze(j, zero)  part = Slice({x}, zero, end)
        looped = Loop(j, going, part)  sum = ReduceSum<keepdims=0>(looped)  next = Add(s, sum)"""
    outer = body("int64 j, bool going, float s", "bool more, float next", code, zero=np.int64([0]))
    outer.node[3].attribute.append(helper.make_attribute("body", inner))
    y = net.op("Loop", setting(net, "trips"), TRUE, np.float32(1), body=outer)
    net.check(y, sizes={"n": [4, 20], "trips": [7, 12]})


@pytest.mark.parametrize(("axis", "new_axis"), [(1, 0), (-1, 1)])
def test_a_loop_appends_to_a_list(axis, new_axis):
    net = OpenNet()
    x = net.input(2, "n")
    code = f"""
        on = Identity(go)  step = Unsqueeze(i, zero)  part = Slice({x}, zero, step, one)
        factor = Cast<to=1>(i)  whole = Mul({x}, factor)
        longer = SequenceInsert(list, {"whole" if new_axis else "part"})"""
    weights = {"zero": np.int64([0]), "one": np.int64([1])}
    cell = body(f"{STEP}, seq(float) list", "bool on, seq(float) longer", code, **weights)
    first = net.op("SequenceConstruct", x)
    items = net.op("Loop", setting(net, "trips"), TRUE, first, body=cell)
    y = net.op("ConcatFromSequence", items, axis=axis, new_axis=new_axis)
    net.check(y, sizes={"n": [5, 3], "trips": [4, 0]})


def test_a_scan_over_an_open_axis():
    net = OpenNet()
    code = "sum = Add(s, a) next = Mul(sum, b) row = Tanh(next)"
    cell = body("float[?] s, float[?] a, float[?] b", "float[?] next, float[?] row", code)
    settings = {
        "scan_input_axes": [0, 1],
        "scan_input_directions": [1, 0],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    inputs = net.input("n"), net.input("t", "n"), net.input("n", "t")
    outputs = net.op("Scan", *inputs, body=cell, num_scan_inputs=2, outputs=2, **settings)
    net.check(*outputs, sizes={"n": [3, 1, 17], "t": [1, 6, 33]})


@pytest.mark.parametrize(("count", "condition"), [(np.int64(60), "i, i"), ("", "i, two")])
def test_a_loop_is_unrolled_only_while_it_is_short(tmp_path, monkeypatch, count, condition):
    net = Net()
    test = "LessOrEqual" if isinstance(count, str) else "Equal"
    cell = summing(f"{test}({condition})")
    outputs = net.op("Loop", count, TRUE, net.input(3), body=cell, outputs=2)

    def has_loop():
        graph = import_model(open_model(net.save(tmp_path, *outputs)))
        return len(graph.family()) > 1

    assert not has_loop()
    monkeypatch.setattr("tvmdeploy.frontend.onnx_walk.MOST_UNROLLED_NODES", 5)
    assert has_loop()
    net.check(*outputs)


def test_a_loop_that_can_never_end_is_refused(tmp_path):
    net = Net()
    result = net.op("Loop", "", TRUE, net.input(3), body=summing(), outputs=2)[0]
    assert "never ends" in str(blocked(net, tmp_path, result))


def test_blockers_inside_and_behind_others_are_all_listed(tmp_path):
    net = Net()
    x = net.input(3)

    def loop(count, code):
        cell = body(f"{STEP}, float[3] s", "bool on, float[3] r", f"on = Identity(go) {code}")
        return net.op("Loop", count, TRUE, x, body=cell)

    first = loop(np.int64(3), "r = custom.Riddle(s)")
    behind = net.op("Neg", first)
    net.nodes[-1].op_type, net.nodes[-1].domain = "Puzzle", "custom"
    error = blocked(net, tmp_path, behind, loop(net.feed(np.int64(2)), "r = custom.Mystery(s)"))
    kinds = sorted(reason.split(":")[0] for reason in error.blockers)
    assert kinds == ["Mystery", "Puzzle", "Riddle"]
    assert all(len(names) == 1 for names in error.blockers.values())
