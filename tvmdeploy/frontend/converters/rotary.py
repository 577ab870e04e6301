"""Rotary position embeddings, from tables of cosines and sines with a row for each position."""

from collections.abc import Sequence

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.converters.ranges import span_of
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.size_tensors import sizes_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, fixed, upper

# The same run of positions for each sequence, or else a tensor [batch or 1, token].
Positions = Span | Value


def listed_positions(graph: GraphBuilder, ids: Value) -> Positions:
    span = span_of(graph, ids)
    return span if span and span.step == 1 and ids.shape[0] == 1 else ids


def _positions_from(graph: GraphBuilder, first: Value, count: Size) -> Positions:
    """`count` positions in a row, from the one number in `first`."""
    if (known := sizes_of(first)) is not None:
        return Span(known.item(), count)
    return (Table.positions(graph, count, first.dtype).along(1, 2) + first).value


def rotate(
    graph: GraphBuilder,
    x: Value,
    tables: Sequence[Value],
    positions: Positions,
    *,
    interleaved: bool,
) -> Value:
    """Turn pairs of the first features of [batch, head, token, feature] by cosines and sines."""
    cos, sin = (_factors(graph, table, positions, interleaved=interleaved) for table in tables)
    width, features = fixed(cos.shape[3], "the number of angles"), x.shape[3]
    graph.require(width, "<=", features, f"it has {width // 2} angles for {features} features")
    turning = Term(graph, x).part(3, 0, width)
    if interleaved:
        pairs = turning.reshape(*x.shape[:3], width // 2, 2)
        first, second = pairs.part(4, 0), pairs.part(4, 1)
    else:
        first, second = turning.part(3, 0, width // 2), turning.part(3, width // 2, width)
    partners = graph.concat([(second * -1).value, first.value], first.value.rank - 1)
    turned = (turning * cos + Term(graph, partners).reshape(*turning.value.shape) * sin).value
    if features == width:
        return turned
    return graph.concat([turned, Term(graph, x).part(3, width, features).value], 3)


def _factors(
    graph: GraphBuilder, table: Value, positions: Positions, *, interleaved: bool
) -> Value:
    """[batch or 1, 1, token, feature]. All the layers of a model share the result."""
    if table.rank != 2:
        raise ValueError(f"a table of angles has two axes, and this one is {list(table.shape)}")
    if (key := ("rotary factors", table, positions, interleaved)) not in graph.memo:
        batch, tokens = positions.shape if isinstance(positions, Value) else (1, positions.length)
        half = (batch, 1, tokens, table.shape[1], *[1] * interleaved)
        rows = graph.reshape(_rows(graph, table, positions), half)
        both = graph.concat([rows, rows], rows.rank - 1)
        graph.memo[key] = graph.reshape(both, (batch, 1, tokens, 2 * table.shape[1]))
    return graph.memo[key]


def _rows(graph: GraphBuilder, table: Value, positions: Positions) -> Value:
    if isinstance(positions, Value):
        return gather(graph, table, positions)
    end = positions.start + positions.length
    message = f"its positions pass the ends of a table of {table.shape[0]} angles"
    graph.require(0, "<=", positions.start, message)
    graph.require(end, "<=", table.shape[0], message)
    if table.data is not None and upper(end) < len(table.data):
        # A table for 128,000 positions can outweigh a small model.
        table = Value.constant(table.data[: int(upper(end))].copy())
    return graph.slice(table, 0, positions)


def rotary_embedding(graph: GraphBuilder, node: OnnxNode) -> Value:
    """ONNX Runtime's operator. Like it, this ignores `scale`."""
    if node.attrs.get("is_packed_batching"):
        raise ValueError("is_packed_batching is not supported")
    x, ids, tables, half = node[0], node[1], [node[2], node[3]], node[2].shape[1]
    if node[0].rank != 4:
        batch, tokens, width = x.shape
        heads = node.attrs.get("num_heads") or width // (2 * half)
        x = graph.transpose(graph.reshape(x, (batch, tokens, heads, width // heads)), (0, 2, 1, 3))
    if (turned := node.attrs.get("rotary_embedding_dim")) and turned // 2 != half:
        # ONNX Runtime reads a table that is too wide as if its rows had the right length.
        flat = (Term(graph, table).reshape(table.size) for table in tables)
        length = node[2].shape[0] * (turned // 2)
        graph.require(length, "<=", node[2].size, f"it has {half} angles for {turned} features")
        tables = [each.part(0, 0, length).reshape(-1, turned // 2).value for each in flat]
    if ids.rank < 2:
        positions = _positions_from(graph, graph.reshape(ids, ()), x.shape[2])
    else:
        positions = listed_positions(graph, ids)
    x = rotate(graph, x, tables, positions, interleaved=bool(node.attrs.get("interleaved")))
    if node[0].rank == 4:
        return x
    return graph.reshape(graph.transpose(x, (0, 2, 1, 3)), node[0].shape)
