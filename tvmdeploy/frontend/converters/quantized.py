"""Quantized operators. Each is dequantize, compute and quantize, which the compiler then fuses."""

import numpy as np

from tvmdeploy.frontend.converters.indexing import along, gather
from tvmdeploy.frontend.converters.products import numpy_matmul
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.windows import convolve, with_bias
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import ceil_div

_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16")
_NIBBLES = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8"}


def _aligned(
    graph: GraphBuilder, x: Value, parameters: list[Value], axis: int | None, block: int
) -> list[Value]:
    """`x` and its scale or zero point, ready to broadcast. Without an axis they already are."""
    placed = [_placed(graph, each, x, axis, block) for each in parameters]
    for parameter in placed:
        message = f"its scale or zero point {list(parameter.shape)} does not fit {list(x.shape)}"
        if parameter.rank > x.rank:
            raise ValueError(message)
        for own, wanted in zip(parameter.shape[::-1], x.shape[::-1], strict=False):
            if own != 1:
                graph.require(own, "==", wanted, message)
    return graph.aligned([x, *placed])[0]


def _placed(graph: GraphBuilder, parameter: Value, x: Value, axis: int | None, block: int) -> Value:
    if parameter.size == 1:
        return graph.reshape(parameter, ())
    if axis is None or not (block or parameter.rank == 1):
        return parameter
    axis = normalize_axis(axis, x.rank)
    if not block:
        return along(graph, parameter, axis, x.rank)
    message = f"its scale {list(parameter.shape)} does not fit blocks of {block}"
    if parameter.rank != x.rank:
        raise ValueError(message)
    graph.require(parameter.shape[axis], "==", ceil_div(x.shape[axis], block), message)
    blocks = (Table.positions(graph, x.shape[axis], "int64") / block).value
    if parameter.data is not None and blocks.data is not None:
        return Value.constant(parameter.data.take(blocks.data, axis))
    return gather(graph, parameter, blocks, axis)


def dequantize(
    graph: GraphBuilder,
    x: Value,
    scale: Value | None,
    zero: Value | None,
    axis: int | None = None,
    block: int = 0,
) -> Value:
    """(x - zero) * scale in float32; without a scale, x - zero in int32."""
    zero = zero or Value.constant(0, x.dtype)
    if zero.dtype != x.dtype:
        raise ValueError(f"its zero point is {zero.dtype}, and its data are {x.dtype}")
    x, zero, *scales = _aligned(graph, x, [zero, scale] if scale else [zero], axis, block)
    return graph.dequantize(x, zero, graph.cast(scales[0], "float32") if scales else None)


def quantize(
    graph: GraphBuilder,
    x: Value,
    scale: Value,
    zero: Value | None,
    axis: int | None = None,
    block: int = 0,
) -> Value:
    """To the type of `zero`, which is uint8 if there is none."""
    zero = zero or Value.constant(0, "uint8")
    if zero.dtype not in _QUANTIZED_DTYPES:
        raise ValueError(f"quantizing to {zero.dtype} is not supported")
    if scale.data is not None and not (np.isfinite(scale.data) & (scale.data != 0)).all():
        raise ValueError(
            "its scale is zero or not finite. Quantize the model again, with calibration data on "
            "which this tensor varies"
        )
    x, zero, scale = _aligned(graph, x, [zero, scale], axis, block)
    return graph.quantize(graph.cast(x, "float32"), zero, graph.cast(scale, "float32"))


def _layout(node: OnnxNode) -> tuple[int, int]:
    return node.attrs.get("axis", 1), node.attrs.get("block_size", 0)


def _quantize_linear(graph: GraphBuilder, node: OnnxNode) -> Value:
    wanted = node.attrs.get("output_dtype")
    zero = node.optional(2) or Value.constant(0, dtype_name(wanted) if wanted else "uint8")
    return quantize(graph, node[0], node[1], zero, *_layout(node))


def _dequantize_linear(graph: GraphBuilder, node: OnnxNode) -> Value:
    def widened(value: Value) -> Value:
        """Constants may be of the types below a byte, and of 8-bit floats."""
        if value.data is not None and (value.dtype in _NIBBLES or "float" in value.dtype):
            return Value.constant(value.data.astype(_NIBBLES.get(value.dtype, "float32")))
        check_tensor(value.shape, value.dtype)
        return value

    x, zero, wanted = widened(node[0]), node.optional(2), node.attrs.get("output_dtype")
    result = dequantize(graph, x, widened(node[1]), zero and widened(zero), *_layout(node))
    return graph.cast(result, dtype_name(wanted) if wanted else node[1].dtype)


def dynamic_quantize(graph: GraphBuilder, x: Value) -> list[Value]:
    """The uint8 values, their scale and their zero point. The range always includes 0."""
    flat = graph.cast(x, "float32")
    low, high = (
        graph.apply(end, graph.reshape(graph.reduce(flat, range(x.rank), end), ()), 0)
        for end in ("min", "max")
    )
    width = graph.apply("subtract", high, low)
    scale = graph.apply(
        "select", graph.apply("equal", width, 0), 1, graph.apply("divide", width, 255)
    )
    zero = quantize(graph, graph.apply("subtract", 0, low), scale, None)
    return [quantize(graph, x, scale, zero), scale, zero]


def _conv_integer(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, weight = (dequantize(graph, node[at], None, node.optional(2 + at), 1 - at) for at in (0, 1))
    return convolve(graph, node, x, weight)


def product_of_scales(graph: GraphBuilder, first: Value, second: Value) -> Value:
    """The scale of a product's integer sums, and so of its bias. It is a constant if both are."""
    if first.data is not None and second.data is not None:
        return Value.constant(first.data * second.data)
    return graph.apply("multiply", first, second)


def qlinear_conv(graph: GraphBuilder, node: OnnxNode) -> Value:
    x = dequantize(graph, node[0], node[1], node[2], 1)
    weight = dequantize(graph, node[3], node[4], node[5], 0)
    if bias := node.optional(8):
        scales = [graph.reshape(node[at], (node[at].size,)) for at in (1, 4)]
        bias = dequantize(graph, bias, product_of_scales(graph, *scales), None)
    result = with_bias(graph, convolve(graph, node, x, weight), bias)
    return quantize(graph, result, node[6], node[7], 1)


def _rows_axis(x: Value) -> int:
    return -2 if x.rank > 1 else -1


def _matmul_integer(graph: GraphBuilder, node: OnnxNode) -> Value:
    left = dequantize(graph, node[0], None, node.optional(2), _rows_axis(node[0]))
    return numpy_matmul(graph, left, dequantize(graph, node[1], None, node.optional(3), -1))


def _qlinear_matmul(graph: GraphBuilder, node: OnnxNode) -> Value:
    left = dequantize(graph, node[0], node[1], node[2], _rows_axis(node[0]))
    product = numpy_matmul(graph, left, dequantize(graph, node[3], node[4], node[5], -1))
    return quantize(graph, product, node[6], node[7], _rows_axis(product))


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": lambda g, n: dynamic_quantize(g, n[0]),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize_linear,
}
