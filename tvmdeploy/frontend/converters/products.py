"""Matrix products."""

from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


def _matmul(graph: GraphBuilder, node: OnnxNode) -> Value:
    left, right = node[0], node[1]
    product = graph.matmul(
        graph.reshape(left, (1, left.size)) if left.rank == 1 else left,
        graph.reshape(right, (right.size, 1)) if right.rank == 1 else right,
    )
    *batch, rows, columns = product.shape
    kept = [n for n, operand in ((rows, left), (columns, right)) if operand.rank > 1]
    return graph.reshape(product, batch + kept)


def _gemm(graph: GraphBuilder, node: OnnxNode) -> Value:
    def operand(position: int, flag: str) -> Value:
        return graph.transpose(node[position], (1, 0)) if node.attrs.get(flag) else node[position]

    def scaled(value: Value, name: str) -> Value:
        factor = node.attrs.get(name, 1)
        return value if factor == 1 else graph.apply("multiply", value, factor)

    product = scaled(graph.matmul(operand(0, "transA"), operand(1, "transB")), "alpha")
    if node.optional(2) is None or node.attrs.get("beta") == 0:
        return product
    return graph.apply("add", product, scaled(node[2], "beta"))


CONVERTERS: dict[str, Converter] = {"MatMul": _matmul, "Gemm": _gemm}
