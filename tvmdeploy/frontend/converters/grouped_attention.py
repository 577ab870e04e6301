"""ONNX Runtime's GroupQueryAttention: several heads of queries for each head of a KV cache."""

from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.frontend.converters import rotary
from tvmdeploy.frontend.converters.reductions import rms_norm
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.size_facts import larger
from tvmdeploy.frontend.size_tensors import listed_sizes, read, sizes_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, at_most, fixed, typical

_PAST, _LAST_KEYS, _TOTAL, _ANGLES, _POSITIONS, _BIAS, _SINKS = 3, 5, 6, 7, 9, 10, 11
_CACHE_SCALES, _NORMS, _QUERY_LENGTHS = 12, 14, 16


@dataclass(frozen=True)
class _Lengths:
    """The tensors are int32 [batch, 1]. There are none if the new keys just extend the past."""

    new: Size
    past: Size  # of the buffer, which may have room to spare
    total: Size  # of the longest sequence
    present: Size
    starts: Table | None = None  # where each sequence's new keys go
    last_keys: Table | None = None  # before the last new key if the sequence is padded


def group_query_attention(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    _refuse_unsupported(node)
    query, key, value = _split_heads(graph, node)
    lengths = _lengths(graph, node, query.shape[1])
    query, key = _normalized(graph, node, query, "q"), _normalized(graph, node, key, "k")
    query, key, value = (graph.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    if node.attrs.get("do_rotary"):
        tables, positions = (node[_ANGLES], node[_ANGLES + 1]), _positions(graph, node, lengths)
        interleaved = bool(node.attrs.get("rotary_interleaved"))
        query, key = (
            rotary.rotate(graph, x, tables, positions, interleaved=interleaved)
            for x in (query, key)
        )
    key = _present(graph, node.optional(_PAST), key, lengths)
    value = _present(graph, node.optional(_PAST + 1), value, lengths)
    return [_attend(graph, node, query, key, value, lengths), key, value]


def _refuse_unsupported(node: OnnxNode) -> None:
    past = node.optional(_PAST)
    if node.optional(_CACHE_SCALES) or (past and past.dtype != node[0].dtype):
        raise ValueError("a quantized cache is not supported")
    if node.optional(_QUERY_LENGTHS):
        raise ValueError("query_seqlens is not supported")
    if node.attrs.get("sliding_window_cache"):
        raise ValueError("sliding_window_cache is not supported; export it with a full cache")
    if bool(past) != bool(node.optional(_PAST + 1)):
        raise ValueError("it needs both past keys and past values, or neither")


def _split_heads(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    """The queries, keys and values, as [batch, token, head, feature]."""
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if shared < 1 or heads < 1 or heads % shared:
        raise ValueError(f"{heads} heads of queries cannot share {shared} of keys")
    batch, tokens, width = node[0].shape
    is_packed = not node.optional(1)
    features = fixed(width, "the size of a head") // (heads + 2 * shared * is_packed)
    parts = node.inputs[:3]
    if is_packed:
        edges = [features * n for n in (0, heads, heads + shared, heads + 2 * shared)]
        if edges[3] != width:
            raise ValueError(f"{width} features do not split into queries, keys and values")
        parts = [graph.slice(node[0], 2, range(*edges[at : at + 2])) for at in range(3)]
    projections = replace(node, inputs=parts)
    return [
        graph.reshape(projections[at], (batch, tokens, count, features))
        for at, count in enumerate((heads, shared, shared))
    ]


def _lengths(graph: GraphBuilder, node: OnnxNode, new: Size) -> _Lengths:
    past = node[_PAST].shape[2] if node.optional(_PAST) else 0
    (given,) = listed_sizes(graph, node[_TOTAL])
    total = read(graph, given, 1, usual=typical(past + new))
    known = sizes_of(node[_LAST_KEYS])
    if total == past + new and known is not None and all(n + 1 == total for n in known.flat):
        return _Lengths(new, past, total, total)
    if (key := ("cache lengths", new, past, total, node[_LAST_KEYS])) not in graph.memo:
        graph.memo[key] = _lengths_from_data(graph, node, new, past, total)
    return graph.memo[key]


def _lengths_from_data(
    graph: GraphBuilder, node: OnnxNode, new: Size, past: Size, total: Size
) -> _Lengths:
    graph.require(new, "<=", total, "it has more new tokens than its total length")
    graph.require(total, "<=", past + new, "its total length is more than past and new tokens")
    last_keys = Table(graph, graph.reshape(node[_LAST_KEYS], (node[0].shape[0], 1))).cast("int32")
    starts = (last_keys + (1 - new)).clamp(0, total - new)
    return _Lengths(new, past, total, larger(graph, total, past), starts, last_keys)


def _normalized(graph: GraphBuilder, node: OnnxNode, x: Value, letter: str) -> Value:
    if not (weight := node.optional(_NORMS + (letter == "k"))):
        return x
    epsilon = node.attrs.get(f"{letter}_norm_epsilon", node.attrs.get("qk_norm_epsilon", 1e-6))
    return rms_norm(graph, replace(node, inputs=[x, weight], attrs={"epsilon": epsilon}))[0]


def _positions(graph: GraphBuilder, node: OnnxNode, lengths: _Lengths) -> rotary.Positions:
    steps = Table.positions(graph, lengths.new, "int32").along(1, 2)
    if not (ids := node.optional(_POSITIONS)):
        return (lengths.starts + steps).value if lengths.starts else Span(lengths.past, lengths.new)
    positions = rotary.listed_positions(graph, ids)
    if isinstance(positions, Span):
        return positions
    # With nothing in the cache, ONNX Runtime counts on from the first number alone.
    given = Table(graph, ids).cast("int32")
    is_first = Table.of(graph, lengths.total - lengths.new, "int32").equals(0)
    return given.unless(is_first, given.part(0, 0).part(1, 0) + steps).value


def _present(graph: GraphBuilder, past: Value | None, new: Value, lengths: _Lengths) -> Value:
    """Each sequence's past, its new keys or values, and zeros."""
    joined = graph.concat([past, new], 2) if past else new
    if not lengths.starts:
        return joined
    starts = lengths.starts.reshape(new.shape[0], 1, 1, 1)
    places = Table.positions(graph, lengths.present, "int32").along(2, 4)
    sources = places.where(places < starts, places - starts + lengths.past)
    taken = Term(graph, graph.take(joined, {2: sources.index(joined.shape[2])}))
    return taken.where(places < starts + lengths.new, 0).value


def _visible(graph: GraphBuilder, lengths: _Lengths, window: int, *, is_causal: bool) -> Value:
    """Which keys each query sees, ready to broadcast over the scores."""
    keys = Table.positions(graph, lengths.total, "int32")
    queries = Table.positions(graph, lengths.new, "int32").along(0, 2)
    if lengths.starts and lengths.last_keys:
        latest = lengths.last_keys.along(0, 4)
        if is_causal:
            latest = latest.map("min", lengths.starts.along(0, 4) + queries)
    else:
        latest = queries + lengths.past
    if window < 1 or at_most(lengths.total, window):
        return (keys <= latest).value
    return ((keys <= latest) & (keys > latest - window)).value


def _attend(
    graph: GraphBuilder, node: OnnxNode, query: Value, key: Value, value: Value, lengths: _Lengths
) -> Value:
    """Spelled as exporters spell attention, so that the same rules recognise it."""
    batch, heads, tokens, features = query.shape
    key, value = (_repeated(graph, x, heads, lengths.total) for x in (key, value))
    scores = Term(graph, graph.matmul(query, graph.transpose(key, (0, 1, 3, 2))))
    scores *= node.attrs.get("scale") or fixed(features) ** -0.5
    if (cap := node.attrs.get("softcap", 0)) > 0:
        scores = (scores / cap).map("tanh") * cap
    if bias := node.optional(_BIAS):
        graph.require(lengths.total, "<=", bias.shape[3], "its bias is shorter than its keys")
        scores += graph.slice(bias, 3, Span(0, lengths.total))
    is_causal, window = bool(node.attrs.get("causal", 1)), node.attrs.get("local_window_size", -1)
    if is_causal or lengths.starts:
        if (mask := ("visible keys", lengths, window, is_causal)) not in graph.memo:
            graph.memo[mask] = _visible(graph, lengths, window, is_causal=is_causal)
        scores = scores.where(graph.memo[mask], -np.inf)
    result = graph.matmul(_shares(graph, node, scores.value), value)
    return graph.reshape(graph.transpose(result, (0, 2, 1, 3)), (batch, tokens, heads * features))


def _repeated(graph: GraphBuilder, cache: Value, heads: Size, used: Size) -> Value:
    """The part in use, with each head once for every head of queries that shares it."""
    batch, shared, _, features = cache.shape
    x = graph.slice(cache, 2, Span(0, used))
    if shared == heads:
        return x
    x = graph.reshape(x, (batch, shared, 1, used, features))
    x = graph.broadcast(x, (batch, shared, heads // shared, used, features))
    return graph.reshape(x, (batch, heads, used, features))


def _shares(graph: GraphBuilder, node: OnnxNode, scores: Value) -> Value:
    """The softmax. A sink is one more score, which takes its share and has no value."""
    if sinks := node.optional(_SINKS):
        sinks = graph.reshape(sinks, (scores.shape[1], 1, 1))
    elif node.attrs.get("smooth_softmax") == 1:
        sinks = Value.constant(0, scores.dtype)
    else:
        return graph.softmax(scores, [3])
    extended = graph.concat([scores, graph.broadcast(sinks, (*scores.shape[:3], 1))], 3)
    return graph.slice(graph.softmax(extended, [3]), 3, Span(0, scores.shape[3]))
