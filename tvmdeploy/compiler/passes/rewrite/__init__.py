"""Rewrites of the graph that remove work before any kernel is chosen."""

from tvmdeploy.compiler.analysis.counts import exact_counts
from tvmdeploy.compiler.passes.rewrite import linear, norms, scales, windows
from tvmdeploy.compiler.passes.rewrite.activations import recognise_activation, recognise_gelu
from tvmdeploy.compiler.passes.rewrite.block_siblings import fuse_block_siblings
from tvmdeploy.compiler.passes.rewrite.concatenations import extend_concatenations
from tvmdeploy.compiler.passes.rewrite.division import avoid_division
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.narrowing import compute_only_what_is_read
from tvmdeploy.compiler.passes.rewrite.repeats import (
    broadcast_repeats,
    convolve_before_repeating,
    convolve_repeats_once,
)
from tvmdeploy.compiler.passes.rewrite.siblings import fuse_siblings
from tvmdeploy.compiler.passes.rewrite.skips import convolve_skips_early
from tvmdeploy.compiler.passes.rewrite.spellings import unify_spellings
from tvmdeploy.compiler.passes.rewrite.unfolded import tidy_open_sizes
from tvmdeploy.compiler.passes.rewrite.unshuffling import fold_shuffles
from tvmdeploy.compiler.passes.rewrite.upsampling import convolve_before_upsampling
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, function_of


def simplify(graph: Graph, *, for_gpu: bool = False) -> None:
    """Rewrite a model's graph, and the bodies of its branches and loops."""
    unify_spellings(graph)
    for each in graph.family():
        _simplify(each, for_gpu)


def _simplify(graph: Graph, for_gpu: bool) -> None:
    graph.remove_dead_nodes()
    tidy_open_sizes(graph)
    extend_concatenations(graph)
    editor = Editor(graph, exact_counts(graph))
    if _is_quantized(graph):
        editor.walk(norms.recognise_layer_norm, recognise_gelu, windows.absorb_padding)
        editor.walk(scales.fold_backwards)
        editor.walk(avoid_division)
        return
    editor.walk(norms.skip_idle_reshape, norms.recognise_norm, recognise_activation)
    editor.walk(norms.keep_groups_apart, windows.absorb_padding, linear.apply_to_each_part)
    editor.walk(convolve_before_upsampling, convolve_before_repeating)
    editor.walk(scales.fold_backwards, scales.fold_through_views, scales.collapse)
    editor.walk(linear.average_first, linear.average_last, linear.merge_layers)
    editor.walk(scales.fold_forwards, scales.collapse, avoid_division)
    compute_only_what_is_read(graph)
    fold_shuffles(graph, for_gpu=for_gpu)
    fuse_siblings(graph)
    fuse_block_siblings(graph)
    Editor(graph).walk(linear.flatten_channels_last, convolve_repeats_once, broadcast_repeats)
    if not for_gpu:
        convolve_skips_early(graph)


def _is_quantized(graph: Graph) -> bool:
    """Whether the graph quantizes floats or multiplies bytes, so rewrites must keep rounding."""
    bit_casts = (node for node in graph.nodes if function_of(node) == "bit_cast")
    quantizes = any(node.output.dtype == "int32" != node.inputs[0].dtype for node in bit_casts)
    quantizes |= any(function_of(node) in ("saturate", "table") for node in graph.nodes)
    on_bytes = ops.IntegerProduct | ops.ByteSum | ops.BytePool
    return quantizes or any(isinstance(node.op, on_bytes) for node in graph.nodes)
