"""Rewrites of the graph that remove work before any kernel is chosen."""

from tvmdeploy.compiler.rewrite.activations import recognise_activation
from tvmdeploy.compiler.rewrite.division import avoid_division
from tvmdeploy.compiler.rewrite.editor import Editor, Rule
from tvmdeploy.compiler.rewrite.narrowing import compute_only_what_is_read
from tvmdeploy.compiler.rewrite.norms import recognise_layer_norm
from tvmdeploy.compiler.rewrite.scales import fold_backwards
from tvmdeploy.compiler.rewrite.windows import absorb_padding
from tvmdeploy.graph.ir import Graph


def simplify(graph: Graph) -> None:
    graph.remove_dead_nodes()
    if _is_quantized(graph):
        _apply(graph, recognise_layer_norm, absorb_padding, fold_backwards, avoid_division)
        return
    _apply(graph, recognise_layer_norm, recognise_activation, absorb_padding)
    _apply(graph, fold_backwards, avoid_division)
    compute_only_what_is_read(graph)


def _apply(graph: Graph, *rules: Rule) -> None:
    for rule in rules:
        Editor(graph).walk(rule)


def _is_quantized(graph: Graph) -> bool:
    """Whether it rounds floats to integers or multiplies bytes, so that every last bit counts."""
    return any(
        node.output.dtype == "int32" != node.inputs[0].dtype
        for node in graph.nodes
        if node.op in ("conv", "matmul") or node.attrs.get("function") == "bit_cast"
    )
