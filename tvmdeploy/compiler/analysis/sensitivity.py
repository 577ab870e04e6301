"""Finds the products whose readers would magnify the rounding error of a fast algorithm.

Winograd's error at a pixel grows with the largest pixel of its patch, and Strassen's with the whole
row. Both leave an error where the plain sum is exact, as it is over zeros or whole numbers.
A backward walk carries each reader's need for accuracy to the products that feed it.
"""

import enum
import math
from collections import defaultdict

import numpy as np

from tvmdeploy.compiler.analysis.bounds import Bounds
from tvmdeploy.compiler.analysis.constants import (
    gain_of,
    is_learnt,
    made_of_sizes,
    sample,
    scale_of,
    weight_of,
)
from tvmdeploy.compiler.analysis.discontinuities import compares, rounds
from tvmdeploy.compiler.analysis.pixels import PixelAxes, varies_along_pixels
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, Value, function_of
from tvmdeploy.sizes import at_most, product

# The arguments at which each function's slope is infinite.
_POLES = {
    **dict.fromkeys(("sqrt", "log", "pow", "divide"), (0,)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1, 1)),
    "log1p": (-1,),
    "acosh": (1,),
}
_SAFE_DISTANCE = 0.1
# A large factor in front of one of these functions turns it into a step function.
_SATURATING = ("tanh", "sigmoid", "erf", "exp", "expm1", "sin", "cos", "tan", "atan")
# A huge operand makes the result of these functions huge.
_CARRYING = ("multiply", "cast", "select")
_MAX_GAIN = 256
_MIN_BIAS = 0.01
_MIN_AVERAGED = 8


class Need(enum.Flag):
    """What a reader needs: JUMP is exact sums, and POLE is small relative error in tiny sums.

    Each applies to the nearest learnt layer before the reader. The ONWARD forms apply to all layers
    back to a learnt bias; a sum that includes such a bias is neither exact nor tiny.
    """

    NONE = 0
    JUMP = enum.auto()
    JUMP_ONWARD = enum.auto()
    POLE = enum.auto()
    POLE_ONWARD = enum.auto()


_JUMPS, _POLE_NEEDS = Need.JUMP | Need.JUMP_ONWARD, Need.POLE | Need.POLE_ONWARD
_ONWARD = Need.JUMP_ONWARD | Need.POLE_ONWARD


class Sensitivity:
    def __init__(self, graph: Graph, pixels: PixelAxes) -> None:
        self._graph, self._pixels = graph, pixels
        self._bounds, self._readers = Bounds(graph), graph.readers()
        self._sized = made_of_sizes(graph)
        self._reciprocals: set[Value] = set()  # values that are huge where a divisor is tiny
        for node in graph.nodes:
            function = function_of(node)
            carries = isinstance(node.op, ops.Movement) or function in _CARRYING
            divides = function in ("divide", "pow") and self._at_pole(node, function)
            if divides or (carries and not self._reciprocals.isdisjoint(node.inputs)):
                self._reciprocals.add(node.output)

    def needs(self, *, across_pixels: bool) -> dict[Node, Need]:
        """Each node's needs, if errors spread across pixels (Winograd) or rows (Strassen)."""
        needs: dict[Value, Need] = defaultdict(lambda: Need.NONE)
        gains: dict[Value, float] = defaultdict(float)  # from a value to a saturating reader
        found = {}
        for node in reversed(self._graph.nodes):
            need, gain = Need.NONE, gains[node.output]
            for result in node.outputs:
                need |= needs[result]
            if (weight := weight_of(node)) is not None:
                if gain and gain * gain_of(node, weight) > _MAX_GAIN:
                    need |= _POLE_NEEDS
                gain = 0
            elif _saturates(node):
                gain = max(gain, 1)
            elif isinstance(node.op, ops.Normalize):
                gain = 0
            found[node] = need
            if need:
                need &= self._passed(node, across_pixels)
            if rounds(node) or compares(node, self._readers):
                need |= _JUMPS
            for value in node.inputs:
                if value.data is None and value.dtype in FLOAT_DTYPES:
                    needs[value] |= need | self._magnified(node, value, across_pixels)
                    gains[value] = max(gains[value], gain and gain * scale_of(node))
        return found

    def _passed(self, node: Node, across_pixels: bool) -> Need:
        """The needs that pass from the node's result to its inputs."""
        if is_learnt(weight_of(node)):
            # A layer maps zeros to zeros. Winograd disturbs those, but Strassen keeps a zero row.
            return _ONWARD if across_pixels else Need.NONE
        if _adds_learnt_bias(node):
            return ~_ONWARD
        if isinstance(node.op, ops.Normalize):
            if not across_pixels:
                return Need.NONE
            if node.op.centred and self._spans_pixels(node, node.op.axes):
                return ~_ONWARD
        if isinstance(node.op, ops.Reduce) and node.op.function in ("sum", "mean"):
            is_long = at_most(_MIN_AVERAGED, product(node.inputs[0].shape[a] for a in node.op.axes))
            if self._spans_pixels(node, node.op.axes) if across_pixels else is_long:
                return _JUMPS  # the large terms of the sum hide the errors of the tiny ones
        return _JUMPS | _POLE_NEEDS

    def _spans_pixels(self, node: Node, axes: tuple[int, ...]) -> bool:
        return self._pixels[node.inputs[0]].issubset(axes)

    def _magnified(self, node: Node, operand: Value, across_pixels: bool) -> Need:
        if isinstance(node.op, ops.Imported):
            return Need.NONE if node.op.is_well_conditioned else _POLE_NEEDS
        if isinstance(node.op, ops.Nested):
            return _JUMPS | _POLE_NEEDS
        if isinstance(node.op, ops.Normalize):
            is_steep = node.op.epsilon < _SAFE_DISTANCE**2 and across_pixels
            is_local = not self._spans_pixels(node, node.op.axes)
            return Need.POLE_ONWARD if is_steep and is_local else Need.NONE
        function = function_of(node)
        if function in _POLES and operand is self._at_pole(node, function):
            return _POLE_NEEDS
        if function == "divide" and self._at_pole(node, function):
            factors = node.inputs[1:]
        elif function == "multiply":
            factors = [v for v in node.inputs if v is not operand and v in self._reciprocals]
        else:
            return Need.NONE
        is_uneven = any(varies_along_pixels(each, node.output, self._pixels) for each in factors)
        return _POLE_NEEDS if across_pixels and is_uneven else Need.NONE

    def _at_pole(self, node: Node, function: str) -> Value | None:
        """The operand that may come near a pole of the node's function."""
        operand = node.inputs[function == "divide"]
        if operand.data is not None or operand in self._sized:
            return None
        low, high = self._bounds.of(operand)
        if function == "pow" and low >= 0 and self._bounds.of(node.inputs[1])[0] >= 1:
            return None
        low, high = low - _SAFE_DISTANCE, high + _SAFE_DISTANCE
        return operand if any(low < pole < high for pole in _POLES[function]) else None


def _saturates(node: Node) -> bool:
    if function_of(node) in ("max", "min"):  # a clip at a non-zero bound saturates, unlike a ReLU
        return any(value.scalar and math.isfinite(value.scalar) for value in node.inputs)
    return isinstance(node.op, ops.Softmax) or function_of(node) in _SATURATING


def _adds_learnt_bias(node: Node) -> bool:
    bias = next((value.data for value in node.inputs if value.data is not None), None)
    if function_of(node) not in ("add", "subtract") or bias is None or not is_learnt(bias):
        return False
    # A scalar is a bias only after a layer with one filter. Elsewhere it is taken for an epsilon.
    layers = (value.producer for value in node.inputs if value.producer)
    if bias.size == 1 and not any(_has_one_filter(layer) for layer in layers):
        return False
    return bool(np.median(np.abs(sample(bias))) >= _MIN_BIAS)


def _has_one_filter(node: Node) -> bool:
    axis = 1 if isinstance(node.op, ops.Conv) else -1
    return is_learnt(weight_of(node)) and node.output.shape[axis] == 1
