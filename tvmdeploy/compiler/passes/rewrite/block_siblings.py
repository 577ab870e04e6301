"""Makes one product of the query, key and value projections, if they have block weights."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.graph import ops
from tvmdeploy.graph.block_weights import PANEL, BlockWeights
from tvmdeploy.graph.ir import Graph, Node, Value, function_of, is_op
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import product, round_up, typical

_MAX_READERS = 8


class _Projection(NamedTuple):
    nodes: tuple[Node, ...]  # the product, and any sum with a bias
    weights: BlockWeights
    bias: np.ndarray | None

    @property
    def form(self) -> Hashable:
        types = tuple(value.dtype for value in self.nodes[0].inputs)
        return self.nodes[0].op, self.weights.block, types


def fuse_block_siblings(graph: Graph) -> None:
    fused: dict[Node, tuple[Value, range]] = {}
    originals = set(graph.nodes)

    def rule(editor: Editor, node: Node) -> Value | None:
        if node not in fused and (own := _projection(editor, node)):
            readers = [each for each in editor.readers(node.inputs[0]) if each in originals]
            found = filter(None, (_projection(editor, each) for each in readers[:_MAX_READERS]))
            alike = [
                each for each in found if each.form == own.form and each.nodes[-1] not in fused
            ]
            fused.update(_fused(editor, node.inputs[0], alike))
        if node not in fused:
            return None
        wide, picks = fused[node]
        return editor.slice(wide, wide.rank - 1, picks)

    Editor(graph).walk(rule)


def _projection(editor: Editor, node: Node | None) -> _Projection | None:
    """The product at `node`, if only views read it. Other readers may become its epilogue."""
    if not is_op(node, ops.BlockMatmul):
        return None
    bias, after = None, editor.sole_reader(node.output)
    if after and function_of(after) == "add" and after.output.shape == node.output.shape:
        bias = next((value.data for value in after.inputs if value.data is not None), None)
        if bias is None or bias.shape != node.output.shape[-1:]:
            return None
    nodes = (node, after) if after and bias is not None else (node,)
    readers = editor.readers(nodes[-1].output)
    if not readers or not all(is_op(reader, ops.View) for reader in readers):
        return None
    return _Projection(nodes, BlockWeights.of(node), bias)


def _fused(
    editor: Editor, x: Value, parts: Sequence[_Projection]
) -> dict[Node, tuple[Value, range]]:
    """For the last node of each part, the wide result and its columns in that."""
    starts = np.cumsum([0, *(round_up(part.weights.columns, PANEL) for part in parts)]).tolist()
    if len(parts) < 2 or typical(product(x.shape[:-1])) * starts[-1] > MAX_ELEMENTS:
        return {}
    picks = [range(at, at + part.weights.columns) for at, part in zip(starts, parts, strict=False)]
    editor.absorb(*(node for part in parts for node in part.nodes))
    weights = BlockWeights.joined([part.weights for part in parts])
    wide = editor.add(
        parts[0].nodes[0].op, [x, *weights.constants], (*x.shape[:-1], weights.columns)
    )
    if any(part.bias is not None for part in parts):
        bias = np.zeros(weights.columns, np.float32)
        for part, own in zip(parts, picks, strict=True):
            bias[own] = 0 if part.bias is None else part.bias
        wide = editor.apply("add", wide, Value.constant(bias))
    return {part.nodes[-1]: (wide, own) for part, own in zip(parts, picks, strict=True)}
