"""The models that keep their open dimensions, each with a small, an odd and a large input."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]
Size = tuple[int, ...]

# In BERT's vocabulary: the tokens that open and close a text, and the range of ordinary ones.
_START_TOKEN, _END_TOKEN = 101, 102
_WORD_TOKENS = (2000, 30000)
_PHONEMES = (14, 60)  # letters, in the vocabularies of both synthesizers


@dataclass(frozen=True)
class OpenModel:
    """`tolerance` is as a share of an output's largest value."""

    sizes: tuple[Size, Size, Size]
    make_inputs: Callable[[np.random.Generator, Size], Arrays]
    tolerance: float = 1e-3
    # It takes the phase of rounding noise, so that ONNX Runtime's own waveform and spectrum change
    # with the last bit of an input. `tolerance` is then for the length and the loudness alone.
    is_chaotic: bool = False
    # The model that gives the reference, where this one's own results scatter too widely.
    reference: str | None = None

    def inputs(self, size: Size, seed: int = 0) -> Arrays:
        return self.make_inputs(np.random.default_rng(seed), size)


def text(random: np.random.Generator, size: Size) -> Arrays:
    tokens = random.integers(*_WORD_TOKENS, size=size, dtype=np.int64)
    tokens[:, 0], tokens[:, -1] = _START_TOKEN, _END_TOKEN
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def _piper(random: np.random.Generator, size: Size) -> Arrays:
    """With these scales it adds no noise."""
    lengths, scales = np.full(size[0], size[1], np.int64), np.array([0, 1, 0], np.float32)
    return {"input": random.integers(*_PHONEMES, size), "input_lengths": lengths, "scales": scales}


def _kokoro(random: np.random.Generator, size: Size) -> Arrays:
    style = 0.02 * random.standard_normal((1, 256), np.float32)
    tokens = random.integers(*_PHONEMES, size)
    tokens[:, 0] = tokens[:, -1] = 0
    return {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)}


def _normal(name: str) -> Callable[[np.random.Generator, Size], Arrays]:
    return lambda random, size: {name: random.standard_normal(size, np.float32)}


def _photo(random: np.random.Generator, size: Size) -> Arrays:
    return {"image": random.random(size, np.float32)}


_SENTENCES = ((1, 8), (1, 65), (4, 384))
_PHRASES = ((1, 8), (1, 21), (1, 64))
OPEN_MODELS = {
    "minilm": OpenModel(_SENTENCES, text),
    "minilm_quantized": OpenModel(_SENTENCES, text, 0.1),
    "piper": OpenModel(((1, 8), (1, 47), (1, 200)), _piper, 5e-3),
    "kokoro": OpenModel(_PHRASES, _kokoro, 0.1, is_chaotic=True),
    "kokoro_quantized": OpenModel(_PHRASES, _kokoro, 0.25, is_chaotic=True, reference="kokoro"),
    "resnet50_open": OpenModel(
        ((1, 3, 96, 96), (1, 3, 225, 299), (4, 3, 320, 320)), _normal("pixel_values")
    ),
    "detr_open": OpenModel(
        ((1, 3, 160, 160), (1, 3, 333, 499), (2, 3, 480, 640)), _normal("pixel_values")
    ),
    "wav2vec2": OpenModel(((1, 8000), (1, 50_001), (1, 160_000)), _normal("input_values")),
    "yolo": OpenModel(((1, 3, 160, 160), (1, 3, 352, 608), (1, 3, 960, 1280)), _normal("image")),
    "faster_rcnn": OpenModel(((3, 120, 120), (3, 333, 499), (3, 720, 1280)), _photo),
}
