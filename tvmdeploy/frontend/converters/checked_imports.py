"""Operators that TVM's kernels compute, once the indices that they trust have been checked."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import helper

from tvmdeploy.frontend.converters.indexing import along
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.tvm_import import import_with_tvm
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


def checked_indices(graph: GraphBuilder, indices: Value, length: int) -> Value:
    """Indices from 0 up. Looking them up in 0, 1, 2, ... also refuses any out of range."""
    positions = Value.constant(np.arange(length, dtype=np.int64))
    found = graph.take(positions, {0: graph.reshape(indices, (indices.size,))})
    return graph.reshape(found, indices.shape)


def _scatter(
    graph: GraphBuilder, node: OnnxNode, op: str, inputs: list[Value], **attrs: int
) -> Value:
    if not inputs[1].size:
        return inputs[0]
    if node.attrs.get("reduction") == "mean":
        adding = replace(node, attrs={"reduction": "add"})
        return _mean(
            Term(graph, inputs[0]),
            Term(graph, inputs[2]),
            lambda x, u: Term(
                graph, _scatter(graph, adding, op, [x.value, inputs[1], u.value], **attrs)
            ),
        ).value
    reduction = {"reduction": node.attrs["reduction"]} if "reduction" in node.attrs else {}
    proto = helper.make_node(op, [], ["result"], None, None, None, None, **attrs, **reduction)
    (result,) = import_with_tvm(graph, replace(node, proto=proto, inputs=list(inputs), opset=18))
    assert result is not None
    return result


def _mean(x: Term, updates: Term, add: Callable[[Term, Term], Term]) -> Term:
    """Of each element and its updates. No sum overflows, and integers round down."""
    graph, dtype = x.graph, x.value.dtype
    if dtype == "bool":
        raise ValueError("booleans have no mean")
    one = Value.constant(1, "int64")
    counts = add(*(Term(graph, graph.broadcast(one, t.value.shape)) for t in (x, updates)))
    if dtype.startswith("float"):
        total = add(x.cast("float64"), updates.cast("float64"))
        return (total / counts.cast("float64")).cast(dtype)
    wide = [t.cast("uint64" if dtype == "uint64" else "int64") for t in (x, updates)]
    high = add(*(t.map("shift_right", 32).cast("int64") for t in wide))
    low = add(*(t.map("bitwise_and", 2**32 - 1).cast("int64") for t in wide))
    carried = (high.map("fmod", counts) + counts).map("fmod", counts)
    return ((high - carried) / counts * 2**32 + (carried * 2**32 + low) / counts).cast(dtype)


def _scatter_elements(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates, axis = node[0], node[1], node[2], node.axis(0)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    if indices.shape != updates.shape or any(n > limit for a, (n, limit) in sizes if a != axis):
        raise ValueError("its indices and updates do not fit its data")
    inputs = [x, checked_indices(graph, indices, x.shape[axis]), updates]
    return _scatter(graph, node, "ScatterElements", inputs, axis=axis)


def _scatter_nd(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates = node[0], node[1], node[2]
    last, depth = indices.rank - 1, indices.shape[-1]
    if updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ValueError("its indices and updates do not fit its data")
    coordinates = [
        checked_indices(graph, graph.slice(indices, last, range(axis, axis + 1)), x.shape[axis])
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
    shape = node.ints(2, "output_shape", shape)
    zeros = graph.broadcast(Value.constant(0, x.dtype), (math.prod(shape),))
    indices = checked_indices(graph, along(graph, node[1], 0, 1), zeros.size)
    inputs = [zeros, indices, graph.reshape(x, indices.shape)]
    return graph.reshape(_scatter(graph, node, "ScatterElements", inputs, axis=0), shape)


def roi_average(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    images = checked_indices(graph, node[2], node[0].shape[0])
    # TVM would shift the regions by half a pixel before it scales them, not after.
    regions = graph.apply("multiply", node[1], node.attrs.get("spatial_scale", 1.0))
    attrs = {name: value for name, value in node.attrs.items() if name != "spatial_scale"}
    proto = helper.make_node(node.op, [], ["result"], **attrs)
    return import_with_tvm(graph, replace(node, proto=proto, inputs=[node[0], regions, images]))


def _max_roi_pool(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    images = graph.cast(graph.slice(node[1], 1, range(1)), "int64")
    images = graph.cast(checked_indices(graph, images, node[0].shape[0]), node[1].dtype)
    regions = graph.concat([images, graph.slice(node[1], 1, range(1, node[1].shape[1]))], 1)
    return import_with_tvm(graph, replace(node, inputs=[node[0], regions]))


def embed_layer_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    inputs = list(node.inputs)
    for ids, table in ((0, 2), (1, 4), (8, 3)):  # words, segments, positions
        if node.optional(ids):
            inputs[ids] = graph.cast(
                checked_indices(graph, node[ids], node[table].shape[0]), "int32"
            )
    return import_with_tvm(graph, replace(node, inputs=inputs))


CONVERTERS: dict[str, Converter] = {
    "MaxRoiPool": _max_roi_pool,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "MaxUnpool": _max_unpool,
}
