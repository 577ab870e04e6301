"""The arithmetic and the bookkeeping of `generate` and `transcribe`, without the peers."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import generate
from benchmarks.generative import perplexity, transcribers, writers
from benchmarks.generative.sides import Side, started
from benchmarks.generative.speeds import is_contender, standings
from benchmarks.transcribe import words
from tests import generative_models
from tvmdeploy.errors import CheckError, InputError


def side(name, is_peer):
    return Side(name, object, Path(name), python=Path(sys.executable) if is_peer else None)


def test_the_speed_up_is_over_the_fastest_settings_of_any_peer():
    ours, slow, fast, other = side("ours", False), *(side(name, True) for name in "aab")
    found = standings({ours: [1, 2, 1], slow: [9, 9, 9], fast: [2, 4, 3], other: [1, 5, 5]})
    assert [(name, each.seconds) for name, each in found.items()] == [
        ("ours", 1),
        ("a", 3),
        ("b", 5),
    ]
    assert (found["a"].side, found["a"].speed_up) == (fast, None)
    assert found["ours"].speed_up.median == 2


def test_only_a_runtime_s_own_faster_settings_rule_a_side_out():
    seconds = {side("a", True): 1, side("a", True): 2, side("a", True): 9, side("b", True): 9}
    assert [is_contender(each, seconds) for each in seconds] == [True, True, False, True]


def test_perplexity():
    uniform = [writers.log_probability(np.full(50, 1e4, "float32"), token) for token in range(4)]
    assert perplexity.perplexity(uniform) == pytest.approx(50)
    reference = [-1.0, -7.0, -3.0]
    worse = [each - math.log(1.1) for each in reference]
    assert perplexity.excess(worse, reference) == pytest.approx((0.1, 0), abs=1e-9)


def test_windows_follow_each_other_and_a_short_text_is_refused(tmp_path):
    tokenizer = generative_models.optimum_decoder(tmp_path / "model") / "tokenizer.json"
    (text := tmp_path / "text").write_text("1" * perplexity.WINDOW + "2" * perplexity.WINDOW)
    first, second = perplexity.read_windows(text, tokenizer, 2)
    assert len(first) == len(second) == perplexity.WINDOW
    assert len({*first}) == len({*second}) == 1 and first != second
    with pytest.raises(InputError, match="has 1024 tokens, and 3 windows take 1536"):
        perplexity.read_windows(text, tokenizer, 3)


def test_only_case_and_punctuation_may_differ():
    assert words(" And so, don't ask.") == words("and so don't ask") != words("and so do ask")


def test_the_later_turn_fills_the_context():
    used = generate.KEPT_TOKENS[-1] + generate.PROMPT_TOKENS + 1 + generate.NEW_TOKENS
    assert used == generate.CONTEXT


def test_a_side_that_fails_is_named():
    broken = Side("absent", transcribers.Tvmdeploy, Path("absent.tar"))
    with pytest.raises(CheckError, match="absent fails on absent"), started([broken], 1):
        pass


def test_our_side_in_its_own_process(decoder_package):
    with started([Side("ours", writers.Tvmdeploy, decoder_package.path)], 1) as (running,):
        running.do("generate", kept=0, prompt=[1, 2, 3, 4], count=1)
        assert min(running.do("generate", kept=4, prompt=[5] * 8, count=3)) > 0
        assert max(running.do("score", prompt=[1, 2], tokens=[3, 4])) < 0
        assert running.do("peak_bytes") > 0
