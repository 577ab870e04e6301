"""Operators that come down to looking elements up in tables of positions, or nearby."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tvmdeploy.frontend.converters.checked_imports import checked_indices
from tvmdeploy.frontend.converters.indexing import along, positions_along
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.tvm_import import import_with_tvm
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Size, Span, fixed, is_open, product


def _positions(graph: GraphBuilder, x: Value, axis: int) -> Term:
    return Term(graph, positions_along(graph, x, axis, "int64"))


def _per_item(graph: GraphBuilder, vector: Value, x: Value, axis: int) -> Term:
    message = f"it has {list(vector.shape)} positions for a batch of {x.shape[axis]}"
    vector = graph.conform(vector, (x.shape[axis],), message)
    return Term(graph, along(graph, vector, axis, x.rank))


def _reverse_sequence(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, batch, time = node[0], node.attrs.get("batch_axis", 1), node.attrs.get("time_axis", 0)
    if {batch, time} != {0, 1}:
        raise ValueError("its batch and time axes must be 0 and 1")
    lengths, steps = _per_item(graph, node[1], x, batch), _positions(graph, x, time)
    return graph.take(x, {time: (lengths - 1 - steps).where(steps < lengths, steps).value})


def _tensor_scatter(graph: GraphBuilder, node: OnnxNode) -> Value:
    cache, update, axis = node[0], node[1], node.axis(-2)
    room, count = cache.shape[axis], update.shape[axis]
    shape = (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    message = f"an update of {list(update.shape)} does not fit {list(cache.shape)}"
    if not axis:
        raise ValueError(message)
    graph.require(count, "<=", room, message)
    update = graph.conform(update, shape, message)
    if not count:
        return cache
    if node.optional(2) is None:
        return graph.concat([update, graph.slice(cache, axis, Span(count, room - count))], axis)
    starts = _per_item(graph, node[2], cache, 0)
    if node.attrs.get("mode", "linear") == "circular":
        source = (_positions(graph, cache, axis) - starts).map("fmod", room)
        source = (source + room).where(source < 0, source)
    else:
        valid = checked_indices(graph, starts.where(starts >= 0, room).value, room - count + 1)
        source = _positions(graph, cache, axis) - valid
    written = graph.take(update, {axis: source.clamp(0, count - 1).value})
    return Term(graph, written).where((source >= 0) & (source < count), cache).value


def _trilu(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, k = node[0], node.optional(1) or Value.constant(0, "int64")
    rows, columns = x.shape[-2:]
    offsets = Term(graph, graph.positions(columns, "int32"))
    offsets -= graph.reshape(graph.positions(rows, "int32"), (rows, 1))
    diagonal = Term(graph, k).reshape().clamp(-rows, columns).cast("int32")
    kept = offsets >= diagonal if node.attrs.get("upper", 1) else offsets <= diagonal
    return Term(graph, x).where(kept, 0).value


def _col2im(graph: GraphBuilder, node: OnnxNode) -> Value:
    """One axis at a time, each pixel sums the taps that land on it."""
    image, block = node.sizes(graph, 1, "image_shape", low=1), node.ints(2, "block_shape")
    rank, (batch, _, places) = len(image), node[0].shape
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    message = f"blocks of {block} do not fit an image of {image}"
    if len(block) != rank or min(*block, *strides, *dilations) < 1:
        raise ValueError(message)
    for side in image:
        graph.require(1, "<=", side, message)
    check_tensor(tuple(image), node[0].dtype)
    counts = [
        (image[i] + pads[i] + pads[i + rank] - (block[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in range(rank)
    ]
    message = f"{places} blocks of {block} do not make an image of {image}"
    graph.require(product(counts), "==", places, message)
    for count in counts:
        graph.require(1, "<=", count, message)
    x = graph.conform(node[0], (*node[0].shape[:2], product(counts)), message)
    x = graph.reshape(x, (batch, x.shape[1] // product(block), *block, *counts))
    for i in range(rank):
        axes = (2 + i, 2 + rank + i)
        tables = _landings(graph, image[i], pads[i], block[i], dilations[i], strides[i], counts[i])
        tap, place, valid = (
            graph.reshape(
                t, [dict(zip(axes, t.shape, strict=True)).get(a, 1) for a in range(x.rank)]
            )
            for t in tables
        )
        terms = graph.take(x, {axes[0]: tap, axes[1]: place})
        x = graph.reduce(graph.apply("select", valid, terms, 0), axes[:1], "sum")
    return graph.reshape(x, (*x.shape[:2], *image))


def _landings(
    graph: GraphBuilder, side: Size, pad: int, taps: int, dilation: int, stride: int, count: Size
) -> list[Value]:
    """Tables [term, pixel]: the tap, the block, and whether that lands on the pixel at all."""
    offsets = pad - np.c_[:taps] * dilation
    if is_open(side):
        start = Term(graph, graph.positions(side, "int32")) + offsets
        block = (start / stride).clamp(0, count - 1)
        return [Value.constant(np.c_[:taps]), block.value, start.equals(block * stride).value]
    which, rest = np.divmod(np.arange(fixed(side)) + offsets, stride)
    lands = (rest == 0) & (which >= 0) & (which < fixed(count))
    order = np.argsort(~lands, axis=0, kind="stable")[: max(lands.sum(axis=0).max(), 1)]
    tables = (order, *(np.take_along_axis(t, order, 0) for t in (which * lands, lands)))
    return [Value.constant(table) for table in tables]


def _local_response(graph: GraphBuilder, node: OnnxNode) -> Sequence[Value | None]:
    x, size = node[0], node.attribute("size")
    if not is_open(x.shape):
        return import_with_tvm(graph, node)
    if size < 1:
        raise ValueError(f"its size {size} is not positive")
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = Term(graph, graph.pad(graph.apply("multiply", x, x), widths, 0))
    total = reduce(operator.add, (squares.part(1, at, at + x.shape[1]) for at in range(size)))
    base = total * (node.attrs.get("alpha", 1e-4) / size) + node.attrs.get("bias", 1.0)
    return [((base.map("log") * -node.attrs.get("beta", 0.75)).map("exp") * x).value]


CONVERTERS: dict[str, Converter] = {
    "Col2Im": _col2im,
    "LRN": _local_response,
    "ReverseSequence": _reverse_sequence,
    "TensorScatter": _tensor_scatter,
    "Trilu": _trilu,
}
