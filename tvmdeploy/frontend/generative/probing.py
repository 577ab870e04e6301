"""Finds out, by running it, whether a decoder is right for several new tokens at once.

Exporters trace a decoder with a cache on one token. Its causal mask may then be missing, and a bias
by position may be cut to one row.
"""

import numpy as np
from onnx import TensorProto

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.frontend.onnx_file import dtype_name

_PAST, _NEW, _SOURCE = 2, 3, 4
# Shares of a result's norm. A wrong mask moves the later layers' caches by far more.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05
_ROUNDING = ("MatMulNBits", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear")


def takes_several_tokens(model: GenerativeModel) -> bool:
    """`model` lacks its encoder, whose results are made up."""
    random, graph = np.random.default_rng(0), model.decoder.proto.graph
    reference = Reference(model)
    for info in (info for info in graph.input[1:] if info.name not in model.caches):
        shape = [dim.dim_value or _SOURCE for dim in info.type.tensor_type.shape.dim]
        dtype = dtype_name(info.type.tensor_type.elem_type)
        reference.encoded[info.name] = random.standard_normal(shape).astype(dtype)
    tokens = random.integers(0, model.generation.vocabulary, _PAST + _NEW)
    logits = [reference.append([token]) for token in tokens][-1]
    expected = [logits, *reference.caches.values()]
    is_rounded = any(node.op_type in _ROUNDING for node in graph.node) or any(
        each.data_type == TensorProto.FLOAT16 for each in graph.initializer
    )
    reference.reset()
    try:
        reference.append(tokens[:_PAST])
        actual = [reference.append(tokens[_PAST:]), *reference.caches.values()]
    except InputError:
        return False
    tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
    return all(_is_close(*pair, tolerance) for pair in zip(actual, expected, strict=True))


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    ours, theirs = (np.nan_to_num(each.astype(float), neginf=0) for each in (actual, expected))
    return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))
