"""Transposes a tensor before it is enlarged into a model output, rather than afterwards."""

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node
from tvmdeploy.sizes import typical


def lookups_into_outputs(graph: Graph) -> set[Node]:
    """The look-ups that enlarge a tensor row by row, with only element-wise steps to an output."""
    wanted = set(graph.outputs.values())
    found = set()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, ops.Map | ops.Take) or node.output not in wanted:
            continue
        data, result = node.inputs[0], node.output
        if isinstance(node.op, ops.Map):
            wanted.update(value for value in node.inputs if value.shape == result.shape)
        elif data.data is None and typical(result.size) >= 2 * typical(data.size):
            keeps_rows = all(index.shape[-1:] == (1,) for index in node.inputs[1:])
            if keeps_rows and result.rank - 1 not in node.op.axes:
                found.add(node)
    return found
