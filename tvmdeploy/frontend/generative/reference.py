"""Runs a generative model on ONNX Runtime, token by token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_session import OnnxSession
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.package.generation import LOGITS, PAST_TOKENS, SOURCE, TOKENS

Arrays = dict[str, np.ndarray]


class Reference:
    """Holds one sequence: its `caches`, and the last outputs, `encoded` and `decoded`."""

    def __init__(
        self,
        model: GenerativeModel,
        threads: int = 0,
        *,
        decoder_tensors: Sequence[str] = (),
        encoder_tensors: Sequence[str] = (),
    ) -> None:
        """With 0 `threads`, ONNX Runtime chooses. The tensors that are named become outputs too."""
        self.model = model
        self._decoder = _session(model.decoder, decoder_tensors, threads)
        self._encoder = _session(model.encoder, encoder_tensors, threads) if model.encoder else None
        self._axes = cache_axes(model)
        self.caches, self.length = empty_caches(model), 0
        self.encoded: Arrays = {}
        self.decoded: Arrays = {}

    def encode(self, source: ArrayLike) -> Arrays:
        """Start a new sequence from tokens or from audio, and give the encoder's outputs."""
        if self._encoder is None:
            raise ValueError("the model has no encoder")
        dtype = np.float32 if self.model.generation.source == "audio" else np.int64
        self.encoded = self._encoder.run({SOURCE: np.asarray(source, dtype)})
        self.reset()
        return self.encoded

    def append(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """The logits of the token that follows these."""
        feeds = {**self.encoded, **self.caches, TOKENS: np.asarray(tokens, np.int64)}
        self.decoded = self._decoder.run(feeds)
        self.caches = {name: self.decoded[output] for name, output in self.model.caches.items()}
        self.length += len(tokens)
        return self.decoded[LOGITS]

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens."""
        if not 0 <= length <= self.length:
            raise ValueError(f"cannot rewind {self.length} tokens to {length}")
        self.caches = {
            name: cache.take(np.arange(length), self._axes[name])
            for name, cache in self.caches.items()
        }
        self.length = length

    def reset(self) -> None:
        """Forget the tokens, but not what was encoded."""
        self.rewind(0)


def _session(source: ModelSource, tensors: Sequence[str], threads: int) -> OnnxSession:
    own = (info.name for info in source.proto.graph.output)
    return OnnxSession(source, [*own, *tensors], threads)


def cache_axes(model: GenerativeModel) -> dict[str, int]:
    """The axis along which each cache input grows."""
    return {
        info.name: [dim.dim_param for dim in info.type.tensor_type.shape.dim].index(PAST_TOKENS)
        for info in model.decoder.proto.graph.input
        if info.name in model.caches
    }


def empty_caches(model: GenerativeModel) -> Arrays:
    return {
        info.name: np.zeros(
            [dim.dim_value for dim in info.type.tensor_type.shape.dim],  # 0 where it is open
            dtype_name(info.type.tensor_type.elem_type),
        )
        for info in model.decoder.proto.graph.input
        if info.name in model.caches
    }
