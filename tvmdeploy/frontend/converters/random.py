"""The random operators. Each element is a hash of its position, so no state passes between them.

`verification/noise.py` computes the same with ONNX's operators.
"""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tvmdeploy.frontend.converters.reductions import position_of_extreme
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.random_streams import SQUARES_KEY, UNIFORM_BITS, may_be_random
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import FLOAT_DTYPES, Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Shape, product


def is_random(node: OnnxNode) -> bool:
    if not may_be_random(node.proto):
        return False
    ratio = node.optional(1)
    is_off = node.op == "Dropout" and (node[2].scalar is False or (ratio and ratio.scalar == 0))
    return not is_off


def _unit(start: Term, shape: Shape, draw: int = 0, draws: int = 1) -> Term:
    """Uniform between 0 and 1, and never either. Each element may take several `draws`."""
    check_tensor(shape, "float32")
    # Unlike `graph.positions`, this never stores them in the package.
    positions = Term(start.graph, start.graph.add(ops.Positions(), [], [product(shape)], "int32"))
    x = first = ((positions.cast("int64") * draws + draw + start) * SQUARES_KEY).cast("uint64")
    second = first + SQUARES_KEY % 2**64
    for addend in (first, second, first):
        x = x * x + addend
        x = x.map("shift_left", 32).map("bitwise_or", x.map("shift_right", 32))
    bits = (x * x + second).map("shift_right", 64 - UNIFORM_BITS).cast("int32")
    return ((bits.cast("float32") + 0.5) * 2.0**-UNIFORM_BITS).reshape(*shape)


def _dtype(node: OnnxNode, default: str) -> str:
    return dtype_name(node.attrs["dtype"]) if "dtype" in node.attrs else default


def _float_result(node: OnnxNode) -> tuple[Shape, str]:
    like = node.optional(0)
    dtype = _dtype(node, like.dtype if like else "float32")
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"it draws floating-point numbers, not {dtype}")
    return like.shape if like else tuple(node.attribute("shape")), dtype


def _uniform(node: OnnxNode, start: Term) -> list[Term]:
    shape, dtype = _float_result(node)
    low, high = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
    result = _unit(start, shape) * (high - low) + low
    # Rounding must not reach the upper end.
    coarsest = ml_dtypes.finfo("float32" if dtype == "float64" else dtype).dtype
    with np.errstate(over="ignore"):
        last = float(np.nextafter(np.array(high, coarsest), np.array(low, coarsest)))
    return [(result.map("min", last) if low < high else result).cast(dtype)]


def _normal(node: OnnxNode, start: Term) -> list[Term]:
    """By Box and Muller's transform."""
    shape, dtype = _float_result(node)
    radius = (_unit(start, shape, 0, 2).map("log") * -2).map("sqrt")
    standard = radius * (_unit(start, shape, 1, 2) * (2 * math.pi)).map("cos")
    return [(standard * node.attrs.get("scale", 1.0) + node.attrs.get("mean", 0.0)).cast(dtype)]


def _bernoulli(node: OnnxNode, start: Term) -> list[Term]:
    chances = Term(start.graph, node[0]).cast("float32")
    return [(_unit(start, node[0].shape) < chances).cast(_dtype(node, node[0].dtype))]


def _multinomial(node: OnnxNode, start: Term) -> list[Term]:
    """The class whose logarithm is the largest, once Gumbel noise is added."""
    graph, samples = start.graph, node.attrs.get("sample_size", 1)
    if node[0].rank != 2 or samples < 1:
        raise ValueError(f"it cannot draw {samples} sample(s) from {list(node[0].shape)}")
    batch, classes = node[0].shape
    graph.require(1, "<=", classes, "it has no classes to draw from")
    noise = (_unit(start, (batch, samples, classes)).map("log") * -1).map("log")
    scores = Term(graph, node[0]).cast("float32").reshape(batch, 1, classes) - noise
    best = Term(graph, position_of_extreme(graph, scores.value, 2, "max"))
    return [best.reshape(batch, samples).cast(_dtype(node, "int32"))]


def _dropout(node: OnnxNode, start: Term) -> list[Term]:
    graph, x, given = start.graph, node[0], node.optional(1) or Value.constant(0.5)
    if given.scalar is not None and not 0 <= given.scalar < 1:
        raise ValueError(f"its ratio is {given.scalar}, which is not from 0 up to 1")
    ratio = Term(graph, given).reshape().cast("float32").where(graph.reshape(node[2], ()), 0)
    kept, wide = _unit(start, x.shape) > ratio, "float64" if x.dtype == "float64" else "float32"
    return [(kept.cast(wide) * graph.cast(x, wide) / (1 - ratio).cast(wide)).cast(x.dtype), kept]


_CONVERTERS: dict[str, Callable[[OnnxNode, Term], list[Term]]] = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
}


def convert_random(graph: GraphBuilder, node: OnnxNode, start: Value) -> list[Value]:
    """`start` is the node's place in the sequence of random numbers."""
    return [each.value for each in _CONVERTERS[node.op](node, Term(graph, start))]
