import contextlib
import csv
import io
import json
import sqlite3

import pytest

from tests.regression.report.histories import AWKWARD, steady, write_history
from tvmdeploy.regression.outcome import Status

CASES = {
    "net[cpu]": steady(2) + steady(1, 12.0, Status.REGRESSION),
    "net-gpu": [*steady(2), (Status.DEVICE_ERROR, None)],
    "other": steady(3),
}


@pytest.fixture
def history(tmp_path):
    return write_history(tmp_path / "h.db", CASES, accepted={("net[cpu]", 2)})


def rows(cli, history, *options):
    result = cli("report", "--history", history, "--csv", "-", *options)
    assert result.status == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout, newline="")))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_page_is_the_default_output_and_the_history_stays_as_it_was(cli, history, tmp_path):
    before = history.read_bytes(), history.stat().st_mtime_ns
    assert cli("report", "--history", history, "--csv", "a.csv", "--json", "a.json").status == 0
    assert names_in(tmp_path) == ["a.csv", "a.json", "h.db"]
    assert cli("report", "--history", history).status == 0
    assert (tmp_path / "report.html").read_text().startswith("<!doctype html>")
    assert (history.read_bytes(), history.stat().st_mtime_ns) == before


def test_csv_has_a_row_for_each_measurement(cli, history):
    table = rows(cli, history)
    assert len(table) == 9
    assert (table[2]["status"], table[2]["median_ms"]) == ("device-error", "")
    assert table[5] == {
        **{"schema": "1", "case": "net[cpu]", "device": "local", "run": "3", "label": "n2"},
        **{"started": "2026-01-03T02:00:00Z", "status": "regression", "median_ms": "12.0"},
        **{"p90_ms": "13.0", "p99_ms": "14.0", "low_ms": "11.75", "high_ms": "12.25"},
        **{"load_ms": "30.0", "first_run_ms": "20.0", "peak_rss_bytes": "67108864"},
        **{"package_bytes": "8388608", "ratio": "1.2", "changed": "compiler"},
        **{"accepted": "true", "accept_reason": "worth it", "package": "abc"},
        "tokens_per_s": "",
    }


def test_json_has_the_samples_and_is_strict(cli, history):
    text = cli("report", "--history", history, "--json", "-").stdout
    document = json.loads(text, parse_constant=pytest.fail)
    assert (document["schema"], len(document["measurements"])) == (1, 9)
    found = document["measurements"][5]
    assert set(found) == {
        *("case", "device", "status", "message", "metrics", "change", "regressions", "since"),
        *("causes", "kernel_changes", "overruns", "conditions", "duration_s", "run", "changed"),
        *("accepted", "package", "context", "samples_ms", "kernels", "tokens_per_s"),
    }
    assert found["run"] == {"id": 3, "started": "2026-01-03T02:00:00Z", "label": "n2"}
    assert found["samples_ms"] == [[12, 0.1], [12]]
    assert (found["kernels"][1]["sources"], found["kernels"][1]["median_ms"]) == (["Gemm"], 6)
    assert (found["change"]["ratio"], found["change"]["high"]) == (1.2, None)


def test_names_stay_text_in_exports(cli, tmp_path):
    risky = [AWKWARD, "+1", "-1", "@a", " =a", "\ta", "\ra", "'a"]
    plain = ['a"b,c\r\nd', "a=b"]
    history = write_history(tmp_path / "h.db", dict.fromkeys(risky + plain, steady(1)), text="=")
    cli("report", "--history", history, "--csv", "a.csv", "--json", "a.json")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    assert {row["case"] for row in table} == {*plain, *(f"'{name}" for name in risky)}
    assert {(row["device"], row["label"]) for row in table} == {("'=local", "'=n0")}
    measurements = json.loads((tmp_path / "a.json").read_text())["measurements"]
    assert {each["case"] for each in measurements} == {*risky, *plain}


def test_filters_choose_cases_and_days(cli, history):
    def cases(*options):
        return {row["case"] for row in rows(cli, history, *options)}

    assert cases("--case", "net*") == {"net[cpu]", "net-gpu"}
    assert cases("--case", "net[cpu]", "--case", "other") == {"net[cpu]", "other"}
    one_day = rows(cli, history, "--since", "2026-01-02", "--until", "2026-01-02")
    assert [row["label"] for row in one_day] == ["n1"] * 3


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--case", "othr"], 4, "The nearest is 'other'"),
        (["--since", "2027-01-01", "--json", "-"], 4, "no measurements in that period"),
        (["--since", "monday"], 2, "is not a date"),
        (["--since", "2026-01-02", "--until", "2026-01-01"], 2, "later than --until"),
        (["-o", "h.db"], 2, "would replace the history"),
        (["--csv", "h.db-journal"], 2, "part of the history"),
        (["--csv", "a", "--json", "./a"], 2, "two outputs"),
        (["--csv", "a", "--json", "absent/a"], 4, "there is no folder"),
    ],
)
def test_bad_options_write_nothing(cli, history, tmp_path, options, status, message):
    result = cli("report", "--history", history, *options)
    assert (result.status, result.stdout) == (status, "")
    assert message in result.stderr
    assert names_in(tmp_path) == ["h.db"]


def run_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "there is no history"),
        (lambda path: path.write_text("notes"), "not a tvmdeploy history"),
        (lambda path: path.write_bytes(path.read_bytes()[:10000]), "is damaged"),
        (lambda path: run_sql(path, "UPDATE details SET outcome = '{'"), "is damaged"),
        (lambda path: run_sql(path, "DELETE FROM series"), "has no measurements yet"),
        (lambda path: run_sql(path, "PRAGMA user_version = 99"), "Upgrade tvmdeploy"),
    ],
)
def test_an_unusable_history_is_explained_and_untouched(cli, history, tmp_path, spoil, message):
    spoil(history)
    before = history.read_bytes()
    result = cli("report", "--history", history)
    assert result.status == 4
    assert message in result.stderr
    assert (history.read_bytes(), names_in(tmp_path)) == (before, ["h.db"])
