"""Conversations with the reference, which a package then has to repeat."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.execution.decoding import checked_tokens
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.options import COMPARED_SEED
from tvmdeploy.package.generation import SOURCE, TOKENS
from tvmdeploy.sizes import lower, upper

_STEPS = 6
# Odd, and past a vector and a tile.
_SOME_TOKENS = 19
_SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Trial:
    """Each turn keeps so many tokens of the history and appends others. It has a row of logits."""

    name: str
    source: np.ndarray | None = field(repr=False)
    turns: list[tuple[int, list[int]]] = field(repr=False)
    logits: np.ndarray = field(repr=False)
    reference: Reference = field(repr=False)

    def nudged_logits(self, share: float) -> np.ndarray:
        """The reference's logits if what it keeps between runs is off by up to `share`."""
        reference, random, rows = self.reference, np.random.default_rng(COMPARED_SEED), []

        def nudged(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {
                name: (x * random.uniform(1 - share, 1 + share, x.shape)).astype(x.dtype)
                for name, x in arrays.items()
                if x.dtype.kind == "f"
            }

        if self.source is not None:
            encoded = reference.encode(self.source)
            reference.encoded = encoded | nudged(encoded)
        for kept, tokens in self.turns:
            reference.rewind(kept)
            for part in _parts(tokens, min(len(tokens) // 2 + 1, reference.model.generation.chunk)):
                logits = reference.append(part)
                reference.caches |= nudged(reference.caches)
            rows.append(logits)
        return np.stack(rows)


def _parts(tokens: list[int], size: int) -> list[list[int]]:
    return [tokens[at : at + size] for at in range(0, len(tokens), size)]


def seeded_trials(model: GenerativeModel, *, fills_context: bool) -> list[Trial]:
    """Prompts of one token and of more than a chunk, and perhaps one that fills the context."""
    generation, random = model.generation, np.random.default_rng(COMPARED_SEED)
    longest = max(1, generation.context - _STEPS)
    lengths = [1, min(generation.chunk + _SOME_TOKENS, longest), *[longest] * fills_context]
    reference, sources, trials = Reference(model), _sources(model, random), []
    for length, source in zip(dict.fromkeys(lengths), cycle(sources)):
        drawn = random.integers(generation.vocabulary, size=length).tolist()
        name = f"a prompt of {length} token{'s' * (length > 1)}"
        prompt = [*generation.start_tokens, *drawn][:length]
        trials.append(_trial(name, reference, source, prompt))
    return trials


def given_trials(
    model: GenerativeModel, cases: Mapping[str, Mapping[str, ArrayLike]]
) -> list[Trial]:
    """Each case has `tokens`. With an encoder it has `source`, and may leave the tokens out."""
    generation, reference, trials = model.generation, Reference(model), []
    needed = SOURCE if generation.source else TOKENS
    for name, arrays in cases.items():
        try:
            if needed not in arrays or arrays.keys() - {needed, TOKENS}:
                raise UsageError(f"it holds {sorted(arrays)}. Give the array {needed!r}.")
            prompt = checked_tokens(arrays.get(TOKENS, generation.start_tokens), generation)
            if not 0 < len(prompt) <= generation.context:
                raise UsageError(f"it has {len(prompt)} tokens. Give 1 to {generation.context}.")
            source = np.asarray(arrays[SOURCE]) if generation.source else None
            trials.append(_trial(name, reference, source, prompt))
        except (InputError, UsageError) as error:
            raise InputError(f"{name}: {error}") from error
    return trials


def _trial(name: str, reference: Reference, source: np.ndarray | None, prompt: list[int]) -> Trial:
    """Prefill, greedy decoding, and prefill after a rewind."""
    generation, turns, logits = reference.model.generation, [], []

    def turn(kept: int, tokens: list[int]) -> None:
        reference.rewind(kept)
        # In the runner's chunks, which also bounds the reference's memory.
        *_, last = map(reference.append, _parts(tokens, generation.chunk))
        turns.append((kept, tokens))
        logits.append(last)

    if source is not None:
        reference.encode(source)
    turn(0, prompt)
    for _ in range(min(_STEPS, generation.context - len(prompt))):
        turn(reference.length, [int(logits[-1].argmax())])
    history = [token for _, tokens in turns for token in tokens]
    kept = len(history) // 2
    turn(kept, history[::-1][: min(_SOME_TOKENS, len(history) - kept)])
    return Trial(name, source, turns, np.stack(logits), reference)


def _sources(model: GenerativeModel, random: np.random.Generator) -> Iterator[np.ndarray | None]:
    """The longer comes first, so that what it leaves in the state would show in the shorter."""
    if model.encoder is None:
        yield None
        return
    (size,) = model.encoder.inputs()[SOURCE].shape
    is_audio = model.generation.source == "audio"
    wanted = (3 * _SAMPLE_RATE,) if is_audio else (4 * _SOME_TOKENS + 1, 1)
    for length in (int(min(max(n, lower(size)), upper(size))) for n in wanted):
        if is_audio:
            yield _sound(length, random)
        else:
            yield random.integers(model.generation.vocabulary, size=length)


def _sound(length: int, random: np.random.Generator) -> np.ndarray:
    """A wavering tone in noise, which changes over time in every band."""
    seconds = np.arange(length) / _SAMPLE_RATE
    tone = np.sin(2 * np.pi * (900 * seconds + 40 * np.sin(17 * seconds)))
    return (np.sin(5 * seconds) ** 2 * (0.2 * tone + random.normal(0, 0.03, length))).astype("f")
