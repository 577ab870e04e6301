"""Folds constant scales and shifts into each other, and into the weights of their neighbours."""

import numpy as np

from tvmdeploy.compiler.analysis.constants import largest, may_round
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.compiler.passes.rewrite.matching import (
    NON_REPEATING_VIEWS,
    aligned,
    along,
    channel_axis,
    constant_weight,
    is_finite,
    is_padded,
    with_constant,
)
from tvmdeploy.compiler.passes.rewrite.tracing import Trace, listed
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of, is_op, merge_sources
from tvmdeploy.sizes import Span, fixed, is_open

# A larger shift is never moved: the model may use it to round, or to cancel a large mean.
_MAX_MOVED_SHIFT = 8
# A scale beyond this or its reciprocal is never moved: the model may use it to round by underflow.
_MAX_SCALE = 1e20
_MAX_STEPS = 8


def fold_backwards(editor: Editor, node: Node) -> Value | None:
    """Merge a constant scale or shift, such as batch norm, into the weights and bias before it."""
    pair = with_constant(node, "add", "multiply")
    if not pair or not is_finite(pair[1]):
        return None
    value, number = pair
    product = bias_node = editor.sole_producer(value)
    if biased := with_constant(bias_node, "add"):
        product = editor.sole_producer(biased[0])
    if not is_op(product, ops.Product):
        return None
    if biased and may_round(biased[1], product.inputs[1].data):
        return None
    if function_of(node) == "multiply":
        if not _scale_weights(editor, product, number):
            return None
    elif not biased or node.sources[0] not in product.sources:
        # Merge only a batch norm's own shift: a model may use two separate additions to round.
        return None
    if bias_node and biased:
        combine = np.add if function_of(node) == "add" else np.multiply
        editor.set_inputs(bias_node, [biased[0], Value.constant(combine(biased[1], number))])
    # Unname the changed values, so that `verify` does not compare them with the model's tensors.
    product.output.name = value.name = ""
    product.sources = merge_sources(product.sources, node.sources)
    return value


def _scale_weights(editor: Editor, product: Node, scale: np.ndarray) -> bool:
    weight = product.inputs[1].data
    if weight is None or not editor.may_scale_weights:
        return False
    if aligned(scale, product.output.rank).shape[channel_axis(product)] != scale.size:
        return False
    factors = scale.reshape(-1, *[1] * (weight.ndim - 1 if isinstance(product.op, ops.Conv) else 0))
    with np.errstate(all="ignore"):
        scaled = weight * factors
    if not is_finite(scaled) or not _is_moderate(np.array([scaled.min(), scaled.max()])):
        return False
    editor.set_inputs(product, [product.inputs[0], Value.constant(scaled)])
    return True


def fold_through_views(editor: Editor, node: Node) -> Value | None:
    """Fold a scale into weights across reshapes, transposes and slices, as for the queries."""
    pair = with_constant(node, "multiply")
    if not pair or not is_finite(pair[1]) or editor.reader_count(pair[0]) > 1:
        return None
    views: list[Node] = []
    value = pair[0]
    while is_op(value.producer, NON_REPEATING_VIEWS) and len(views) < _MAX_STEPS:
        views.insert(0, value.producer)
        value = value.producer.inputs[0]
        if not _reads_its_own_part(editor, views[0]):
            return None
    product = bias_node = value.producer
    if biased := with_constant(bias_node, "add"):
        product = editor.sole_producer(biased[0])
    if not views or not product or constant_weight(product) is None:
        return None
    if biased and may_round(biased[1], constant_weight(product)):
        return None
    factors = _per_column(product, views, pair[1])
    if factors is None or not _scale_weights(editor, product, factors):
        return None
    if bias_node and biased:
        editor.set_inputs(bias_node, [biased[0], Value.constant(biased[1] * factors)])
    for changed in (product.output, value, *(view.output for view in views)):
        changed.name = ""
    product.sources = merge_sources(product.sources, node.sources)
    return pair[0]


def _reads_its_own_part(editor: Editor, view: Node) -> bool:
    if editor.reader_count(view.inputs[0]) > _MAX_STEPS:
        return False
    return all(
        other is not None
        and isinstance(view.op, ops.Slice)
        and isinstance(other.op, ops.Slice)
        and other.op.axis == view.op.axis
        and _are_disjoint(other.op.picks, view.op.picks)
        for other in editor.readers(view.inputs[0])
        if other is not view
    )


def _are_disjoint(first: Span, second: Span) -> bool:
    one, other = first.as_range(), second.as_range()
    return one is not None and other is not None and set(one).isdisjoint(other)


def _per_column(product: Node, views: list[Node], scale: np.ndarray) -> np.ndarray | None:
    """A factor for each column of the product, if the views scale whole columns uniformly."""
    shape, axis, last = product.output.shape, channel_axis(product), views[-1].output
    factors = np.ones(fixed(shape[axis]), scale.dtype)
    layout = (-1, *[1] * (len(shape) - 1 - axis))
    if scale.size == 1 and not any(isinstance(view.op, ops.Slice) for view in views):
        return (factors * scale.item()).reshape(layout)
    trace = Trace.of(shape, [int(at == axis) for at in range(len(shape))]).through(views)
    if trace is None or is_open(trace.offset):
        return None
    scale, columns = aligned(scale, last.rank), np.array(trace.offset)
    for access, varying in zip(trace.axes, scale.shape, strict=True):
        dims = [(length, stride) for length, stride in access.dims if stride or varying > 1]
        if is_open(dims):
            return None
        columns = np.add.outer(columns, listed(dims))
    factors[columns] = scale
    is_whole = last.size * len(factors) == product.output.size * len(np.unique(columns))
    return factors.reshape(layout) if is_whole and (factors[columns] == scale).all() else None


def _is_small(shift: np.ndarray) -> bool:
    return is_finite(shift) and bool((abs(shift) <= _MAX_MOVED_SHIFT).all())


def _is_moderate(scale: np.ndarray) -> bool:
    return 1 / _MAX_SCALE < largest(scale) < _MAX_SCALE


def collapse(editor: Editor, node: Node) -> Value | None:
    """Two learnt scales or shifts in a row, such as Caffe's batch norm and scale, become one."""
    outer = with_constant(node, "add", "multiply")
    before = editor.sole_producer(outer[0]) if outer else None
    inner = with_constant(before, "add", "multiply")
    # Leave scalar constants alone: they are not learnt, and the model may rely on their rounding.
    if not outer or not before or not inner or not 1 < outer[1].size == inner[1].size:
        return None
    (x, first), second = inner, outer[1]
    if aligned(first, x.rank).shape != aligned(second, x.rank).shape or not is_finite(second):
        return None
    if function_of(node) == function_of(before) == "add":
        if not _is_small(first) or not _is_small(second):
            return None
        if 2 * largest(first + second) < largest(first):  # shifts that cancel may be there to round
            return None
        editor.absorb(before)
        return editor.apply("add", x, Value.constant(first + second))
    scaling = before if function_of(before) == "multiply" else editor.sole_producer(x)
    scaled = with_constant(scaling, "multiply")
    if function_of(node) == "add" or not scaling or not scaled or not _is_small(first):
        return None
    if np.prod(np.broadcast_shapes(scaled[1].shape, second.shape)) > second.size:
        return None
    with np.errstate(all="ignore"):
        factor = scaled[1] * second
    if not is_finite(factor) or not all(map(_is_moderate, (scaled[1], second, factor))):
        return None
    if before is not scaling and may_round(first * second):
        return None
    editor.absorb(scaling, before)
    result = editor.apply("multiply", scaled[0], Value.constant(factor))
    if before is scaling:
        return result
    return editor.apply("add", result, Value.constant(first * second))


def fold_forwards(editor: Editor, node: Node) -> Value | None:
    """Scales and shifts that would be a pass of their own go into the layer that reads them."""
    layer = Layer.of(node)
    if not layer or not editor.may_scale_weights:
        return None
    if is_padded(layer.window):  # the padding copy applies scales for free
        return None
    x, axis = layer.x, channel_axis(node)
    steps: list[Node] = []
    scale, shift = np.ones(layer.weight.shape[1]), np.zeros(layer.weight.shape[1])
    while len(steps) < _MAX_STEPS and (step := editor.sole_producer(x)):
        pair = with_constant(step, "add", "subtract", "multiply", "divide")
        if not pair or (number := along(pair[1], x, axis)) is None:
            return None
        with np.errstate(all="ignore"):
            if function_of(step) in ("add", "subtract"):
                shift = shift + scale * (number if function_of(step) == "add" else -number)
            else:
                scale = scale * number if function_of(step) == "multiply" else scale / number
        # Check each partial result, since a later step may cancel a large shift that rounded.
        if may_round(shift) or not _is_moderate(scale):
            return None
        x = pair[0]
        steps.append(step)
    if not steps or not _is_small(shift) or not (abs(scale) > 1e-3).all() or abs(scale).max() > 1e3:
        return None
    per_input = (-1, *[1] * (layer.weight.ndim - 2))
    with np.errstate(all="ignore"):
        weight = layer.weight * scale.astype(x.dtype).reshape(per_input)
        bias = layer.weight.sum(tuple(range(2, weight.ndim))) @ shift.astype(x.dtype)
    if not is_finite(weight) or not is_finite(bias):
        return None
    editor.absorb(*steps)
    return layer.build(editor, x, weight, bias)
