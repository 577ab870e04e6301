import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx.parser
import pytest

from tests import tiny_models
from tests.reference import Net
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.inspection.flops import total_flops


def facts(cli, model, *options):
    onnx.save(model, "net.onnx")
    outcome = cli("inspect", "net.onnx", *options, "--json")
    assert outcome.status == 0, outcome.stderr
    return json.loads(outcome.stdout)["model"]


def test_flops_and_weights(cli):
    net = Net()
    conv = net.op("Conv", net.input(1, 4, 8, 8), net.random(6, 2, 3, 3), group=2)
    pool = net.op("MaxPool", net.op("Relu", conv), kernel_shape=[2, 2], strides=[2, 2])
    result = net.op("MatMul", net.op("Flatten", pool), net.op("Neg", net.random(54, 5)))
    model = facts(cli, net.model(result))
    flops = {"Conv": 2 * 216 * 18, "MatMul": 540, "Relu": 216, "MaxPool": 216}
    assert {o["name"]: o["flops"] for o in model["operators"]} == flops | {"Flatten": 0, "Neg": 0}
    assert model["flops"] == sum(flops.values())
    assert (model["weight_count"], model["weight_bytes"]) == (378, 4 * 378)
    assert model["outputs"] == [{"name": result, "dtype": "float32", "shape": [1, 5]}]
    assert [node["operator"] for node in model["nodes"] if node["constant"]] == ["Neg"]


def test_a_recurrent_layer_counts_both_products(cli):
    net = Net()
    lstm = net.op(
        "LSTM", net.input(7, 2, 5), net.random(1, 12, 5), net.random(1, 12, 3), hidden_size=3
    )
    assert facts(cli, net.model(lstm))["flops"] == 2 * 7 * 2 * 12 * (5 + 3)


def test_an_unknown_operation_is_not_counted():
    builder = GraphBuilder()
    builder.apply("add", *builder.add_node(ops.Imported(None), [], [((3,), "float32")]), 1)
    assert (total_flops(builder.nodes), total_flops(builder.nodes[1:])) == (None, 3)


def test_loops_and_namesakes_have_their_own_flops(cli):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        net (float[4] x) => (float[4] z) <int64 n = {5}, bool yes = {1}> {
            [same] a = Add(x, x)
            [same] b = Mul(a, a)
            [loop] z = Loop(n, yes, b) <body = step (int64 i, bool c, float[4] v)
                => (bool c, float[4] w) { w = Relu(v) }>
        }""")
    nodes = facts(cli, model)["nodes"]
    assert {node["name"]: node["flops"] for node in nodes} == {"same": 4, "same#2": 4, "loop": 20}
    assert nodes[2]["inner_nodes"] == ["w"]


@pytest.mark.parametrize("batch", [2, "batch"])
def test_every_blocker_is_listed_whether_or_not_shapes_are_fixed(cli, batch):
    model = tiny_models.classifier(batch)
    for name, source in (("first", tiny_models.FEATURES), ("second", "first")):
        node = onnx.helper.make_node(name.title(), [source], [name], name, domain="acme")
        model.graph.node.append(node)
    model.graph.output.add(name="second")
    model.opset_import.add(domain="acme", version=1)
    found = facts(cli, model, "--svg", "net.svg")
    assert [blocker["nodes"] for blocker in found["blockers"]] == [["first"], ["second"]]
    assert found["nodes"][0]["outputs"][0]["shape"] == [batch, 8]
    assert found["flops"] == (8 + 8 + 80) * (2 if batch == 2 else 1)
    assert found["working_outputs"] == [tiny_models.FEATURES, tiny_models.SCORES]
    assert Path("net.svg").read_text().count("blocked: ") == 2
    assert "It does not compile. 2 blockers" in cli("inspect", "net.onnx").stdout


def test_only_an_input_of_unknown_rank_needs_a_shape(cli):
    model = tiny_models.classifier("batch")
    assert facts(cli, model)["open_inputs"] == []
    cli("inspect", "net.onnx", "--dim", "nope=1").assert_refused(4, "'nope'", "'batch'")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    found = facts(cli, model)
    assert (found["open_inputs"], found["blockers"]) == ([tiny_models.IMAGE], [])
    lines = cli("inspect", "net.onnx").stdout.splitlines()
    flags = shlex.split(
        next(line for line in lines if "--input-shapes" in line).replace("SIZES", "?,8")
    )
    assert "Nothing blocks" in cli("inspect", "net.onnx", *flags).stdout
    cli("inspect", "net.onnx", "--input-shapes", "nope:[1]").assert_refused(4, "'nope'", "'file'")
    cli("inspect", "net.onnx", "--input-shapes", "file:[9]").assert_refused(4, "does not fit")


def test_frozen_inputs_and_cuts(cli):
    found = facts(cli, tiny_models.classifier(), "--input-values", "file:1", "--outputs", "sum")
    assert [tensor["name"] for tensor in found["frozen_inputs"]] == ["file"]
    assert found["outputs"] == [{"name": "sum", "dtype": "float32", "shape": [2, 8]}]
    assert found["operators"] == [{"name": "Add", "count": 1, "flops": 16}]


def test_sequences_inside_a_model_are_no_blockers(cli):
    net = Net()
    parts = net.op("SequenceConstruct", net.input(3), net.input(3))
    found = facts(cli, net.model(net.op("Relu", net.op("SequenceAt", parts, np.int64(1)))))
    assert (found["blockers"], found["flops"], found["outputs"][0]["shape"]) == ([], 3, [3])


@pytest.mark.parametrize("fault", ["opset", "cycle"])
def test_a_fault_of_the_whole_model_is_a_blocker(cli, fault):
    model = tiny_models.classifier()
    if fault == "opset":
        model.opset_import[0].version = 1
    else:
        model.graph.node[0].input[1] = tiny_models.FEATURES
    found = facts(cli, model, "--svg", "net.svg")
    assert fault in found["blockers"][0]["reason"]
    assert len(found["nodes"]) == 3


def test_names_stay_text(cli):
    model = tiny_models.classifier()
    model.graph.node[0].name = "</title><b>&[red]\x1b[2J\n"
    onnx.save(model, "net.onnx")
    shown = r"</title><b>&[red]\x1b[2J\n"
    assert shown in cli("inspect", "net.onnx", "--names", "--svg", "net.svg").stdout
    texts = ElementTree.parse("net.svg").iter("{http://www.w3.org/2000/svg}text")
    assert shown in [element.text for element in texts]
