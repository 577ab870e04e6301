"""Reading suites: expansion, names and faults."""

import inspect
import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tvmdeploy
from tvmdeploy.errors import InputError
from tvmdeploy.regression.outcome import Metrics
from tvmdeploy.regression.suite import Case, Settings, load_suite
from tvmdeploy.regression.suite.keys import BUDGETS, CASE_KEYS, COMPILE_KEYS, SETTING_KEYS

NET = '[[case]]\nname = "net"\nmodel = "net.onnx"\n'


@pytest.fixture
def load(tmp_path):
    for name in ("net.onnx", "big.onnx", "old.tar", "fast.jsonl", "in.npz"):
        (tmp_path / name).touch()

    def load(text, encoding="utf-8"):
        (tmp_path / "s.toml").write_bytes(text.encode(encoding))
        return load_suite(tmp_path / "s.toml")

    return load


def series(suite):
    return {(case.name, case.on): case for case in suite.cases}


def faults(load, text):
    with pytest.raises(InputError) as raised:
        load(text)
    return [line.partition("s.toml:")[2] for line in str(raised.value).splitlines()]


def test_the_smallest_suite(load, tmp_path):
    suite = load(NET + 'on = "adb"\nthreads = 1')
    assert suite.cases == (Case("net", model=tmp_path / "net.onnx", on="adb", threads=1),)
    assert suite.settings.min_change == 0.05


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_files(load, encoding):
    text = NET.replace('"net"', '"réseau"')
    assert load(text.replace("\n", "\r\n"), encoding) == load(text)


def test_defaults_matrices_and_budgets(load, tmp_path):
    suite = load("""
        [defaults]
        threads = 1
        opt_level = 2
        budgets = { median_ms = 9, package_mb = 1.5 }
        [matrix]
        on = ["adb", { on = "local", budgets.median_ms = false }]
        tuning_records = [false, "fast.jsonl"]
        [[case]]
        model = "net.onnx"
        on = "adb"
        matrix.device = ["llvm", "opencl"]
        [[case]]
        package = "old.tar"
    """)
    cases = series(suite)
    assert list(cases) == [
        ("net", "adb"),
        ("net/tuning_records=fast", "adb"),
        ("net/device=cl", "adb"),
        ("net/device=cl/tuning_records=fast", "adb"),
        ("old", "adb"),
        ("old", "local"),
    ]
    assert cases["net/device=cl/tuning_records=fast", "adb"].compile_options == {
        "opt_level": 2,
        "target": "opencl, llvm",
        "tuning_records": tmp_path / "fast.jsonl",
    }
    assert cases["net", "adb"].budgets == {"median_ms": 9, "package_bytes": 1_500_000}
    assert cases["old", "local"] == Case(
        "old", package=tmp_path / "old.tar", threads=1, budgets={"package_bytes": 1_500_000}
    )


def test_a_matrix_alone_is_a_suite(load):
    suite = load("""[matrix]
        model = [{ model = "net.onnx", input_shapes.x = [1, 3] }, "big.onnx"]
        package = ["old.tar"]""")
    assert [(case.name, case.compile_options) for case in suite.cases] == [
        ("net", {"input_shapes": {"x": (1, 3)}}),
        ("big", {}),
        ("old", {}),
    ]


# The first value of each is the one that the case has without the axis.
AXES = {
    "model": ['"net.onnx"', '"big.onnx"'],
    "on": ['"local"', '"adb"', '"ssh://board"'],
    "threads": ["1", "2", "false"],
    "device": ['"cpu"', '"cl"'],
    "opt_level": ["3", "0"],
    "target": ["false", '"opencl, android-arm64"'],
    "cpu_fallback": ["false", "true"],
    "tuning_records": ["false", '"fast.jsonl"'],
    "input_shapes": ["false", "{ x = [1, 3] }", "{ x = [8, 3] }"],
}


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(sorted(AXES)), min_size=1, max_size=4, unique=True), st.data())
def test_a_growing_matrix_keeps_every_series(load, keys, data):
    def expanded(axes):
        lines = [f"matrix.{key} = [{', '.join(values)}]" for key, values in axes]
        cases = series(load(NET + "threads = 1\n" + "\n".join(lines)))
        return {
            key: (
                case.model,
                case.threads,
                case.device or "cpu",
                {"opt_level": 3, **case.compile_options},
            )
            for key, case in cases.items()
        }

    small = [(key, AXES[key][: data.draw(st.integers(1, 2))]) for key in keys[1:]]
    large = [(key, data.draw(st.permutations(AXES[key]))) for key in reversed(keys)]
    before, after = expanded(small), expanded(large)
    assert {key: after.get(key) for key in before} == before


def test_all_faults_come_at_once_with_their_lines(load):
    text = """[settings]
        launchs = 5
        [[case]]
        model = "nett.onnx"
        threads = "2"
        [[case]]
        model = "net.onnx"
        matrix.on = [
            "local",
            "abd",
        ]
        [case.budgets]
        median = 3
    """
    _, launches, model, threads, on, budget = faults(load, text)
    assert launches == "2: [settings], launchs: unknown key. Did you mean 'launches'?"
    assert model.startswith("4: [[case]] 1, model:") and model.endswith("mean 'net.onnx'?")
    assert threads.startswith("5: [[case]] 1, threads:") and "without quotes" in threads
    assert on == "10: [[case]] 2, matrix.on: cannot run on 'abd'. Did you mean 'adb'?"
    assert budget == "13: [[case]] 2, budgets.median: unknown key. Did you mean 'median_ms'?"


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("", 1, "no cases"),
        ("version = 2\nnovelty = 1", 1, "Upgrade"),
        ('[case]\nmodel = "net.onnx"', 1, "double brackets"),
        ('[[cases]]\nmodel = "net.onnx"', 1, "Did you mean 'case'"),
        ('[[case]]\nmodle = "net.onnx"', 2, "Did you mean 'model'"),
        ('[[case]]\nname = "x"', 1, "nothing to run"),
        ('[[case]]\nmodel = "C:\\Users\\net.onnx"', 2, "with /"),
        (NET + NET, 4, "two cases on local are called 'net'"),
        (NET + "on = adb", 4, "quotes"),
        (NET + "threads =\xa01", 4, "invisible"),
        (NET + 'on = "pi@board"', 4, "'ssh://pi@board'"),
        (NET + 'on = "ssh://board:99999"', 4, "ssh://[user@]host[:port]"),
        (NET + 'device = "adb"', 4, 'the key "on"'),
        (NET + "threads = [1, 2]", 4, "matrix"),
        (NET + "threads = true", 4, "whole number"),
        (NET + "launches = 5", 4, "[settings]"),
        (NET + "median_ms = 5", 4, "budgets"),
        (NET + "budgets.p90_ms = nan", 4, "above 0"),
        (NET + 'target = "llvm mcpu=x"', 4, "stray word"),
        (NET + 'disabled_pass = ["fuze"]', 4, "fuse"),
        (NET + 'package = "old.tar"', 4, "Keep one"),
        (NET + 'expected_outputs = "in.npz"', 4, "no inputs"),
        (NET + 'device = "cl"\ntarget = "android-arm64"', 1, "'opencl, android-arm64'"),
        (NET + "matrix.threads = 2", 4, "list"),
        (NET + "matrix.threads = [2, 2]", 4, "twice"),
        ('[matrix]\nmodel = ["big.onnx"]\n' + NET, 2, "never run"),
        ('[[case]]\npackage = "old.tar"\nopt_level = 1', 3, "compiled already"),
    ],
)
def test_a_fault_has_its_line_and_remedy(load, text, line, advice):
    (fault,) = faults(load, text)
    assert fault.startswith(f"{line}: ") and advice in fault


def test_no_value_of_any_key_crashes(load):
    odd = [True, False, -1, 1.5, "", "x" * 5000, "~nobody/x", "\0", "{", [], [[1]], [False]]
    written = [*map(json.dumps, odd), "{}", "{ a = 1 }", "1979-05-27", "inf"]
    for key in [*CASE_KEYS, "budgets", "matrix"]:
        lines = [f"{key} = {value}" for value in written]
        lines += [f"matrix.{key} = [{value}]" for value in written]
        subject = "" if key == "model" else 'model = "net.onnx"\n'
        with pytest.raises(InputError, match=key):
            load("".join(f"[[case]]\n{subject}{line}\n" for line in lines))


def test_the_keys_match_what_they_feed():
    assert COMPILE_KEYS.keys() <= inspect.signature(tvmdeploy.compile).parameters.keys()
    assert list(SETTING_KEYS) == [field.name for field in fields(Settings)]
    assert {metric for metric, _ in BUDGETS.values()} <= {field.name for field in fields(Metrics)}


def test_loading_needs_no_tvm(load):
    path = load(NET + 'target = "raspberry-pi/4b-aarch64"').path
    code = (
        "import sys; from tvmdeploy.regression.suite import load_suite; "
        "load_suite(sys.argv[1]); sys.exit('tvm' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_a_model_that_generates_has_a_case_for_each_phase(load, tmp_path):
    shared = "[defaults]\ncontext = 99\ndims = { n = 2 }\nbudgets.decode_tokens_per_s = 30\n"
    ordinary, prefill, decode = load(f'{shared}{NET}[[case]]\nmodel = "Owner/Chat2.5-1B"').cases
    assert ordinary == Case("net", tmp_path / "net.onnx", dims={"n": 2})
    same = {"model": Path("Owner/Chat2.5-1B"), "compile_options": {"context": 99}}
    assert prefill == Case("Chat2.5-1B/prefill", phase="prefill", **same)
    assert decode == Case("Chat2.5-1B/decode", phase="decode", min_tokens_per_s=30, **same)


def test_a_key_of_the_other_kind_of_model_and_a_mistyped_folder_are_faults(load, tmp_path):
    assert "does not generate tokens" in faults(load, NET + "context = 99")[0]
    assert "generates tokens" in faults(load, '[[case]]\nmodel = "a/b"\nfill_mode = "ones"')[0]
    (tmp_path / "models").mkdir()
    assert "there is no" in faults(load, '[[case]]\nmodel = "models/chat"')[0]
