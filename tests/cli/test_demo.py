import re

import pytest

from tvmdeploy.demo import comparison


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(comparison, "_ROUNDS", 1)
    monkeypatch.setattr(comparison, "_TRIALS", 3)


def test_the_demo_matches_and_prints_both_latencies(cli, phone):
    outcome = cli("demo", "--on", "adb", "--threads", "1")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert ": match\n" in outcome.stdout
    assert re.search(rf"tvmdeploy +[\d.]+ ms +on adb:{phone.serial}", outcome.stdout)
    assert re.search(r"ONNX Runtime +[\d.]+ ms", outcome.stdout)
    assert re.search(r"After 3 trials: [\d.]+ ms untuned, [\d.]+ ms tuned", outcome.stdout)


def test_a_mismatch_exits_with_1(cli, monkeypatch):
    run_reference = comparison._run_reference

    def slightly_off(*arguments):
        output, times_ms = run_reference(*arguments)
        return output * 1.01, times_ms

    monkeypatch.setattr(comparison, "_run_reference", slightly_off)
    outcome = cli("demo")
    assert outcome.status == 1
    assert "MISMATCH" in outcome.stdout
