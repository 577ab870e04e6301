"""Model files as a whole: external data, structure, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tvmdeploy
from tests.reference import Net, assert_close


@pytest.fixture
def external(tmp_path):
    net = Net()
    result = net.op("MatMul", net.input(2, 40), net.random(40, 30))
    path = tmp_path / "net.onnx"
    onnx.save(net.model(result), path, save_as_external_data=True, location="net.data")
    return net, result, path


def refusal(path):
    with pytest.raises(tvmdeploy.InputError) as caught:
        tvmdeploy.compile(path, path.with_suffix(".tar"))
    assert not path.with_suffix(".tar").exists()
    return str(caught.value)


def test_external_data(external):
    net, result, path = external
    outputs = tvmdeploy.run(tvmdeploy.compile(path, path.with_suffix(".tar")), net.feeds).outputs
    assert_close(outputs[result], net.expected(result)[0])


@pytest.mark.parametrize("damage", ["missing", "truncated", "outside"])
def test_unusable_external_data(external, damage):
    _, _, path = external
    data = path.with_name("net.data")
    if damage == "missing":
        data.unlink()
    elif damage == "truncated":
        data.write_bytes(data.read_bytes()[:100])
    else:
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../net.data"
        path = path.parent / "inner" / "net.onnx"
        path.parent.mkdir()
        path.write_bytes(model.SerializeToString())
    assert "net.data" in refusal(path)


def test_every_blocker_is_listed_once(tmp_path):
    net = Net()
    x = net.input(4, 4)
    first = net.op("Mystery", net.op("Mystery", x, domain="custom"), domain="custom")
    others = (
        net.op("Det", net.input(4, 3)),
        net.op("Riddle", x, domain="custom"),
        net.op("Add", x, net.input(3)),
    )
    lines = refusal(net.save(tmp_path, first, *others)).splitlines()
    assert [line.split(":")[0].strip() for line in lines[1:-1]] == [
        "Mystery",
        "Det",
        "Riddle",
        "Add",
    ]
    assert "'Mystery0' and 1 more" in lines[1]


def test_nodes_out_of_order_and_unused_nodes():
    net = Net()
    result = net.op("Exp", net.op("Neg", net.input(3)))
    net.nodes.reverse()
    net.op("RandomUniformLike", result)
    net.check(result)


@pytest.mark.parametrize(("source", "phrase"), [("Add0:0", "cycle"), ("nowhere", "'nowhere'")])
def test_broken_wiring(tmp_path, source, phrase):
    net = Net()
    assert phrase in refusal(net.save(tmp_path, net.op("Add", net.input(3), source)))


def test_an_absurd_shape(tmp_path):
    net = Net()
    result = net.op("Expand", net.input(1), [2**20, 2**20])
    assert "elements" in refusal(net.save(tmp_path, result))


def test_a_branch_on_a_shape_folds_away():
    net = Net()
    x = net.input(2, 3)

    def branch(op):
        return helper.make_graph(
            [helper.make_node(op, [x], [op])], op, [], [onnx.ValueInfoProto(name=op)]
        )

    is_six = net.op("Equal", net.op("Size", x), np.int64(6))
    result = net.op("If", is_six, then_branch=branch("Exp"), else_branch=branch("Neg"))
    assert net.check(result) == ["elementwise"]


def test_external_data_behind_the_links_of_a_hub_cache(external):
    net, result, path = external
    snapshot, blobs = path.parent / "snapshot", path.parent / "blobs"
    snapshot.mkdir()
    blobs.mkdir()
    for name, blob in (("net.onnx", "1f"), ("net.data", "2e")):
        (snapshot / name).symlink_to(path.with_name(name).rename(blobs / blob))
    package = tvmdeploy.compile(snapshot / "net.onnx", path.with_suffix(".tar"))
    assert_close(tvmdeploy.run(package, net.feeds).outputs[result], net.expected(result)[0])


def test_a_cut_too_long_to_show_keeps_its_deepest_tensors():
    net = Net()
    x = net.input(2)
    deep = net.op("Abs", net.op("Neg", x))
    blocked = net.op("Mystery", deep, domain="custom")
    with pytest.raises(tvmdeploy.InputError, match=f"deepest 24 of 31 .* {deep}$"):
        net.run(net.op("Sum", blocked, *(net.op("Relu", x) for _ in range(30))))
