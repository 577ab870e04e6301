"""Moves a pointwise convolution in front of an upsampling, where there are fewer pixels."""

from dataclasses import replace

from tvmdeploy.compiler.analysis.constants import constants_of, may_round
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.compiler.passes.rewrite.matching import aligned_shape
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of
from tvmdeploy.sizes import typical

_MAX_NODES = 32


def convolve_before_upsampling(editor: Editor, node: Node) -> Value | None:
    layer = Layer.of(node, ops.Conv)
    if not layer or not layer.is_pointwise or len(layer.weight) > 2 * layer.weight.shape[1]:
        return None
    found = _mixing_of_pixels(editor, node)
    if not found or 2 * typical(found[0].size) > typical(layer.x.size):
        return None
    small, steps = found
    if small.shape[:2] != layer.x.shape[:2] or small.rank != layer.x.rank:
        return None
    window = tuple(
        replace(axis, inputs=length, outputs=length)
        for axis, length in zip(layer.window, small.shape[2:], strict=True)
    )
    moved = {small: editor.conv(small, node.inputs[1], window, 1)}
    for step in steps:
        editor.sources = step.sources
        inputs = [moved.get(value, value) for value in step.inputs]
        shape = (*node.output.shape[:2], *step.output.shape[2:])
        moved[step.output] = editor.add(step.op, inputs, shape, small.dtype)
    return moved[layer.x]


def _mixing_of_pixels(editor: Editor, reader: Node) -> tuple[Value, list[Node]] | None:
    """The tensor that is interpolated for `reader` alone, and the nodes that interpolate it."""
    steps: list[Node] = []
    pending = [reader.inputs[0]]
    found = None
    while len(steps) < _MAX_NODES:
        # Take a value's producer only when all the value's readers have been taken.
        ready = (
            value
            for value in pending
            if _is_linear_in_pixels(editor, value.producer)
            and all(each is reader or each in steps for each in editor.readers(value))
        )
        value = next(ready, None)
        if value is None or value.producer is None:
            break
        step = value.producer
        steps.append(step)
        pending.remove(value)
        variables = (v for v in dict.fromkeys(step.inputs) if not editor.is_known(v))
        pending += [v for v in variables if v not in pending]
        if len(pending) == 1 and isinstance(step.op, ops.Take):
            found = pending[0], steps[::-1]
    return found


def _is_linear_in_pixels(editor: Editor, node: Node | None) -> bool:
    """Whether the node is linear and treats all channels alike, so a 1x1 layer commutes."""
    if node is None or node.output.rank < 3:
        return False
    variables = [value for value in node.inputs if not editor.is_known(value)]
    known = [value for value in node.inputs if editor.is_known(value)]
    if any(aligned_shape(value, node.output.rank)[:2] != (1, 1) for value in known):
        return False
    if isinstance(node.op, ops.Take):
        return variables == node.inputs[:1] and min(node.op.axes) >= 2
    kind = function_of(node)
    is_whole = all(value.shape == node.output.shape for value in variables)
    if any(map(may_round, constants_of(known))):  # as in x * 4097 - (x * 4097 - x)
        return False
    return is_whole and (kind, len(variables)) in (("add", 2), ("multiply", 1))
