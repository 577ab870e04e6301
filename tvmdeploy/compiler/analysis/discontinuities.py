"""The nodes whose result jumps when the last bit of an operand changes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmdeploy.compiler.analysis.constants import MAX_PLAIN_SHIFT, constants_of
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import FLOAT_DTYPES, Node, Value, function_of

Readers = Mapping[Value, Sequence[Node | None]]

_COMPARISONS = ("equal", "less", "less_equal")
_ROUNDINGS = ("floor", "ceil", "round", "fmod", "bit_cast")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "abs")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    "max": np.maximum,
    "min": np.minimum,
    "cast": lambda x: x,
}
_MAX_DEPTH = 8


def rounds(node: Node) -> bool:
    """Whether the node rounds floats to a fixed grid, which adding a large constant does too."""
    function = function_of(node)
    if not function or node.inputs[0].dtype not in FLOAT_DTYPES:
        return False
    if function in ("add", "subtract"):
        shifts = map(np.abs, constants_of(node.inputs))
        return any(((shift > MAX_PLAIN_SHIFT) & (shift == shift.flat[0])).all() for shift in shifts)
    return function in _ROUNDINGS or (function == "cast" and node.output.dtype not in FLOAT_DTYPES)


def compares(node: Node, readers: Readers) -> bool:
    """Whether the node compares or ranks floats, other than within a continuous activation."""
    if isinstance(node.op, ops.TopK | ops.Suppress):
        return node.inputs[0].dtype in FLOAT_DTYPES
    if function_of(node) not in _COMPARISONS or node.inputs[0].dtype not in FLOAT_DTYPES:
        return False
    if tests_finiteness(node):
        return False
    return not all(reader and is_continuous(reader) for reader in readers[node.output])


def tests_finiteness(comparison: Node) -> bool:
    left, right = comparison.inputs
    limits = constants_of(comparison.inputs)
    return left is right or any(not np.isfinite(limit).any() for limit in limits)


def is_continuous(select: Node) -> bool:
    """Whether a select's two branches are equal at its threshold, as a leaky ReLU's are."""
    test = select.inputs[0].producer if function_of(select) == "select" else None
    if not test or function_of(test) not in _COMPARISONS:
        return False
    if set(select.inputs[1:]) == set(test.inputs):
        return True
    x, limit = sorted(test.inputs, key=lambda value: value.data is not None)
    if limit.data is None:
        return False
    with np.errstate(all="ignore"):
        first, second = (_evaluate(each, x, limit.data, _MAX_DEPTH) for each in select.inputs[1:])
        return first is not None and second is not None and np.allclose(first, second, atol=1e-6)


def _evaluate(value: Value, x: Value, given: np.ndarray, depth: int) -> np.ndarray | None:
    """Evaluate `value` at x = `given`, or return None unless it is a simple function of `x`."""
    if value is x or value.data is not None:
        return given if value is x else value.data
    function = _FUNCTIONS.get(function_of(value.producer) or "")
    if not function or not value.producer or not depth:
        return None
    operands = [_evaluate(each, x, given, depth - 1) for each in value.producer.inputs]
    return None if any(each is None for each in operands) else np.asarray(function(*operands))
