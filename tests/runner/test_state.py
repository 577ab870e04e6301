import numpy as np
import pytest

from tests.runner.generating_packages import CONTEXT, accumulator, language_model, logits_after


def test_state_starts_as_zeros_and_lasts_from_run_to_run(rtvm):
    x = np.arange(4, dtype=np.float32)
    assert rtvm.run(accumulator(), {"x": x})["y"].tolist() == x.tolist()
    outputs = rtvm.run(accumulator(), {"x": x}, "--profile", "--dry-run=1", "--run-count=2")
    assert outputs["y"].tolist() == (3 * x).tolist()


def test_a_step_writes_at_an_open_place_up_to_the_end_of_the_state(rtvm):
    outputs = rtvm.run(language_model(), {"tokens": [5, 6], "position": CONTEXT - 2})
    assert outputs["logits"].tolist() == logits_after([0] * (CONTEXT - 2) + [5, 6]).tolist()
    message = rtvm.refuse(language_model(), {"tokens": [5, 6], "position": CONTEXT - 1})
    assert "need 808 bytes of the state 'cache', which has 800" in message


def test_only_the_state_in_use_costs_memory(rtvm):
    report = rtvm.report(language_model(context=1 << 24))
    assert report["peak_rss_bytes"] < rtvm.report(language_model())["peak_rss_bytes"] + (1 << 20)


@pytest.mark.parametrize("change", [{"shape": [5]}, {"dtype": "int32"}])
def test_state_must_be_as_it_is_declared(rtvm, change):
    files = accumulator()
    files.manifest["metadata"]["state"][0] |= change
    assert "the state 'total' is not" in rtvm.refuse(files)


def test_state_must_be_required(rtvm):
    files = accumulator()
    del files.manifest["metadata"]["plans"][0]["requires"]
    assert "writes to an input or a weight" in rtvm.refuse(files)
