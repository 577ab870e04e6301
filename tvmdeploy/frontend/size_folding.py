"""Computes the nodes that work on shapes, element by element, as formulas of the symbols."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tvmdeploy.frontend import size_ratios as ratios
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_node import OnnxNode, normalize_axis
from tvmdeploy.frontend.size_facts import is_at_most, is_less, larger, smaller
from tvmdeploy.frontend.size_ratios import Ratio
from tvmdeploy.frontend.size_tensors import (
    WHOLE_DTYPES,
    Recipe,
    Unread,
    elements_of,
    is_small,
    note_elements,
)
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import MOST_SIZES, GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import OpenSize, Size, at_most, fixed_shape, lower, product, upper

_Convert = Callable[[OnnxNode], list[Value | None]]

_FLOATS = ("float32", "float64")
_DTYPES = ("bool", "int32", "int64", *_FLOATS)
_INT32 = np.iinfo(np.int32)
# The inputs whose elements each operator copies. The others say where to.
_MOVED: dict[str, slice] = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Slice", "Split"), slice(1)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), slice(1)),
    **dict.fromkeys(("Expand", "Tile"), slice(1)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
}
_REDUCED = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def fold_sizes(graph: GraphBuilder, node: OnnxNode, convert: _Convert) -> list[Value | None]:
    """The node's results. What no formula gives is left to `convert`, and so to kernels."""
    try:
        found = _evaluate(graph, node, convert)
    except (ValueError, ArithmeticError):  # a formula is too long, or the converter will say why
        found = None
    if found is None or any(each.size > MOST_SIZES for each in found):
        return convert(node)
    dtype = _result_type(node)
    if dtype in WHOLE_DTYPES and all(isinstance(n, Size) for each in found for n in each.flat):
        return [graph.sizes(each, dtype) for each in found]
    results = convert(node)
    for value, elements in zip(results, found, strict=False):
        if value is not None and value.shape == elements.shape and value not in node.inputs:
            note_elements(graph, value, elements)
    return results


def _result_type(node: OnnxNode) -> str:
    if node.op == "Cast":
        return dtype_name(node.attribute("to"))
    if node.op in _COMPARISONS:
        return "bool"
    return node[1 if node.op in ("Where", "CastLike") else 0].dtype


def _evaluate(graph: GraphBuilder, node: OnnxNode, convert: _Convert) -> list[np.ndarray] | None:
    if node.op == "ReduceSum" and (sums := _counted(node)) is not None:
        return [sums]
    given = [x for x in node.inputs[: 1 if node.op == "CastLike" else None] if x is not None]
    if all(x.data is not None for x in given) or not all(_may_hold_sizes(graph, x) for x in given):
        return None
    if node.op in _MOVED:
        return _moved(graph, node, convert)
    if node.op in _REDUCED:
        return _reduced(graph, node)
    arrays = [elements_of(graph, x) for x in given]
    function: Callable[..., Any]
    if node.op in ("Cast", "CastLike"):
        function = functools.partial(_cast, graph, node[0].dtype, _result_type(node))
    elif node.op == "Where":
        function = _where
    elif node.op == "Clip" and not node.attrs:
        steps = [op for op, limit in zip(("Max", "Min"), node.inputs[1:], strict=False) if limit]
        function = functools.partial(_chain, graph, steps)
    elif node.op in ("Min", "Max", "Sum"):
        function = functools.partial(_chain, graph, [node.op] * (len(given) - 1))
    elif node.op in _ON_SIZES or node.op in _ON_RATIOS:
        function = functools.partial(_apply, graph, "FMod" if node.attrs.get("fmod") else node.op)
    else:
        return None
    together, results = np.broadcast(*arrays), []
    form = (node.op, _result_type(node), *node.attrs.items(), *map(bool, node.inputs))
    for operands in together:
        result = function(*operands)
        if result is None or not _fits(result):
            result = Recipe(form, operands)
        results.append(result)
    return [np.array(results, object).reshape(together.shape)]


def _may_hold_sizes(graph: GraphBuilder, x: Value) -> bool:
    is_traced = x.dtype not in _FLOATS or x.data is not None or ("elements", x) in graph.memo
    return x.dtype in _DTYPES and is_small(x) and is_traced


def _fits(element: object) -> bool:
    if isinstance(element, OpenSize):
        return all(abs(factor) < _INT32.max for factor in element.terms.values())
    return not isinstance(element, int) or -(2**63) <= element < 2**63


def _moved(graph: GraphBuilder, node: OnnxNode, convert: _Convert) -> list[np.ndarray] | None:
    """Folds the node on the numbers of the elements, in their place."""
    if node.attrs.get("reduction", "none") != "none" or "value" in node.attrs:
        return None
    table: list[Any] = [Ratio(0) if node[0].dtype in _FLOATS else 0]  # what Pad adds
    inputs, moved = list(node.inputs), range(len(node.inputs))[_MOVED[node.op]]
    if len({x.dtype for at in moved if (x := inputs[at])}) > 1:
        return None
    for position in moved:
        if (x := inputs[position]) is not None:
            elements = elements_of(graph, x)
            numbers = len(table) + np.arange(elements.size).reshape(elements.shape)
            inputs[position] = Value.constant(numbers, "int64")
            table.extend(elements.flat)
    if any(x is not None and x.data is None for x in inputs):
        return None
    results = [x.data if x and is_small(x) else None for x in convert(replace(node, inputs=inputs))]
    found = [np.array(table, object)[each, ...] for each in results if each is not None]
    return found if len(found) == len(results) else None


def _reduced(graph: GraphBuilder, node: OnnxNode) -> list[np.ndarray] | None:
    elements, rank = elements_of(graph, node[0]), node[0].rank
    axes, shape = _reduction(node)
    if node[0].dtype in _FLOATS and node.op in ("ReduceSum", "ReduceProd"):
        return None  # the order of the terms is not defined
    kept = [axis for axis in range(rank) if axis not in axes]
    rows = elements.transpose(*kept, *axes).reshape(product(elements.shape[a] for a in kept), -1)
    results = [_chain(graph, [_REDUCED[node.op]] * (len(row) - 1), *row) for row in rows]
    return [
        np.array([n if _fits(n) else None for n in results], object).reshape(fixed_shape(shape))
    ]


def _reduction(node: OnnxNode) -> tuple[set[int], list[Size]]:
    """The axes that the node reduces, and the shape that is left."""
    x = node[0]
    axes = {normalize_axis(axis, x.rank) for axis in node.ints(1, "axes", [])}
    if not axes and not node.attrs.get("noop_with_empty_axes"):
        axes = set(range(x.rank))
    keeps = node.attrs.get("keepdims", 1)
    return axes, [1 if a in axes else n for a, n in enumerate(x.shape) if keeps or a not in axes]


def _counted(node: OnnxNode) -> np.ndarray | None:
    """The sums of a mask that is all ones, which are its lengths."""
    x = node[0]
    if x.data is not None or x.dtype not in ("int32", "int64") or not _is_all_ones(x):
        return None
    axes, shape = _reduction(node)
    if not at_most(product(shape), MOST_SIZES):
        return None
    return np.full(fixed_shape(shape), product(x.shape[axis] for axis in axes), object)


def _is_all_ones(x: Value) -> bool:
    if x.data is not None:
        return bool(np.all(x.data == 1))
    keeps_elements = x.producer and isinstance(x.producer.op, (ops.View, ops.Cast, ops.Concat))
    return bool(x.producer and keeps_elements and all(map(_is_all_ones, x.producer.inputs)))


def _cast(graph: GraphBuilder, source: str, target: str, x: Any) -> Any:
    if isinstance(x, Unread) or source == target:
        return x if source == target or (source, target) == ("int32", "int64") else None
    if target in _FLOATS:
        if isinstance(x, Size):
            return ratios.ratio(x, 1, 0)
        return x if x.provided and not x.roundings else None
    if target == "bool":
        return _apply(graph, "Not", _apply(graph, "Equal", x, Ratio(0) if source in _FLOATS else 0))
    if target not in WHOLE_DTYPES:
        return None
    x, limits = ratios.truncated(graph, x) if isinstance(x, Ratio) else x, np.iinfo(target)
    is_wide = isinstance(x, OpenSize) and target in ("int32", "int64")
    return x if is_wide or limits.min <= lower(x) <= upper(x) <= limits.max else None


def _where(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, int):
        return a if condition else b
    is_known = all(isinstance(each, Size) for each in (condition, a, b))
    return b + condition * (a - b) if is_known else None


def _chain(graph: GraphBuilder, steps: list[str], result: Any, *others: Any) -> Any:
    for op, other in zip(steps, others, strict=True):
        result = _apply(graph, "Add" if op == "Sum" else op, result, other)
    return result


def _apply(graph: GraphBuilder, op: str, *operands: Any) -> Any:
    """None if no formula gives the result."""
    if all(isinstance(each, Size) for each in operands):
        return _ON_SIZES[op](graph, *operands) if op in _ON_SIZES else None
    if not all(isinstance(each, Ratio) for each in operands):
        return None
    if op in _ON_RATIOS:
        return _ON_RATIOS[op](*operands)
    if op not in ("Min", "Max", "Abs", *_COMPARISONS) or any(x.roundings for x in operands):
        return None
    # These only compare, so they work on the numerators over a common denominator.
    common = max(each.denominator for each in operands)
    result = _ON_SIZES[op](graph, *(x.numerator * (common // x.denominator) for x in operands))
    if result is not None and op not in _COMPARISONS:
        return ratios.ratio(result, common, 0, *operands)
    ratios.rely_on(graph, *operands)
    return result


def _divide(graph: GraphBuilder, a: Size, b: Size) -> Size | None:
    if is_at_most(graph, 0, b):
        return ratios.truncated_quotient(graph, a, b) if b else None
    return ratios.truncated_quotient(graph, -a, -b) if is_at_most(graph, b, 0) else None


def _remainder(graph: GraphBuilder, a: Size, b: Size) -> Size | None:
    return None if (quotient := _divide(graph, a, b)) is None else a - quotient * b


def _modulo(graph: GraphBuilder, a: Size, b: Size) -> Size | None:
    if isinstance(b, int) or not is_at_most(graph, 1, b):
        return a % b if b else None
    for rest in (a, a + b):
        if is_at_most(graph, 0, rest) and is_at_most(graph, rest + 1, b):
            return rest
    # These always hold, but no bound shows it. As checks, they shorten later formulas.
    for small, large in ((0, a % b), (a % b + 1, b)):
        graph.require(small, "<=", large, "a remainder is out of range")
    return a % b


def _power(graph: GraphBuilder, a: Size, b: Size) -> Size | None:
    return product([a] * b) if isinstance(b, int) and 0 <= b <= 3 else None


def _plain(function: Callable[..., Size | None]) -> Callable[..., Size | None]:
    return lambda graph, *operands: function(*operands)


# Truth values are 0 and 1.
_COMPARISONS: dict[str, Callable[..., Size | None]] = {
    "Less": is_less,
    "Greater": lambda graph, a, b: is_less(graph, b, a),
    "LessOrEqual": lambda graph, a, b: 1 - is_less(graph, b, a),
    "GreaterOrEqual": lambda graph, a, b: 1 - is_less(graph, a, b),
    "Equal": lambda graph, a, b: 1 - is_less(graph, a, b) - is_less(graph, b, a),
}
_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    **_COMPARISONS,
    "Add": _plain(operator.add),
    "Sub": _plain(operator.sub),
    "Mul": _plain(operator.mul),
    "Neg": _plain(operator.neg),
    "Div": _divide,
    "Mod": _modulo,
    "FMod": _remainder,
    "Pow": _power,
    "Abs": lambda graph, a: larger(graph, a, -a),
    "Sign": lambda graph, a: is_less(graph, 0, a) - is_less(graph, a, 0),
    "Relu": lambda graph, a: larger(graph, a, 0),
    "Min": smaller,
    "Max": larger,
    "Not": _plain(lambda a: 1 - a),
    "And": smaller,
    "Or": larger,
    "Xor": lambda graph, a, b: larger(graph, a - b, b - a),
}
_ON_RATIOS: dict[str, Callable[..., Ratio | None]] = {
    "Add": ratios.add,
    "Sub": lambda a, b: ratios.add(a, -b),
    "Mul": ratios.multiply,
    "Div": ratios.divide,
    "Neg": operator.neg,
    "Floor": ratios.floor,
    "Ceil": lambda a: -ratios.floor(-a),
}
