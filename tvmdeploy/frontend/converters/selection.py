"""Operators whose result has a size that the data decide. Each fills a buffer of bounded size."""

import math

import numpy as np

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape

# Unique sorts slices once for each of their elements.
_MAX_UNIQUE_SLICE = 256


def _flat(graph: GraphBuilder, x: Value) -> Value:
    return graph.reshape(x, (x.size,))


def _coordinates(graph: GraphBuilder, positions: Value, shape: Shape) -> list[Value]:
    return [
        graph.apply("fmod", graph.apply("divide", positions, math.prod(shape[axis + 1 :])), length)
        for axis, length in enumerate(shape)
    ]


def _stacked(graph: GraphBuilder, rows: list[Value], axis: int) -> Value:
    shape = (rows[0].size, 1) if axis else (1, rows[0].size)
    return graph.concat([graph.reshape(graph.cast(row, "int64"), shape) for row in rows], axis)


def _non_zero(graph: GraphBuilder, node: OnnxNode) -> Value:
    positions, count = graph.compact(graph.cast(_flat(graph, node[0]), "bool"))
    rows = _coordinates(graph, positions, node[0].shape or (1,))
    return graph.bounded(_stacked(graph, rows, 0), 1, count)


def _compress(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, axis = (node[0], node.axis(0)) if "axis" in node.attrs else (_flat(graph, node[0]), 0)
    mask = graph.slice(_flat(graph, node[1]), 0, range(min(node[1].size, x.shape[axis])))
    if mask.data is not None:
        return gather(graph, x, Value.constant(np.flatnonzero(mask.data)), axis)
    positions, count = graph.compact(mask)
    return graph.bounded(gather(graph, x, positions, axis), axis, count)


def _corners(graph: GraphBuilder, boxes: Value, *, centred: bool) -> Value:
    first, second = (graph.slice(boxes, 2, range(at, at + 2)) for at in (0, 2))
    if centred:
        second = graph.apply("multiply", second, 0.5)
    functions = ("subtract", "add") if centred else ("min", "max")
    return graph.concat([graph.apply(function, first, second) for function in functions], 2)


def _suppression(graph: GraphBuilder, node: OnnxNode) -> Value:
    boxes, scores = node[0], node[1]
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    limit, overlap, lowest = (
        graph.reshape(value, (1,)) if value and value.size else None
        for value in map(node.optional, (2, 3, 4))
    )
    limit, overlap = limit or Value.constant([0]), overlap or Value.constant([0], "float32")
    if not 0 <= (overlap.scalar or 0) <= 1:
        raise ValueError(f"its iou_threshold {overlap.scalar} is not between 0 and 1")
    bound = scores.shape[2] if limit.scalar is None else min(limit.scalar, scores.shape[2])
    if bound <= 0 or not scores.size:
        return Value.empty((0, 3), "int64")
    if limit.scalar is None:
        limit = graph.cast(graph.apply("max", graph.apply("min", limit, bound), 0), "int32")
    else:
        limit = Value.constant([bound], "int32")
    eligible = graph.apply("less", lowest, scores) if lowest else Value.constant(True)
    corners = _corners(graph, boxes, centred=bool(node.attrs.get("center_point_box")))
    kept = graph.suppress(corners, scores, eligible, overlap, limit, bound)
    positions, count = graph.compact(graph.apply("less_equal", 0, _flat(graph, kept)))
    image, label, _ = _coordinates(graph, positions, kept.shape)
    box = gather(graph, _flat(graph, kept), positions)
    return graph.bounded(_stacked(graph, [image, label, box], 1), 0, count)


def _sorting(graph: GraphBuilder, keys: Value) -> Value:
    """The positions that sort `keys`. Equal ones keep their order."""
    return graph.top_k(keys, 0, keys.size, largest=False)


def _unique(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, axis = (node[0], node.axis(0)) if "axis" in node.attrs else (_flat(graph, node[0]), 0)
    size, width = x.shape[axis], x.size // x.shape[axis]
    if width > _MAX_UNIQUE_SLICE:
        raise ValueError(f"it compares slices of more than {_MAX_UNIQUE_SLICE} elements")
    rows = graph.transpose(x, [axis, *(each for each in range(x.rank) if each != axis)])
    rows = graph.reshape(graph.cast(rows, "uint8") if x.dtype == "bool" else rows, (size, width))
    order = numbers = Value.constant(np.arange(size))
    for column in reversed(range(width)):
        keys = _flat(graph, graph.slice(rows, 1, range(column, column + 1)))
        order = gather(graph, order, _sorting(graph, gather(graph, keys, order)))
    previous = gather(graph, order, Value.constant(np.maximum(np.arange(size) - 1, 0)))
    same = graph.apply("equal", gather(graph, rows, order), gather(graph, rows, previous))
    repeats = _flat(graph, graph.reduce(graph.cast(same, "int32"), [1], "min"))
    is_new = graph.apply(
        "or", graph.apply("equal", repeats, 0), Value.constant(np.arange(size) < 1)
    )

    starts, count = graph.compact(is_new)
    starts = graph.cast(starts, "int64")
    is_used = graph.apply("less", numbers, count)
    edges = graph.concat([graph.apply("select", is_used, starts, size), Value.constant([size])], 0)
    counts = graph.apply("subtract", graph.slice(edges, 0, range(1, size + 1)), starts)
    firsts = gather(graph, order, starts)
    groups = graph.apply("subtract", graph.scan(graph.cast(is_new, "int64"), 0, "sum"), 1)
    inverse = gather(graph, groups, _sorting(graph, order))
    if not node.attrs.get("sorted", 1):
        arrival = _sorting(graph, graph.apply("select", is_used, firsts, size))
        firsts, counts = gather(graph, firsts, arrival), gather(graph, counts, arrival)
        inverse = gather(graph, _sorting(graph, arrival), inverse)
    values = graph.bounded(gather(graph, x, firsts, axis), axis, count)
    return [values, graph.bounded(firsts, 0, count), inverse, graph.bounded(counts, 0, count)]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}
