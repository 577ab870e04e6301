"""If: one side alone, both with a selection, or a branch that a run decides."""

from collections.abc import Sequence

from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.subgraphs import Subgraphs, as_size, require_single
from tvmdeploy.graph import nesting, ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import DTYPES, Value
from tvmdeploy.graph.recorder import Region
from tvmdeploy.sizes import typical

# Computing both sides of so few element-wise nodes is faster than branching, since they fuse.
_MAX_SELECTED_NODES = 8


def convert_if(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    condition, bodies = node[0], [node.attribute("then_branch"), node.attribute("else_branch")]
    require_single(condition, "its condition")
    if condition.data is not None:
        return subgraphs.run(bodies[not condition.scalar], [])
    sides = []
    for body in bodies:
        with graph.region() as region:
            results = (
                subgraphs.attempt(body)
                if condition.as_sizes is not None
                else subgraphs.run(body, [])
            )
        if results is not None:
            sides.append((region, results))
    if len(sides) == 2 and _have_same_types(*(results for _, results in sides)):
        if _are_cheap(sides):
            return _selected(graph, condition, sides)
        return nesting.branch(graph, as_size(graph, condition, "its condition"), sides)
    if condition.as_sizes is None:
        raise ValueError("its branches give results of different types or ranks")
    # Exporters squeeze an axis if it is 1. A package has one rank for each tensor, so it takes
    # the sizes that lead to the branch which the typical ones do.
    truth = as_size(graph, condition, "its condition")
    is_true = typical(1 + truth) == 2
    message = "these sizes choose a branch that the package lacks; fix them with --dim"
    graph.require(truth, "==", int(is_true), message)
    return subgraphs.run(bodies[not is_true], [])


def _have_same_types(first: Sequence[Value], second: Sequence[Value]) -> bool:
    return len(first) == len(second) and all(
        a is b or (a.dtype in DTYPES and (a.dtype, a.rank) == (b.dtype, b.rank))
        for a, b in zip(first, second, strict=True)
    )


def _are_cheap(sides: Sequence[tuple[Region, list[Value]]]) -> bool:
    nodes = [node for region, _ in sides for node in region.nodes]
    return (
        len(nodes) <= _MAX_SELECTED_NODES
        and all(isinstance(node.op, ops.Map | ops.View) for node in nodes)
        and not any(region.checks for region, _ in sides)
        and all(map(_are_alike, *(results for _, results in sides)))
    )


def _selected(
    graph: GraphBuilder, condition: Value, sides: Sequence[tuple[Region, list[Value]]]
) -> list[Value]:
    for region, _ in sides:
        graph.adopt(region)
    choice = graph.reshape(condition, ())
    pairs = zip(*(results for _, results in sides), strict=True)
    return [a if a is b else graph.apply("select", choice, a, b) for a, b in pairs]


def _are_alike(a: Value, b: Value) -> bool:
    return a is b or (a.dtype in DTYPES and (a.shape, a.dtype) == (b.shape, b.dtype))
