"""Reads a tensor that was enlarged by repeating its elements from the small original."""

import numpy as np

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.compiler.passes.rewrite.tracing import Trace
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, is_op
from tvmdeploy.sizes import exact_quotient, fixed_shape, is_open
from tvmdeploy.workloads.access import Access, pitch

# With fewer upsampled channels, the added sum costs more than the multiplications that it saves.
_MIN_REPEATED_CHANNELS = 8


def convolve_before_repeating(editor: Editor, node: Node) -> Value | None:
    """Move a pointwise convolution in front of a nearest upsampling of open axes."""
    layer = Layer.of(node, ops.Conv)
    if not layer or not layer.is_pointwise or len(layer.weight) > 2 * layer.weight.shape[1]:
        return None
    small = _under_open_views(layer.x) if editor.sole_producer(layer.x) else None
    if not small or small.shape[:2] != layer.x.shape[:2]:
        return None
    result = layer.build(editor, small, layer.weight, layer.bias)
    pairs = list(zip(result.shape, node.output.shape, strict=True))
    result = editor.reshape(result, [n for count, _ in pairs for n in (count, 1)])
    repeated = [n for count, whole in pairs for n in (count, whole // count)]
    return editor.reshape(editor.broadcast(result, repeated), node.output.shape)


def convolve_repeats_once(editor: Editor, node: Node) -> Value | None:
    """Split a pointwise layer of a concat into a sum, and convolve upsampled parts while small."""
    layer = Layer.of(node, ops.Conv)
    concat = editor.sole_producer(layer.x) if layer and layer.is_pointwise else None
    if not layer or not concat or not isinstance(concat.op, ops.Concat) or concat.op.axis != 1:
        return None
    if is_open(widths := [part.shape[1] for part in concat.inputs]):
        return None
    ends = np.cumsum(fixed_shape(widths))
    coarse, fine = [], []
    for part, weight in zip(concat.inputs, np.split(layer.weight, ends[:-1], 1), strict=True):
        small = _original(part)
        is_wide = weight.shape[1] >= _MIN_REPEATED_CHANNELS
        if small and small.shape[:2] == part.shape[:2] and is_wide:
            coarse.append((small, weight))
        else:
            fine.append((part, weight))
    if not coarse or not fine:
        return None
    terms = [layer.build(editor, small, weight, layer.bias) for small, weight in coarse]
    parts, weights = zip(*fine, strict=True)
    x = editor.concat(parts, 1) if len(parts) > 1 else parts[0]
    total = layer.build(editor, x, np.concatenate(weights, 1), layer.bias)
    for term in terms:
        total = _apply(editor, "add", [total, term], total)
    return total


def broadcast_repeats(editor: Editor, node: Node) -> Value | None:
    """Broadcast an upsampled operand, so a feature pyramid's sum fuses with its lateral layer."""
    if not isinstance(node.op, ops.Map) or node.op.function not in ("add", "subtract", "multiply"):
        return None
    if any(value.shape != node.output.shape or value.data is not None for value in node.inputs):
        return None
    originals = [_original(value) for value in node.inputs]
    if originals.count(None) != 1:
        return None
    inputs = [small or value for small, value in zip(originals, node.inputs, strict=True)]
    return _apply(editor, node.op.function, inputs, node.output)


def _apply(editor: Editor, function: str, inputs: list[Value], like: Value) -> Value:
    """Apply `function` with each upsampled axis split in two, so the smaller input broadcasts."""
    counts = min(inputs, key=lambda value: pitch(value.size)).shape
    operands = []
    for value in inputs:
        shape = [
            length
            for own, count, whole in zip(value.shape, counts, like.shape, strict=True)
            for length in ((count, own // count) if count not in (1, whole) else (own,))
        ]
        operands.append(editor.reshape(value, shape))
    return editor.reshape(editor.apply(function, *operands), like.shape)


def _original(value: Value) -> Value | None:
    """A smaller tensor of the same rank, whose elements `value` repeats evenly along some axes."""
    node = value.producer
    if node is None or not isinstance(node.op, ops.Take | ops.Broadcast):
        return _under_open_views(value)
    small, *indices = node.inputs
    if small.data is not None or small.rank != value.rank or pitch(small.size) >= pitch(value.size):
        return None
    if isinstance(node.op, ops.Broadcast):
        return small
    shape = list(small.shape)
    for axis, index in zip(node.op.axes, indices, strict=True):
        if index.data is None or index.rank != value.rank or index.shape[axis] != index.size:
            return None
        if not isinstance(length := small.shape[axis], int):
            return None
        wanted = np.arange(length).repeat(index.data.size // length)
        if not np.array_equal(index.data.reshape(-1), wanted):
            return None
        shape[axis] = index.size
    return small if tuple(shape) == value.shape else None


def _under_open_views(value: Value) -> Value | None:
    """The frontend repeats an open axis by a broadcast between two reshapes."""
    small, views = value, []
    for kind in (ops.Reshape, ops.Broadcast, ops.Reshape):
        if not is_op(small.producer, kind):
            return None
        views.append(small.producer)
        small = small.producer.inputs[0]
    if small.rank != value.rank or small.shape == value.shape or not is_open(small.shape):
        return None
    before = Trace.row_major(small.shape)
    after = before.through(reversed(views))
    for axis, (count, whole) in enumerate(zip(small.shape, value.shape, strict=True)):
        times = exact_quotient(whole, count)
        if after is None or not isinstance(times, int):
            return None
        if after.axes[axis] != Access.of([*before.axes[axis].dims, (times, 0)]):
            return None
    return small
