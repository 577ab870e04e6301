"""Finds the nodes that need absolute precision, which 16 bits lose as a value grows.

An angle, a position or an index is useless once it is off by one, however large it is. A backward
walk carries the factor by which such a reader sees an error.
"""

import enum
import math

from tvmdeploy.compiler.analysis.bounds import Bounds
from tvmdeploy.compiler.analysis.constants import (
    depth_of,
    gain_of,
    is_learnt,
    made_of_sizes,
    scale_of,
    weight_of,
)
from tvmdeploy.compiler.analysis.discontinuities import Readers, compares, rounds
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, Value, function_of
from tvmdeploy.sizes import upper

# Activations are of moderate size, so their rounding error may be magnified by this much.
_MAX_GAIN = 16
# Rounding to a grid tolerates more error than an angle: an image's 255 levels may be one off.
_GRID_GAIN = 1 / 32
# A matrix product with shorter sums is taken for arithmetic on coordinates, not for a layer.
_MIN_LAYER_DEPTH = 16
_LINEAR_FUNCTIONS = ("add", "subtract", "multiply", "divide", "multiply_add", "cast")
_SUMS = ops.Product | ops.Scan | ops.Reduce | ops.Pool
_BOUNDED_FUNCTIONS = ("sigmoid", "tanh", "erf")
_BOUNDED = ops.Softmax | ops.Normalize | ops.Recurrent
_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")


class _Stage(enum.IntEnum):
    """How far a value is from the model's inputs."""

    INTEGERS = 0  # linear in wide integers
    INPUT = 1  # computed from the inputs without a learnt layer
    LAYER = 2  # linear in a learnt layer's results
    FEATURES = 3  # an activation has followed


def needing_float32(graph: Graph) -> set[Node]:
    sized = made_of_sizes(graph)
    stages, readers, bounds = _stages(graph, sized), graph.readers(), Bounds(graph)
    gains: dict[Value, float] = {}
    sums = (node for node in graph.nodes if isinstance(node.op, _SUMS))
    found = {node for node in sums if _Stage.INTEGERS in map(stages.get, node.inputs)}
    for node in reversed(graph.nodes):
        if node.output in sized:
            found.add(node)
            continue
        gain = max((gains[value] for value in node.outputs if value in gains), default=None)
        if gain is not None:
            gain = _before(node, gain, stages, bounds)
        if gain is not None:
            found.add(node)
        own = _own_gain(node, readers)
        if own is not None:
            found.add(node)
            gain = max(gain or 0, own)
        for value in node.inputs:
            if gain is not None and value.dtype in FLOAT_DTYPES:
                gains[value] = max(gains.get(value, 0), gain)
    return found


def _own_gain(node: Node, readers: Readers) -> float | None:
    function = function_of(node)
    if function in ("sin", "cos", "tan") or isinstance(node.op, ops.Nested):
        return 1
    if function == "fmod" and rounds(node):
        return math.tau / abs(node.inputs[1].scalar or 1)
    if rounds(node):
        return _GRID_GAIN
    return 0 if compares(node, readers) else None


def _before(node: Node, gain: float, stages: dict[Value, _Stage], bounds: Bounds) -> float | None:
    """The gain at the node's inputs, or None if it and the nodes before it may use 16 bits."""
    variables = [value for value in node.inputs if value in stages]
    weight = weight_of(node)
    if weight is not None:
        gain = gain and gain * gain_of(node, weight)
        reads_features = all(stages[value] is _Stage.FEATURES for value in variables)
        is_harmless = not gain or (reads_features and gain <= _MAX_GAIN)
        return None if is_harmless and _is_layer(node) else gain
    if not gain:
        return None if isinstance(node.op, ops.Take) and _is_layer(node) else gain
    is_bounded = isinstance(node.op, _BOUNDED) or function_of(node) in _BOUNDED_FUNCTIONS
    if is_bounded and gain <= _MAX_GAIN:
        return None if stages[node.output] is _Stage.FEATURES else gain
    if isinstance(node.op, ops.Scan):
        return gain * upper(node.output.shape[node.op.axis])
    if isinstance(node.op, ops.Matmul) or function_of(node) in ("multiply", "divide"):
        # A factor that no layer computed, such as a time step, may be large and scale the error.
        given = (bounds.of(value) for value in variables if stages[value] < _Stage.LAYER)
        gain *= max((max(1, -low, high) for low, high in given), default=1)
    return gain * scale_of(node) if scale_of(node) else 0


def _is_layer(node: Node) -> bool:
    if isinstance(node.op, ops.Take):
        table = node.inputs[0]
        return table.rank > 1 and is_learnt(table.data)
    weight = weight_of(node)
    if weight is None or (isinstance(node.op, ops.Matmul) and depth_of(node) < _MIN_LAYER_DEPTH):
        return False
    return is_learnt(weight)


def _stages(graph: Graph, sized: set[Value]) -> dict[Value, _Stage]:
    """Constants have none, and nor have the `sized` values."""
    stages = dict.fromkeys(graph.inputs.values(), _Stage.INPUT)
    for node in (node for node in graph.nodes if node.output not in sized):
        variables = [v for v in node.inputs if v in stages and v.dtype in FLOAT_DTYPES]
        before = [stages[value] for value in variables] or [_Stage.INPUT]
        is_linear = (
            isinstance(node.op, _SUMS | ops.Movement) or function_of(node) in _LINEAR_FUNCTIONS
        )
        stage = max(before)
        if function_of(node) == "cast" and node.inputs[0].dtype in _WIDE_INTEGERS:
            stage = _Stage.INTEGERS
        elif _is_layer(node):
            stage = max(stage, _Stage.LAYER)
        elif not is_linear:
            stage = _Stage.FEATURES if stage >= _Stage.LAYER else _Stage.INPUT
        elif min(before) < _Stage.LAYER <= stage:
            stage = _Stage.INPUT
        stages.update(dict.fromkeys(node.outputs, stage))
    return stages
