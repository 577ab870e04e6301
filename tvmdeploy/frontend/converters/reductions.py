"""Reductions, softmax and the normalisations."""

from collections.abc import Callable, Sequence

import numpy as np

from tvmdeploy.frontend.converters.indexing import along, positions_along
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.frontend.tvm_import import import_with_tvm
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Span, is_open

_PLAIN: dict[str, ops.ReduceFunction] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceProd": "product",
    "ReduceMax": "max",
    "ReduceMin": "min",
}
_COMPOSED = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")


def _reduce(graph: GraphBuilder, node: OnnxNode) -> Value:
    x = node[0]
    axes = [normalize_axis(axis, x.rank) for axis in node.ints(1, "axes", [])]
    if not axes and not node.attrs.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    if node.op in _PLAIN:
        numbers = graph.cast(x, "uint8") if x.dtype == "bool" else x
        result = graph.reduce(numbers, axes, _PLAIN[node.op])
    else:
        is_real = x.dtype.startswith("float") or node.op in ("ReduceL1", "ReduceSumSquare")
        result = _composed(graph, node.op, x if is_real else graph.cast(x, "float64"), axes)
    result = graph.cast(result, x.dtype)
    if node.attrs.get("keepdims", 1):
        return result
    return graph.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _composed(graph: GraphBuilder, op: str, x: Value, axes: Sequence[int]) -> Value:
    def total(terms: Value) -> Value:
        return graph.reduce(terms, axes, "sum")

    if op == "ReduceL1":
        return total(graph.apply("abs", x))
    if op == "ReduceLogSum":
        return graph.apply("log", total(x))
    if op == "ReduceLogSumExp":
        # An infinite peak would turn every difference into NaN.
        largest = float(np.finfo(x.dtype).max)
        peak = graph.reduce(x, axes, "max")
        peak = graph.apply("min", graph.apply("max", peak, -largest), largest)
        shifted = graph.apply("exp", graph.apply("subtract", x, peak))
        return graph.apply("add", graph.apply("log", total(shifted)), peak)
    squares = total(graph.apply("multiply", x, x))
    return graph.apply("sqrt", squares) if op == "ReduceL2" else squares


def position_of_extreme(
    graph: GraphBuilder, x: Value, axis: int, function: ops.ReduceFunction, *, last: bool = False
) -> Value:
    """As int32, with `axis` kept. Two vectorised reductions beat one that tracks positions."""
    extreme = graph.reduce(x, [axis], function)
    is_nan = graph.apply("not", graph.apply("equal", x, x))
    found = graph.apply("or", graph.apply("equal", x, extreme), is_nan)
    positions = positions_along(graph, x, axis, "int32")
    candidates = graph.apply("select", found, positions, 0 if last else x.shape[axis])
    return graph.reduce(candidates, [axis], "max" if last else "min")


def _arg_extreme(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, axis, last = node[0], node.axis(0), bool(node.attrs.get("select_last_index"))
    function: ops.ReduceFunction = "max" if node.op == "ArgMax" else "min"
    result = graph.cast(position_of_extreme(graph, x, axis, function, last=last), "int64")
    if node.attrs.get("keepdims", 1):
        return result
    return graph.reshape(result, x.shape[:axis] + x.shape[axis + 1 :])


def _hardmax(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, axis = node[0], _softmax_axes(node)[0]
    if node.opset < 13:
        x = graph.reshape(x, (*x.shape[:axis], -1))
    positions = positions_along(graph, x, axis, "int32")
    is_first = graph.apply("equal", positions, position_of_extreme(graph, x, axis, "max"))
    return graph.reshape(graph.cast(is_first, x.dtype), node[0].shape)


def lp_norm(graph: GraphBuilder, node: OnnxNode, total: Callable[[Value], Value]) -> Value:
    """The p-th root of `total` of the p-th powers of the node's input."""
    x, p = node[0], node.attrs.get("p", 2)
    if p == 1:
        return total(graph.apply("abs", x))
    if p == 2:
        return graph.apply("sqrt", total(graph.apply("multiply", x, x)))
    if p < 1:
        raise ValueError(f"its p is {p}, which is not positive")
    return graph.apply("pow", total(graph.apply("pow", graph.apply("abs", x), p)), 1 / p)


def _lp_normalization(graph: GraphBuilder, node: OnnxNode) -> Value:
    norm = lp_norm(graph, node, lambda terms: graph.reduce(terms, [node.axis(-1)], "sum"))
    return graph.apply(
        "select", graph.apply("equal", norm, 0), 0, graph.apply("divide", node[0], norm)
    )


def _cumulative(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, is_sum = node[0], node.op == "CumSum"
    axis = normalize_axis(node.ints(1, "axis")[0], x.rank)
    positions = Span(0, x.shape[axis])
    direction = (
        Span(positions.last, positions.length, -1) if node.attrs.get("reverse") else positions
    )
    x = graph.slice(x, axis, direction)
    if node.attrs.get("exclusive"):
        x = graph.pad(x, [(int(a == axis), 0) for a in range(x.rank)], 0 if is_sum else 1)
        x = graph.slice(x, axis, positions)
    return graph.slice(graph.scan(x, axis, "sum" if is_sum else "product"), axis, direction)


def _softmax_axes(node: OnnxNode) -> Sequence[int]:
    # Before opset 13 the input counts as a matrix, cut at the axis.
    return [node.axis(-1)] if node.opset >= 13 else range(node.axis(1), node[0].rank)


def _softmax(graph: GraphBuilder, node: OnnxNode) -> Value:
    return graph.softmax(node[0], _softmax_axes(node), log=node.op == "LogSoftmax")


def _epsilon(node: OnnxNode) -> float:
    return float(node.attrs.get("epsilon", 1e-5))


def _scale_and_shift(graph: GraphBuilder, x: Value, scale: Value, bias: Value | None) -> Value:
    x = graph.apply("multiply", x, scale)
    return x if bias is None else graph.apply("add", x, bias)


def _per_channel(graph: GraphBuilder, node: OnnxNode, position: int) -> Value:
    x = node[0]
    return along(graph, graph.cast(node[position], x.dtype), min(x.rank - 1, 1), x.rank)


def _reciprocal_root(graph: GraphBuilder, variance: Value, epsilon: float) -> Value:
    return graph.apply("divide", 1, graph.apply("sqrt", graph.apply("add", variance, epsilon)))


def _mean_square(graph: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return graph.reduce(graph.apply("multiply", x, x), axes, "mean")


def _training_batch_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, kept = node[0], node.attrs.get("momentum", 0.9)
    axes = [axis for axis in range(x.rank) if axis != 1]
    mean = graph.reduce(x, axes, "mean")
    centred = graph.apply("subtract", x, mean)
    variance = _mean_square(graph, centred, axes)
    x = graph.apply("multiply", centred, _reciprocal_root(graph, variance, _epsilon(node)))
    results = [
        _scale_and_shift(graph, x, _per_channel(graph, node, 1), _per_channel(graph, node, 2))
    ]
    for old, new in ((node[3], mean), (node[4], variance)):
        update = Term(graph, new).reshape(-1).cast(old.dtype) * (1 - kept)
        results.append((Term(graph, old) * kept + update).value)
    return results


def _statistic(graph: GraphBuilder, node: OnnxNode, position: int) -> Value:
    """With `spatial=0`, each element of an image has its own."""
    x, given = node[0], node[position]
    if node.attrs.get("spatial", 1) or given.rank == 1:
        return _per_channel(graph, node, position)
    message = f"its input {position} has shape {list(given.shape)}, not {list(x.shape[1:])}"
    graph.conform(x, (x.shape[0], *given.shape), message)
    return graph.reshape(graph.cast(given, x.dtype), (1, *given.shape))


def _batch_norm(graph: GraphBuilder, node: OnnxNode) -> Value | list[Value]:
    if node.attrs.get("training_mode"):
        return _training_batch_norm(graph, node)
    parameters = [_statistic(graph, node, position) for position in range(1, 5)]
    if any(parameter.data is None for parameter in parameters):
        scale, bias, mean, variance = parameters
        scale = graph.apply("multiply", scale, _reciprocal_root(graph, variance, _epsilon(node)))
        return _scale_and_shift(graph, graph.apply("subtract", node[0], mean), scale, bias)
    gamma, beta, centre, spread = (np.asarray(p.data, np.float64) for p in parameters)
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(spread + _epsilon(node))
        folded = [Value.constant(each, node[0].dtype) for each in (factor, beta - centre * factor)]
    return _scale_and_shift(graph, node[0], *folded)


def _sized_by(graph: GraphBuilder, x: Value, scale: Value) -> Value:
    """Open axes take their lengths from the scale, which gives the statistics a fixed kernel."""
    return graph.aligned([x, scale])[0][0]


def layer_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = _sized_by(graph, node[0], node[1])
    axes = range(node.axis(-1), x.rank)
    result = graph.normalize(x, axes, _epsilon(node))
    mean = graph.reduce(x, axes, "mean")
    variance = _mean_square(graph, graph.apply("subtract", x, mean), axes)
    statistics = (mean, _reciprocal_root(graph, variance, _epsilon(node)))
    return [
        _scale_and_shift(graph, result, node[1], node.optional(2)),
        *(graph.cast(each, "float32") for each in statistics),
    ]


def rms_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = _sized_by(graph, node[0], node[1])
    squares = _mean_square(graph, x, range(node.axis(-1), x.rank))
    inverse_root = _reciprocal_root(graph, squares, _epsilon(node))
    x = graph.cast(graph.apply("multiply", x, inverse_root), node[1].dtype)
    return [graph.apply("multiply", x, node[1]), graph.cast(inverse_root, "float32")]


def _instance_norm(graph: GraphBuilder, node: OnnxNode) -> Value:
    scale, bias = _per_channel(graph, node, 1), _per_channel(graph, node, 2)
    x = graph.normalize(_sized_by(graph, node[0], scale), range(2, node[0].rank), _epsilon(node))
    return _scale_and_shift(graph, x, scale, bias)


def _group_norm(graph: GraphBuilder, node: OnnxNode) -> Value:
    x = _sized_by(graph, node[0], _per_channel(graph, node, 1)) if node.opset >= 21 else node[0]
    shape = x.shape
    x = graph.reshape(x, (shape[0], node.attribute("num_groups"), -1, *shape[2:]))
    x = graph.normalize(x, range(2, x.rank), _epsilon(node))
    # Before opset 21 the scale and the bias are per group.
    scale, bias = (graph.reshape(node[i], (x.shape[1], -1, *[1] * (x.rank - 3))) for i in (1, 2))
    return graph.reshape(_scale_and_shift(graph, x, scale, bias), shape)


def _local_response_norm(graph: GraphBuilder, node: OnnxNode) -> Value | list[Value | None]:
    x, size, beta = Term(graph, node[0]), node.attribute("size"), node.attrs.get("beta", 0.75)
    if not is_open(shape := node[0].shape):
        return import_with_tvm(graph, node)
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(len(shape))]
    squares = graph.pad((x * x).value, widths, 0)
    terms = [Term(graph, graph.slice(squares, 1, Span(at, shape[1]))) for at in range(size)]
    base = sum(terms[1:], terms[0]) * (node.attrs.get("alpha", 1e-4) / size)
    base += node.attrs.get("bias", 1.0)
    root = base.map("sqrt")  # unlike a power, it is vector code
    powers = {0.5: root, 0.75: root * root.map("sqrt")}
    return (x / (powers.get(beta) or base.map("pow", beta))).value


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*_PLAIN, *_COMPOSED), _reduce),
    "GlobalAveragePool": lambda g, n: g.reduce(n[0], range(2, n[0].rank), "mean"),
    "GlobalMaxPool": lambda g, n: g.reduce(n[0], range(2, n[0].rank), "max"),
    "GlobalLpPool": lambda g, n: lp_norm(g, n, lambda x: g.reduce(x, range(2, x.rank), "sum")),
    "LpNormalization": _lp_normalization,
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "Hardmax": _hardmax,
    "CumSum": _cumulative,
    "CumProd": _cumulative,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LRN": _local_response_norm,
}
