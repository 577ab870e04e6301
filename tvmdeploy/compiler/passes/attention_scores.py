"""Reads what a model does to its scores as a scale, a soft cap and one bias, masks included."""

from typing import NamedTuple

from tvmdeploy.compiler.passes.rewrite.matching import (
    aligned_shape,
    positive_factor,
    repeated_number,
)
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Node, Value, function_of, is_op
from tvmdeploy.sizes import product

_MAX_CHANGES = 10


class Change(NamedTuple):
    node: Node
    side: int  # which of its inputs has the scores


class Scores(NamedTuple):
    product: Node
    changes: tuple[Change, ...]  # in the order in which they apply


def ungrouped(x: Value) -> Value:
    """What is under any reshapes that only regroup the heads."""
    while is_op(x.producer, ops.Reshape) and x.producer.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.producer.inputs[0]
    return x


def scores_of(x: Value, depth: int = _MAX_CHANGES) -> Scores | None:
    """The product of two computed tensors that `x` is made from, in ways that `adjusted` knows."""
    node = ungrouped(x).producer
    if node is None or not depth:
        return None
    if isinstance(node.op, ops.Matmul):
        return None if any(each.data is not None for each in node.inputs) else Scores(node, ())
    for side, operand in enumerate(node.inputs):
        if operand.shape != node.output.shape or not _is_change(node, side):
            continue
        if scores := scores_of(operand, depth - 1):
            earlier = {function_of(each.node) for each in scores.changes}
            if function_of(node) != "tanh" or earlier <= {"multiply", "divide"}:
                return Scores(scores.product, (*scores.changes, Change(node, side)))
    return None


def _is_change(node: Node, side: int) -> bool:
    match function_of(node):
        case "multiply" | "divide":
            scaled = positive_factor(node)
            return scaled is not None and scaled[0] is node.inputs[side]
        case "select":
            return side > 0 and _hides(node.inputs[3 - side])
        case "max":
            return _hides(node.inputs[1 - side])
        case function:
            return function in ("add", "tanh")


def _hides(filler: Value) -> bool:
    """Whether it is so low that a score which is added to it changes nothing."""
    number = repeated_number(filler)
    return number is not None and number <= ops.Attend.HIDDEN


def adjusted(builder: GraphBuilder, scores: Scores) -> tuple[float, float, Value | None]:
    """The scale, the cap and the bias of `ops.Attend`."""
    scale, cap = 1.0, 0.0
    bias: Value | None = None
    for node, side in scores.changes:
        function = function_of(node)
        assert function is not None
        if scaled := positive_factor(node):
            scale, cap = (scale, cap * scaled[1]) if cap else (scale * scaled[1], cap)
            bias = bias and builder.apply("multiply", bias, scaled[1])
        elif function == "tanh":
            cap = 1.0
        elif function == "add" and bias is None:
            bias = _by_head(builder, node.inputs[1 - side], node.output)
        else:
            own = bias or Value.constant(0, "float32")
            operands = [
                own if at == side else _by_head(builder, x, node.output)
                for at, x in enumerate(node.inputs)
            ]
            bias = builder.apply(function, *operands)
    return scale, cap, bias


def _by_head(builder: GraphBuilder, x: Value, scores: Value) -> Value:
    """As [head, row, key], with length 1 on the axes along which it only repeats."""
    while is_op(x.producer, ops.Broadcast):
        x = x.producer.inputs[0]
    *heads, rows, keys = aligned_shape(x, scores.rank)
    if product(heads) != 1:
        x = builder.broadcast(x, (*scores.shape[:-2], rows, keys))
    return builder.reshape(x, (product(x.shape[:-2]), rows, keys))
