"""Files that are no models, and models that make no sense, get one clear refusal."""

import numpy as np
import onnx
import pytest

from tests.reference import Net

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def refused(cli, tmp_path):
    def check(model, *phrases):
        content = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / "net.onnx").write_bytes(content)
        cli("compile", "net.onnx").assert_refused(4, *phrases)
        assert not (tmp_path / "module.tar").exists()

    return check


def weighted():
    net = Net()
    return net.model(net.op("Add", net.input(3), net.random(3)))


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (LFS_POINTER, "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html></html>", "web page"),
        (b"\xef\xbb\xbf<html></html>", "web page"),
        (b"", "not an ONNX model"),
        (weighted().SerializeToString()[:60], "truncated"),
        (weighted().SerializeToString().replace(b"input0", b"inpu\xff0"), "damaged"),
    ],
    ids=["pointer", "page", "marked page", "empty", "cut short", "not text"],
)
def test_not_a_model(refused, content, phrase):
    refused(content, "net.onnx", phrase)


def test_a_file_too_large_to_be_onnx(cli, tmp_path):
    with (tmp_path / "net.onnx").open("wb") as file:
        file.truncate(2**31)
    cli("compile", "net.onnx").assert_refused(4, "2 GB", "external data")


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ({"location": "absent"}, "no such file"),
        ({}, "no such file"),
        ({"location": "../outside"}, "leaves the model's folder"),
        ({"location": "link"}, "leaves the model's folder"),
        ({"location": "{parent}/outside"}, "leaves the model's folder"),
        ({"location": "pointer"}, "git lfs pull"),
        ({"location": "data", "offset": "4"}, "12 bytes at offset 4"),
        ({"location": "data", "offset": "-4"}, "offset -4"),
        ({"location": "data", "length": str(2**60)}, "do not fit"),
    ],
)
def test_external_data(cli, tmp_path, entries, phrase):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in (folder / "data", tmp_path / "outside"):
        file.write_bytes(bytes(12))
    (folder / "pointer").write_bytes(LFS_POINTER)
    (folder / "link").symlink_to(tmp_path / "outside")
    model = weighted()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value.format(parent=tmp_path))
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    cli("compile", folder / "net.onnx").assert_refused(4, "'weight0'", phrase)


@pytest.mark.parametrize("dims", [[2**40, 2**40], [-1]])
def test_a_weight_of_an_absurd_shape(refused, dims):
    model = weighted()
    model.graph.initializer[0].dims[:] = dims
    refused(model, "'weight0'", "damaged")


def test_an_input_of_an_absurd_shape(refused):
    model = weighted()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2**62
    refused(model, "'input0'", "elements")


def test_absurd_constants_are_not_computed(refused):
    net = Net()
    column, row = (net.op("ConstantOfShape", shape) for shape in ([10**6, 1], [1, 10**6]))
    model = net.model(
        net.op("Range", np.int64(0), np.int64(10**12), np.int64(1)),
        net.op("Add", column, row),
        net.op("Pad", [1.0], [0, 10**12]),
        net.op("Tile", [1.0], [10**12]),
    )
    refused(model, *(f"{op}: the shape" for op in ("Range", "Add", "Pad", "Tile")))


def test_a_custom_operator_on_constants(refused):
    net = Net()
    refused(net.model(net.op("Relu", [1.0], domain="acme")), "Relu", "'acme'")


def test_two_producers(refused):
    model = weighted()
    model.graph.node.append(model.graph.node[0])
    refused(model, "two nodes", "'Add0:0'")


def test_a_function_that_calls_itself(refused):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "own": 1]>
        net (float[2] x) => (float[2] y) { y = own.Again(x) }
        <domain: "own", opset_import: ["own": 1]> Again (x) => (y) { y = own.Again(x) }
    """)
    refused(model, "'Again'", "calls itself")
