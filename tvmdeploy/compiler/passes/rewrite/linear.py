"""Reorders and merges linear steps, so that the work is done where the tensors are smallest."""

import math

import numpy as np

from tvmdeploy.compiler.analysis import boxes
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.compiler.passes.rewrite.matching import (
    aligned_shape,
    channel_axis,
    is_finite,
    is_padded,
    with_number,
)
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of, is_op, op_of
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Size, Span, at_most, fixed_shape, is_open, typical

_MAX_PARTS = 8
_MAX_STEPS = 8
# Permuting a larger weight takes more compile time than the saved copy of its input is worth.
_MAX_PERMUTED_WEIGHTS = 1 << 22


def _sum_pool_window(node: Node | None) -> Window | None:
    pool = op_of(node, ops.Pool)
    return pool.window if pool and pool.function == "sum" else None


def average_first(editor: Editor, node: Node) -> Value | None:
    """The average of a pointwise layer is that layer of the average, which has fewer pixels."""
    if isinstance(node.op, ops.Reduce) and node.op.function == "mean":
        axes, layer = node.op.axes, Layer.ending_in(editor, node.inputs[0])
        if not layer or not layer.is_pointwise or channel_axis(layer.product) in axes:
            return None
        if not all(at_most(1, layer.x.shape[axis]) for axis in axes):  # the bias would show
            return None
        editor.absorb(*layer.nodes)
        return layer.build(editor, editor.reduce(layer.x, axes, "mean"), layer.weight, layer.bias)
    pair = with_number(node, "divide")
    pool = editor.sole_producer(pair[0]) if pair else None
    window = _sum_pool_window(pool)
    if not pair or not pool or window is None or is_padded(window):
        return None
    layer = Layer.ending_in(editor, pool.inputs[0])
    if not layer or not layer.window or not layer.is_pointwise:
        return None
    if pair[1] != math.prod(axis.taps for axis in window):
        return None
    if 2 * typical(pool.output.size) > typical(pool.inputs[0].size):
        return None
    editor.absorb(*layer.nodes, pool)
    average = editor.apply("multiply", editor.pool(layer.x, window, "sum"), 1 / pair[1])
    return layer.build(editor, average, layer.weight, layer.bias)


def average_last(editor: Editor, node: Node) -> Value | None:
    """Move a same-size average pool after a pointwise layer that reduces the channels."""
    layer = Layer.of(node, ops.Conv)
    if not layer or not layer.is_pointwise or len(layer.weight) >= layer.weight.shape[1]:
        return None
    division = editor.sole_producer(layer.x)
    if not division or function_of(division) != "divide":
        return None
    pool, counts = editor.sole_producer(division.inputs[0]), division.inputs[1]
    window = _sum_pool_window(pool)
    if not pool or window is None or not editor.is_known(counts):
        return None
    if not pool.inputs[0].shape == pool.output.shape == layer.x.shape:
        return None
    if aligned_shape(counts, layer.x.rank)[1] != 1:
        return None
    editor.absorb(pool, division)
    result = layer.build(editor, pool.inputs[0], layer.weight, layer.bias)
    total = editor.pool(result, window, "sum")
    return editor.apply("divide", total, counts)


def merge_layers(editor: Editor, node: Node) -> Value | None:
    """Merge a pointwise layer into the layer before it, if that saves multiplications."""
    second = Layer.of(node)
    first = Layer.ending_in(editor, second.x) if second and second.is_pointwise else None
    if not first or not second or type(first.product.op) is not type(node.op):
        return None
    (middle, *depth), columns = first.weight.shape, len(second.weight)
    # Winograd makes a 3x3 convolution cheaper than it counts here, so it must not gain filters.
    merged, apart = math.prod(depth) * columns, middle * (math.prod(depth) + columns)
    if merged >= apart or (not first.is_pointwise and columns > middle):
        return None
    # Multiplying the weights should not take longer than many runs of the model.
    if math.prod(depth) * middle * columns > 1 << 32:
        return None
    mixing = second.weight.reshape(columns, middle).astype(np.float64)
    with np.errstate(all="ignore"):
        weight = np.tensordot(mixing, first.weight, 1).astype(first.weight.dtype)
        bias = (mixing @ first.bias).astype(weight.dtype)
    if not is_finite(weight) or not is_finite(bias):
        return None
    editor.absorb(*first.nodes)
    return first.build(editor, first.x, weight, bias)


def flatten_channels_last(editor: Editor, node: Node) -> Value | None:
    """Permute a layer's weight so that it reads a flattened image channels-last, with no copy."""
    layer = Layer.of(node, ops.Matmul)
    flatten = editor.sole_producer(layer.x) if layer else None
    if not layer or not is_op(flatten, ops.Reshape) or layer.x.rank != 2:
        return None
    image = origin = flatten.inputs[0]
    for _ in range(_MAX_STEPS):
        if is_op(origin.producer, ops.Map | ops.Pool):
            operands = origin.producer.inputs
            origin = max(operands, key=lambda v: (not editor.is_known(v), typical(v.size)))
    if not is_op(origin.producer, ops.Conv) or image.shape[:2] != origin.shape[:2]:
        return None
    if image.shape[0] != layer.x.shape[0] or image.shape[1] in (1, layer.x.shape[1]):
        return None
    if layer.weight.size > _MAX_PERMUTED_WEIGHTS or is_open(image.shape[1:]):
        return None
    editor.absorb(flatten)
    order = (0, *range(2, image.rank), 1)
    by_pixel = layer.weight.reshape(-1, *fixed_shape(image.shape[1:]))
    weight = by_pixel.transpose(order).reshape(layer.weight.shape)
    x = editor.reshape(editor.transpose(image, order), layer.x.shape)
    return layer.build(editor, x, weight, layer.bias)


def apply_to_each_part(editor: Editor, node: Node) -> Value | None:
    """Move an element-wise node before a concat, where it fuses with each part's producer."""
    variables = [value for value in node.inputs if value.data is None]
    if not isinstance(node.op, ops.Map) or len(variables) != 1:
        return None
    concat = editor.sole_producer(variables[0])
    if not concat or not isinstance(concat.op, ops.Concat):
        return None
    if concat.output.shape != node.output.shape or len(concat.inputs) > _MAX_PARTS:
        return None
    makers = [editor.sole_producer(part) for part in concat.inputs]
    if not all(is_op(maker, ops.Product | ops.Pool | ops.Map) for maker in makers):
        return None
    axis, parts = concat.op.axis, []
    start: Size = 0
    for part in concat.inputs:
        box = list(boxes.whole(part.shape))
        box[axis] = Span(start, part.shape[axis])
        start += part.shape[axis]
        inputs = [
            part
            if value.data is None
            else boxes.cut(
                editor, value, boxes.whole(value.shape), boxes.broadcast_from((*box,), value.shape)
            )
            for value in node.inputs
        ]
        parts.append(editor.add(node.op, inputs, part.shape, node.output.dtype))
    editor.absorb(concat)
    return editor.concat(parts, axis)
