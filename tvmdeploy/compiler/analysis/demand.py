"""Finds the box of each value that the outputs depend on, by a backward walk."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.compiler.analysis import boxes
from tvmdeploy.compiler.analysis.boxes import Box, broadcast_from, rising, whole
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.graph.window import WindowAxis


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
    """The values with elements that no output depends on."""
    return {value for value, box in _walk(graph, 1)[1].items() if box != whole(value.shape)}


def _walk(graph: Graph, max_kept_share: float) -> tuple[dict[Node, Narrowed], dict[Value, Box]]:
    wanted = {value: whole(value.shape) for value in graph.outputs.values()}
    plans = {}
    for node in reversed(graph.nodes):
        result = node.output
        if wanted.keys().isdisjoint(node.outputs):  # it only feeds an unread part of a concat
            continue
        box = wanted.get(result, whole(result.shape))
        plan = _narrowed(node, box) if all(v.size for v in (result, *node.inputs)) else None
        if plan and math.prod(boxes.shape_of(plan.box)) > max_kept_share * result.size:
            plan = _narrowed(node, whole(result.shape))
        plans[node] = plan or Narrowed(
            whole(result.shape), [(v, whole(v.shape)) for v in node.inputs]
        )
        for value, read in plans[node].reads:
            wanted[value] = boxes.hull(wanted.get(value, read), read)
    return plans, wanted


def _with(box: Box, changes: dict[int, range]) -> Box:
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
        case ops.Reshape():
            box, read = boxes.across_reshape(box, node.output.shape, x.shape)
            return Narrowed(box, [(x, read)])
        case ops.Slice(axis, picks):
            picks = picks[box[axis].start : box[axis].stop : box[axis].step]
            left = range(len(picks))[:: 1 if picks.step > 0 else -1]
            return Narrowed(box, [(x, _with(box, {axis: rising(picks)}))], ops.Slice(axis, left))
        case ops.Reduce() | ops.Softmax() | ops.Normalize() | ops.Scan():
            axes = (node.op.axis,) if isinstance(node.op, ops.Scan) else node.op.axes
            read = _with(box, {axis: range(x.shape[axis]) for axis in axes})
            return Narrowed(box if isinstance(node.op, ops.Reduce) else read, [(x, read)])
        case ops.Matmul():
            *batch, rows, columns = box
            right, depth = node.inputs[1], range(x.shape[-1])
            reads = ((x, (*batch, rows, depth)), (right, (*batch, depth, columns)))
            return Narrowed(box, [(value, broadcast_from(b, value.shape)) for value, b in reads])
        case ops.Concat(axis):
            return _concat(node, axis, box)
        case ops.Take(axes) if all(index.data is not None for index in node.inputs[1:]):
            return _take(node, axes, box)
        case ops.Conv() | ops.Pool() if not isinstance(node.op, ops.IntegerConv):
            return _window(node, node.op, box)
    return None


def _concat(node: Node, axis: int, box: Box) -> Narrowed:
    start, reads = 0, []
    own = box[axis]
    for part in node.inputs:
        first = own.start - start
        stop = min(own.stop - start, part.shape[axis])
        if picks := range(first if first >= 0 else first % own.step, stop, own.step):
            reads.append((part, _with(box, {axis: rising(picks)})))
        start += part.shape[axis]
    if all(part.data is not None for part, _ in reads):  # a concat must keep a non-constant part
        return _concat(node, axis, _with(box, {axis: range(start)}))
    return Narrowed(box, reads)


def _take(node: Node, axes: tuple[int, ...], box: Box) -> Narrowed | None:
    x, spans, reads = node.inputs[0], {}, []
    if x.rank != len(box):
        return None
    for axis, index in zip(axes, node.inputs[1:], strict=True):
        part = boxes.cut(
            GraphBuilder(), index, whole(index.shape), broadcast_from(box, index.shape)
        )
        positions = np.asarray(part.data, np.int64) % x.shape[axis]
        spans[axis] = range(positions.min(), positions.max() + 1)
        reads.append((Value.constant(positions - spans[axis].start), whole(part.shape)))
    return Narrowed(box, [(x, _with(broadcast_from(box, x.shape), spans)), *reads])


def _window(node: Node, op: ops.Conv | ops.Pool, box: Box) -> Narrowed | None:
    x = node.inputs[0]
    parts = [_window_part(axis, picks) for axis, picks in zip(op.window, box[2:], strict=True)]
    spans = [span for _, span in parts]
    if not all(spans):
        return None
    op = replace(op, window=tuple(axis for axis, _ in parts))
    if isinstance(op, ops.Pool):
        return Narrowed(box, [(x, (*box[:2], *spans))], op)
    weight = node.inputs[1]
    if op.groups > 1:
        box = _with(box, {1: range(weight.shape[0])})
    reads = [
        (x, (box[0], range(x.shape[1]), *spans)),
        (weight, _with(whole(weight.shape), {0: box[1]})),
    ]
    return Narrowed(box, reads, op)


def _window_part(axis: WindowAxis, picks: range) -> tuple[WindowAxis, range]:
    """The window for these outputs alone, and the inputs that it reads."""
    first, last = axis.position(picks[0], 0), axis.position(picks[-1], axis.taps - 1)
    stride = axis.stride * picks.step
    if axis.taps == 1 and first >= 0 and last < axis.inputs:
        return WindowAxis(len(picks), len(picks), 1), rising(range(first, last + 1, stride))
    span = range(max(first, 0), min(last + 1, axis.inputs))
    changes = {"inputs": len(span), "outputs": len(picks), "pad_before": span.start - first}
    return replace(axis, stride=stride, **changes), span
