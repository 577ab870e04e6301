"""--input-values and --outputs."""

import argparse

import numpy as np
import onnx
import onnxruntime
import pytest

import tvmdeploy
from tests.reference import Net, assert_close
from tvmdeploy.cli.model_arguments import add_model_arguments, input_values, model_flags
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model

X = Net().random(4, 8)


@pytest.fixture
def path(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "acme": 1]>
        net (float[N,8] x, int64[2] "size:0", bool flag, float[8] gain, float[M] late)
            => (float[] end) <float[8] gain = {1, 1, 1, 1, 1, 1, 1, 1}> {
            [scale] scaled = Mul(x, gain)
            turned = Transpose(scaled)
            product = MatMul(scaled, turned)
            shaped = Reshape(product, "size:0")
            chosen = If(flag) <
                then_branch = yes () => (float[] a) { a = Neg(shaped) },
                else_branch = no () => (float[] b) { b = Transpose(shaped) }
            >
            end = acme.Finish(chosen, late)
        }
    """)
    onnx.save(model, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("values", ["size:0:[2,8] flag=true gain:2", "values.npz"])
def test_command_line(cli, path, values):
    np.savez("values.npz", **{"size:0": [2, 8], "flag": True, "gain": np.full(8, 2.0)})
    options = "--input-shapes", "x:[4,8] late:[3]", "--outputs", "chosen", "scaled"
    outcome = cli("compile", path, "--input-values", values, *options)
    assert outcome.status == 0, outcome.stderr
    outputs = tvmdeploy.run("module.tar", {"x": X}).outputs
    assert list(outputs) == ["chosen", "scaled"]
    assert_close(outputs["chosen"], -4 * (X @ X.T).reshape(2, 8))


def test_python_and_the_reference_see_the_same_model(path):
    values = {"size:0": (8, 2), "flag": False}
    options = {"input_shapes": {"x": (4, 8)}, "input_values": values, "outputs": "chosen"}
    package = tvmdeploy.compile(path, path.with_suffix(".tar"), **options)
    session = onnxruntime.InferenceSession(open_model(path, **options).proto.SerializeToString())
    wanted = session.run(None, {"x": X})[0]
    assert_close(wanted, (X @ X.T).reshape(8, 2).T)
    assert_close(tvmdeploy.run(package, {"x": X}).outputs["chosen"], wanted)


def test_a_cut_at_an_input_or_a_weight(path):
    graph = import_model(open_model(path, outputs=["flag", "gain", "flag"]))
    assert (list(graph.inputs), list(graph.outputs)) == (["flag"], ["flag", "gain"])


def test_tuning_takes_the_same_options(cli, path):
    options = "--input-values", "size:0:[2,8] flag:true", "--input-shapes", "x:[4,8]"
    options += "--outputs", "chosen"
    outcome = cli("tune", path, *options, "--trials", "2", "-o", "records.json")
    assert outcome.status == 0, outcome.stderr
    assert "--outputs=chosen" in outcome.stdout + outcome.stderr
    assert cli("compile", path, *options, "--tuning-records", "records.json").status == 0


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        (["--input-values", "flags:1"], 4, "Did you mean 'flag'"),
        (["--input-values", "size:0:[1,2,3]"], 4, "takes [2]"),
        (["--input-values", "size:0:[1.5,2]"], 4, "'size:0'"),
        (["--input-values", "size:0:[[1],[2,3]]"], 4, "regular array"),
        (["--input-values", "flag:7"], 4, "'flag'"),
        (["--input-values", "late:0", "--input-shapes", f"late:[{10**12}]"], 4, "elements"),
        (["--input-values", "absent.npz"], 4, "absent.npz"),
        (["--input-values", "flag"], 2, "cannot read"),
        (["--input-values", "flag:1 flag:0"], 2, "twice"),
        (["--outputs", "scale"], 4, "its output is 'scaled'"),
        (["--outputs", "produkt"], 4, "Did you mean 'product'"),
        (["--outputs", "scaled,product"], 4, "with spaces"),
    ],
)
def test_mistakes(cli, path, options, status, phrase):
    outcome = cli("compile", path, *options)
    assert outcome.status == status
    assert phrase in outcome.stderr


def test_the_syntax_of_values():
    text = "a:0:1, /b.c=-.5;d: [[1, 2], [3, 4]] e:False f:1e3"
    wanted = {"a:0": 1, "/b.c": -0.5, "d": [[1, 2], [3, 4]], "e": False, "f": 1000}
    assert input_values(text) == wanted


def test_the_flags_can_be_repeated_in_another_command():
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    first = parser.parse_args(["--input-values=a:0:[1,2] b:true", "--outputs=-y", "--outputs", "z"])
    assert parser.parse_args(model_flags(first)) == first
