"""Counts the arithmetic of the graph's operations. A multiply-add is two FLOPs."""

from collections.abc import Iterable

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node
from tvmdeploy.sizes import Size, product, typical


def total_flops(nodes: Iterable[Node]) -> int | None:
    """None if there is an operation that has no count. Open sizes have their typical values."""
    counts = list(map(_flops, nodes))
    return None if None in counts else sum(max(typical(n), 0) for n in counts if n is not None)


def _flops(node: Node) -> Size | None:
    match node.op:
        case ops.Movement() | ops.Compact() | ops.Cast():
            return 0
        case ops.Sizes() | ops.Positions() | ops.SetSize():
            return 0
        case ops.Nested(bodies):  # the costlier side of a branch, or one pass through a loop
            counts = [total_flops(body.graph.nodes) for body in bodies]
            return None if None in counts else max(filter(None, counts), default=0)
        case ops.Map():
            return node.output.size
        case ops.Reduce() | ops.Scan():
            return node.inputs[0].size
        case ops.Softmax() | ops.Normalize():
            # Softmax: max, subtract, exp, sum, divide. Norm: mean, subtract, square, sum, scale.
            return 5 * node.inputs[0].size
        case ops.Conv():
            return 2 * node.output.size * product(node.inputs[1].shape[1:])
        case ops.Matmul():
            return 2 * node.output.size * node.inputs[0].shape[-1]
        case ops.Pool(window):
            return node.output.size * product(axis.taps for axis in window)
        case ops.Recurrent():
            gates = node.inputs[0]  # the last axis has the units, each of which every gate reads
            return 2 * gates.size * gates.shape[-1]
    return None
