"""Limits on each value that hold for any input, however the products before it round."""

import math

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import at_most

Interval = tuple[float, float]
_ANY = (-math.inf, math.inf)
_RANGES = {
    "sigmoid": (0.0, 1.0),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1.0, 1.0)),
    **dict.fromkeys(("exp", "sqrt", "abs"), (0.0, math.inf)),
}


class Bounds:
    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Interval] = {}
        for node in graph.nodes:
            self._known[node.output] = self._of_result(node)

    def of(self, value: Value) -> Interval:
        if value.dtype == "bool":
            return 0.0, 1.0
        if value.data is not None and value.size and value not in self._known:
            low, high = float(value.data.min()), float(value.data.max())
            self._known[value] = (low, high) if low <= high else _ANY
        return self._known.get(value, _ANY)

    def _hull(self, values: list[Value]) -> Interval:
        lows, highs = zip(*map(self.of, values), strict=True)
        return min(lows), max(highs)

    def _of_result(self, node: Node) -> Interval:
        if not node.output.dtype.startswith("float"):  # integers wrap around
            return _ANY
        match node.op:
            case ops.Map(function):
                low, high = self._of_function(node, function)
                return (low, high) if low <= high else _ANY
            case ops.Softmax(log=False):
                return 0.0, 1.0
            case ops.Concat():
                return self._hull(node.inputs)
            case ops.Pad(fill=fill):
                return self._hull([node.inputs[0], Value.constant(fill)])
            case ops.Movement() if node.inputs[0].data is None or isinstance(node.op, ops.View):
                return self.of(node.inputs[0])
            case ops.Reduce() | ops.Pool() | ops.Scan() if node.inputs[0].data is None:
                low, high = self.of(node.inputs[0])
                if node.op.function == "sum" and low >= 0:
                    may_be_empty = isinstance(node.op, ops.Pool) or not all(
                        at_most(1, length) for length in node.inputs[0].shape
                    )
                    return (0.0 if may_be_empty else low), math.inf
                return _ANY if node.op.function in ("sum", "product") else (low, high)
        return _ANY

    def _of_function(self, node: Node, function: str) -> Interval:
        if function == "select":
            return self._hull(node.inputs[1:])
        (low, high), (other_low, other_high) = self.of(node.inputs[0]), self.of(node.inputs[-1])
        match function:
            case "cast":
                return low, high
            case "add":
                return low + other_low, high + other_high
            case "subtract":
                return low - other_high, high - other_low
            case "max":
                return max(low, other_low), max(high, other_high)
            case "min":
                return min(low, other_low), min(high, other_high)
            case "multiply":
                ends = [
                    a * b if a and b else 0.0 for a in (low, high) for b in (other_low, other_high)
                ]
                is_square = node.inputs[0] is node.inputs[1]
                return max(min(ends), 0.0) if is_square else min(ends), max(ends)
            case "divide" if low >= 0 and other_low > 0:
                return low / other_high, high / other_low
            case "sqrt" if low >= 0:
                return math.sqrt(low), math.sqrt(high)
            case "pow" if low >= 0:
                with np.errstate(all="ignore"):
                    powers = np.power([[low], [high]], [other_low, other_high])
                return float(powers.min()), float(powers.max())
        return _RANGES.get(function, _ANY)
