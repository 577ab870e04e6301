"""What a caller hands to a generator, on a device or in this process, and the checks of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.package import Package
from tvmdeploy.package.generation import Generation, Sampling

# Why a generation ended, in the order of the C API's TVMR_END.
STOP_TOKEN, MAX_TOKENS, CONTEXT_FULL, CANCELLED = FINISHES = (
    "stop_token",
    "max_tokens",
    "context_full",
    "cancelled",
)
_MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Decoding:
    """How to choose tokens, and how many. None is the package's choice, or no limit."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        self._check_whole("max_tokens", 1, _MOST_TOKENS, "from 1 to 2**31 - 1")
        self._check_whole("top_k", 0, _MOST_TOKENS, "from 1 to 2**31 - 1, or 0 for no limit")
        self._check_whole("seed", 0, 2**64 - 1, "from 0 to 2**64 - 1")
        temperature, top_p = self.temperature, self.top_p
        if temperature is not None and not (
            isinstance(temperature, Real) and 0 <= temperature < math.inf
        ):
            raise UsageError(f"temperature is {temperature!r}. Give 0 for greedy, or more.")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise UsageError(f"top_p is {top_p!r}. Give a probability above 0, up to 1.")

    def _check_whole(self, name: str, low: int, high: int, wording: str) -> None:
        if (value := getattr(self, name)) is not None:
            if not (isinstance(value, Integral) and low <= int(value) <= high):
                raise UsageError(f"{name} is {value!r}. Give a whole number {wording}.")
            object.__setattr__(self, name, int(value))

    def sampling(self, advised: Sampling) -> Sampling:
        temperature = self.temperature
        if temperature is None:
            # Whoever narrows the choice means to sample, though the package be greedy.
            is_narrowed = self.top_k is not None or self.top_p is not None
            temperature = advised.temperature or float(is_narrowed)
        return Sampling(
            float(temperature),
            advised.top_k if self.top_k is None else self.top_k,
            float(advised.top_p if self.top_p is None else self.top_p),
        )


def generation_of(package: Package) -> Generation:
    if package.manifest.generation is None:
        raise InputError(
            f"package {package.path} does not generate tokens. Use `tvmdeploy run` for it, or "
            "compile a language or speech model from its folder or its Hugging Face name."
        )
    return package.manifest.generation


def checked_tokens(tokens: ArrayLike, generation: Generation) -> list[int]:
    array = _vector(tokens, "iu", "the tokens are not a flat list of whole numbers")
    if array.size and (outside := array[(array < 0) | (array >= generation.vocabulary)]).size:
        raise InputError(
            f"token {outside[0]} is outside the vocabulary. "
            f"Give ids from 0 to {generation.vocabulary - 1}."
        )
    return array.tolist()


def checked_samples(samples: ArrayLike) -> np.ndarray:
    array = _vector(samples, "f", "the audio is not a flat array of floats, from -1 to 1")
    if not np.isfinite(array).all():
        raise InputError("the audio has samples that are infinite or NaN. Repair or remove them.")
    return np.ascontiguousarray(array, "<f4")


def checked_length(length: object, history: Sequence[int]) -> int:
    if not (isinstance(length, Integral) and 0 <= int(length) <= len(history)):
        raise UsageError(f"cannot rewind to {length!r} tokens. Give 0 to {len(history)}.")
    return int(length)


def reusable_length(history: Sequence[int], tokens: Sequence[int]) -> int:
    """How much of a history can stay, to become `tokens`. The last one is always read again."""
    shared = min(len(history), max(len(tokens) - 1, 0))
    return next((index for index in range(shared) if history[index] != tokens[index]), shared)


def _vector(values: ArrayLike, kinds: str, problem: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{problem}.") from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise UsageError(f"{problem}, but {array.dtype.name} of shape {list(array.shape)}.")
    return array
