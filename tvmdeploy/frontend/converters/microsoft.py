"""The operators that ONNX Runtime's optimiser leaves in a model, taken apart again."""

from dataclasses import replace
from typing import Any

from onnx import helper

from tvmdeploy.frontend.converters import elementwise, products, reductions, shapes, windows
from tvmdeploy.frontend.converters.grouped_attention import group_query_attention
from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.converters.microsoft_attention import attention, multi_head_attention
from tvmdeploy.frontend.converters.rotary import rotary_embedding
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Span

_STANDARD = (
    elementwise.CONVERTERS
    | products.CONVERTERS
    | reductions.CONVERTERS
    | shapes.CONVERTERS
    | windows.CONVERTERS
)
# Each activation, and the names of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def standard(graph: GraphBuilder, op: str, *inputs: Value | None, **attrs: Any) -> Value:
    result = _STANDARD[op](
        graph, OnnxNode(helper.make_node(op, [], ["y"]), list(inputs), attrs, 21)
    )
    first = result if isinstance(result, Value) else result[0]
    assert first is not None
    return first


def plus(graph: GraphBuilder, x: Value, addend: Value | None) -> Value:
    return graph.apply("add", x, addend) if addend else x


def _activated(graph: GraphBuilder, node: OnnxNode, x: Value) -> Value:
    if not (name := node.attrs.get("activation")):
        return x
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported")
    attrs = {
        key.removeprefix("activation_"): value
        for key, value in node.attrs.items()
        if key.startswith("activation_")
    }
    attrs |= dict(zip(_ACTIVATIONS[name], node.attrs.get("activation_params", ()), strict=False))
    return standard(graph, name, x, **attrs)


def _fused_conv(graph: GraphBuilder, node: OnnxNode) -> Value:
    result = standard(graph, "Conv", *node.inputs[:3], **node.attrs)
    return _activated(graph, node, plus(graph, result, node.optional(3)))


def _fused_matmul(graph: GraphBuilder, node: OnnxNode) -> Value:
    def operand(x: Value, letter: str) -> Value:
        order = list(range(x.rank))
        if node.attrs.get(f"transBatch{letter}"):
            order.insert(x.rank - 2, order.pop(0))
        if node.attrs.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return graph.transpose(x, order)

    product = standard(graph, "MatMul", operand(node[0], "A"), operand(node[1], "B"))
    alpha = node.attrs.get("alpha", 1)
    return product if alpha == 1 else graph.apply("multiply", product, alpha)


def _gelu(graph: GraphBuilder, node: OnnxNode) -> Value:
    form = "tanh" if node.op == "FastGelu" else "none"
    return standard(graph, "Gelu", plus(graph, node[0], node.optional(1)), approximate=form)


def _skip_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    is_rms = node.op == "SkipSimplifiedLayerNormalization"
    total = graph.apply("add", plus(graph, node[0], node.optional(3 if is_rms else 4)), node[1])
    inputs = [total, node[2], None if is_rms else node.optional(3)]
    norm = replace(node, inputs=list(inputs), attrs={"epsilon": node.attrs.get("epsilon", 1e-12)})
    if is_rms:
        result, inverse_root = reductions.rms_norm(graph, norm)
        return [result, None, inverse_root, total]
    return [*reductions.layer_norm(graph, norm), total]


def _embed_layer_norm(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    """The normalised embeddings, the number of tokens in each sequence, and the plain sums."""
    batch, tokens = node[0].shape

    def embedded(ids: Value, table: Value) -> Value:
        return graph.reshape(gather(graph, table, ids), (*ids.shape, table.shape[1]))

    if positions := node.optional(8):
        places = embedded(positions, node[3])
    else:
        graph.require(tokens, "<=", node[3].shape[0], "it has more tokens than positions")
        places = graph.slice(node[3], 0, Span(0, tokens))
    total = graph.apply("add", embedded(node[0], node[2]), places)
    if segments := node.optional(1):
        total = graph.apply("add", total, embedded(segments, node[4]))
    epsilon = node.attrs.get("epsilon", 1e-12)
    result = standard(graph, "LayerNormalization", total, node[5], node[6], epsilon=epsilon)
    counts = graph.broadcast(Value.constant(0, "int32"), (batch,))
    if mask := node.optional(7):
        is_token = graph.cast(graph.apply("equal", mask, 1), "int32")
        counts = graph.reshape(graph.reduce(is_token, [1], "sum"), (batch,))
    return [result, counts, total]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    "QuickGelu": lambda g, n: standard(g, "Swish", n[0], alpha=n.attrs.get("alpha", 1.702)),
    "FusedConv": _fused_conv,
    "FusedGemm": lambda g, n: _activated(g, n, standard(g, "Gemm", *n.inputs, **n.attrs)),
    "FusedMatMul": _fused_matmul,
    "Attention": attention,
    "MultiHeadAttention": multi_head_attention,
    "GroupQueryAttention": group_query_attention,
    "RotaryEmbedding": rotary_embedding,
    "EmbedLayerNormalization": _embed_layer_norm,
}
