"""Chooses the blocks of state that are float16: those of a rounded model that cannot overflow."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tvmdeploy.compiler.analysis.constants import largest
from tvmdeploy.compiler.passes.rewrite.norms import spelled_norm
from tvmdeploy.compiler.passes.state import joining
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.graph import ops
from tvmdeploy.graph.block_weights import BlockWeights
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, Value
from tvmdeploy.sizes import Size, product, upper

# Half of float16's range leaves room for what rounded weights and activations add.
_MAX_PEAK = 2.0**15
# Under a lower bound, most elements would be subnormal.
_MIN_PEAK = 2.0**-6
_MAX_DEPTH = 40


def cache_dtypes(
    decoder: Graph, encoder: Graph | None, caches: Mapping[str, str], precision: Precision
) -> dict[str, str]:
    """By the decoder's inputs. A float32 model keeps float32, and so its reference's tokens."""
    is_quantized = any(isinstance(node.op, ops.BlockMatmul) for node in decoder.nodes)
    if not (is_quantized or precision.mixed_precision):
        return {}
    rows = dict(encoder.outputs) if encoder else {}
    for name, output in caches.items():
        if join := joining(decoder.inputs[name], decoder.outputs[output]):
            rows[name] = join.inputs[1]
    limits = _Limits()
    return {
        name: "float16"
        for name, x in rows.items()
        if x.dtype == "float32" and _MIN_PEAK <= limits.of(x).peak <= _MAX_PEAK
    }


class _Limit(NamedTuple):
    peak: float  # of any element's magnitude
    norm: float = math.inf  # of the Euclidean length of any row, along the last axis


class _Limits:
    """They hold for any input: a normalised row of n elements has a length of at most sqrt(n)."""

    def __init__(self) -> None:
        self._known: dict[Value, _Limit] = {}

    def of(self, x: Value, depth: int = _MAX_DEPTH) -> _Limit:
        if x not in self._known:
            peak = norm = math.inf
            if x.data is not None:
                peak = largest(x.data)
            elif x.producer and depth and x.dtype in FLOAT_DTYPES:
                peak, norm = self._of_result(x.producer, depth - 1)
            peak = math.inf if math.isnan(peak) else peak
            self._known[x] = _Limit(peak, min(peak * _root(product(x.shape[-1:])), norm))
        return self._known[x]

    def _of_result(self, node: Node, depth: int) -> _Limit:
        result = node.output
        norm = node.op if isinstance(node.op, ops.Normalize) else spelled_norm(node)
        if norm and norm.epsilon >= 0:
            length = _root(product(result.shape[axis] for axis in norm.axes))
            return _Limit(length, length if result.rank - 1 in norm.axes else math.inf)
        match node.op:
            case ops.BlockMatmul():
                columns = BlockWeights.of(node).dequantized()
                return _Limit(self.of(node.inputs[0], depth).norm * _longest(columns))
            case ops.Matmul() if (weight := node.inputs[1].data) is not None:
                return _Limit(
                    self.of(node.inputs[0], depth).norm * _longest(weight.swapaxes(-1, -2))
                )
            case ops.Map("sin" | "cos" | "tanh" | "sigmoid"):
                return _Limit(1.0)
            case ops.Map("add" | "subtract" | "multiply" as function):
                first, second = (self._spread(x, result, depth) for x in node.inputs)
                if function != "multiply":
                    return _Limit(first.peak + second.peak, first.norm + second.norm)
                length = min(first.norm * second.peak, first.peak * second.norm)
                return _Limit(first.peak * second.peak, length)
            case ops.Concat():
                return _Limit(max(self.of(x, depth).peak for x in node.inputs))
            case ops.Cast() | ops.Slice():
                return self.of(node.inputs[0], depth)
            case ops.Reshape() if node.inputs[0].shape[-1:] == result.shape[-1:]:
                return self.of(node.inputs[0], depth)
            case ops.View() | ops.Take():
                return _Limit(self.of(node.inputs[0], depth).peak)
        return _Limit(math.inf)

    def _spread(self, x: Value, result: Value, depth: int) -> _Limit:
        """The limit of an operand once it is broadcast."""
        limit = self.of(x, depth)
        if x.shape[-1:] == result.shape[-1:]:
            return limit
        return _Limit(limit.peak, limit.peak * _root(result.shape[-1]))


def _root(count: Size) -> float:
    return math.sqrt(upper(count))


def _longest(rows: np.ndarray) -> float:
    return math.sqrt(np.einsum("...k,...k", rows, rows, dtype=np.float64).max())
