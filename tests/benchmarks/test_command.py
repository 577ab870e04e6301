"""The benchmark command's options and errors, and its quick subcommands on small settings."""

import importlib
import re
import subprocess
import sys

import pytest

from benchmarks.cli import MODULES, build_parser, main
from benchmarks.compare import find_installation, verdict
from tests.docs import manual
from tvmdeploy.measure import estimate_median

SUBCOMMANDS = list(build_parser()._subparsers._group_actions[0].choices)
SHAPES = "--input-shapes=x:[1,3,16,16]"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", "peers", "--help"]
    done = subprocess.run(command, cwd=manual.ROOT, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "argparse" in imported and "--rounds" in done.stdout
    assert not imported & {"numpy", "onnx", "tvm", "matplotlib"}


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_subcommand_has_a_module(name):
    assert callable(importlib.import_module(f"benchmarks.{MODULES.get(name, name)}").run)


def test_the_manual_s_benchmark_commands_parse():
    texts = [text for page in manual.PAGES for _, text in manual.blocks(page)]
    lines = re.findall(r"-m benchmarks (.*)", "\n".join(texts))
    assert {build_parser().parse_args(line.split()).subcommand for line in lines} > {"peers"}


@pytest.mark.parametrize(
    ("arguments", "missing", "code", "message"),
    [
        (["startup", "resnet5"], "", 4, "Give an ONNX file or one of resnet18, resnet50"),
        (["precision", "resnet50"], "", 4, "not one of the models resnet50_qdq"),
        (["models", "resnet18"], "safetensors.numpy", 5, "pip install -e '.[models]'"),
        (["peers", "--peers", "mnn"], "MNN", 5, "pip install --no-deps MNN"),
        (["precision"], "ai_edge_litert", 5, "pip install --no-deps ai_edge_litert"),
        (["cycles", "absent.tar"], "", 4, "absent.tar does not exist"),
        (["peers", "--chart=chart.svg"], "matplotlib", 5, "pip install -e '.[benchmarks]'"),
        (["compare", "--against=absent"], "", 4, "absent is not a program"),
        (["compare", "--against=false"], "", 4, "cannot import tvmdeploy"),
    ],
)
def test_errors_name_the_remedy(arguments, missing, code, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVMDEPLOY_MODELS", str(tmp_path))
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert main(arguments) == code
    assert message in capsys.readouterr().err


def test_neither_the_current_folder_nor_pythonpath_shadows_an_installation(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "tvmdeploy.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    find_installation("baseline", sys.executable, tmp_path)
    assert f" in {manual.ROOT / 'tvmdeploy'}," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.99, 1.02] * 4, "yes"),
        ([1.04, 1.1] * 4, "no"),
        ([1, 1.05] * 4, "unclear"),
        ([2], "unclear"),
    ],
)
def test_a_slowdown_is_judged_by_its_confidence_interval(ratios, expected):
    assert verdict(estimate_median(ratios), len(ratios)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        (f"compare NET {SHAPES} --against=PYTHON --rounds=2 --compile-rounds=1", "| net | 2 | 0 |"),
        (f"startup NET {SHAPES} --rounds=1", "| net | 2 |"),
        (f"presets NET {SHAPES} --rounds=1", "| net | android-arm64 |"),
        (f"opencl NET {SHAPES} --rounds=1", "| net | generic |"),
        ("scaling --graphs chain --nodes=20", "| chain |"),
        ("detection --identical=1 --rebuilt=0 --slower=1 --rounds=1 --conditions busy", " of 1 |"),
        ("report --cases=2 --nights=10", "| JSON | 10 |"),
    ],
)
def test_a_subcommand_prints_its_table(arguments, row, net, capsys):
    words = [w.replace("PYTHON", sys.executable) for w in arguments.split()]
    assert main([str(net) if word == "NET" else word for word in words]) == 0
    assert row in capsys.readouterr().out


@pytest.mark.slow
def test_opencl_goes_on_where_tvm_cannot_import_the_model(net, capsys, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("LSTM is not supported")

    monkeypatch.setattr("benchmarks.dlight_baseline.from_onnx", refuse)
    assert main(["opencl", str(net), SHAPES, "--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert "TVM cannot import it: LSTM is not supported" in printed
    assert re.search(r"\| net \| generic \|.*\| - \|.*\| - \|", printed)
