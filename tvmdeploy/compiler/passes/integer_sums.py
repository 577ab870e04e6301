"""Sums, means, average pooling and products of dequantized bytes, computed on the integers."""

import math

import numpy as np

from tvmdeploy.compiler.passes.affine import Term, constant
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape, maximum, product, upper

_MAX_INT32_TERMS = (2**31 - 1) // 255
_MAX_INT16_TERMS = (2**15 - 1) // 255


def reduced(graph: GraphBuilder, term: Term, op: ops.Reduce, shape: Shape) -> Value:
    """The float32 sum or mean."""
    count = product(term.values.shape[axis] for axis in op.axes)
    zero = term.zero.item()
    if isinstance(count, int) and count <= _MAX_INT32_TERMS:  # layers then share their kernel
        sums = graph.add(ops.ByteSum(op.axes, 0), [term.values], shape, "int32")
        sums = graph.apply("subtract", sums, zero * count)
    else:
        dtype = "int32" if upper(count) <= _MAX_INT32_TERMS else "float32"
        sums = graph.add(ops.ByteSum(op.axes, zero), [term.values], shape, dtype)
    total = graph.apply("multiply", graph.cast(sums, "float32"), constant(term.scale.reshape(())))
    return graph.apply("divide", total, maximum(count, 1)) if op.function == "mean" else total


def pooled(graph: GraphBuilder, term: Term, op: ops.Pool, shape: Shape) -> Term | None:
    """The sum of each window."""
    taps = math.prod(axis.taps for axis in op.window)
    if taps > _MAX_INT32_TERMS:
        return None
    dtype = "int16" if taps <= _MAX_INT16_TERMS else "int32"
    sums = graph.add(ops.BytePool(op.window, term.zero.item()), [term.values], shape, dtype)
    low, high = (end.reshape(()) * taps for end in term.bounds())
    return Term(graph.cast(sums, "int32"), np.array(0), term.scale.reshape(()), (low, high))


def multiplied(graph: GraphBuilder, first: Term, second: Term) -> Term:
    factors, shape = graph.aligned([_centred(graph, first), _centred(graph, second)])
    products = graph.add(ops.Map("widening_multiply"), factors, shape, "int32")
    corners = np.outer(first.bounds(), second.bounds())
    scale = first.scale.reshape(()) * second.scale.reshape(())
    return Term(products, np.array(0), np.array(scale), (corners.min(), corners.max()))


def _centred(graph: GraphBuilder, term: Term) -> Value:
    return graph.apply("subtract", graph.cast(term.values, "int16"), term.zero.item())
