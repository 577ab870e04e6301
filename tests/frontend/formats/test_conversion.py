"""The child process and the cache, with a script in the converter's place."""

import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import tvmdeploy
from tests.reference import Net
from tvmdeploy.errors import CheckError, InputError
from tvmdeploy.frontend.formats import conversion, onnx_file_of, store
from tvmdeploy.frontend.formats.child.comparison import Findings, Original, compare
from tvmdeploy.frontend.formats.child.shapes import GivenShapes, narrow_shapes

SUCCEED = """
import os, sys
os.chdir(sys.argv[-1])
print("chatter")
open("model.onnx", "w").close()
open("outcome.json", "w").write('{"warnings": ["not compared"], "differences": []}')
"""
DIFFERENCES = r""""differences": ["\'y\' is off"]"""


@pytest.fixture
def convert(tmp_path, conversions, monkeypatch):
    monkeypatch.setattr(conversion, "require_extra", lambda *_: None)

    def with_script(script, content=b"", name="a.tflite", shapes=None):
        monkeypatch.setattr(conversion, "_CHILD", (sys.executable, "-Sc", script))
        (tmp_path / name).write_bytes(b"\0\0\0\0TFL3" + content)
        return onnx_file_of(tmp_path / name, None, shapes or {})

    return with_script


def test_conversions_are_kept_by_content_shapes_and_version(convert, monkeypatch, caplog):
    first = convert(SUCCEED)
    assert convert("1 / 0", name="copy.tflite") == first
    assert caplog.text.count("not compared") == 2
    others = {convert(SUCCEED, b"more"), convert(SUCCEED, shapes={"x": (np.int64(2),)})}
    monkeypatch.setattr(conversion, "converter_versions", lambda _: {"tf2onnx": "99"})
    assert len({first, *others, convert(SUCCEED)}) == 4


def test_the_converter_is_heard_only_when_verbose(convert, capfd, caplog):
    with caplog.at_level(logging.INFO, "tvmdeploy"):
        convert(SUCCEED)
    assert [r.levelname for r in caplog.records if "chatter" in r.message] == ["INFO"]
    assert "chatter" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("script", "phrase"),
    [("import os; os.kill(os.getpid(), 9)", "Killed"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_crash_is_one_error_and_leaves_nothing(convert, conversions, script, phrase):
    with pytest.raises(InputError, match=rf"a\.tflite: the converter crashed \({phrase}"):
        convert(script)
    assert not list(conversions.iterdir())


def test_the_least_recently_used_conversions_go(conversions, monkeypatch):
    monkeypatch.setattr(store, "LIMIT_BYTES", 35)

    def use(key):
        return store.cached_conversion(key, lambda f: (f / store.MODEL_FILE).write_bytes(bytes(10)))

    for hours, key in enumerate("cba", 1):
        os.utime(use(key), (time.time() - 3600 * hours,) * 2)
    use("a")
    use("d")
    assert sorted(path.name for path in conversions.iterdir()) == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ({"a": [None, 3]}, {}, {"a": [1, 3]}),
        ({"a": [None, 3], "b": [None, 1]}, {"a": [4, 3]}, {"a": [4, 3], "b": [4, 1]}),
        ({"a": None, "b": []}, {"a": [2]}, {"a": [2], "b": []}),
        ({"a": [None, None]}, {}, {"a": [None, None]}),
        ({"a": [None, 3], "b": [None, 1]}, {"a": [None, 3]}, {"a": [None, 3], "b": [None, 1]}),
        ({"a": [None, None, 3]}, {"a": [1, None, None]}, {"a": [1, None, 3]}),
        ({"a": [None, None], "b": [None, 1]}, {"a": [2, None]}, {"a": [2, None], "b": [2, 1]}),
        ({"a": [None]}, {}, {"a": [None]}),
        ({"a": [None, 3]}, {"a": [1, 4]}, {"a": [None, 3]}),
        ({"a": [None, 3]}, {"typo": [1, 3]}, {"a": [None, 3]}),
    ],
)
def test_only_an_open_batch_size_gets_a_default(declared, given, expected):
    assert narrow_shapes(declared, GivenShapes(given)) == expected


def test_a_batch_size_that_is_named_stays_open():
    assert narrow_shapes({"a": [None, 3]}, GivenShapes({}, names_batch=True)) == {"a": [None, 3]}


def test_a_conversion_that_differs_from_its_framework_is_reported(tmp_path):
    x, y = (helper.make_tensor_value_info(name, 1, [2, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "a.onnx")

    def found(function):
        return compare(Original("Keras", lambda a: function(*a)), tmp_path / "a.onnx")

    def differences(function):
        return "".join(found(lambda x: [function(x)]).differences)

    assert found(lambda x: [-x * 1.0001]) == Findings()
    assert "'y' is off by up to 0.1," in differences(lambda x: 0.1 - x)
    assert "'y' is off by" in differences(lambda x: x * np.nan)
    assert "shape [2, 3], and Keras gives [3, 2]" in differences(lambda x: -x.T)
    assert found(lambda x: [-x, x]).differences == ["it has 1 outputs, and Keras gives 2"]
    # The framework refuses the inputs, and then its result hangs on their last bits.
    for function in (lambda x: [x[9]], lambda x: [np.sin(x * 1e6)]):
        findings = found(function)
        assert not findings.differences and "could not be compared" in findings.warnings[0]
    assert "has the shape" in differences(lambda x: np.sin(x * 1e6).T)


def test_a_damaged_outcome_is_converted_again(convert):
    (convert(SUCCEED).with_name("outcome.json")).write_text("")
    with pytest.raises(CheckError, match="'y' is off"):
        convert(SUCCEED.replace('"differences": []', DIFFERENCES))


@pytest.fixture
def differing(convert, tmp_path, cli, monkeypatch):
    """a.tflite, whose conversion is in the cache and is known to differ, and its package."""
    net = Net()
    model = net.save(tmp_path, net.op("Neg", net.input(4)))
    script = SUCCEED.replace('"differences": []', DIFFERENCES)
    script += f"import shutil; shutil.copy({str(model)!r}, 'model.onnx')"
    with pytest.raises(CheckError):
        convert(script)
    monkeypatch.delenv("TVMDEPLOY_NO_CACHE")
    accepted = cli("compile", "a.tflite", "--accept-conversion")
    assert accepted.status == 0 and "'y' is off" in accepted.stderr


def test_a_conversion_that_differs_stops_every_use_until_it_is_accepted(cli, differing):
    commands = [
        ["compile", "a.tflite", "-o", "other.tar"],
        ["compile", "a.tflite", "-o", "other.tar", "--no-verify"],
        ["run", "a.tflite"],
        ["verify", "a.tflite", "module.tar"],
        ["tune", "a.tflite", "--tasks=list"],
    ]
    for command in commands:
        cli(*command).assert_refused(1, "a.tflite", "'y' is off", "--accept-conversion")
        accepted = cli(*command, "--accept-conversion")
        assert accepted.status == 0 and "'y' is off" in accepted.stderr
    cli("tune", "a.tflite", "-o", "records.jsonl").assert_refused(1, "'y' is off")
    assert cli("inspect", "a.tflite").status == 0
    with pytest.raises(CheckError, match="'y' is off"):
        tvmdeploy.Session("a.tflite")
    tvmdeploy.Session("a.tflite", accept_conversion=True).close()

    suite = """version = 1
        settings = { launches = 3, runs = 1 }
        [[case]]
        name = "a"
        model = "a.tflite"
    """
    Path("suite.toml").write_text(suite)
    refused = cli("bench", "suite.toml", "--history=h.db")
    assert refused.status != 0 and "'y' is off" in refused.stdout + refused.stderr
    Path("suite.toml").write_text(suite + "accept_conversion = true")
    assert cli("bench", "suite.toml", "--history=h.db").status == 0
