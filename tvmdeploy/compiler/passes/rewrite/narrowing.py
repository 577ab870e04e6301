"""Computes only the part of each tensor that is read.

A classifier that reads one token needs one row of its last layer, and a 1x1 convolution with a
stride needs a quarter of the pixels. `analysis/demand.py` finds the box of each value that its
readers need, and this rewrite shrinks the nodes to those boxes.
"""

from tvmdeploy.compiler.analysis import boxes
from tvmdeploy.compiler.analysis.boxes import Box, whole
from tvmdeploy.compiler.analysis.demand import narrowed_nodes
from tvmdeploy.compiler.passes.rewrite.editor import adopt
from tvmdeploy.compiler.passes.rewrite.matching import NON_REPEATING_VIEWS
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Value

# Narrow a node only to this share of its size or less, since that may add a copy or block fusion.
_MAX_KEPT_SHARE = 0.5


def compute_only_what_is_read(graph: Graph) -> None:
    plans, readers = narrowed_nodes(graph, _MAX_KEPT_SHARE), graph.readers()
    builder = GraphBuilder()
    held: dict[Value, Box] = {}
    fusable: set[Value] = set()  # whole results whose one reader can become an epilogue
    for node, plan in reversed(plans.items()):
        result = node.output
        is_smaller = plan.box != whole(result.shape)
        is_free = isinstance(node.op, NON_REPEATING_VIEWS) or (
            isinstance(node.op, ops.Map) and not fusable.isdisjoint(node.inputs)
        )
        if any(value in held for value in node.inputs) or (is_smaller and not is_free):
            builder.sources = node.sources
            node.inputs = [
                boxes.cut(builder, value, held.get(value, whole(value.shape)), box)
                for value, box in plan.reads
            ]
            node.op = plan.op or node.op
            if is_smaller:
                held[result] = plan.box
                result.shape, result.name = boxes.shape_of(plan.box), ""
        elif len(readers[result]) == 1 and (
            not isinstance(node.op, NON_REPEATING_VIEWS) or node.inputs[0] in fusable
        ):
            fusable.add(result)
        builder.nodes.append(node)
    adopt(graph, builder)
