"""Expands block weights to float32, for a back end that has no kernels for them."""

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.graph import ops
from tvmdeploy.graph.block_weights import BlockWeights
from tvmdeploy.graph.ir import Graph, Node, Value


def expand_block_weights(graph: Graph) -> None:
    Editor(graph).walk(_expand)


def _expand(editor: Editor, node: Node) -> Value | None:
    if not isinstance(node.op, ops.BlockMatmul):
        return None
    x, weight = node.inputs[0], Value.constant(BlockWeights.of(node).dequantized().T)
    rows = editor.reshape(x, (1, x.size)) if x.rank == 1 else x
    return editor.reshape(editor.matmul(rows, weight), node.output.shape)
