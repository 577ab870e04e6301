"""ONNX Runtime's fused attention operators. Heads are [batch, head, position, feature]."""

from collections.abc import Sequence

import numpy as np

from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, fixed


def _heads(node: OnnxNode, x: Term) -> Term:
    return x.reshape(*x.value.shape[:2], node.attribute("num_heads"), -1).transpose(0, 2, 1, 3)


def _visible(graph: GraphBuilder, mask: Term, batch: Size, keys: Size) -> Term:
    shape = mask.value.shape
    if len(shape) in (2, 3):
        return mask.reshape(shape[0], 1, -1, shape[-1]) > 0
    message = f"a mask of shape {list(shape)} is not supported"
    if len(shape) != 1:
        raise ValueError(message)
    # The end of each sequence, then perhaps its start.
    positions = graph.positions(keys, mask.value.dtype)
    has_starts = shape[0] // batch - 1  # 0 or 1, and perhaps open
    bounds = mask.reshape(has_starts + 1, batch, 1, 1, 1)
    for small, large in ((batch, shape[0]), (shape[0], 2 * batch)):
        graph.require(small, "<=", large, message)
    ends = bounds.part(0, 0, 1).reshape(batch, 1, 1, 1)
    if shape == (batch,):
        return ends > positions
    starts = bounds.part(0, has_starts, has_starts + 1).reshape(batch, 1, 1, 1)
    return (ends > positions) & (starts * has_starts <= positions)


def _attend(
    graph: GraphBuilder, node: OnnxNode, heads: Sequence[Value], mask: Value | None, past: Size
) -> Value:
    query, key, value = heads
    (batch, _, queries, features), keys = query.shape, key.shape[2]
    scores = Term(graph, graph.matmul(query, graph.transpose(key, (0, 1, 3, 2))))
    scores *= node.attrs.get("scale") or fixed(features, "the size of a head") ** -0.5
    if bias := node.optional(5):
        scores += bias
    if mask:
        hidden = Term(graph, Value.constant(node.attrs.get("mask_filter_value", -1e4), query.dtype))
        scores += hidden.where(_visible(graph, Term(graph, mask), batch, keys).map("not"), 0)
    if node.attrs.get("unidirectional") and queries != 1:
        latest = Table.positions(graph, queries, "int32").along(0, 2) + past
        earlier = Table.positions(graph, keys, "int32") <= latest
        if keys != past + queries:  # as in ONNX Runtime, a single query sees every key
            earlier = earlier.where(Table.of(graph, queries, "int32") > 1, 1)
        scores = scores.where(earlier, float(np.finfo(query.dtype).min))
    result = graph.matmul(graph.softmax(scores.value, [3]), value)
    return graph.reshape(graph.transpose(result, (0, 2, 1, 3)), (batch, queries, -1))


def attention(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    if node.attrs.get("do_rotary") or node.attrs.get("past_present_share_buffer"):
        raise ValueError("do_rotary and past_present_share_buffer are not supported")
    weights, bias, past = Term(graph, node[1]), node.optional(2), node.optional(4)
    edges = np.cumsum(
        [0, *node.attrs.get("qkv_hidden_sizes", [node[1].shape[1] // 3] * 3)]
    ).tolist()
    if edges[3] != node[1].shape[1]:
        raise ValueError(f"weights of {list(node[1].shape)} do not split into three projections")
    heads = []
    for i in range(3):
        x = Term(graph, graph.matmul(node[0], weights.part(1, *edges[i : i + 2]).value))
        heads.append(
            _heads(node, x + Term(graph, bias).part(0, *edges[i : i + 2]) if bias else x).value
        )
        if past and i:
            earlier = Term(graph, past).part(0, i - 1).reshape(*past.shape[1:])
            heads[i] = graph.concat([earlier.value, heads[i]], 2)
    result = _attend(graph, node, heads, node.optional(3), past.shape[3] if past else 0)
    if not node.wants(1):
        return [result]
    return [result, graph.concat([graph.reshape(x, (1, *x.shape)) for x in heads[1:]], 0)]


def multi_head_attention(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    if node.optional(8) or node.optional(9):
        raise ValueError("a cache that past and present share is not supported")
    if node[0].rank != 3 or not node.optional(2):
        raise ValueError("packed queries, keys and values are not supported")
    bias, heads = node.optional(3), []
    start: Size = 0
    for i in range(3):
        x = Term(graph, node[i])
        if node[i].rank == 3:  # otherwise it is split into heads already, and has its bias
            start, previous = start + node[i].shape[2], start
            x = _heads(node, x + Term(graph, bias).part(0, previous, start) if bias else x)
        past = node.optional(5 + i) if i else None
        heads.append(graph.concat([past, x.value], 2) if past else x.value)
    earlier = node[6].shape[2] if node.optional(6) else 0
    return [_attend(graph, node, heads, node.optional(4), earlier), *heads[1:]]
