"""Shrinks a decoder's float weights without changing them. Reading them takes most of a token."""

from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.precision import WEIGHT_DTYPES
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, is_op, op_of

_MIN_ELEMENTS = 1024
_SAMPLE = 256


def shrink_weights(graph: Graph) -> None:
    """An encoder reads each weight for many rows, so only its tables shrink, to be shared."""
    for node in graph.nodes:
        op, weight = op_of(node, ops.Weighted), _float_weight(node)
        is_wanted = isinstance(op, ops.Take) or graph.is_stepwise
        if op and is_wanted and weight is not None and not op.weight_dtype:
            node.op = replace(op, weight_dtype=_exact_dtype(weight))
    if graph.is_stepwise:
        _tie_heads(graph)


def _float_weight(node: Node) -> np.ndarray | None:
    if not is_op(node, ops.Matmul | ops.Take) or not isinstance(node.op, ops.Weighted):
        return None
    weight = node.inputs[node.op.weight_input]
    is_large = weight.data is not None and weight.data.size >= _MIN_ELEMENTS
    return weight.data if is_large and weight.dtype == node.output.dtype == "float32" else None


def _exact_dtype(weight: np.ndarray) -> str | None:
    """The 16-bit type that a checkpoint had before its export to float32, if it had one."""
    parts = (weight.flat[:_SAMPLE], weight)
    with np.errstate(over="ignore"):
        exact = (d for d in WEIGHT_DTYPES[::-1] if all((p.astype(d) == p).all() for p in parts))
        return next(exact, None)


def _tie_heads(graph: Graph) -> None:
    tables = [_float_weight(node) for node in graph.nodes if is_op(node, ops.Take)]
    for node in graph.nodes:
        op, weight = op_of(node, ops.Matmul), _float_weight(node)
        if not op or weight is None or weight.ndim != 2 or node.output.size != weight.shape[1]:
            continue
        rows = weight.T
        if any(t is not None and np.array_equal(t.squeeze(), rows) for t in tables):
            node.op = ops.TableMatmul(weight_dtype=op.weight_dtype)
