"""Text that a generative model writes itself, in place of data that the user would have to give."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tokenizers

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.package.generation import SOURCE
from tvmdeploy.sizes import lower, upper

_PASSAGE = 128  # tokens
_RATE, _FRAME, _MOST_SECONDS = 16_000, 2048, 30


@dataclass(frozen=True)
class Step:
    """What the model was given, what it answered, and the token that was drawn from that."""

    is_first: bool  # of a passage
    source: np.ndarray | None  # what was encoded just before
    tokens: list[int]
    logits: np.ndarray
    drawn: int


def write_text(reference: Reference, count: int, seed: int) -> Iterator[Step]:
    """`count` steps at a temperature of 1. `reference` is in the state that each step left."""
    model, rng = reference.model, np.random.default_rng(seed)
    generation, marks = model.generation, _special_tokens(model)
    barred = list(generation.suppressed_tokens)
    if model.encoder:  # its answers to senseless sources would be very short
        barred += generation.stop_tokens
    written = rng.integers(generation.vocabulary, size=_PASSAGE // 4).tolist()
    passages = 0
    while count > 0:
        source, tokens = None, list(generation.start_tokens)
        if model.encoder:
            source = _source(model, written + marks, rng)
            reference.encode(source)
        elif passages % 2 and generation.stop_tokens:  # a new document, or a turn of a chat
            tokens = [*marks, generation.stop_tokens[0]]
        else:
            tokens = [*marks, int(rng.integers(generation.vocabulary))]
        reference.reset()
        tokens, written = tokens[: generation.context], []
        for at in range(min(count, _PASSAGE, generation.context - len(tokens) + 1)):
            logits = reference.append(tokens)
            written.append(_draw(model, logits, barred, rng))
            yield Step(not at, None if at else source, tokens, logits, written[-1])
            tokens = written[-1:]
        count, passages = count - len(written), passages + 1


def _draw(
    model: GenerativeModel, logits: np.ndarray, barred: list[int], rng: np.random.Generator
) -> int:
    scores = logits.astype(np.float64)
    scores[barred] = -np.inf
    if not np.isfinite(highest := scores.max()):
        raise InputError(
            f"{model.origin} gives logits that are NaN or infinite, so it cannot be quantized. "
            "Download or export it again."
        )
    totals = np.cumsum(np.exp(scores - highest))
    return int(np.searchsorted(totals, (1 - rng.random()) * totals[-1]))


def _special_tokens(model: GenerativeModel) -> list[int]:
    """What the tokenizer adds to every text. Some models write nonsense without it."""
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(model.files["tokenizer.json"])
    except (KeyError, ValueError):  # `generate` says what is wrong with it
        return []
    return [token for token in tokenizer.encode("").ids if token < model.generation.vocabulary]


def _source(model: GenerativeModel, tokens: list[int], rng: np.random.Generator) -> np.ndarray:
    """An encoder of text reads what the decoder last wrote, and one of audio hears babble."""
    assert model.encoder is not None
    (length,) = model.encoder.inputs()[SOURCE].shape
    shortest, longest = int(lower(length)), upper(length)
    if model.generation.source != "audio":
        count = int(min(max(len(tokens), shortest), longest))
        return np.resize(tokens[::-1], count)[::-1].astype(np.int64)
    count = int(min(longest, _MOST_SECONDS * _RATE) * rng.uniform(0.2, 1))
    return np.pad(_babble(max(count, 1), rng), (0, max(shortest - max(count, 1), 0)))


def _babble(count: int, rng: np.random.Generator) -> np.ndarray:
    """A buzz or a hiss through three resonances that change with each syllable, and pauses."""
    hop, hertz = _FRAME // 2, np.fft.rfftfreq(_FRAME, 1 / _RATE)
    frames = count // hop + 1
    bends = np.interp(np.arange((frames + 1) * hop) / (3 * hop), range(frames), rng.random(frames))
    buzz = np.cumsum(rng.uniform(80, 200) * (1 + bends / 2) / _RATE) % 1 - 0.5
    sound = rng.normal(0, 10 ** rng.uniform(-4, -2.5), len(buzz))
    for start in range(0, frames * hop, hop):
        kind = rng.choice(["vowel", "hiss", "pause"], p=[0.6, 0.2, 0.2])
        if kind == "pause":
            continue
        part = slice(start, start + _FRAME)
        peaks = rng.uniform([250, 850, 2300], [850, 2300, 3500]) * (1 if kind == "vowel" else 2.2)
        gains = (1 / (1 + ((hertz - peaks[:, None]) / (60 + peaks[:, None] / 20)) ** 2)).sum(0)
        raw = buzz[part] if kind == "vowel" else rng.normal(0, 0.1, _FRAME)
        sound[part] += np.fft.irfft(np.fft.rfft(raw) * gains) * np.hanning(_FRAME)
    return sound[:count].astype(np.float32)
