import json
from pathlib import Path

import pytest

import tvmdeploy
from tests import tiny_models
from tests.cli.test_main import imported_by
from tests.reference import Net


def test_kernels_and_memory(cli, tmp_path):
    net = Net()
    hidden = net.op("Relu", net.op("MatMul", net.input(4, 32), net.random(32, 64)))
    result = net.op("MatMul", net.op("Add", hidden, net.input(64)), net.random(64, 64))
    package = tvmdeploy.compile(net.save(tmp_path, result), "net.tar", input_values={"input1": 1})
    assert cli("inspect", "net.tar", "--json", "facts.json").status == 0
    found = json.loads(Path("facts.json").read_text())["package"]
    (plan,) = found["plans"]
    first, second = plan["kernels"]
    assert (first["sources"], first["inputs"]) == (["MatMul0", "Relu1", "Add2"], ["input0"])
    assert (second["after"], second["outputs"]) == ([first["name"]], [result])
    assert plan["templates"] == [{"name": "gemm", "count": 2, "flops": 2 * 4 * 64 * (32 + 64)}]
    assert plan["arena_bytes"] == {"cpu": 4 * 4 * 64}
    assert plan["input_output_bytes"] == 4 * 4 * (32 + 64)
    assert 4 * 64 * (32 + 64) <= plan["weight_bytes"] <= package.members["mod.params"].size
    assert found["frozen_inputs"] == [{"name": "input1", "dtype": "float32", "shape": [64]}]


def test_a_folder_and_its_tuned_share(cli, classifier, tmp_path):
    tuning = {"found": 3, "kernels": 4, "devices": ["Pixel"]}
    folder = tiny_models.unpack(classifier, tmp_path / "net", lambda m: m.update(tuning=tuning))
    assert "3 of 4 kernels (75%), for Pixel" in cli("inspect", folder).stdout


def test_a_package_needs_no_compiler(classifier, tmp_path):
    modules = imported_by("inspect", classifier.path, "--svg", tmp_path / "net.svg")
    assert not modules & {"tvm", "onnx", "onnxruntime"}


def test_times_come_from_a_profile_of_this_package(cli, classifier, classifier_model):
    assert cli("run", classifier.path, "--profile", "--json", "run.json").status == 0
    report = json.loads(Path("run.json").read_text())
    command = ("inspect", classifier_model, classifier.path, "--profile", "run.json")
    (plan,) = json.loads(cli(*command, "--svg", "net.svg", "--json").stdout)["package"]["plans"]
    assert [k["median_ms"] for k in plan["kernels"]] == [k["median_ms"] for k in report["kernels"]]
    assert "over 15%" in Path("net.svg").read_text()

    report["kernels"][-1]["flops"] += 2
    unprofiled = {key: value for key, value in report.items() if key != "kernels"}
    for document, phrase in (
        (report, "another package"),
        (unprofiled, "no times"),
        ([], "not the"),
    ):
        Path("run.json").write_text(json.dumps(document))
        cli(*command).assert_refused(4, phrase, "--profile --json")


@pytest.mark.parametrize("damage", [{"kernels": []}, {"workspace_bytes": None}, {"graph": {}}])
def test_a_damaged_plan_is_refused(cli, classifier, tmp_path, damage):
    folder = tiny_models.unpack(
        classifier, tmp_path / "net", lambda m: m["plans"][0].update(damage)
    )
    cli("inspect", folder).assert_refused(4, "damaged")


def test_mistakes_in_the_command(cli, classifier, classifier_model, tmp_path):
    model, package, net = classifier_model, classifier.path, Net()
    other = net.save(tmp_path, net.op("Relu", net.input(3)))
    cli("inspect", other, package).assert_refused(4, "was not compiled from")
    cli("inspect", "absent.onnx").assert_refused(4, "does not exist")
    cli("inspect", model, other).assert_refused(2, "several models")
    cli("inspect", package, "--outputs", "sum").assert_refused(2, "is for a model")
    cli("inspect", model, "--profile", "run.json").assert_refused(2, "is for a package")
    cli("inspect", package, "--device", "cl").assert_refused(4, "no opencl plan")
    cli("inspect", other, "--svg", other).assert_refused(2, "would replace")
    cli("inspect", "--json", other, package).assert_refused(2, "would replace")
