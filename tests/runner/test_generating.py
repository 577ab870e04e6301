"""`rtvm --generate`, on a model whose logits follow from every token in its cache."""

import base64
import json
import subprocess

import numpy as np
import pytest

from tests.runner.generating_packages import (
    CONTEXT,
    ENDLESS,
    TABLE,
    VOCABULARY,
    greedy_after,
    language_model,
    logits_after,
)
from tests.runner.packages import add_bias
from tvmdeploy.package.sealing import seal_file


class Client:
    def __init__(self, process):
        self.process = process

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, op, payload=b"", **keys):
        self.write(json.dumps({"op": op, **keys}).encode() + b"\n" + payload)

    def read(self):
        return json.loads(self.process.stdout.readline())

    def finish(self):
        """The request's last line, with the tokens before it."""
        tokens = []
        while (reply := self.read())["event"] == "token":
            tokens.append(reply["token"])
        return reply | {"tokens": tokens}

    def ask(self, op, payload=b"", **keys):
        self.send(op, payload, **keys)
        reply = self.finish()
        assert reply["event"] == "done", reply
        return reply

    def refuse(self, status, op, payload=b"", **keys):
        self.send(op, payload, **keys)
        reply = self.finish()
        assert (reply["event"], reply.get("status")) == ("error", status), reply
        return reply["message"]

    def generate(self, count, **keys):
        return self.ask("generate", max_tokens=count, **keys)["tokens"]

    def holds(self, tokens):
        logits = np.frombuffer(base64.b64decode(self.ask("logits")["logits"]), "<f4")
        return logits.tolist() == logits_after(tokens).tolist()


@pytest.fixture
def start(rtvm):
    processes = []

    def start(model=None, *flags, key=b"", **options):
        model = model or language_model(**options).write(rtvm.folder / f"model{len(processes)}")
        command = [rtvm.program, f"--model={model}", "--generate", "--threads=1", *flags]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        client = Client(processes[-1])
        client.write(key)
        assert client.read()["event"] == "ready"
        return client

    yield start
    for process in processes:
        try:
            assert (process.communicate(timeout=20)[0], process.returncode) == (b"", 0)
        finally:
            process.kill()


def test_any_sequence_of_requests_keeps_the_cache_and_the_history_alike(start):
    client, rng, history = start(), np.random.default_rng(0), []
    for _ in range(300):
        count, action = int(rng.integers(0, CONTEXT - len(history) + 1)), rng.integers(5)
        tokens = rng.integers(0, ENDLESS, count).tolist()
        if action == 0 or not history:
            history += tokens
            reply = client.ask("append", tokens=tokens)
        elif action == 1:
            reply = client.ask("generate", max_tokens=count)
            assert not count or reply["tokens"] == greedy_after(history, count)
            history += reply["tokens"]
        elif action == 2:
            reply = client.ask("score", tokens=tokens[:3])
            for token, score in zip(tokens[:3], reply["log_probabilities"], strict=True):
                logits = logits_after(history).astype(np.float64)
                assert score == pytest.approx(logits[token] - np.logaddexp.reduce(logits), abs=2e-6)
                history.append(token)
        elif action == 3:
            del history[max(len(history) - int(rng.choice([0, 1, 2, 50])), 0) :]
            reply = client.ask("rewind", length=len(history))
        else:
            assert client.holds(history)
            continue
        assert reply["length"] == len(history)
    assert client.ask("reset")["length"] == 0


def test_generation_says_why_it_ended(start):
    expected = greedy_after([1], CONTEXT - 1)
    client = start(stop_tokens=[expected[2]])
    client.ask("append", tokens=[1])
    for keys, count, reason in [
        ({"stop_tokens": None}, 3, "stop_token"),
        ({"max_tokens": 2}, 2, "max_tokens"),
        ({"stop_tokens": [expected[0]]}, 1, "stop_token"),
        ({"stop_tokens": []}, CONTEXT - 1, "context_full"),
        ({"ignore_stop_tokens": True, "max_tokens": CONTEXT - 1}, CONTEXT - 1, "max_tokens"),
    ]:
        client.ask("rewind", length=1)
        reply = client.ask("generate", **keys)
        assert (reply["tokens"], reply["reason"]) == (expected[:count], reason)
    assert client.ask("generate")["reason"] == "context_full"


@pytest.mark.parametrize("vocabulary", [70, 128])
def test_suppressed_tokens_are_chosen_only_if_they_are_allowed(start, vocabulary):
    table = np.arange(vocabulary, 0, -1, dtype=np.float32)[None]
    client = start(table=table, suppressed_tokens=[0], suppressed_first_tokens=[1])
    client.ask("append", tokens=[9])
    assert client.generate(2) + client.generate(1) == [2, 1, 1]
    client.ask("rewind", length=1)
    assert client.generate(1) + client.generate(1, allowed_tokens=[7, 0]) == [2, 0]
    assert "Every token is suppressed" in client.refuse(4, "generate", allowed_tokens=[])


def probabilities(logits, temperature, top_k=0, top_p=1.0):
    """As transformers' logits processors give them."""
    scores = logits.astype(np.float64) / temperature
    if top_k:
        scores[scores < np.sort(scores)[-min(top_k, len(scores))]] = -np.inf
    order = np.argsort(-scores, kind="stable")
    weights = np.exp(scores - np.logaddexp.reduce(scores))
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[1:][before[1:] >= top_p]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.7},
        {"temperature": 1, "top_k": 3},
        {"temperature": 2.5, "top_k": 40},
        {"temperature": 1, "top_k": 10**6, "top_p": 0.35},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1e-300},
    ],
)
def test_samples_follow_the_distribution(start, sampling):
    logits = np.round(np.random.default_rng(1).normal(0, 2, 300), 1).astype(np.float32)  # with ties
    logits[-1], draws = -np.inf, 4000
    client = start(table=logits[None], context=draws + 1, sampling=sampling)
    client.ask("append", tokens=[0])
    counts = np.bincount(client.generate(draws, seed=1), minlength=len(logits))
    expected = draws * probabilities(logits, **sampling)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


def test_a_seed_repeats_the_tokens_and_requests_override_the_package(start):
    client = start(None, f"--seed={2**64 - 1}", sampling={"temperature": 1.0, "top_p": 0.9})
    client.ask("append", tokens=[1])
    results = []
    for keys in [{}, {"seed": 2**64 - 1}, {}, {"seed": 5}, {"temperature": 0}, {"top_k": 1}]:
        client.ask("rewind", length=1)
        results.append(client.generate(20, **keys))
    assert results[2] != results[0] == results[1] != results[3]
    assert results[4] == results[5] == greedy_after([1], 20)


def test_bad_requests_change_nothing(start):
    client = start()
    assert "history is empty" in client.refuse(2, "generate")
    client.ask("append", tokens=[1, 2])
    for status, op, keys, message in [
        (4, "append", {"tokens": [1, VOCABULARY]}, "token 70 is outside the vocabulary of 70"),
        (4, "score", {"tokens": [-1]}, "token -1 is outside"),
        (4, "append", {"tokens": [2**32]}, "token 4294967296 is outside"),
        (4, "generate", {"allowed_tokens": [70]}, "token 70 is outside"),
        (4, "append", {"tokens": [1] * 99}, "101 tokens, with the 2 of the history, and the co"),
        (4, "rewind", {"length": 3}, "Cannot keep 3 tokens of a history of 2"),
        (2, "rewind", {"length": -1}, "expected an integer from 0"),
        (2, "append", {}, "it has no 'tokens'"),
        (2, "generate", {"temprature": 1}, "'generate' has no key 'temprature'"),
        (2, "generate", {"temperature": -0.5}, "temperature of 0 or more"),
        (2, "generate", {"temperature": True}, "expected a number"),
        (2, "generate", {"top_p": 1.01}, "top_p from 0 to 1"),
        (2, "generate", {"top_k": -1}, "top_k of 0 or more"),
        (2, "encode", {"tokens": [1]}, "no encoder"),
        (2, "encode", {"samples": 1, "payload": b"\n{\n\n"}, "takes no audio"),
        (2, "sing", {}, "there is no op 'sing'"),
    ]:
        assert message in client.refuse(status, op, **keys)
    client.write(b"\r\n\xff{\n")
    assert "it is not JSON" in client.read()["message"]
    assert client.holds([1, 2])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_no_numbers_are_an_error(start, value):
    table = TABLE.copy()
    table[2, 65] = value  # the row of the history [1]
    client = start(table=table)
    client.ask("append", tokens=[1])
    assert "NaN or infinite" in client.refuse(4, "generate")
    assert client.ask("append", tokens=[2])["length"] == 2
    assert client.generate(1) == greedy_after([1, 2], 1)


def test_a_cancel_ends_the_requests_before_it_and_no_later_one(start):
    client = start()
    client.send("cancel")
    client.ask("append", tokens=[1, 2])
    client.send("append", tokens=[3] * 40 + [ENDLESS])
    client.send("generate")
    client.send("rewind", length=2)
    client.send("cancel")
    append, generate, rewind = client.finish(), client.finish(), client.finish()
    assert (append["status"], append["length"]) == (5, 2)
    assert (generate["reason"], generate["tokens"], rewind["event"]) == ("cancelled", [], "done")
    assert client.holds([1, 2])


def test_tokens_arrive_as_they_come_and_stay_after_a_cancel(start):
    client = start(table=np.arange(VOCABULARY, dtype=np.float32)[None])
    client.ask("append", tokens=[1])
    client.send("generate")
    assert client.read() == {"event": "token", "token": ENDLESS}
    client.send("cancel")
    reply = client.finish()
    assert (reply["reason"], reply["length"]) == ("cancelled", 2)


def test_the_encoder_and_the_decoder_share_state(start):
    client = start(source="tokens", start_tokens=[3, 4])
    assert "Encode a source first" in client.refuse(2, "append", tokens=[1])
    for source in ([5, 6, 7], [8]):
        assert client.ask("encode", tokens=source)["length"] == 2
        assert client.generate(4) == greedy_after([*source, 3, 4], 4)
    assert "9 tokens, and the encoder takes 1 to 8" in client.refuse(4, "encode", tokens=[1] * 9)
    client.ask("rewind", length=0)
    client.ask("append", tokens=[2])
    assert client.holds([8, 2])
    client.ask("reset")
    assert "Encode a source first" in client.refuse(2, "generate")


def test_audio_follows_its_line_or_lies_in_a_file(start, tmp_path):
    client = start(source="audio", start_tokens=[3])
    samples = np.float32([1, 2, 3, 4, 5])
    client.ask("encode", samples.tobytes(), samples=5)
    assert "9 samples" in client.refuse(4, "encode", b"\n" * 36, samples=9)
    assert "NaN" in client.refuse(4, "encode", np.float32([np.nan]).tobytes(), samples=1)
    assert "takes audio" in client.refuse(2, "encode", tokens=[1])
    assert "gone" in client.refuse(4, "encode", file=str(tmp_path / "gone"))
    assert client.holds([1, 2, 3, 4, 5, 3])
    samples[:2].tofile(tmp_path / "short")
    client.ask("encode", file=str(tmp_path / "short"))
    assert client.holds([1, 2, 0, 0, 3])


def test_the_report_keeps_the_phases_apart(start):
    client = start(None, "--profile", source="tokens")
    client.ask("encode", tokens=[1, 2, 3])
    client.ask("append", tokens=[1] * 65)
    client.generate(5)
    report = client.ask("report", clear=True)["report"]
    assert report["threads"] == 1 and report["peak_rss_bytes"] > 0
    for phase, runs, tokens in [("encode", 1, 3), ("prefill", 3, 65), ("decode", 4, 4)]:
        cost, last = report[phase], report[phase]["kernels"][-1]
        assert (cost["runs"], cost["tokens"], last["calls"]) == (runs, tokens, runs)
        assert 0 < last["median_ms"] < cost["ms"]
        assert phase == "encode" or (last["flops"], last["sources"]) == (tokens, ["head"])
    assert client.ask("report")["report"]["decode"]["runs"] == 0


def test_the_key_is_the_first_line(start, tmp_path):
    key = bytes(range(32))
    seal_file(language_model().write_tar(tmp_path / "plain.tar"), tmp_path / "sealed", key)
    lines = f'{key.hex()}\n{{"op": "append", "tokens": [1]}}\n'.encode()
    client = start(tmp_path / "sealed", "--key-file=-", key=lines)
    assert client.finish()["length"] == 1


def test_requests_are_finished_after_the_end_of_the_input(rtvm):
    model = language_model().write(rtvm.folder / "model")
    requests = '{"op": "append", "tokens": [1]}\n{"op": "generate", "max_tokens": 3}'
    result = rtvm.call(f"--model={model}", "--generate", input=requests)
    events = [json.loads(line)["event"] for line in result.stdout.splitlines()]
    assert (result.returncode, events) == (0, ["ready", "done", "token", "token", "token", "done"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (None, "does not generate tokens"),
        ({"vocabulary": 71}, "'decode' does not fit"),
        ({"chunk": 33}, "'decode' does not fit"),
        ({"chunk": 0}, "chunk of 0"),
        ({"stop_tokens": [70]}, "token 70"),
        ({"sampling": {"top_p": 2}}, "sampling is out of range"),
        ({"files": {"a": "b"}}, "'a' is not in mod.params"),
    ],
)
def test_a_package_must_fit_its_description(rtvm, keys, message):
    model = (language_model(**keys) if keys else add_bias()).write(rtvm.folder / "model")
    assert message in rtvm.error_of(rtvm.call(f"--model={model}", "--generate", input=""))


def test_flags_of_single_runs_are_refused(rtvm):
    assert "--generate and --output" in rtvm.refuse(language_model(), None, "--generate", code=2)
