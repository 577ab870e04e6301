"""Det, by Gaussian elimination with row pivoting, written out step by step."""

import numpy as np

from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import fixed_shape, product

_MOST_ROWS = 64  # every row adds kernels


def _det(graph: GraphBuilder, node: OnnxNode) -> Value:
    batch = node[0].shape[:-2]
    rows, columns = fixed_shape(node[0].shape[-2:], "the size of its matrices")
    if rows != columns or rows > _MOST_ROWS:
        raise ValueError(f"it needs square matrices of at most {_MOST_ROWS} rows")
    rest = Term(graph, node[0]).reshape(product(batch), rows, rows)
    result = Term(graph, Value.constant(1, node[0].dtype))
    for size in range(rows, 1, -1):
        chosen = Term(graph, graph.top_k(rest.part(2, 0).map("abs").value, 1, 1, largest=True))
        row = Term(graph, graph.take(rest.value, {1: chosen.value}))
        pivot = row.part(2, 0)
        result *= pivot.where(chosen.equals(0), pivot * -1)
        below = rest.part(1, 0).where(chosen.equals(np.c_[1:size]), rest.part(1, 1, size))
        factors = below.part(2, 0) / pivot.where(pivot.map("abs") > 0, 1)
        rest = below.part(2, 1, size) - factors * row.part(2, 1, size)
    return (result * rest).reshape(*batch).value


CONVERTERS: dict[str, Converter] = {"Det": _det}
