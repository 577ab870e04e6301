"""Tidies what open sizes leave in a graph, where fixed ones would have been folded to constants."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.matching import aligned_shape
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, function_of, is_op
from tvmdeploy.sizes import Shape, Size, at_most, is_open

# numpy computes these exactly as a kernel does.
_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply")},
    **{name: getattr(np, name) for name in ("equal", "less", "less_equal")},
    **{name: getattr(np, f"logical_{name}") for name in ("not", "and", "or")},
    "select": np.where,
}
# A larger constant is only known to equal itself.
_MAX_COMPARED_ELEMENTS = 256
_MAX_DEPTH = 8


def tidy_open_sizes(graph: Graph) -> None:
    if any(is_open(node.output.shape) or not node.inputs for node in graph.nodes):
        editor = Editor(graph)
        rules = _skip_idle_respell, _move_repeated_number, _take_the_only_one
        editor.walk(*rules, _compare_positions, _broadcast_last, _share_weight)
        _compute_once(editor)


def _skip_idle_respell(editor: Editor, node: Node) -> Value | None:
    is_idle = isinstance(node.op, ops.Respell) and node.inputs[0].shape == node.output.shape
    return node.inputs[0] if is_idle else None


def _unrepeated(value: Value) -> Value:
    """What an open broadcast repeats, or else the value itself."""
    while is_op(value.producer, ops.Broadcast) and is_open(value.shape):
        value = value.producer.inputs[0]
    return value


def _move_repeated_number(editor: Editor, node: Node) -> Value | None:
    """Every view of one repeated number is a broadcast of it, and so is a look-up in it."""
    if not isinstance(node.op, ops.View | ops.Take):
        return None
    number = _unrepeated(node.inputs[0])
    if number is node.inputs[0] or number.size != 1:
        return None
    if not all(map(editor.is_known, node.inputs[1:])):  # a bad index has to be refused
        return None
    return editor.broadcast(editor.reshape(number, ()), node.output.shape)


def _take_the_only_one(editor: Editor, node: Node) -> Value | None:
    """Resizing a pooled image, which has one pixel, repeats it."""
    if not isinstance(node.op, ops.Take) or not is_open(node.output.shape):
        return None
    x, *indices = node.inputs
    if any(x.shape[axis] != 1 for axis in node.op.axes) or not editor.sized.issuperset(indices):
        return None
    return editor.broadcast(x, node.output.shape)


def _compare_positions(editor: Editor, node: Node) -> Value | None:
    """A mask such as `arange(n) < n` hides nothing, and must not count as one."""
    if function_of(node) not in ("less", "less_equal") or node.output not in editor.sized:
        return None
    left, right = map(_limits, node.inputs)
    if not left or not right:
        return None
    gap = int(function_of(node) == "less")
    always, never = at_most(left[1] + gap, right[0]), at_most(right[1] + 1 - gap, left[0])
    return editor.broadcast(Value.constant(always), node.output.shape) if always or never else None


def _limits(value: Value, depth: int = _MAX_DEPTH) -> tuple[Size, Size] | None:
    """The least and the greatest that the elements of a tensor of positions or sizes can be."""
    node = value.producer
    if value.dtype not in ("int32", "int64") or not depth:
        return None
    if value.size == 1 and (sizes := value.as_sizes) is not None:
        return sizes.item(), sizes.item()
    if is_op(node, ops.Positions):
        return 0, value.size - 1
    is_widened = is_op(node, ops.Cast) and value.dtype == "int64"
    if node and (is_widened or isinstance(node.op, ops.View)):
        return _limits(node.inputs[0], depth - 1)
    return None


def _broadcast_last(editor: Editor, node: Node) -> Value | None:
    """An element-wise node reads what a broadcast repeats, and its result is broadcast instead."""
    if not isinstance(node.op, ops.Map):
        return None
    inputs, result = [_unrepeated(value) for value in node.inputs], node.output
    if inputs == node.inputs:
        return None
    shape = _joined([aligned_shape(value, max(v.rank for v in inputs)) for value in inputs])
    small = _folded(node, inputs) or editor.add(node.op, inputs, shape, result.dtype)
    return small if shape == result.shape else editor.broadcast(small, result.shape)


def _joined(shapes: list[Shape]) -> Shape:
    return tuple(next((n for n in lengths if n != 1), 1) for lengths in zip(*shapes, strict=True))


def _folded(node: Node, inputs: list[Value]) -> Value | None:
    assert isinstance(node.op, ops.Map)
    arrays = [value.data for value in inputs if value.data is not None]
    if len(arrays) < len(inputs):
        return None
    with np.errstate(all="ignore"):
        if isinstance(node.op, ops.Cast):
            return Value.constant(arrays[0].astype(node.output.dtype))
        function = _FOLDED.get(node.op.function)
        return Value.constant(function(*arrays), node.output.dtype) if function else None


def _share_weight(editor: Editor, node: Node) -> None:
    """A constant matrix that is repeated for each item of the batch is a plain weight."""
    if not isinstance(node.op, ops.Matmul):
        return
    rank = node.output.rank
    for side, operand in enumerate(node.inputs):
        weight, other = _unrepeated(operand), node.inputs[1 - side]
        if weight is operand or weight.data is None or weight.shape[-2:] != operand.shape[-2:]:
            continue
        batch = _joined([aligned_shape(value, rank)[:-2] for value in (weight, other)])
        if batch == node.output.shape[:-2] and rank in (weight.rank, other.rank):
            editor.set_inputs(node, [other, weight] if side else [weight, other])
            return


def _compute_once(editor: Editor) -> None:
    """Exporters build the same masks and positions from the sizes again in every layer."""
    first: dict[Hashable, Value] = {}

    def rule(editor: Editor, node: Node) -> Value | None:
        result = node.output
        if result not in editor.sized or len(node.outputs) > 1:
            return None
        key = node.op, tuple(map(_identity, node.inputs)), result.shape, result.dtype
        earlier = first.setdefault(key, result)
        return None if earlier is result else earlier

    editor.walk(rule)


def _identity(value: Value) -> Hashable:
    if value.data is None or value.data.size > _MAX_COMPARED_ELEMENTS:
        return value
    return value.shape, value.dtype, value.data.tobytes()
