"""Rewrites around convolutions and pooling."""

from dataclasses import replace

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, merge_sources
from tvmdeploy.sizes import at_most, fixed, is_open


def absorb_padding(editor: Editor, node: Node) -> None:
    """Zeros padded just before a convolution become its own padding."""
    if not isinstance(node.op, ops.Conv):
        return
    pad = node.inputs[0].producer
    if not pad or not isinstance(pad.op, ops.Pad) or pad.op.widths[:2] != ((0, 0), (0, 0)):
        return
    if pad.op.fill != (node.op.zero if isinstance(node.op, ops.IntegerConv) else 0):
        return
    if is_open([before for before, _ in pad.op.widths]):
        return
    window = tuple(
        replace(axis, inputs=length, pad_before=axis.pad_before + fixed(before))
        for axis, length, (before, _) in zip(
            node.op.window, pad.inputs[0].shape[2:], pad.op.widths[2:], strict=True
        )
    )
    # Kernels are not asked to make results from an empty image.
    if not all(at_most(1, axis.inputs) or at_most(axis.outputs, axis.inputs) for axis in window):
        return
    editor.set_inputs(node, [pad.inputs[0], node.inputs[1]])
    node.op = replace(node.op, window=window)
    node.sources = merge_sources(pad.sources, node.sources)
