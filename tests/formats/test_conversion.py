"""The child process and the cache, with a script in the converter's place."""

import logging
import os
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats import conversion, onnx_file_of, store
from tvmdeploy.frontend.formats.child.comparison import Original, compare
from tvmdeploy.frontend.formats.child.shapes import settle_shapes

SUCCEED = """
import os, sys
os.chdir(sys.argv[-1])
print("chatter")
open("model.onnx", "w").close()
open("outcome.json", "w").write('{"warnings": ["it differs"]}')
"""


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
    assert caplog.text.count("it differs") == 2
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
        ({"a": [None]}, {}, {"a": [None]}),
        ({"a": [None, 3]}, {"a": [1, 4]}, {"a": [None, 3]}),
        ({"a": [None, 3]}, {"typo": [1, 3]}, {"a": [None, 3]}),
    ],
)
def test_only_an_open_batch_size_gets_a_default(declared, given, expected):
    assert settle_shapes(declared, given) == expected


def test_a_conversion_that_differs_from_its_framework_is_reported(tmp_path):
    x, y = (helper.make_tensor_value_info(name, 1, [2, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "a.onnx")

    def warnings(function):
        return "".join(compare(Original("Keras", lambda a: [function(*a)]), tmp_path / "a.onnx"))

    assert warnings(lambda x: -x * 1.0001) == ""
    assert "'y' is off by up to 0.1," in warnings(lambda x: 0.1 - x)
    assert "'y' is off by" in warnings(lambda x: x * np.nan)
    assert "shape [2, 3], not [3, 2]" in warnings(lambda x: -x.T)
    assert "could not be compared" in warnings(lambda x: x[9])
