"""A transformers model as modules of plain tensors, which can be exported."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from transformers.modeling_outputs import BaseModelOutput

from tvmdeploy.errors import InputError

Tensors = list[torch.Tensor]


def cache_tensors(result: Any) -> tuple[Tensors, Tensors]:
    """The keys and values of each layer, for the decoder's own tokens and for the source."""
    cache = getattr(result, "past_key_values", None)
    if isinstance(cache, EncoderDecoderCache):
        return _flat(cache.self_attention_cache), _flat(cache.cross_attention_cache)
    return _flat(cache), []


def _flat(cache: Any) -> Tensors:
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    if not kinds or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        raise InputError(
            "it does not keep just keys and values for each token, as a decoder whose layers all "
            "attend does. Recurrent layers, and models that only encode, cannot generate here."
        )
    used = [layer for layer in cache.layers if layer.is_initialized]
    return [tensor.contiguous() for layer in used for tensor in (layer.keys, layer.values)]


def _cache(tensors: Sequence[torch.Tensor]) -> Any:
    """It keeps every token. A sliding window is then the mask's alone, and rewinding works."""
    cache = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


class Decoder(torch.nn.Module):
    """Takes tokens, `count` caches and the encoder's results. Gives logits and longer caches."""

    def __init__(self, model: Any, count: int) -> None:
        super().__init__()
        self.model, self.count = model, count
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.options = {"use_cache": True} | ({"logits_to_keep": 1} if can_skip else {})

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tokens, own, cross = inputs[0], inputs[1 : 1 + self.count], inputs[1 + self.count :]
        # The tracer gives each input sizes of its own.
        for first, *others in filter(None, (own, cross)):
            for other in others:
                torch._check(other.shape[2] == first.shape[2])
        cache = _cache(own)
        if cross:
            # With their keys and values cached, only the shape of the encoder's states is read.
            states = torch.zeros(1, cross[0].shape[2], self.model.get_encoder().config.hidden_size)
            result = self.model(
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                decoder_input_ids=tokens,
                past_key_values=EncoderDecoderCache(cache, _cache(cross)),
                **self.options,
            )
        else:
            result = self.model(input_ids=tokens, past_key_values=cache, **self.options)
        return result.logits, *_flat(cache)


class Encoder(torch.nn.Module):
    """Gives the cross-attention's keys and values. The exporter drops the rest of the decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(
            **{self.model.main_input_name: inputs[0]},
            decoder_input_ids=torch.zeros(1, 1, dtype=torch.int64),
            use_cache=True,
        )
        return tuple(cache_tensors(result)[1])
