"""Slice and Split, whose bounds may be open, or computed from the data."""

import itertools
from collections.abc import Sequence

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.frontend.size_facts import is_at_most, is_less, larger, smaller
from tvmdeploy.frontend.size_tensors import Unread, tensor_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, ceil_div, is_open, typical

# ONNX Runtime reads these as "to the end", whichever way the slice runs.
_ENDLESS = (2**31 - 1, 2**63 - 1)


def _slice(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, starts, ends = node[0], node.listed(graph, 1, "starts"), node.listed(graph, 2, "ends")
    axes = node.ints(3, "axes", range(len(starts)))
    steps = node.listed(graph, 4, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normalize_axis(axis, x.rank)
        if step == 0:
            raise ValueError("its step cannot be zero")
        if isinstance(step, int):
            x = graph.slice(x, axis, _span(graph, x.shape[axis], start, end, step))
        else:
            x = gather(graph, x, _stepped(graph, x.shape[axis], start, end, step), axis)
    return x


def _span(
    graph: GraphBuilder, length: Size, start: Size | Unread, end: Size | Unread, step: int
) -> Span:
    if step > 0:
        first = larger(graph, _place(graph, start, length, 0, 1), 0)
        stop = smaller(graph, _place(graph, end, length, 0, typical(length)), length)
        distance = stop - first
    else:
        # Unlike Python, ONNX starts a backward slice from before the axis at its first element.
        first = larger(graph, _place(graph, start, length, 0, typical(length)), 0)
        first = smaller(graph, first, length - 1)
        stop = -1 if end in _ENDLESS else _place(graph, end, length, -1, 1)
        distance = first - larger(graph, stop, -1)
    distance = larger(graph, distance, 0)
    if not distance:
        return Span(0, 0)
    if is_at_most(graph, length, abs(step)):
        return Span(first, smaller(graph, distance, 1))
    return Span(first, ceil_div(distance, abs(step)), step)


def _place(graph: GraphBuilder, bound: Size | Unread, length: Size, low: int, usual: int) -> Size:
    """A bound counted from the axis's start. Beyond `low` or `length`, any number will do."""
    if isinstance(bound, int) and abs(bound) >= _ENDLESS[0]:
        return length if bound > 0 else low
    if not isinstance(bound, Unread):
        return bound + length * is_less(graph, bound, 0)
    if (key := ("bound", bound, length, low)) not in graph.memo:
        given = Term(graph, tensor_of(graph, bound))
        place = _from_start(given, length).clamp(low, length)
        if low < 0:
            place = _endless(given, place)
        graph.memo[key] = graph.read_size(place.value, low, length, usual)
    return graph.memo[key]


def _from_start(bound: Term, length: Size) -> Term:
    return (bound + length).where(bound < 0, bound)


def _endless(given: Term, place: Term) -> Term:
    """The `place` where a backward slice stops."""
    for number in _ENDLESS:
        place = place.unless(given.equals(number), -1)
    return place


def _stepped(graph: GraphBuilder, length: Size, *arguments: Size | Unread) -> Value:
    """The positions that a slice picks, where only a run knows its step."""
    start, end, step = (Term(graph, tensor_of(graph, each)) for each in arguments)
    step, is_forward = step.clamp(-length - 1, length + 1), step > 0
    first, stop = _from_start(start, length).map("max", 0), _from_start(end, length)
    first = first.where(is_forward, first.map("min", length - 1))
    stop = stop.clamp(0, length).where(is_forward, _endless(end, stop.clamp(-1, length)))
    distance = (stop - first).where(is_forward, first - stop).map("max", 0)
    stride = step.map("abs").map("max", 1)
    # A step of zero gives a count that the run refuses.
    count = ((distance + stride - 1) / stride).unless(step.equals(0), -1)
    positions = graph.positions(graph.read_size(count.value, 0, length))
    return (first + step * positions).value


def _split(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, axis, count = node[0], node.axis(0), len(node.proto.output)
    length = x.shape[axis]
    if not (sizes := node.sizes(graph, 1, "split", [])):
        if is_open(length) and "num_outputs" not in node.attrs:
            sizes = [length // count] * count
        else:
            edges = [smaller(graph, ceil_div(length, count) * i, length) for i in range(count)]
            sizes = [b - a for a, b in itertools.pairwise([*edges, length])]
    return split_axis(graph, x, axis, sizes)


def split_axis(graph: GraphBuilder, x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    message = f"the sizes {list(sizes)} do not split an axis of length {x.shape[axis]}"
    graph.require(sum(sizes), "==", x.shape[axis], message)
    parts = []
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        # Each part has its own checks, since those of an unused part may go with it.
        for small, large in ((0, start), (0, size), (start + size, x.shape[axis])):
            graph.require(small, "<=", large, message)
        parts.append(graph.slice(x, axis, Span(start, size)))
    return parts


CONVERTERS: dict[str, Converter] = {"Slice": _slice, "Split": _split}
