import json
from pathlib import Path

import onnx
import pytest

import tvmdeploy
from tests import tiny_models
from tests.reference import Net
from tests.tiny_models import IMAGE, SCORES
from tvmdeploy.backends.tir import functions


@pytest.fixture
def dynamic_model(tmp_path):
    onnx.save(tiny_models.classifier("batch"), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_shapes_are_fixed_and_summarised(cli, dynamic_model):
    outcome = cli("compile", dynamic_model, "--input-shapes", f"{IMAGE}:[3,8]", "-f", "so")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert "module.tar" in outcome.stdout
    assert f"{SCORES}: float32 [3, 5]" in outcome.stdout
    inputs = tiny_models.classifier_inputs(3)
    tiny_models.assert_classifier_outputs(tvmdeploy.run("module.tar", inputs).outputs, inputs)


def test_a_missing_model(cli):
    cli("compile", "absent.onnx").assert_refused(4, "absent.onnx")


@pytest.mark.parametrize("kind", ["truncated", "empty", "text", "package"])
def test_a_file_that_is_no_model(cli, classifier_model, classifier, kind):
    content = {
        "truncated": classifier_model.read_bytes()[:200],
        "empty": b"",
        "text": b"<html>Not found</html>",
        "package": classifier.path.read_bytes(),
    }
    Path("bad.onnx").write_bytes(content[kind])
    cli("compile", "bad.onnx").assert_refused(4, "bad.onnx")
    assert list(Path().iterdir()) == [Path("bad.onnx")]


@pytest.mark.parametrize(
    ("shapes", "phrases"),
    [
        (f"{IMAGE}:[1,1..8]", [IMAGE]),
        ("picture:[1,8]", ["picture", IMAGE]),
        (f"{IMAGE}:[1,8,1]", [IMAGE]),
    ],
    ids=["range", "name", "rank"],
)
def test_bad_shapes_keep_the_previous_package(cli, dynamic_model, shapes, phrases):
    Path("module.tar").write_bytes(b"previous")
    cli("compile", dynamic_model, "--input-shapes", shapes).assert_refused(4, *phrases)
    assert Path("module.tar").read_bytes() == b"previous"


def test_an_unwritable_output(cli, classifier_model):
    cli("compile", classifier_model, "-o", "absent/net.tar").assert_refused(4, "absent/net.tar")


def test_an_unknown_target(cli, classifier_model):
    cli("compile", classifier_model, "--target", "abacus").assert_refused(2, "abacus")


def test_a_wrong_result_is_not_written(cli, monkeypatch, tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("Erf", net.input(40)))
    assert "Checked against ONNX Runtime" in cli("compile", model).stdout
    right = Path("module.tar").read_bytes()
    monkeypatch.setitem(functions._VECTOR_MATH, "erf", functions._VECTOR_MATH["tanh"])
    cli("compile", model).assert_refused(1, "Erf0", "--no-verify")
    assert Path("module.tar").read_bytes() == right and not list(Path().glob(".tvmdeploy*"))
    assert "Not checked" in cli("compile", model, "--no-verify").stdout
    assert Path("module.tar").read_bytes() != right


def test_the_summary_marks_a_length_that_the_data_decide(cli, tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("NonZero", net.input(2, 3)))
    assert "int64 [2, <=6]" in cli("compile", model, "-o", tmp_path / "n.tar").stdout


def test_lower_precision_is_reported_with_its_loss(cli, tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("MatMul", net.input(4, 256), net.random(256, 256)))
    flags = ["--weight-dtype", "bfloat16", "--dump-offloads"]
    printed = cli("compile", model, *flags, "report.json").stdout
    assert "bfloat16" in printed and "dB" in printed
    report = json.loads(cli("compile", model, *flags, "-").stdout)
    assert report == json.loads(Path("report.json").read_text())
    assert report["loss"] and report["nodes"][0]["weights"] == "bfloat16"
