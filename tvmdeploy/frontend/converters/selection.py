"""Operators whose result has a size that the data decide."""

from collections.abc import Hashable

import numpy as np

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.size_facts import larger, smaller
from tvmdeploy.frontend.size_tensors import is_small, sizes_of
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.sizes import Shape, Span, fixed, product

# Unique sorts slices once for each of their elements.
_MAX_UNIQUE_SLICE = 256
# How many operations deep two masks are compared.
_MAX_MASK_DEPTH = 6


def _flat(graph: GraphBuilder, x: Value) -> Value:
    return graph.reshape(x, (x.size,))


def _recipe(x: Value, depth: int = _MAX_MASK_DEPTH) -> Hashable:
    """Equal for values that are computed alike."""
    if x.data is not None and is_small(x):
        return x.shape, x.dtype, x.data.tobytes()
    if not depth or not is_op(x.producer, ops.Map | ops.View | ops.Sizes | ops.Positions):
        return x
    return x.producer.op, x.shape, x.dtype, *(_recipe(v, depth - 1) for v in x.producer.inputs)


def _where_true(graph: GraphBuilder, mask: Value) -> Value:
    """Exporters spell a mask out for each tensor that it indexes. They all get one count."""
    source = mask
    while is_op(source.producer, ops.View | ops.Cast) and source.dtype == "bool":
        source = source.producer.inputs[0]
    if source.scalar:
        return graph.positions(mask.size, "int32")
    while is_op(mask.producer, ops.Reshape | ops.Broadcast):
        if mask.producer.inputs[0].size != mask.size:
            break
        mask = mask.producer.inputs[0]
    if (key := ("compact", _recipe(mask))) not in graph.memo:
        graph.memo[key] = graph.compact(_flat(graph, mask))
    return graph.memo[key]


def _coordinates(graph: GraphBuilder, positions: Value, shape: Shape) -> list[Value]:
    """From the last axis on, so that each costs one division."""
    found: list[Value] = []
    for length in reversed(shape[1:]):
        rest = graph.apply("divide", positions, length)
        found.insert(0, graph.apply("subtract", positions, graph.apply("multiply", rest, length)))
        positions = rest
    return [positions, *found]


def _stacked(graph: GraphBuilder, rows: list[Value], axis: int) -> Value:
    shape = (rows[0].size, 1) if axis else (1, rows[0].size)
    return graph.concat([graph.reshape(graph.cast(row, "int64"), shape) for row in rows], axis)


def _non_zero(graph: GraphBuilder, node: OnnxNode) -> Value:
    if not node[0].size:
        return Value.empty((node[0].rank, 0), "int64")
    positions = _where_true(graph, graph.cast(node[0], "bool"))
    return _stacked(graph, _coordinates(graph, positions, node[0].shape), 0)


def _compress(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, axis = (node[0], node.axis(0)) if "axis" in node.attrs else (_flat(graph, node[0]), 0)
    mask = graph.slice(
        _flat(graph, node[1]), 0, Span(0, smaller(graph, node[1].size, x.shape[axis]))
    )
    if mask.data is not None:
        return gather(graph, x, Value.constant(np.flatnonzero(mask.data)), axis)
    return gather(graph, x, _where_true(graph, mask), axis)


def _corners(graph: GraphBuilder, boxes: Value, *, centred: bool) -> Value:
    first, second = (graph.slice(boxes, 2, range(at, at + 2)) for at in (0, 2))
    if centred:
        second = graph.apply("multiply", second, 0.5)
    functions = ("subtract", "add") if centred else ("min", "max")
    return graph.concat([graph.apply(function, first, second) for function in functions], 2)


def _suppression(graph: GraphBuilder, node: OnnxNode) -> Value:
    boxes, scores = node[0], node[1]
    message = f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}"
    if scores.rank != 3:
        raise ValueError(message)
    boxes = graph.conform(boxes, (scores.shape[0], scores.shape[2], 4), message)
    limit, overlap, lowest = (
        graph.reshape(value, (1,)) if value and value.size else None
        for value in map(node.optional, (2, 3, 4))
    )
    limit, overlap = limit or Value.constant([0]), overlap or Value.constant([0], "float32")
    if not 0 <= (overlap.scalar or 0) <= 1:
        raise ValueError(f"its iou_threshold {overlap.scalar} is not between 0 and 1")
    bound, known = scores.shape[2], sizes_of(limit)
    if known is not None:
        bound = smaller(graph, larger(graph, known.item(), 0), bound)
    if not bound or not scores.size:
        return Value.empty((0, 3), "int64")
    if known is None:
        limit = graph.cast(graph.apply("max", graph.apply("min", limit, bound), 0), "int32")
    else:
        limit = graph.sizes([bound], "int32")
    eligible = graph.apply("less", lowest, scores) if lowest else Value.constant(True)
    corners = _corners(graph, boxes, centred=bool(node.attrs.get("center_point_box")))
    kept = graph.suppress(corners, scores, eligible, overlap, limit, bound)
    positions = graph.compact(graph.apply("less_equal", 0, _flat(graph, kept)))
    image, label, _ = _coordinates(graph, positions, kept.shape)
    box = gather(graph, _flat(graph, kept), positions)
    return _stacked(graph, [image, label, box], 1)


def _sorting(graph: GraphBuilder, keys: Value) -> Value:
    """The positions that sort `keys`. Equal ones keep their order."""
    return graph.top_k(keys, 0, keys.size, largest=False)


def _unique(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, axis = (node[0], node.axis(0)) if "axis" in node.attrs else (_flat(graph, node[0]), 0)
    size = x.shape[axis]
    width = fixed(product(x.shape[:axis] + x.shape[axis + 1 :]), "the size of its slices")
    if width > _MAX_UNIQUE_SLICE:
        raise ValueError(f"it compares slices of more than {_MAX_UNIQUE_SLICE} elements")
    rows = graph.transpose(x, [axis, *(each for each in range(x.rank) if each != axis)])
    rows = graph.reshape(graph.cast(rows, "uint8") if x.dtype == "bool" else rows, (size, width))
    order = numbers = graph.positions(size)
    for column in reversed(range(width)):
        keys = _flat(graph, graph.slice(rows, 1, range(column, column + 1)))
        order = gather(graph, order, _sorting(graph, gather(graph, keys, order)))
    previous = gather(graph, order, graph.apply("max", graph.apply("subtract", numbers, 1), 0))
    same = graph.apply("equal", gather(graph, rows, order), gather(graph, rows, previous))
    repeats = _flat(graph, graph.reduce(graph.cast(same, "int32"), [1], "min"))
    is_new = graph.apply("or", graph.apply("equal", repeats, 0), graph.apply("equal", numbers, 0))

    starts = graph.cast(graph.compact(is_new), "int64")
    edges = graph.concat([starts, graph.sizes([size])], 0)
    counts = graph.apply("subtract", graph.slice(edges, 0, Span(1, starts.size)), starts)
    firsts = gather(graph, order, starts)
    groups = graph.apply("subtract", graph.scan(graph.cast(is_new, "int64"), 0, "sum"), 1)
    inverse = gather(graph, groups, _sorting(graph, order))
    if not node.attrs.get("sorted", 1):
        arrival = _sorting(graph, firsts)
        firsts, counts = gather(graph, firsts, arrival), gather(graph, counts, arrival)
        inverse = gather(graph, _sorting(graph, arrival), inverse)
    return [gather(graph, x, firsts, axis), firsts, inverse, counts]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}
