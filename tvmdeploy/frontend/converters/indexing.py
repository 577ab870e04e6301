"""Operators that pick elements by position."""

from tvmdeploy.frontend.converters.ranges import span_of
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.size_facts import is_at_most, is_less, smaller
from tvmdeploy.frontend.size_tensors import read, sizes_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, fixed, is_open, product


def along(graph: GraphBuilder, vector: Value, axis: int, rank: int) -> Value:
    """All the elements of `vector` on one axis, ready to broadcast."""
    return graph.reshape(vector, [vector.size if a == axis else 1 for a in range(rank)])


def positions_along(graph: GraphBuilder, x: Value, axis: int, dtype: str) -> Value:
    """0, 1, 2, ... on one axis of `x`, ready to broadcast."""
    return along(graph, graph.positions(x.shape[axis], dtype), axis, x.rank)


def gather(graph: GraphBuilder, x: Value, positions: Value, axis: int = 0) -> Value:
    """The slices of `x` at all the `positions`, in a row on `axis`."""
    return graph.take(x, {axis: along(graph, positions, axis, x.rank)})


def fitted(graph: GraphBuilder, x: Value, length: Size, axis: int = -1) -> Value:
    """`x` with this length on `axis`: cut, or extended with zeros."""
    axis %= x.rank
    x = graph.slice(x, axis, Span(0, smaller(graph, length, x.shape[axis])))
    return graph.pad(x, [(0, length - n if a == axis else 0) for a, n in enumerate(x.shape)], 0)


def _gather(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, axis = node[0], node[1], node.axis(0)
    length, known = x.shape[axis], sizes_of(indices)
    if known is not None and known.size == 1:
        position = known.item()
        message = f"index {position} is outside an axis of length {length}"
        graph.require(position + 1, "<=", length, message)
        graph.require(-position, "<=", length, message)
        picked = graph.slice(x, axis, Span(position + length * is_less(graph, position, 0), 1))
    else:
        span = span_of(graph, indices)
        if span and span.step > 0 and is_at_most(graph, 1, span.length):
            # This shows how long a model with a table of positions lets its input be.
            message = f"its indices pass the end of an axis of length {length}"
            graph.require(span.last + 1, "<=", length, message)
        picked = gather(graph, x, indices, axis)
    return graph.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, axis = node[0], node[1], node.axis(0)
    for other, (length, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and wanted != length:
            graph.require(
                wanted, "<=", length, f"its indices are longer than its data on axis {other}"
            )
            x = graph.slice(x, other, Span(0, wanted))
    return graph.take(x, {axis: indices})


def _gather_nd(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, batch = node[0], node[1], node.attrs.get("batch_dims", 0)
    depth = fixed(indices.shape[-1], "the number of its coordinates")
    if not 0 < depth <= x.rank - batch:
        raise ValueError(f"it has {depth} coordinates for a tensor of rank {x.rank}")
    if is_open(leading := x.shape[:batch] + indices.shape[:batch]):
        message = f"its data and indices differ in their first axes, {list(leading)}"
        indices = graph.conform(indices, x.shape[:batch] + indices.shape[batch:], message)
    # The picks run along the first indexed axis; the other indexed axes shrink to 1.
    layout = (*x.shape[:batch], product(indices.shape[batch:-1]), *[1] * (x.rank - batch - 1))
    coordinates = {
        batch + i: graph.reshape(graph.slice(indices, indices.rank - 1, range(i, i + 1)), layout)
        for i in range(depth)
    }
    return graph.reshape(
        graph.take(x, coordinates), (*indices.shape[:-1], *x.shape[batch + depth :])
    )


def _top_k(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    axis, largest = node.axis(-1), bool(node.attrs.get("largest", 1))
    k = read(graph, node.listed(graph, 1, "k")[0], 0, node[0].shape[axis])
    positions = graph.top_k(node[0], axis, k, largest=largest)
    return [graph.take(node[0], {axis: positions}), positions]


def _one_hot(graph: GraphBuilder, node: OnnxNode) -> Value:
    indices, depth = graph.cast(node[0], "int64"), node.sizes(graph, 1, "depth", low=1)[0]
    axis = node.axis(-1, indices.rank + 1)
    indices = graph.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    graph.require(0, "<=", depth, f"its depth {depth} is negative")
    classes = along(graph, graph.positions(depth), axis, indices.rank)
    if classes.data is None:
        wrapped = graph.apply("subtract", classes, depth)
    else:
        wrapped = Value.constant(classes.data - classes.data.size)
    from_start, from_end = (graph.apply("equal", indices, each) for each in (classes, wrapped))
    off, on = (graph.slice(node[2], 0, range(i, i + 1)) for i in range(2))
    return graph.apply("select", graph.apply("or", from_start, from_end), on, off)


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "TopK": _top_k,
}
