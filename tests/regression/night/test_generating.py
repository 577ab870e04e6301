"""Nights of models that generate tokens."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import generative_models
from tvmdeploy.package.npz import write_npz
from tvmdeploy.regression.night.generated_outputs import find_generated_fault
from tvmdeploy.regression.night.reference import Expectation

SETTINGS = "[settings]\nlaunches = 3\nruns = 2\nmin_change_percent = 100\n"
CHAT = '[[case]]\nname = "chat"\npackage = "chat.tar"\nthreads = 1\n'


@pytest.fixture
def bench(cli):
    def night(cases, *options):
        Path("suite.toml").write_text(SETTINGS + cases)
        ran = cli("bench", "suite.toml", "--history", "h.db", "--json", "out.json", *options)
        assert "Traceback" not in ran.stderr, ran.stderr
        return ran, *json.loads(Path("out.json").read_text())["outcomes"]

    return night


def test_each_phase_is_a_series_with_a_rate_and_a_budget(bench, cli, decoder_package):
    shutil.copy(decoder_package.path, "chat.tar")
    budgets = "budgets = { prefill_tokens_per_s = 1, decode_tokens_per_s = 1e9 }"
    ran, prefill, decode = bench(f"{CHAT}prompt_tokens = 9\n{budgets}", "--markdown", "m.md")
    assert (prefill["case"], prefill["status"]) == ("chat/prefill", "new"), prefill["message"]
    assert (decode["case"], decode["status"]) == ("chat/decode", "over-budget")
    for outcome, tokens in ((prefill, 9), (decode, 1)):
        rate = 1000 * tokens / outcome["metrics"]["median_ms"]
        assert outcome["tokens_per_s"] == pytest.approx(rate)
        assert f"{rate:.1f}" in ran.stdout and f"| {rate:.1f} |" in Path("m.md").read_text()
    assert "under the budget of 1000000000.0" in ran.stdout

    assert cli("report", "--history", "h.db", "--csv", "r.csv", "-o", "r.html").status == 0
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    rates = [float(row["tokens_per_s"]) for row in rows]
    assert rates == [decode["tokens_per_s"], prefill["tokens_per_s"]]
    assert '"tokens_per_s":[' in Path("r.html").read_text()


def test_a_slower_prefill_is_a_regression_with_its_kernels(bench, decoder_package):
    shutil.copy(decoder_package.path, "chat.tar")
    only = ("--case", "*/prefill")
    bench(f"{CHAT}prompt_tokens = 2\nnew_tokens = 2", *only)
    ran, slow = bench(f"{CHAT}prompt_tokens = 300\nnew_tokens = 2", *only)
    assert (ran.status, slow["status"]) == (1, "regression"), slow["message"]
    assert slow["change"]["interleaved"] and slow["kernel_changes"]
    assert "sizes" in [cause["what"] for cause in slow["causes"]]


def test_a_prompt_that_does_not_fit_is_refused(bench, decoder_package):
    shutil.copy(decoder_package.path, "chat.tar")
    ran, *outcomes = bench(f"{CHAT}prompt_tokens = 300\nnew_tokens = 30")
    assert ran.status == 4
    assert all("take 331 tokens, and the context holds 320" in o["message"] for o in outcomes)


@pytest.mark.parametrize(("gap", "is_wrong"), [(0.001, False), (1.0, True)])
def test_only_a_near_tie_excuses_another_token(decoder_package, tmp_path, gap, is_wrong):
    logits = np.random.default_rng(0).standard_normal((2, 9), "float32")
    write_npz(tmp_path / "good.npz", {"logits": logits, "tokens": np.array([3, 0, 5])})
    actual = {"logits": logits + 0.001, "tokens": np.array([3, 1, 7])}
    build = SimpleNamespace(package=decoder_package, logits_after=lambda *_: np.array([2, 2 + gap]))
    fault = find_generated_fault(build, {}, actual, Expectation(tmp_path / "good.npz", "before"))
    assert ("token 2 is 1 instead of 0" in fault) if is_wrong else not fault


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["optimum_decoder", "t5", "whisper"])
def test_other_weights_are_wrong_until_accepted(bench, cli, kind, on):
    cases = f'[[case]]\nmodel = "v1.5"\ncontext = 32\nthreads = 1\non = "{on}"'
    getattr(generative_models, kind)(Path("v1.5"))
    ran, prefill, decode = bench(cases)
    assert (ran.status, prefill["case"]) == (0, "v1.5/prefill"), ran.stdout
    assert decode["tokens_per_s"] and (prefill["tokens_per_s"] is None) == (kind == "whisper")
    getattr(generative_models, kind)(Path("v1.5"), seed=1)
    ran, *outcomes = bench(cases)
    assert [each["status"] for each in outcomes] == ["wrong-outputs"] * 2, ran.stdout
    assert cli("accept", "--all", "--history", "h.db").status == 0
    ran, *outcomes = bench(cases, "--case", "*/decode")
    assert ran.status == 0, ran.stdout
