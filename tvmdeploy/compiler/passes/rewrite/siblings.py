"""Fuses the query, key and value projections into one product, to save barriers and launches."""

import numpy as np

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.compiler.views import Block, View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, is_op
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Span, product, typical

_MAX_READERS = 8
_MAX_VIEWS = 4


def fuse_siblings(graph: Graph) -> None:
    fused: dict[Node, tuple[Value, range]] = {}

    def rule(editor: Editor, node: Node) -> Value | None:
        if isinstance(node.op, ops.Matmul) and editor.reader_count(node.inputs[0]) <= _MAX_READERS:
            _fuse(editor, node.inputs[0], fused)
        if node not in fused:
            return None
        wide, picks = fused[node]
        return editor.slice(wide, wide.rank - 1, picks)

    Editor(graph).walk(rule)


def _fuse(editor: Editor, x: Value, fused: dict[Node, tuple[Value, range]]) -> None:
    found = (_projection(editor, reader) for reader in editor.readers(x))
    layers = [layer for layer in found if layer and layer.nodes[-1] not in fused]
    columns = sum(len(layer.weight) for layer in layers)
    if len(layers) < 2 or typical(product(x.shape[:-1])) * columns > MAX_ELEMENTS:
        return
    editor.absorb(*(node for layer in layers for node in layer.nodes))
    weight = np.concatenate([layer.weight for layer in layers])
    wide = layers[0].build(editor, x, weight, np.concatenate([layer.bias for layer in layers]))
    start = 0
    for layer in layers:
        fused[layer.nodes[-1]] = wide, range(start, start := start + len(layer.weight))


def _projection(editor: Editor, node: Node | None) -> Layer | None:
    """The layer at `node`, if only a matrix product reads it, which can take a strided slice."""
    if not is_op(node, ops.Matmul) or not (after := editor.sole_reader(node.output)):
        return None
    last = after if isinstance(after.op, ops.Map) else node
    layer, reader = Layer.ending_in(editor, last.output), editor.sole_reader(last.output)
    # As a slice of a wider product, the result must still pass its reshapes without a copy.
    *rows, columns = last.output.shape
    wider = View.of(Block(last.output.dtype, (*rows, columns + 1)))
    view: View | None = wider.slice(len(rows), Span(0, columns))
    for _ in range(_MAX_VIEWS):
        if view is None or not is_op(reader, ops.Reshape | ops.Transpose):
            break
        if isinstance(reader.op, ops.Transpose):
            view = view.transpose(reader.op.order)
        else:
            view = view.reshape(reader.output.shape)
        reader = editor.sole_reader(reader.output)
    return layer if view and is_op(reader, ops.Matmul | ops.Attend) else None
