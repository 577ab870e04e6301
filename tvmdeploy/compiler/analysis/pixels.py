"""Follows the spatial axes of convolutions' results, along which Winograd spreads its rounding."""

import itertools
import operator
from collections import defaultdict

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, is_op
from tvmdeploy.sizes import Shape, Size, at_most, exact_quotient

PixelAxes = dict[Value, frozenset[int]]


def pixel_axes(graph: Graph) -> PixelAxes:
    """For each value, the axes that derive from a convolution's spatial axes."""
    found: PixelAxes = defaultdict(frozenset)
    for node in graph.nodes:
        for result in node.outputs:
            axes = _of_result(node, result, found)
            found[result] = frozenset(axis for axis in axes if result.shape[axis] not in (0, 1))
    return found


def varies_along_pixels(operand: Value, result: Value, pixels: PixelAxes) -> bool:
    """Whether `operand`, broadcast to `result`, differs from pixel to pixel."""
    while is_op(operand.producer, ops.Broadcast):
        operand = operand.producer.inputs[0]
    shape = (1,) * (result.rank - operand.rank) + operand.shape
    return any(shape[axis] not in (0, 1) for axis in pixels[result])


def _of_result(node: Node, result: Value, found: PixelAxes) -> set[int]:
    def aligned(value: Value) -> set[int]:
        return {axis + result.rank - value.rank for axis in found[value]}

    if not any(found[value] for value in node.inputs) and not isinstance(node.op, ops.Conv):
        return set()
    x = node.inputs[0]
    match node.op:
        case ops.Conv():
            return set(range(2, result.rank))
        case ops.Transpose():
            return {at for at, axis in enumerate(node.op.order) if axis in found[x]}
        case ops.Respell():
            return set(found[x])
        case ops.Reshape():
            before, after = _spans(x.shape), _spans(result.shape)
            return {
                at
                for at, (first, last) in enumerate(after)
                for start, stop in (before[axis] for axis in found[x])
                if not (_is_within(stop, first) or _is_within(last, start))
            }
        case ops.Matmul():
            return (aligned(x) - {result.rank - 1}) | (aligned(node.inputs[1]) - {result.rank - 2})
        case ops.Recurrent():
            return {0, 1}.intersection(found[x])
        case ops.Imported() | ops.Nested() | ops.Compact() | ops.Suppress():
            return set(range(result.rank))
    return {axis for value in node.inputs for axis in aligned(value) if axis >= 0}


def _is_within(count: Size, other: Size) -> bool:
    """Whether `count <= other` for any tensor that has elements."""
    return at_most(count, other) or (bool(other) and exact_quotient(other, count) is not None)


def _spans(shape: Shape) -> list[tuple[Size, Size]]:
    """For each axis, the product of the lengths before it, without and with its own."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))
