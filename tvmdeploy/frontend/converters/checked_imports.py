"""Operators that TVM's kernels compute, once the indices that they trust have been checked."""

import math
from dataclasses import replace

import numpy as np
from onnx import helper

from tvmdeploy.frontend.converters.indexing import along
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.tvm_import import import_with_tvm
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


def _checked(graph: GraphBuilder, indices: Value, length: int) -> Value:
    """Indices from 0 up. Looking them up in 0, 1, 2, ... also refuses any out of range."""
    positions = Value.constant(np.arange(length, dtype=np.int64))
    found = graph.take(positions, {0: graph.reshape(indices, (indices.size,))})
    return graph.reshape(found, indices.shape)


def _scatter(
    graph: GraphBuilder, node: OnnxNode, op: str, inputs: list[Value], **attrs: int
) -> Value:
    if not inputs[1].size:
        return inputs[0]
    reduction = {"reduction": node.attrs["reduction"]} if "reduction" in node.attrs else {}
    proto = helper.make_node(op, [], ["result"], None, None, None, None, **attrs, **reduction)
    (result,) = import_with_tvm(graph, replace(node, proto=proto, inputs=list(inputs), opset=18))
    assert result is not None
    return result


def _scatter_elements(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates, axis = node[0], node[1], node[2], node.axis(0)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    if indices.shape != updates.shape or any(n > limit for a, (n, limit) in sizes if a != axis):
        raise ValueError("its indices and updates do not fit its data")
    inputs = [x, _checked(graph, indices, x.shape[axis]), updates]
    return _scatter(graph, node, "ScatterElements", inputs, axis=axis)


def _scatter_nd(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates = node[0], node[1], node[2]
    last, depth = indices.rank - 1, indices.shape[-1]
    if updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ValueError("its indices and updates do not fit its data")
    coordinates = [
        _checked(graph, graph.slice(indices, last, range(axis, axis + 1)), x.shape[axis])
        for axis in range(depth)
    ]
    # TVM wants at least one axis of updates.
    indices = graph.reshape(graph.concat(coordinates, last), (math.prod(indices.shape[:-1]), depth))
    updates = graph.reshape(updates, (indices.shape[0], *x.shape[depth:]))
    return _scatter(graph, node, "ScatterND", [x, indices, updates])


def _max_unpool(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, kernel = node[0], node.attribute("kernel_shape")
    strides = node.attrs.get("strides", [1] * len(kernel))
    pads = node.attrs.get("pads", [0] * 2 * len(kernel))
    spatial = [
        (n - 1) * strides[i] + kernel[i] - pads[i] - pads[i + len(kernel)]
        for i, n in enumerate(x.shape[2:])
    ]
    shape = [*x.shape[:2], *spatial]
    # Runtimes disagree on which of the two shapes the indices refer to.
    if node.ints(2, "output_shape", shape) != shape:
        raise ValueError(f"an output shape other than {shape} is not supported")
    zeros = graph.broadcast(Value.constant(0, x.dtype), (math.prod(shape),))
    indices = _checked(graph, along(graph, node[1], 0, 1), zeros.size)
    inputs = [zeros, indices, graph.reshape(x, indices.shape)]
    return graph.reshape(_scatter(graph, node, "ScatterElements", inputs, axis=0), shape)


def _roi_align(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    if node.attrs.get("mode") == "max":
        raise ValueError("TVM's mode 'max' gives other results than ONNX defines")
    images = _checked(graph, node[2], node[0].shape[0])
    return import_with_tvm(graph, replace(node, inputs=[node[0], node[1], images]))


def _max_roi_pool(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    images = graph.cast(graph.slice(node[1], 1, range(1)), "int64")
    images = graph.cast(_checked(graph, images, node[0].shape[0]), node[1].dtype)
    regions = graph.concat([images, graph.slice(node[1], 1, range(1, node[1].shape[1]))], 1)
    return import_with_tvm(graph, replace(node, inputs=[node[0], regions]))


def embed_layer_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    inputs = list(node.inputs)
    for ids, table in ((0, 2), (1, 4), (8, 3)):  # words, segments, positions
        if node.optional(ids):
            inputs[ids] = graph.cast(_checked(graph, node[ids], node[table].shape[0]), "int32")
    return import_with_tvm(graph, replace(node, inputs=inputs))


CONVERTERS: dict[str, Converter] = {
    "RoiAlign": _roi_align,
    "MaxRoiPool": _max_roi_pool,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "MaxUnpool": _max_unpool,
}
