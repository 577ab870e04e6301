"""ONNX Runtime's own quantized operators. Each is dequantize, compute and quantize."""

from collections.abc import Callable
from dataclasses import replace

from tvmdeploy.frontend.converters import quantized
from tvmdeploy.frontend.converters.microsoft import plus, standard
from tvmdeploy.frontend.converters.microsoft_attention import attention
from tvmdeploy.frontend.converters.products import numpy_matmul
from tvmdeploy.frontend.converters.quantized import dequantize, dynamic_quantize, quantize
from tvmdeploy.frontend.converters.recurrent import quantized_lstm
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value

_Single = Callable[[GraphBuilder, OnnxNode], Value]


def _operand(graph: GraphBuilder, node: OnnxNode, at: int, axis: int | None = None) -> Value:
    """The input `at`, which its scale and zero point follow."""
    return dequantize(graph, node[at], node[at + 1], node.optional(at + 2), axis)


def _result(graph: GraphBuilder, node: OnnxNode, x: Value, at: int, like: int = 0) -> Value:
    """`x` with the scale `at` and the zero point after it, in the type of the input `like`."""
    zero = node.optional(at + 1) or Value.constant(0, node[like].dtype)
    return quantize(graph, x, node[at], zero)


def _unary(graph: GraphBuilder, node: OnnxNode) -> Value:
    op = node.op.removeprefix("QLinear")
    return _result(graph, node, standard(graph, op, _operand(graph, node, 0), **node.attrs), 3)


def _binary(graph: GraphBuilder, node: OnnxNode) -> Value:
    operands = (_operand(graph, node, at) for at in (0, 3))
    return _result(graph, node, standard(graph, node.op.removeprefix("QLinear"), *operands), 6)


def _softmax(graph: GraphBuilder, node: OnnxNode) -> Value:
    axis = node.axis(-1)
    axes = range(axis, node[0].rank) if node.attribute("opset") < 13 else [axis]
    return _result(graph, node, graph.softmax(_operand(graph, node, 0), axes), 3)


def _concat(graph: GraphBuilder, node: OnnxNode) -> Value:
    parts = [_operand(graph, node, at) for at in range(2, max(len(node.inputs), 3), 3)]
    return _result(graph, node, standard(graph, "Concat", *parts, **node.attrs), 0, like=2)


def _where(graph: GraphBuilder, node: OnnxNode) -> Value:
    choices = (_operand(graph, node, at) for at in (1, 4))
    return _result(graph, node, standard(graph, "Where", node[0], *choices), 7, like=1)


def _in_either_layout(convert: _Single, *, channels_last: bool = False) -> _Single:
    def converter(graph: GraphBuilder, node: OnnxNode) -> Value:
        if not node.attrs.get("channels_last", channels_last):
            return convert(graph, node)
        last = node[0].rank - 1
        x = graph.transpose(node[0], (0, last, *range(1, last)))
        result = convert(graph, replace(node, inputs=[x, *node.inputs[1:]]))
        return graph.transpose(result, (0, *range(2, last + 1), 1))

    return converter


def _max_pool(graph: GraphBuilder, node: OnnxNode) -> Value:
    return standard(graph, "MaxPool", node[0], **node.attrs)


def _gemm(graph: GraphBuilder, node: OnnxNode) -> Value:
    left = _operand(graph, node, 0)
    right = _operand(graph, node, 3, 0 if node.attrs.get("transB") else 1)
    if bias := node.optional(6):
        scale = quantized.product_of_scales(graph, node[1], node[4])
        shape = graph.broadcast_shape([bias.shape, scale.shape], "its bias does not fit its scales")
        bias = dequantize(graph, graph.broadcast(bias, shape), scale, None)
    attrs = node.attrs | {"beta": node.attrs.get("alpha", 1)}
    result = standard(graph, "Gemm", left, right, bias, **attrs)
    return _result(graph, node, result, 7) if node.optional(7) else result


def _dynamic_matmul(graph: GraphBuilder, node: OnnxNode) -> Value:
    values, scale, zero = dynamic_quantize(graph, node[0])
    rounded = dequantize(graph, values, scale, zero)
    product = numpy_matmul(graph, rounded, _operand(graph, node, 1, -1))
    return plus(graph, product, node.optional(4))


def _matmul_to_float(graph: GraphBuilder, node: OnnxNode) -> Value:
    left, right = (
        dequantize(graph, node[at], node[at + 2], node.optional(at + 4), axis)
        for at, axis in ((0, None), (1, -1))
    )
    return plus(graph, numpy_matmul(graph, left, right), node.optional(6))


def _attention(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = dequantize(graph, node[0], node[3], node.optional(6))
    weights = dequantize(graph, node[1], node[4], node.optional(7), 1)
    inputs = [x, weights, node[2], node.optional(5), node.optional(8)]
    return attention(graph, replace(node, inputs=inputs))


CONVERTERS: dict[str, Converter] = {
    **{op: quantized.CONVERTERS[op] for op in ("QuantizeLinear", "DequantizeLinear")},
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearReduceMean"), _unary),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _in_either_layout(_unary)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _binary),
    "DynamicQuantizeLSTM": quantized_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "NhwcMaxPool": _in_either_layout(_max_pool, channels_last=True),
    "QAttention": _attention,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearConv": _in_either_layout(quantized.qlinear_conv),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
