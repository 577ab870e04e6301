"""Operators that ONNX withdrew, which model zoos still hold and ONNX Runtime still runs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from tvmdeploy.frontend.converters import elementwise, slicing
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape, Span

_FLOAT, _FLOATS = onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS
_INT, _INTS = onnx.AttributeProto.INT, onnx.AttributeProto.INTS
_ALPHA_BETA = {"alpha": _FLOAT, "beta": _FLOAT}


class Retired(NamedTuple):
    convert: Converter
    attributes: Mapping[str, int]  # each one's type, since the onnx package has no schema to ask
    last_opset: int = 9
    most_inputs: int = 1


def _floats(graph: GraphBuilder, node: OnnxNode) -> Term:
    if not node[0].dtype.startswith("float"):
        raise ValueError(f"its input cannot be {node[0].dtype}")
    return Term(graph, node[0])


def _image_shape(node: OnnxNode) -> Shape:
    if node[0].rank != 4:
        raise ValueError(f"its input has shape {list(node[0].shape)}, not [N, C, H, W]")
    return node[0].shape


def _affine(graph: GraphBuilder, node: OnnxNode) -> Value:
    return (_floats(graph, node) * node.attrs.get("alpha", 1) + node.attrs.get("beta", 0)).value


def _scale(graph: GraphBuilder, node: OnnxNode) -> Value:
    return (_floats(graph, node) * node.attrs.get("scale", 1)).value


def _image_scaler(graph: GraphBuilder, node: OnnxNode) -> Value:
    channels, bias = _image_shape(node)[1], node.attrs.get("bias")
    scaled = _scale(graph, node)
    if not bias:
        return scaled
    graph.require(channels, "==", len(bias), f"it has {len(bias)} biases for {channels} channels")
    return (Term(graph, scaled) + np.reshape(bias, (1, -1, 1, 1))).value


def _scaled_tanh(graph: GraphBuilder, node: OnnxNode) -> Value:
    inner = _floats(graph, node) * node.attribute("beta")
    return (inner.map("tanh") * node.attribute("alpha")).value


def _parametric_softplus(graph: GraphBuilder, node: OnnxNode) -> Value:
    inner = _floats(graph, node) * node.attribute("beta")
    return graph.apply(
        "multiply", elementwise.softplus(graph, inner.value), node.attribute("alpha")
    )


def _crop(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, border, (_, _, height, width) = node[0], node.attribute("border"), _image_shape(node)
    size = node.attrs.get("scale")
    if len(border) != 4 or len(size or (0, 0)) != 2:
        raise ValueError("it needs four numbers in 'border', and two or none in 'scale'")
    left, top, right, bottom = border
    rows, columns = size or (height - top - bottom, width - left - right)
    for axis, start, length in ((2, top, rows), (3, left, columns)):
        for small, large in ((0, start), (0, length), (start + length, x.shape[axis])):
            graph.require(
                small, "<=", large, f"what it keeps does not fit into {list(node[0].shape)}"
            )
        x = graph.slice(x, axis, Span(start, length))
    return x


def _mean_variance_normalization(graph: GraphBuilder, node: OnnxNode) -> Value:
    """As in ONNX Runtime, the statistics span the batch, and there is no epsilon."""
    x = _floats(graph, node)
    axes = [a for a in range(x.value.rank) if a != 1 or node.attrs.get("across_channels")]
    x -= graph.reduce(x.value, axes, "mean")
    if node.attrs.get("normalize_variance", 1):
        x /= graph.apply("sqrt", graph.reduce((x * x).value, axes, "mean"))
    return x.value


_RETIRED = {
    "Affine": Retired(_affine, _ALPHA_BETA),
    "Crop": Retired(_crop, {"border": _INTS, "scale": _INTS}),
    "DynamicSlice": Retired(slicing.CONVERTERS["Slice"], {}, most_inputs=4),
    "ImageScaler": Retired(_image_scaler, {"scale": _FLOAT, "bias": _FLOATS}),
    "MeanVarianceNormalization": Retired(
        _mean_variance_normalization,
        {"across_channels": _INT, "normalize_variance": _INT},
        last_opset=8,
    ),
    "ParametricSoftplus": Retired(_parametric_softplus, _ALPHA_BETA),
    "Scale": Retired(_scale, {"scale": _FLOAT}),
    "ScaledTanh": Retired(_scaled_tanh, _ALPHA_BETA),
    "ThresholdedRelu": Retired(elementwise.CONVERTERS["ThresholdedRelu"], {"alpha": _FLOAT}),
}


def find_retired(proto: onnx.NodeProto, opset: int) -> Retired | None:
    found = _RETIRED.get(proto.op_type) if proto.domain in STANDARD_DOMAINS else None
    return found if found and opset <= found.last_opset else None
