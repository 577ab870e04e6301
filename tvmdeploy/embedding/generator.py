"""`tvmdeploy.Generator`."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.embedding.opening import OpenOptions, load
from tvmdeploy.errors import UsageError
from tvmdeploy.execution.decoding import (
    CANCELLED,
    MAX_TOKENS,
    Decoding,
    checked_length,
    checked_samples,
    checked_tokens,
    generation_of,
    reusable_length,
)
from tvmdeploy.files import StrPath
from tvmdeploy.package import Package

if TYPE_CHECKING:
    from tvmdeploy.generation.tokenizer import Tokenizer


class Generator:
    """A package that generates tokens, loaded into this process, with its cache and history.

    The keywords are those of `Session`. One thread uses it at a time, and any may `cancel`.
    `finish` says why the last generation ended: `stop_token`, `max_tokens`, `context_full` or
    `cancelled`. It is None until one has.
    """

    def __init__(
        self,
        package: StrPath,
        *,
        threads: int | None = None,
        variant: str | None = None,
        key_file: StrPath | None = None,
        verify_weights: bool = True,
        memory_limit: int | None = None,
    ) -> None:
        if not isinstance(package, str | os.PathLike):
            raise UsageError(
                f"a generator cannot be made from {type(package).__name__}. "
                "Pass the path of a package."
            )
        opening = OpenOptions(threads, None, None, variant, None, verify_weights, memory_limit)
        self._package = Package(package, key_file=key_file)
        self._generation = generation_of(self._package)
        with contextlib.closing(load(self._package, opening, {})) as session:
            self._native = session.generator()
        self.finish: str | None = None
        self._is_cancelled = False

    @property
    def context(self) -> int:
        """The most tokens that the history holds."""
        return self._generation.context

    @property
    def stop_tokens(self) -> list[int]:
        return list(self._generation.stop_tokens)

    @property
    def tokens(self) -> list[int]:
        """The history: every token that was appended or generated."""
        return self._native.history()

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        """Read from the package when it is first used. Raises InputError if there is none."""
        from tvmdeploy.generation.tokenizer import Tokenizer

        return Tokenizer(self._package)

    def encode(self, source: ArrayLike) -> None:
        """Run the encoder on token ids, or on one window of mono float samples at 16 kHz.

        The history becomes the package's start tokens.
        """
        if self._generation.source == "audio":
            self._native.run("encode_audio", checked_samples(source))
        else:
            self._native.run("encode_tokens", self._ids(source))

    def append(self, tokens: ArrayLike) -> None:
        """Add all of them to the history, or none if it fails or is cancelled."""
        self._native.run("append", self._ids(tokens))

    def set_history(self, tokens: ArrayLike) -> None:
        """Rewind to where the history differs from `tokens`, and append the rest of them."""
        ids = checked_tokens(tokens, self._generation)
        self.rewind(kept := reusable_length(self.tokens, ids))
        self.append(ids[kept:])

    def score(self, tokens: ArrayLike) -> np.ndarray:
        """Append them, and give the natural logarithm of each one's probability."""
        ids = self._ids(tokens)
        scores = np.empty(ids.size, np.float32)
        self._native.run("score", ids, scores.ctypes.data)
        return scores

    def generate(
        self,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """Continue the history, with the keywords of `tvmdeploy.generate`. A stop token is given
        too. Each token is computed when it is asked for, so a loop may simply be left."""
        decoding = Decoding(max_tokens, temperature, top_k, top_p, seed, ignore_eos)
        self.finish, self._is_cancelled = None, False
        self._native.withdraw_cancel()
        if decoding.seed is not None:
            self._native.call("seed", decoding.seed)
        return self._steps(decoding)

    def _steps(self, decoding: Decoding) -> Iterator[int]:
        sampling = decoding.sampling(self._generation.sampling)
        for count in itertools.count(1):
            if self._is_cancelled:
                self.finish = CANCELLED
                return
            token, ending = self._native.step(sampling, bool(decoding.ignore_eos))
            is_last = ending != MAX_TOKENS or count == decoding.max_tokens
            if is_last:
                self.finish = ending
            if token is not None:
                yield token
            if is_last:
                return

    def cancel(self) -> None:
        """From any thread or signal handler: end the call or the generation in progress, if any.

        A generation ends as it does at a limit. Other calls raise `InterruptedRunError`.
        """
        # The library forgets a cancel at the end of each step.
        self._is_cancelled = True
        self._native.interrupt()

    def logits(self) -> np.ndarray:
        """Those of the next token."""
        return self._native.logits(self._generation.vocabulary)

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens of the history, and what was encoded."""
        self._native.call("rewind", checked_length(length, self.tokens))

    def reset(self) -> None:
        """Forget the history and what was encoded."""
        self._native.call("reset")

    def close(self) -> None:
        """Wait for a call in progress, then free the model."""
        self._native.close()

    def _ids(self, tokens: ArrayLike) -> np.ndarray:
        return np.array(checked_tokens(tokens, self._generation), np.int32)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise UsageError("a generator cannot be copied or pickled. Open another from the package.")
