"""From a prompt or a recording to text, for each kind of model.

A task is made before any device is asked, so that it can refuse what would not fit.
"""

import itertools
import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError, InterruptedRunError
from tvmdeploy.execution.decoding import (
    CANCELLED,
    CONTEXT_FULL,
    MAX_TOKENS,
    STOP_TOKEN,
    Decoding,
    checked_samples,
    checked_tokens,
    generation_of,
)
from tvmdeploy.execution.generation import RunnerGenerator
from tvmdeploy.files import StrPath
from tvmdeploy.generation import audio
from tvmdeploy.generation.speech import SpeechPrompt
from tvmdeploy.generation.tokenizer import Tokenizer
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import open_dimensions
from tvmdeploy.package.generation import ENCODE

_LONGEST_WINDOW_S = 30
_FIRST_CHOICE = Decoding(max_tokens=1, temperature=0)

_log = logging.getLogger(__name__)


@dataclass
class Answer:
    """What a task has produced so far. `on_text` gets each new piece of the text."""

    on_text: Callable[[str], object] | None = None
    prompt_tokens: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: str = STOP_TOKEN
    first_token_at: float | None = None  # by time.perf_counter
    language: str | None = None
    audio_s: float | None = None

    def add_text(self, piece: str) -> None:
        self.text += piece
        if piece and self.on_text:
            self.on_text(piece)


class Task(ABC):
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._generator: RunnerGenerator | None = None
        self._is_cancelled = False

    def run(self, generator: RunnerGenerator, decoding: Decoding, answer: Answer) -> None:
        self._generator = generator
        try:
            self._run(generator, decoding, answer)
        except InterruptedRunError:
            answer.finish = CANCELLED
        finally:
            self._generator = None

    def cancel(self) -> None:
        """From any thread or signal handler. `run` then returns with what it has."""
        self._is_cancelled = True
        if generator := self._generator:
            generator.cancel()

    @abstractmethod
    def _run(self, generator: RunnerGenerator, decoding: Decoding, answer: Answer) -> None: ...

    def _generate(
        self, generator: RunnerGenerator, decoding: Decoding, answer: Answer, before: Sequence[int]
    ) -> None:
        stream = self._tokenizer.stream(before) if self._tokenizer else None
        for token in generator.generate(decoding):
            answer.first_token_at = answer.first_token_at or time.perf_counter()
            answer.tokens.append(token)
            if stream:
                answer.add_text(stream.add(token))
            # It may have come between two requests, when there was nothing to cancel.
            if self._is_cancelled:
                generator.cancel()
        if stream:
            answer.add_text(stream.flush())
        assert generator.finish
        answer.finish = generator.finish


class Completion(Task):
    """A decoder continues the prompt. With `is_reply`, its text starts afresh, as in a chat."""

    def __init__(
        self, package: Package, tokenizer: Tokenizer | None, prompt: ArrayLike, *, is_reply: bool
    ) -> None:
        super().__init__(tokenizer)
        generation = generation_of(package)
        self._prompt, self._is_reply = checked_tokens(prompt, generation), is_reply
        if not self._prompt and tokenizer and tokenizer.beginning is not None:
            self._prompt = [tokenizer.beginning]
        _check_fits(self._prompt, generation.context, "the package's context holds")

    def _run(self, generator: RunnerGenerator, decoding: Decoding, answer: Answer) -> None:
        answer.prompt_tokens = self._prompt
        generator.set_history(self._prompt)
        self._generate(generator, decoding, answer, () if self._is_reply else self._prompt)


class Transduction(Task):
    """An encoder reads the prompt, and the decoder writes a new text."""

    def __init__(self, package: Package, tokenizer: Tokenizer | None, prompt: ArrayLike) -> None:
        super().__init__(tokenizer)
        self._prompt = checked_tokens(prompt, generation_of(package))
        _check_fits(self._prompt, _longest_source(package), "the package's encoder takes")

    def _run(self, generator: RunnerGenerator, decoding: Decoding, answer: Answer) -> None:
        answer.prompt_tokens = self._prompt
        generator.encode(self._prompt)
        self._generate(generator, decoding, answer, ())


class Transcription(Task):
    """Each window of the recording is transcribed alone, in the language of the first."""

    def __init__(
        self,
        package: Package,
        tokenizer: Tokenizer | None,
        recording: StrPath | ArrayLike,
        language: str | None,
        hint: str | None,
    ) -> None:
        super().__init__(tokenizer)
        self._prompts, self._hint = SpeechPrompt(package, tokenizer), hint
        self._language = self._prompts.checked_language(language)
        longest = self._prompts.tokens(next(iter(self._prompts.languages), None), hint)
        _check_fits(longest, generation_of(package).context, "the package's context holds")

        most = _longest_source(package)
        if isinstance(recording, str | os.PathLike):
            blocks = audio.audio_blocks(recording)
        else:
            blocks = iter([checked_samples(recording)])
        size = int(most) if math.isfinite(most) else _LONGEST_WINDOW_S * audio.RATE
        windows = map(checked_samples, audio.windows(blocks, size))
        # Reading the first one now refuses a bad file.
        first = list(itertools.islice(windows, 1))
        self._windows: Iterator[np.ndarray] = itertools.chain(first, windows)

    def _run(self, generator: RunnerGenerator, decoding: Decoding, answer: Answer) -> None:
        answer.audio_s, limit = 0.0, decoding.max_tokens
        for window in self._windows:
            if answer.finish == CONTEXT_FULL:
                _log.warning(
                    "the context filled, so words before %.0f s may be lost", answer.audio_s
                )
            if limit == len(answer.tokens) or self._is_cancelled:
                answer.finish = CANCELLED if self._is_cancelled else MAX_TOKENS
                return
            answer.audio_s += window.size / audio.RATE
            answer.finish = STOP_TOKEN
            if decoding.ignore_eos or not audio.is_silent(window):
                left = None if limit is None else limit - len(answer.tokens)
                self._transcribe(generator, window, replace(decoding, max_tokens=left), answer)
        if not answer.prompt_tokens:
            _log.warning("the audio %s", "is silent" if answer.audio_s else "has no samples")

    def _transcribe(
        self, generator: RunnerGenerator, window: np.ndarray, decoding: Decoding, answer: Answer
    ) -> None:
        generator.encode(window)
        if self._language is None and (known := list(self._prompts.languages.values())):
            for token in generator.generate(_FIRST_CHOICE, allowed_tokens=known):
                self._language = self._prompts.code_of(token)
        prompt = self._prompts.tokens(self._language, self._hint)
        answer.language, answer.prompt_tokens = self._language, prompt
        generator.set_history(prompt)
        # As a continuation, so that a space parts the windows' texts.
        self._generate(generator, decoding, answer, answer.tokens[:])


def _longest_source(package: Package) -> float:
    """The most tokens or samples that the encoder takes."""
    inputs = next(method.inputs for method in package.methods if method.name == ENCODE)
    return next((symbol.high for symbol in open_dimensions(inputs).values()), inputs[0].shape[0])


def _check_fits(prompt: Sequence[int], room: float, holder: str) -> None:
    if not prompt:
        raise InputError("the prompt has no tokens. Give some text.")
    if len(prompt) > room:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, and {holder} {room}. "
            "Shorten it, or compile again with a larger --context."
        )
