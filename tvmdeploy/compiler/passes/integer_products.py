"""Builds a convolution or matrix product of 8-bit operands, with its zero points taken off."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Node, Value, op_of
from tvmdeploy.graph.quantized import Quantized, compacted
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Size, maximum

BYTE_DTYPES = ("int8", "uint8")


@dataclass(frozen=True, eq=False)
class Product:
    """The node's result is (sums - zero) * scale, times the scale of its input."""

    sums: Value
    zero: np.ndarray
    scale: np.ndarray
    reach: tuple[np.ndarray, np.ndarray]  # the least and the most that sums - zero can be


def integer_product(graph: GraphBuilder, node: Node, x: Value, zero: Value) -> Product | None:
    """Rebuild the product `node` on the bytes `x`, whose zero point is the scalar `zero`.

    Returns None if the weights are not 8-bit, if their scale changes along the sum, or if the sums
    of a float product could overflow int32.
    """
    weights = node.inputs[1].quantized
    if weights is None or weights.values.dtype.name not in BYTE_DTYPES:
        return None
    conv, rank = op_of(node, ops.Conv), weights.values.ndim
    depth = tuple(range(1, rank)) if conv else (rank - 2,)
    weights = replace(weights, zero=compacted(weights.zero), scale=compacted(weights.scale))
    if any(each.shape[axis] > 1 for each in (weights.zero, weights.scale) for axis in depth):
        return None

    def by_filter(array: np.ndarray) -> np.ndarray:
        """Reshape per-filter values so that they broadcast against the result."""
        return array[:, 0] if conv else array

    centred = weights.values.astype(np.int16) - weights.zero.astype(np.int16)
    if node.output.dtype != "int32" and _can_overflow(centred, depth):
        return None
    scale, nothing = by_filter(weights.scale).astype(np.float64), np.zeros((), np.int64)
    totals = by_filter(centred.sum(depth, np.int64, keepdims=True))
    positive = by_filter(np.maximum(centred, 0).sum(depth, np.int64, keepdims=True))
    reach = _reach(positive, totals - positive, zero)
    if conv and conv.groups > 1 and centred.shape[1] == 1:
        if zero.scalar is None:
            x = graph.apply("subtract", graph.cast(x, "int16"), graph.cast(zero, "int16"))
        depthwise = ops.IntegerConv(conv.window, conv.groups, zero.scalar or 0)
        return Product(graph.integer_product(depthwise, x, centred), nothing, scale, reach)

    sums, excess = _dense(graph, conv, x, zero, weights, centred)
    if excess is not None:
        input_sums, weight_zero = excess[0], Value.constant(by_filter(excess[1]), "int32")
        sums = graph.apply("subtract", sums, graph.apply("multiply", input_sums, weight_zero))
    if zero.scalar is not None:
        return Product(sums, totals * zero.scalar, scale, reach)
    share = graph.apply("multiply", graph.cast(zero, "int32"), Value.constant(-totals, "int32"))
    return Product(graph.apply("add", sums, share), nothing, scale, reach)


def _reach(
    positive: np.ndarray, negative: np.ndarray, zero: Value
) -> tuple[np.ndarray, np.ndarray]:
    """The extreme sums of filters whose weights of each sign add up to this much."""
    limits, point = np.iinfo(zero.dtype), zero.scalar
    low, high = (-255, 255) if point is None else (limits.min - point, limits.max - point)
    return low * positive + high * negative, high * positive + low * negative


def _can_overflow(weights: np.ndarray, depth: tuple[int, ...]) -> bool:
    """Whether a sum can overflow int32, for inputs in any range of 255 that includes 0."""
    limit = np.iinfo(np.int32).max // 255
    if 255 * math.prod(weights.shape[axis] for axis in depth) <= limit:
        return False
    sums = (side(weights, 0).sum(depth, np.int64) for side in (np.maximum, np.minimum))
    return any(abs(each).max() > limit for each in sums)


def _dense(
    graph: GraphBuilder,
    conv: ops.Conv | None,
    x: Value,
    zero: Value,
    weights: Quantized,
    centred: np.ndarray,
) -> tuple[Value, tuple[Value, np.ndarray] | None]:
    """The sums with int8 weights, for `conv` or else for a matrix product.

    If the centred weights do not fit int8, they keep a zero point. The second result is then the
    input's own sums and that zero point, whose product the caller subtracts.
    """
    op: ops.IntegerProduct = ops.IntegerMatmul()
    if conv:
        window = conv.window
        if zero.scalar is None:
            x, window = _without_padding(graph, x, zero, window)
        op = ops.IntegerConv(window, conv.groups, zero.scalar or 0)
    if centred.min() >= -128 and centred.max() <= 127:
        return graph.integer_product(op, x, centred.astype(np.int8)), None
    middle = 128 if weights.values.dtype == np.uint8 else 0
    shifted = (weights.values.astype(np.int16) - middle).astype(np.int8)
    if conv is None:
        ones = np.ones((centred.shape[-2], 1), np.int8)
    else:
        ones = np.ones_like(shifted if conv.groups > 1 else shifted[:1])
    # The input's sums come first, so that the main kernel can take them in its epilogue.
    input_sums = graph.integer_product(op, x, ones)
    excess = weights.zero.astype(np.int32) - middle
    return graph.integer_product(op, x, shifted), (input_sums, excess)


def padded_with(
    graph: GraphBuilder, x: Value, widths: Sequence[tuple[Size, Size]], fill: Value
) -> Value:
    """An image padded with a scalar that may only be known at run time."""
    if fill.scalar is not None:
        return graph.pad(x, widths, fill.scalar)
    inside = graph.pad(graph.broadcast(Value.constant(True), x.shape[2:]), widths[2:], 0)
    return graph.apply("select", inside, graph.pad(x, widths, 0), graph.reshape(fill, ()))


def _without_padding(
    graph: GraphBuilder, x: Value, fill: Value, window: Window
) -> tuple[Value, Window]:
    widths = [(axis.pad_before, maximum(axis.pad_after, 0)) for axis in window]
    if not any(before or after for before, after in widths):
        return x, window
    x = padded_with(graph, x, [(0, 0), (0, 0), *widths], fill)
    return x, tuple(
        replace(axis, inputs=n, pad_before=0) for axis, n in zip(window, x.shape[2:], strict=True)
    )
