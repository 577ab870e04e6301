import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

import tvmdeploy
from tests.generation import toys
from tests.generation.toys import always, chat_prompt, ids, text_of, toy
from tests.rig import PATIENCE_S, wait_until
from tests.runner.generating_packages import CONTEXT, greedy_after, logits_after
from tvmdeploy.package.sealing import seal_file

COMMAND = [sys.executable, "-m", "tvmdeploy", "generate"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("toys")


@pytest.fixture(scope="module")
def chat(folder):
    return toy(folder / "chat.tar").path


@pytest.fixture(scope="module")
def speech(folder):
    return toy(folder / "speech.tar", source="audio", start_tokens=[toys.BOS]).path


@pytest.fixture(scope="module")
def stuck(folder):
    return toy(folder / "stuck.tar", table=always("!")).path


@pytest.fixture
def generate(cli):
    def invoke(*arguments):
        outcome = cli("generate", *arguments, "--json", "out.json")
        assert outcome.status == 0, outcome.stderr
        return json.loads(Path("out.json").read_text()), outcome

    return invoke


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def restore_interrupt():
    """A background job inherits an ignored SIGINT, which Python would leave ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_prompt_is_answered_on_any_device(generate, chat, on):
    found, outcome = generate(chat, "--prompt=hi", "--system=Be", "--max-tokens=9", "--on", on)
    assert found["prompt_tokens"] == chat_prompt(("s", "Be"), ("u", "hi"))
    assert found["tokens"] == greedy_after(found["prompt_tokens"], 9)
    assert found["text"] == text_of(found["tokens"]) == outcome.stdout.removesuffix("\n")
    assert min(found[f"{phase}_tokens_per_s"] for phase in ("prefill", "decode")) > 0
    for figure in ("Prefill: 15 tokens at", "Decoding: 9 tokens at", "First token", "Peak memory"):
        assert figure in outcome.stderr


def test_a_special_tokens_spelling_is_that_token_only_with_raw(generate, chat):
    flags = [chat, "--prompt=a</s>", "--max-tokens=1"]
    assert generate(*flags)[0]["prompt_tokens"] == chat_prompt(("u", "a</s>"))
    assert generate(*flags, "--raw")[0]["prompt_tokens"] == [*ids("a"), toys.EOS]


def test_without_a_template_standard_input_is_continued(generate, tmp_path, monkeypatch):
    package = toy(tmp_path / "base.tar", template=None).path
    feed(monkeypatch, "é\nb\n".encode())
    assert generate(package, "--max-tokens=1")[0]["prompt_tokens"] == ids("é\nb")
    assert generate(package, "--max-tokens=1", "--prompt=")[0]["prompt_tokens"] == [toys.BOS]


def test_each_way_to_end(generate, tmp_path):
    package = toy(tmp_path / "curt.tar", table=always("</s>"), stop_tokens=[toys.EOS]).path
    found, outcome = generate(package, "--prompt=a")
    assert (found["tokens"], found["finish"], outcome.stdout) == ([toys.EOS], "stop_token", "")
    found, _ = generate(package, "--prompt=a", "--ignore-eos", "--max-tokens=7")
    assert (found["tokens"], found["finish"]) == ([toys.EOS] * 7, "max_tokens")
    found, outcome = generate(package, "--prompt=a", "--ignore-eos")
    assert len(found["prompt_tokens"] + found["tokens"]) == CONTEXT
    assert f"context of {CONTEXT} tokens is full" in outcome.stderr


def test_the_reported_seed_repeats_a_sample(generate, chat):
    flags = [chat, "--prompt=a", "--max-tokens=30", "--top-p=0.99"]
    first, second = generate(*flags)[0], generate(*flags)[0]
    assert first["tokens"] != second["tokens"]
    assert generate(*flags, f"--seed={first['seed']}")[0]["tokens"] == first["tokens"]


def test_a_sealed_package_is_profiled(generate, cli, chat):
    Path("key").write_text("ab" * 32)
    seal_file(chat, Path("chat.sealed"), b"\xab" * 32)
    cli("generate", "chat.sealed", "--prompt=a").assert_refused(4, "--key-file")
    _, outcome = generate("chat.sealed", "--key-file=key", "--prompt=a", "--profile")
    assert "Kernels of decode" in outcome.stderr and "next_logits" in outcome.stderr
    assert "next_logits" not in outcome.stdout


def test_an_encoder_reads_the_prompt(generate, cli, tmp_path):
    package = toy(tmp_path / "t5.tar", source="tokens", start_tokens=[toys.BOS]).path
    found, _ = generate(package, "--prompt=abc", "--max-tokens=4")
    assert found["prompt_tokens"] == ids("abc")
    assert found["tokens"] == greedy_after([*ids("abc"), toys.BOS], 4)
    cli("generate", package, "--prompt", "a" * 9).assert_refused(4, "9 tokens", "takes 8")


def test_speech_is_transcribed_in_the_likelier_language(generate, speech):
    samples = [9, 10, 11, 12, 13]
    soundfile.write("a.wav", np.array(samples, np.float32), 16_000, "FLOAT")
    languages = {"en": toys.ENGLISH, "de": toys.GERMAN}
    likelier = max(languages, key=lambda code: logits_after([*samples, toys.BOS])[languages[code]])
    (other,) = languages.keys() - {likelier}
    for flags, language, hint in [
        ([], likelier, []),
        (["--language", other, "--prompt=Al"], other, [toys.PREVIOUS, *ids(" Al")]),
    ]:
        found, _ = generate(speech, "--audio=a.wav", "--max-tokens=4", *flags)
        prompt = [*hint, toys.BOS, languages[language], toys.TRANSCRIBE, toys.NO_TIMESTAMPS]
        assert (found["language"], found["prompt_tokens"]) == (language, prompt)
        assert found["tokens"] == greedy_after(samples + prompt, 4)


@pytest.mark.parametrize(
    ("settings", "middle"),
    [
        ({"is_multilingual": False}, []),
        ({"forced_decoder_ids": [[1, toys.GERMAN]]}, [toys.GERMAN, toys.TRANSCRIBE]),
        ({"lang_to_id": {"<|fr|>": 20}, "task_to_id": {"transcribe": 21}}, [20, 21]),
    ],
)
def test_a_speech_models_settings_shape_its_prompt(tmp_path, settings, middle):
    package = toy(tmp_path / "a.tar", source="audio", start_tokens=[toys.BOS], settings=settings)
    result = tvmdeploy.generate(package, audio=[1.0, 2.0], max_tokens=1)
    assert result.prompt_tokens == [toys.BOS, *middle, toys.NO_TIMESTAMPS]


def test_long_audio_is_read_in_windows_and_silence_is_skipped(tmp_path, caplog):
    options = {"table": always("</s>"), "stop_tokens": [toys.EOS], "start_tokens": [toys.BOS]}
    package = toy(tmp_path / "a.tar", source="audio", **options)
    sound = np.arange(30.0)
    result = tvmdeploy.generate(package, audio=sound)
    assert result.report.encode.tokens == sound.size
    assert len(result.tokens) == result.report.encode.runs > 3
    result = tvmdeploy.generate(package, audio=sound, max_tokens=2)
    assert (len(result.tokens), result.finish) == (2, "max_tokens")
    for quiet, phrase in [(np.zeros(30), "is silent"), (np.zeros(0), "has no samples")]:
        assert tvmdeploy.generate(package, audio=quiet).tokens == []
        assert phrase in caplog.text


def test_python_takes_messages_and_streams(chat):
    pieces, turns = [], [("u", "a"), ("a", "b"), ("u", "c")]
    messages = [{"role": role, "content": text} for role, text in turns]
    result = tvmdeploy.generate(chat, messages, max_tokens=9, on_text=pieces.append)
    assert result.prompt_tokens == chat_prompt(*turns)
    assert pieces == list(result.text)


def test_a_package_without_a_tokenizer_serves_ids(cli, tmp_path):
    package = toy(tmp_path / "bare.tar", has_tokenizer=False)
    assert tvmdeploy.generate(package, [9, 10], max_tokens=3).tokens == greedy_after([9, 10], 3)
    cli("generate", package.path, "--prompt=a").assert_refused(4, "has no tokenizer")


@pytest.mark.parametrize(
    ("flags", "status", "phrase"),
    [
        (["--temperature=-1"], 2, "temperature is -1"),
        (["--temperature=nan"], 2, "temperature is nan"),
        (["--top-p=0"], 2, "top_p is 0"),
        (["--top-k=-1"], 2, "top_k is -1"),
        (["--seed=-1"], 2, "seed is -1"),
        (["--max-tokens=0"], 2, "at least 1"),
        (["--raw", "--system=a"], 2, "Keep one"),
        (["--language=en"], 2, "model of speech"),
        (["--audio=a.wav"], 2, "no --audio"),
        (["--json=absent/out.json"], 4, "no folder"),
    ],
)
def test_bad_flags_are_refused(cli, chat, flags, status, phrase):
    cli("generate", chat, "--prompt=a", *flags).assert_refused(status, phrase)


def test_a_long_prompt_is_refused_before_the_device_is_looked_for(cli, chat):
    outcome = cli("generate", chat, "--raw", "--prompt", "a" * 101, "--on=adb")
    outcome.assert_refused(4, "101 tokens", "context holds 100")


def test_bad_sources_are_refused(cli, chat, speech, monkeypatch):
    feed(monkeypatch, b"\n")
    cli("generate", chat).assert_refused(2, "no prompt")
    feed(monkeypatch, b"a\xff")
    cli("generate", chat).assert_refused(4, "not UTF-8")
    cli("generate", speech).assert_refused(2, "--audio")
    cli("generate", speech, "--audio=a.wav", "--on=adb").assert_refused(4, "a.wav", "No such file")
    soundfile.write("a.wav", np.array([np.nan]), 16_000, "FLOAT")
    cli("generate", speech, "--audio=a.wav").assert_refused(4, "NaN")
    cli("generate", speech, "--audio=a.wav", "--language=xx").assert_refused(2, "de, en")
    cli("generate", speech, "--audio=a.wav", "--json=a.wav").assert_refused(2, "the audio")
    cli("generate", chat, "--prompt=a", "--json", chat).assert_refused(2, "would replace")


def test_each_verb_points_to_the_other(cli, chat, classifier):
    cli("generate", classifier.path, "--prompt=a").assert_refused(4, "tvmdeploy run")
    cli("run", chat).assert_refused(2, f"tvmdeploy generate {chat} --prompt")


def test_text_comes_before_the_end_and_ctrl_c_leaves_nothing(stuck, remote, tmp_path):
    command = [*COMMAND, stuck, "--prompt=a", "--on", remote.on, "--json", tmp_path / "out.json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore_interrupt
    ) as process:
        try:
            assert process.stdout.read(1) == b"!"
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    assert (process.returncode, stderr.splitlines()[-1]) == (130, b"Interrupted.")
    wait_until(lambda: not remote.pids("rtvm"))
    assert not remote.run_folders()
    assert not list(tmp_path.iterdir())


class Terminal:
    def __init__(self, *arguments):
        self._screen, theirs = pty.openpty()

        def take_terminal():
            os.login_tty(theirs)
            restore_interrupt()

        environment = {**os.environ, "TERM": "dumb"}
        command = [*COMMAND, *arguments]
        self._process = subprocess.Popen(command, env=environment, preexec_fn=take_terminal)
        os.close(theirs)

    def type(self, keys, until="\n> "):
        """Returns what appears, up to `until`."""
        os.write(self._screen, keys.encode())
        shown, deadline = b"", time.monotonic() + PATIENCE_S
        while not shown.endswith(until.encode()):
            assert time.monotonic() < deadline, shown
            if select.select([self._screen], [], [], 1)[0]:
                shown += os.read(self._screen, 1)
        return shown.decode()

    def leave(self):
        self.type("\x04", "\n")
        return self._process.wait(PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        os.close(self._screen)


def test_a_chat_reads_nothing_twice_and_shows_no_escapes(tmp_path):
    package, saved = toy(tmp_path / "a.tar", table=always("\x1b")).path, tmp_path / "out.json"
    with Terminal(package, "--max-tokens=2", "--json", saved) as terminal:
        terminal.type("")
        shown = terminal.type("one\n")
        assert "\\x1b\\x1b" in shown and "\x1b" not in shown
        assert "context holds" in terminal.type("a" * CONTEXT + "\n")
        terminal.type("two\n")
        assert terminal.leave() == 0
    found = json.loads(saved.read_text())
    assert found["prompt_tokens"] == chat_prompt(("u", "one"), ("a", "\x1b\x1b"), ("u", "two"))
    # The answer's last token, its end, and the new turn.
    assert found["report"]["prefill"]["tokens"] == 2 + len(chat_prompt(("u", "two")))


def test_ctrl_c_in_a_chat_stops_only_the_answer(stuck, phone):
    with Terminal(stuck, "--on", phone.on) as terminal:
        terminal.type("")
        for question in ("one\n", "two\n"):
            terminal.type(question, "!")
            assert "Decoding: 1 token" in terminal.type("\x03")
        assert terminal.leave() == 0
    assert not phone.pids("rtvm")
    assert not phone.run_folders()
