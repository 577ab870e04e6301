"""Convolves a long skip connection on its own, so that the largest concatenations never exist.

A concat's result takes all its memory from the moment its first part is written. In a U-Net, that
is twice what the skip holds, at every level at once.
"""

from collections import defaultdict

import numpy as np

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.layers import Layer
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import fixed, typical

# The extra convolution costs a pass over the result, so split only concats that set peak memory.
_MIN_SIZE = 1 << 21
_MIN_CHANNELS = 32
_MIN_SKIPPED_NODES = 8


def convolve_skips_early(graph: Graph) -> None:
    largest = max((typical(v.size) for node in graph.nodes for v in node.outputs), default=0)
    if largest < _MIN_SIZE:
        return
    following: dict[Node | None, list[Node]] = defaultdict(list)

    def split(editor: Editor, node: Node) -> Value | None:
        layer, position = Layer.of(node, ops.Conv), editor.position
        concat = editor.sole_producer(layer.x) if layer else None
        if not layer or not concat or not _is_large_pair(concat, largest):
            return None
        weights = np.split(layer.weight, [fixed(concat.inputs[0].shape[1])], 1)
        (skip, early_weight), (other, late_weight) = sorted(
            zip(concat.inputs, weights, strict=True), key=lambda pair: position(pair[0].producer)
        )
        if not typical(node.output.size) <= typical(skip.size) <= 2 * typical(other.size):
            return None
        last = max(set(editor.readers(skip)) - {concat}, key=position, default=None)
        # The early convolution goes after `last`, which must not be a concat: it may be removed.
        if not last or isinstance(last.op, ops.Concat):
            return None
        if position(last) + _MIN_SKIPPED_NODES > position(concat):
            return None
        early = layer.build(editor, skip, early_weight, layer.bias)
        following[last].append(editor.nodes[-1])
        return editor.apply("add", layer.build(editor, other, late_weight, layer.bias), early)

    Editor(graph).walk(split)
    moved = {node for nodes in following.values() for node in nodes}
    graph.nodes = [
        each for node in graph.nodes if node not in moved for each in (node, *following[node])
    ]
    graph.sort()


def _is_large_pair(concat: Node, largest: int) -> bool:
    if not isinstance(concat.op, ops.Concat) or concat.op.axis != 1 or len(concat.inputs) != 2:
        return False
    is_large = typical(concat.output.size) >= max(_MIN_SIZE, largest // 2)
    widths = (part.shape[1] if part.producer else 0 for part in concat.inputs)
    return is_large and all(isinstance(n, int) and n >= _MIN_CHANNELS for n in widths)
