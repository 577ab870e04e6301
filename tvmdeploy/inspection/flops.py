"""Counts the arithmetic of the graph's operations. A multiply-add is two FLOPs."""

import math
from collections.abc import Iterable

from tvmdeploy.graph.ir import Node

_MOVES_DATA = ("reshape", "transpose", "broadcast", "slice", "concat", "pad", "take", "compact")
# Softmax: maximum, subtract, exp, sum, divide. Normalize: mean, subtract, square, sum, scale.
_PER_INPUT_ELEMENT = {"reduce": 1, "scan": 1, "softmax": 5, "normalize": 5}


def total_flops(nodes: Iterable[Node]) -> int | None:
    """None if there is an operation that has no count."""
    counts = list(map(_flops, nodes))
    return None if None in counts else sum(filter(None, counts))


def _flops(node: Node) -> int | None:
    if node.op in _MOVES_DATA:
        return 0
    if node.op in _PER_INPUT_ELEMENT:
        return _PER_INPUT_ELEMENT[node.op] * node.inputs[0].size
    match node.op:
        case "map":
            return 0 if node.attrs["function"] == "cast" else node.output.size
        case "conv":
            return 2 * node.output.size * math.prod(node.inputs[1].shape[1:])
        case "matmul":
            return 2 * node.output.size * node.inputs[0].shape[-1]
        case "pool":
            return node.output.size * math.prod(axis.taps for axis in node.attrs["window"])
        case "recurrent":
            gates = node.inputs[0]  # the last axis has the units, each of which every gate reads
            return 2 * gates.size * gates.shape[-1]
    return None
