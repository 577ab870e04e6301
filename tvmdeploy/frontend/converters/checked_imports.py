"""Operators whose kernels, most of them TVM's, trust indices that have to be checked first."""

from collections.abc import Callable
from dataclasses import replace

from onnx import helper

from tvmdeploy.frontend.converters.indexing import along, positions_along
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.tvm_import import import_with_tvm
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.sizes import Shape, Size, fixed, is_open, product

_MISFIT = "its indices and updates do not fit its data"
_COMBINED = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min"}
_COMBINED_TRUTHS = _COMBINED | {"add": "max", "mul": "min"}


def checked_indices(graph: GraphBuilder, indices: Value, length: Size) -> Value:
    """Indices from 0 up. Looking them up in 0, 1, 2, ... also refuses any out of range."""
    positions = graph.positions(length)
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
    if is_open([x.shape for x in inputs]):
        return _scatter_rows(graph, inputs, attrs.get("axis"), node.attrs.get("reduction", "none"))
    reduction = {"reduction": node.attrs["reduction"]} if "reduction" in node.attrs else {}
    proto = helper.make_node(op, [], ["result"], None, None, None, None, **attrs, **reduction)
    (result,) = import_with_tvm(graph, replace(node, proto=proto, inputs=list(inputs), opset=18))
    assert result is not None
    return result


def _scatter_rows(graph: GraphBuilder, inputs: list[Value], axis: int | None, how: str) -> Value:
    """ScatterElements on `axis`, or else ScatterND, with open sizes. TVM's kernels take none."""
    x, indices, updates = inputs
    if how not in _COMBINED:
        raise ValueError(f"the reduction {how!r} is unknown")
    if x.dtype != updates.dtype:
        raise ValueError(f"its data are {x.dtype}, and its updates {updates.dtype}")
    if axis is None:
        columns = range(fixed(indices.shape[1]))
        coordinates = [Term(graph, indices).part(1, at).cast("int32") for at in columns]
    else:
        coordinates = [
            Term(graph, indices if at == axis else positions_along(graph, indices, at, "int32"))
            for at in range(_indexed_axes(x.shape, indices.shape, updates.shape, axis))
        ]
    rows, depth = coordinates[0].cast("int32"), len(coordinates)
    for coordinate, length in zip(coordinates[1:], x.shape[1:], strict=False):
        rows = rows * length + coordinate.cast("int32")
    count, width = rows.value.size, product(x.shape[depth:])
    stored = "uint8" if x.dtype == "bool" else x.dtype
    operands = [
        Term(graph, x).cast(stored).reshape(product(x.shape[:depth]), width).value,
        rows.reshape(count).value,
        Term(graph, updates).cast(stored).reshape(count, width).value,
    ]
    op = ops.Scatter((_COMBINED_TRUTHS if x.dtype == "bool" else _COMBINED)[how])
    return graph.cast(graph.reshape(graph.add(op, operands, operands[0].shape), x.shape), x.dtype)


def _indexed_axes(data: Shape, indices: Shape, updates: Shape, axis: int) -> int:
    """How many axes are left without the last ones that are written whole, under one index."""
    depth = len(data)
    while depth > axis + 1 and indices[depth - 1] == 1 and updates[depth - 1] == data[depth - 1]:
        depth -= 1
    return depth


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
    updates = graph.conform(updates, indices.shape, _MISFIT)
    for at, (n, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if at != axis:
            graph.require(n, "<=", limit, _MISFIT)
    if is_open((x.shape, indices.shape)) and is_op(indices.producer, ops.Broadcast):
        # Exporters write whole rows with an index that they repeat for each element.
        given = (*[1] * x.rank, *indices.producer.inputs[0].shape)[-x.rank :]
        depth = _indexed_axes(x.shape, given, updates.shape, axis)
        once = (*indices.shape[:depth], *given[depth:])
        indices = graph.broadcast(indices.producer.inputs[0], once)
    inputs = [x, checked_indices(graph, indices, x.shape[axis]), updates]
    return _scatter(graph, node, "ScatterElements", inputs, axis=axis)


def _scatter_nd(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates = node[0], node[1], node[2]
    last, depth = indices.rank - 1, fixed(indices.shape[-1], "the number of its coordinates")
    updates = graph.conform(updates, indices.shape[:-1] + x.shape[depth:], _MISFIT)
    coordinates = [
        checked_indices(graph, graph.slice(indices, last, range(axis, axis + 1)), x.shape[axis])
        for axis in range(depth)
    ]
    # TVM wants at least one axis of updates.
    indices = graph.reshape(graph.concat(coordinates, last), (product(indices.shape[:-1]), depth))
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
    shape = node.sizes(graph, 2, "output_shape", shape)
    zeros = graph.broadcast(Value.constant(0, x.dtype), (product(shape),))
    indices = checked_indices(graph, along(graph, node[1], 0, 1), zeros.size)
    inputs = [zeros, indices, graph.reshape(x, indices.shape)]
    return graph.reshape(_scatter(graph, node, "ScatterElements", inputs, axis=0), shape)


def _max_roi_pool(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    images = graph.cast(graph.slice(node[1], 1, range(1)), "int64")
    images = graph.cast(checked_indices(graph, images, node[0].shape[0]), node[1].dtype)
    regions = graph.concat([images, graph.slice(node[1], 1, range(1, fixed(node[1].shape[1])))], 1)
    return import_with_tvm(graph, replace(node, inputs=[node[0], regions]))


CONVERTERS: dict[str, Converter] = {
    "MaxRoiPool": _max_roi_pool,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "MaxUnpool": _max_unpool,
}
