"""Finds the box of each value that the outputs depend on, by a backward walk."""

from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.compiler.analysis import boxes
from tvmdeploy.compiler.analysis.boxes import Box, broadcast_from, rising, whole
from tvmdeploy.compiler.analysis.constants import made_of_sizes
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import (
    Shape,
    Size,
    Span,
    at_most,
    is_open,
    minimum,
    product,
    symbols_in,
    typical,
)

# These compute more than is wanted where no box holds for all sizes.
_WIDENED_IF_OPEN = ops.Reshape | ops.Concat | ops.Conv | ops.Pool | ops.Take


@dataclass
class Narrowed:
    """How a node computes only `box` of its result, and the box that it reads of each input."""

    box: Box
    reads: list[tuple[Value, Box]]
    op: ops.Op | None = None  # the node's operation, if that must change


def narrowed_nodes(graph: Graph, max_kept_share: float) -> dict[Node, Narrowed]:
    """The live nodes, last first. One stays whole if over `max_kept_share` of it is read."""
    return _walk(graph, max_kept_share)[0]


def partly_read(graph: Graph) -> set[Value]:
    """The values with elements that no output depends on, or that may have some at some size."""
    plans, wanted = _walk(graph, 1)
    sized, sure = made_of_sizes(graph), set(graph.outputs.values())
    doubtful: set[Value] = set()
    for node, plan in plans.items():
        box = wanted.get(node.output, plan.box)
        is_widened = plan.box != box and isinstance(node.op, _WIDENED_IF_OPEN) and is_open(box)
        is_vague = is_widened and not _only_trims(node, box)
        is_vague = is_vague or _may_skip(node, sized) or node.output in doubtful
        for value, read in plan.reads:
            if is_vague or _usable(read, value.shape) != read:
                doubtful.add(value)
            elif read == whole(value.shape):
                sure.add(value)
            if value in sure:
                doubtful.discard(value)
    return doubtful | {value for value, box in wanted.items() if box != whole(value.shape)}


def _only_trims(node: Node, box: Box) -> bool:
    """Whether a reshape loses less than a pixel at each end, as after a transposed convolution."""
    if not isinstance(node.op, ops.Reshape):
        return False
    pixel = min((n for n in node.inputs[0].shape if isinstance(n, int) and n > 1), default=1)
    return all(
        picks.step == 1 and at_most(picks.start, pixel - 1) and at_most(n - pixel, picks.last)
        for picks, n in zip(box, node.output.shape, strict=True)
    )


def _may_skip(node: Node, sized: set[Value]) -> bool:
    """Whether the node takes fewer elements than an axis has, at places that the sizes decide."""
    x = node.inputs[0] if node.inputs else None
    if not isinstance(node.op, ops.Take) or x is None or x.rank != node.output.rank:
        return False
    return any(
        index in sized or (index.data is not None and is_open(x.shape[axis]))
        for axis, index in zip(node.op.axes, node.inputs[1:], strict=True)
        if not at_most(x.shape[axis], node.output.shape[axis])
    )


def _walk(graph: Graph, max_kept_share: float) -> tuple[dict[Node, Narrowed], dict[Value, Box]]:
    wanted = {value: whole(value.shape) for value in graph.outputs.values()}
    plans = {}
    for node in reversed(graph.nodes):
        result = node.output
        if wanted.keys().isdisjoint(node.outputs) and not node.op.sets:
            continue  # it only feeds an unread part of a concat
        box = wanted.get(result, whole(result.shape))
        plan = _narrowed(node, box) if all(v.size for v in (result, *node.inputs)) else None
        if plan and plan.box != whole(result.shape):
            kept = typical(product(boxes.shape_of(plan.box)))
            if kept > max_kept_share * typical(result.size):
                plan = _narrowed(node, whole(result.shape))
        plans[node] = plan or Narrowed(
            whole(result.shape), [(v, whole(v.shape)) for v in node.inputs]
        )
        for value, read in plans[node].reads:
            read = _usable(read, value.shape)
            wanted[value] = boxes.hull(wanted.get(value, read), read, value.shape)
    return plans, wanted


def _usable(box: Box, shape: Shape) -> Box:
    """A node is never narrowed by another axis's symbols, which may only be set after it."""
    return tuple(
        picks if picks == all_of or symbols_in(picks) <= symbols_in(all_of) else all_of
        for picks, all_of in zip(box, whole(shape), strict=True)
    )


def _with(box: Box, changes: dict[int, Span]) -> Box:
    return tuple(changes.get(axis, picks) for axis, picks in enumerate(box))


def _narrowed(node: Node, box: Box) -> Narrowed | None:
    """None if the node needs all of its inputs."""
    if not node.inputs:
        return None
    x = node.inputs[0]
    match node.op:
        case ops.Map() | ops.Broadcast():
            return Narrowed(
                box, [(value, broadcast_from(box, value.shape)) for value in node.inputs]
            )
        case ops.Transpose(order):
            return Narrowed(box, [(x, tuple(box[axis] for axis in np.argsort(order)))])
        case ops.Respell():
            differing = [a for a, n in enumerate(x.shape) if n != node.output.shape[a]]
            box, read = (
                _with(box, {axis: Span(0, value.shape[axis]) for axis in differing})
                for value in (node.output, x)
            )
            return Narrowed(box, [(x, read)])
        case ops.Reshape():
            box, read = boxes.across_reshape(box, node.output.shape, x.shape)
            return Narrowed(box, [(x, read)])
        case ops.Slice(axis, picks):
            start, length, step = box[axis]
            picks = Span.of(Span(picks.start + start * picks.step, length, picks.step * step))
            left = Span(0, length) if picks.step > 0 else Span(length - 1, length, -1)
            return Narrowed(box, [(x, _with(box, {axis: rising(picks)}))], ops.Slice(axis, left))
        case ops.Reduce() | ops.Softmax() | ops.Normalize() | ops.Scan():
            axes = (node.op.axis,) if isinstance(node.op, ops.Scan) else node.op.axes
            read = _with(box, {axis: Span(0, x.shape[axis]) for axis in axes})
            return Narrowed(box if isinstance(node.op, ops.Reduce) else read, [(x, read)])
        case ops.Matmul():
            *batch, rows, columns = box
            right, depth = node.inputs[1], Span(0, x.shape[-1])
            reads = ((x, (*batch, rows, depth)), (right, (*batch, depth, columns)))
            return Narrowed(box, [(value, broadcast_from(b, value.shape)) for value, b in reads])
        case ops.BlockMatmul():
            box, read = ((*box[:-1], Span(0, value.shape[-1])) for value in (node.output, x))
            return Narrowed(box, [(x, read), *((v, whole(v.shape)) for v in node.inputs[1:])])
        case ops.Concat(axis):
            return _concat(node, axis, box)
        case ops.Take(axes) if all(index.data is not None for index in node.inputs[1:]):
            return _take(node, axes, box)
        case ops.Conv() | ops.Pool() if not isinstance(node.op, ops.IntegerConv):
            return _window(node, node.op, box)
    return None


def _concat(node: Node, axis: int, box: Box) -> Narrowed:
    own, reads = box[axis], []
    if own != Span(0, node.output.shape[axis]):
        for part in node.inputs:
            if (picks := _inside(own, part.shape[axis])) is None:
                break
            if picks.length:
                reads.append((part, _with(box, {axis: picks})))
            own = own._replace(start=own.start - part.shape[axis])
        else:
            if any(part.data is None for part, _ in reads):  # a concat must keep such a part
                return Narrowed(box, reads)
    reads = [(part, _with(box, {axis: Span(0, part.shape[axis])})) for part in node.inputs]
    return Narrowed(_with(box, {axis: Span(0, node.output.shape[axis])}), reads)


def _inside(picks: Span, length: Size) -> Span | None:
    """The picks that lie within an axis, or None if it depends on the sizes which those are."""
    if (listed := picks.as_range()) is not None and isinstance(length, int):
        first = listed.start if listed.start >= 0 else listed.start % listed.step
        return Span.of(range(first, min(listed.stop, length), listed.step))
    if at_most(length, picks.start) or at_most(picks.last, -1):
        return Span(0, 0)
    if at_most(0, picks.start) and at_most(picks.last, length - 1):
        return picks
    covers = picks.step == 1 and at_most(picks.start, 0) and at_most(length - 1, picks.last)
    return Span(0, length) if covers else None


def _take(node: Node, axes: tuple[int, ...], box: Box) -> Narrowed | None:
    x, spans, reads = node.inputs[0], {}, []
    if x.rank != len(box):
        return None
    for axis, index in zip(axes, node.inputs[1:], strict=True):
        part = boxes.cut(
            GraphBuilder(), index, whole(index.shape), broadcast_from(box, index.shape)
        )
        if part.data is None:
            return None
        positions, length = np.asarray(part.data, np.int64), x.shape[axis]
        if isinstance(length, int):
            positions = positions % length
        low, high = int(positions.min()), int(positions.max())
        if low < 0 <= high:
            return None
        spans[axis] = Span(low + length if low < 0 else low, high + 1 - low)
        reads.append((Value.constant(positions - low), whole(part.shape)))
    return Narrowed(box, [(x, _with(broadcast_from(box, x.shape), spans)), *reads])


def _window(node: Node, op: ops.Conv | ops.Pool, box: Box) -> Narrowed | None:
    x = node.inputs[0]
    found = [_window_part(axis, picks) for axis, picks in zip(op.window, box[2:], strict=True)]
    parts = [part for part in found if part]
    if len(parts) < len(found):
        return None
    spans = [span for _, span in parts]
    op = replace(op, window=tuple(axis for axis, _ in parts))
    if isinstance(op, ops.Pool):
        return Narrowed(box, [(x, (*box[:2], *spans))], op)
    weight = node.inputs[1]
    if op.groups > 1:
        box = _with(box, {1: Span(0, weight.shape[0])})
    reads = [
        (x, (box[0], Span(0, x.shape[1]), *spans)),
        (weight, _with(whole(weight.shape), {0: box[1]})),
    ]
    return Narrowed(box, reads, op)


def _window_part(axis: WindowAxis, picks: Span) -> tuple[WindowAxis, Span] | None:
    """The window for these outputs alone, and the inputs that it reads."""
    first, last = axis.position(picks.start, 0), axis.position(picks.last, axis.taps - 1)
    stride, count = axis.stride * picks.step, picks.length
    if axis.taps == 1 and at_most(0, first) and at_most(last + 1, axis.inputs):
        return WindowAxis(count, count, 1), Span.of(Span(first, count, stride))
    if picks == Span(0, axis.outputs) and is_open(axis):
        return axis, Span(0, axis.inputs)
    start = first if at_most(0, first) else 0
    span, padding = Span(start, minimum(last + 1, axis.inputs) - start), start - first
    if not isinstance(padding, int) or not at_most(1, span.length):
        return None
    return replace(axis, inputs=span.length, outputs=count, stride=stride, pad_before=padding), span
