"""Pad, in all its modes. A negative width crops."""

from typing import Any

import numpy as np

from tvmdeploy.frontend.converters.indexing import along
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.frontend.size_facts import larger, smaller
from tvmdeploy.frontend.size_tensors import Unread, tensor_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, at_most, is_open, typical

_Widths = tuple[Size, Size]


def _pad(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, pads = node[0], node.listed(graph, 1, "pads")
    axes = [normalize_axis(axis, x.rank) for axis in node.ints(3, "axes", range(x.rank))]
    widths: list[_Widths] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if isinstance(before, Unread) or isinstance(after, Unread):
            kept, widths[axis] = _read_parts(graph, x.shape[axis], before, after)
        else:
            kept, widths[axis] = _parts(graph, x.shape[axis], before, after)
        x = graph.slice(x, axis, kept)
    mode = node.attrs.get("mode", "constant")
    if mode != "constant":
        if mode not in ("edge", "reflect", "wrap"):
            raise ValueError(f"the mode {mode!r} is unknown")
        tables = {
            axis: along(graph, _sources(graph, x.shape[axis], width, mode), axis, x.rank)
            for axis, width in enumerate(widths)
            if any(width)
        }
        return graph.take(x, tables) if tables else x
    fill = node.optional(2)
    if fill is None or not fill.size:
        return graph.pad(x, widths, node.attrs.get("value", 0))
    if fill.scalar is not None:
        return graph.pad(x, widths, fill.scalar)
    for axis, width in enumerate(widths):
        first, last = ((*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in width)
        one = graph.reshape(fill, ())
        x = graph.concat([graph.broadcast(one, first), x, graph.broadcast(one, last)], axis)
    return x


def _parts(graph: GraphBuilder, length: Size, before: Size, after: Size) -> tuple[Span, _Widths]:
    """What is kept of an axis, and how much is then added at each end."""
    total = length + before + after
    graph.require(0, "<=", total, f"it crops more than an axis of length {length}")
    head, tail = larger(graph, before, 0), larger(graph, after, 0)
    kept = larger(graph, total - head - tail, 0)
    if kept != total - head - tail:  # the crop may reach into the padding at the other end
        head = smaller(graph, head, total - kept)
    return Span(larger(graph, -before, 0) if kept else 0, kept), (head, total - kept - head)


def _read_parts(graph: GraphBuilder, length: Size, *widths: Size | Unread) -> tuple[Span, _Widths]:
    """The same, worked out by kernels. Formulas over several such axes would be too long."""
    before, after = (Term(graph, tensor_of(graph, each)) for each in widths)
    total = before + after + length
    new_length = graph.read_size(total.value, usual=typical(length))
    kept = (before.map("min", 0) + after.map("min", 0) + length).map("max", 0)
    count = graph.read_size(kept.value, 0, length, typical(length))
    if widths[0] == 0:
        return Span(0, count), (0, new_length - count)
    start, head = (0 - before).clamp(0, length), before.map("max", 0).map("min", total - kept)
    first, added = (graph.read_size(each.value, usual=1) for each in (start, head))
    return Span(first, count), (added, new_length - count - added)


def _sources(graph: GraphBuilder, length: Size, width: Any, mode: Any) -> Value:
    """For each position of the padded axis, the one that it copies."""
    if isinstance(length, int) and not is_open(width):
        return Value.constant(np.pad(np.arange(length), width, mode))
    total = length + sum(width)
    graph.require(smaller(graph, total, 1), "<=", length, "it pads an empty axis with its elements")
    place = Term(graph, graph.positions(total, "int32")) - width[0]
    if mode == "reflect":
        place, period = place.map("abs"), larger(graph, 2 * length - 2, 1)
        if not all(at_most(each, length - 1) for each in width):
            place = place.map("fmod", period)
        place = place.map("min", period - place)
    elif mode == "wrap":
        place = place.map("fmod", larger(graph, length, 1))
        place = (place + length).where(place < 0, place)
    return place.clamp(0, length - 1).cast("uint32").value


CONVERTERS: dict[str, Converter] = {"Pad": _pad}
