"""Recognises normalisations that are spelled out in means and element-wise steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.compiler.analysis.constants import may_round
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.matching import aligned, made_by, with_constant, with_number
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of, is_op
from tvmdeploy.sizes import fixed_shape, is_open


@dataclass
class _StdDev:
    """sqrt(mean(y * y) + epsilon), where y is `x`, or `x` less its mean if `centred`."""

    x: Value
    axes: tuple[int, ...]
    epsilon: float
    centred: bool
    nodes: list[Node]

    def is_mean(self, value: Value) -> bool:
        return self.centred and _averaged(value, self.axes) is self.x

    def scales(self, value: Value) -> bool:
        """Whether `value` is y."""
        return (_centred(value, self.axes) if self.centred else value) is self.x

    def normalize(self, editor: Editor, *others: Node | None) -> Value:
        editor.absorb(*self.nodes, *filter(None, others))
        return editor.normalize(self.x, self.axes, self.epsilon, centred=self.centred)


def _averaged(value: Value, axes: tuple[int, ...]) -> Value | None:
    node = value.producer
    return node.inputs[0] if node and node.op == ops.Reduce(axes, "mean") else None


def _centred(value: Value, axes: tuple[int, ...]) -> Value | None:
    node = made_by(value, "subtract")
    return node.inputs[0] if node and _averaged(node.inputs[1], axes) is node.inputs[0] else None


def _squared(value: Value) -> Value | None:
    node = made_by(value, "multiply")
    return node.inputs[0] if node and node.inputs[0] is node.inputs[1] else None


def _producers(*values: Value) -> list[Node]:
    return [value.producer for value in values if value.producer]


def _std_dev(total: Value, *passed: Value) -> _StdDev | None:
    """Match `total` as mean(y * y) + epsilon. `passed` are the values matched after it."""
    shifted = with_number(total.producer, "add")
    mean = shifted[0].producer if shifted else None
    if not shifted or not mean or not isinstance(mean.op, ops.Reduce) or mean.op.function != "mean":
        return None
    axes, y = mean.op.axes, _squared(mean.inputs[0])
    if y is None:
        return None
    nodes = _producers(*passed, total, mean.output, mean.inputs[0])
    if (x := _centred(y, axes)) and y.producer:
        nodes += _producers(y, y.producer.inputs[1])
    return _StdDev(x or y, axes, shifted[1], x is not None, nodes)


def _root(value: Value, *passed: Value) -> _StdDev | None:
    node = made_by(value, "sqrt")
    return _std_dev(node.inputs[0], value, *passed) if node else None


def _inverse_root(value: Value) -> _StdDev | None:
    if (node := made_by(value, "divide")) and node.inputs[0].scalar == 1:
        return _root(node.inputs[1], value)
    power = with_number(value.producer, "pow")
    return _std_dev(power[0], value) if power and power[1] == -0.5 else None


def _either_way(node: Node | None) -> Iterator[list[Value]]:
    if node:
        yield from (node.inputs, node.inputs[::-1])


def recognise_layer_norm(editor: Editor, node: Node) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), as older exporters spell it."""
    std = _root(node.inputs[1]) if function_of(node) == "divide" else None
    if std and std.centred and std.x.shape == node.output.shape and std.scales(node.inputs[0]):
        return std.normalize(editor, node.inputs[0].producer)
    return None


def recognise_norm(editor: Editor, node: Node) -> Value | None:
    """Layer, instance and RMS norm, by a division or a reciprocal, and in TensorFlow's form."""
    if function_of(node) == "add":
        return _with_folded_statistics(editor, node)
    if not (match := _quotient(node)):
        return None
    y, std = match
    return std.normalize(editor, y.producer if std.centred else None)


def spelled_norm(node: Node) -> ops.Normalize | None:
    """The normalisation whose last step the node is."""
    match = _quotient(node)
    return match and ops.Normalize(match[1].axes, match[1].epsilon, match[1].centred)


def _quotient(node: Node) -> tuple[Value, _StdDev] | None:
    found = [(node.inputs[0], _root(node.inputs[1]))] if function_of(node) == "divide" else []
    if function_of(node) == "multiply":
        found = [(y, _inverse_root(factor)) for y, factor in _either_way(node)]
    for y, std in found:
        if std and std.x.shape == node.output.shape and std.scales(y):
            return y, std
    return None


def _with_folded_statistics(editor: Editor, node: Node) -> Value | None:
    """x * factor + (bias - mean * factor), where the factor is gamma over the deviation."""
    for scaled, shift in _either_way(node):
        for x, factor in _either_way(made_by(scaled, "multiply")):
            for inverse, *gamma in ([factor], *_either_way(made_by(factor, "multiply"))):
                std = _inverse_root(inverse)
                if not std or std.x is not x or x.shape != node.output.shape:
                    continue
                if not (found := _bias(shift, factor, std)):
                    continue
                if found[0].data is not None and may_round(found[0].data):
                    continue
                result = std.normalize(editor, *_producers(scaled, shift, factor, found[1]))
                result = editor.apply("multiply", result, *gamma) if gamma else result
                return editor.apply("add", result, found[0])
    return None


def _bias(shift: Value, factor: Value, std: _StdDev) -> tuple[Value, Value] | None:
    """The two terms of bias - mean * factor, or of bias + -mean * factor."""
    difference = made_by(shift, "subtract")
    for bias, term in [difference.inputs] if difference else _either_way(made_by(shift, "add")):
        for mean, other in _either_way(made_by(term, "multiply")):
            if not difference:
                mean, sign = with_number(mean.producer, "multiply") or (mean, 1)
            if other is factor and std.is_mean(mean) and (difference or sign == -1):
                return bias, term
    return None


def skip_idle_reshape(editor: Editor, node: Node) -> Value | None:
    """Drop a reshape to the same shape, such as squeeze then unsqueeze, which hides a pattern."""
    if not isinstance(node.op, ops.Reshape):
        return None
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


def keep_groups_apart(editor: Editor, node: Node) -> Value | None:
    """Normalise a group norm over its own axes, without merging channels and pixels.

    PyTorch exports it as an instance norm of [N, groups, rest] between two reshapes, which would
    take a copy out of channels-last memory and another back.
    """
    if not isinstance(node.op, ops.Reshape) or node.output.rank < 3:
        return None
    steps: list[tuple[Node, np.ndarray]] = []
    norm = editor.sole_producer(node.inputs[0])
    while norm and len(steps) < 2 and (pair := with_constant(norm, "add", "multiply")):
        steps.insert(0, (norm, aligned(pair[1], pair[0].rank)))
        norm = editor.sole_producer(pair[0])
    if not norm or not isinstance(norm.op, ops.Normalize) or norm.op.axes != (2,):
        return None
    merge = norm.inputs[0].producer
    if not is_op(merge, ops.Reshape) or norm.output.rank != 3:
        return None
    (batch, groups, _), x = norm.output.shape, merge.inputs[0]
    if x.shape != node.output.shape or x.shape[0] != batch or is_open((groups, x.shape[1])):
        return None
    groups, channels = fixed_shape((groups, x.shape[1]))
    if channels % groups:
        return None
    if any(number.shape[2] > 1 for _, number in steps):
        return None
    editor.absorb(merge, norm, *(step for step, _ in steps))
    grouped = editor.reshape(x, (batch, groups, channels // groups, *x.shape[2:]))
    op = replace(norm.op, axes=tuple(range(2, grouped.rank)))
    result = editor.reshape(editor.add(op, [grouped], grouped.shape), x.shape)
    for step, number in steps:
        function = "multiply" if function_of(step) == "multiply" else "add"
        if (number != (function == "multiply")).any():
            each = np.broadcast_to(number, (len(number), groups, channels // groups))
            per_channel = each.reshape(len(number), -1, *[1] * (x.rank - 2))
            result = editor.apply(function, result, Value.constant(per_channel))
    return result
