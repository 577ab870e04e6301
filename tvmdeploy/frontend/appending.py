"""Lists that a run-time loop only appends to, and that are then concatenated.

PyTorch exports `items.append(x)` in a loop so. The loop collects the concatenation directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from tvmdeploy.frontend.onnx_node import normalize_axis
from tvmdeploy.frontend.onnx_order import names_read
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


@dataclass(frozen=True)
class Appending:
    """The settings of the ConcatFromSequence that reads the list."""

    axis: int
    is_stacked: bool

    @staticmethod
    def of(body: onnx.GraphProto, state: int, readers: Sequence[onnx.NodeProto]) -> "Appending":
        """For the loop's state of this number, whose last value has these `readers`."""
        is_joined = [each.op_type for each in readers] == ["ConcatFromSequence"]
        if not (is_joined and _only_grows(body, body.input[2 + state].name, 1 + state)):
            raise ValueError(
                "it carries a sequence that is not just appended to and then concatenated, so it "
                "needs a short, constant trip count"
            )
        settings = {each.name: each.i for each in readers[0].attribute}
        return Appending(settings.get("axis", 0), bool(settings.get("new_axis")))

    def piece(self, graph: GraphBuilder, items: Sequence[Value]) -> Value:
        """The items joined, with the axis along which they are joined first."""
        parts = []
        for item in items:
            axis = normalize_axis(self.axis, item.rank + self.is_stacked)
            order = [axis, *(each for each in range(item.rank) if each != axis)]
            is_new = self.is_stacked
            parts.append(
                graph.reshape(item, (1, *item.shape)) if is_new else graph.transpose(item, order)
            )
        return graph.concat(parts, 0)

    def joined(self, graph: GraphBuilder, first: Sequence[Value], pieces: Value) -> Value:
        """What ConcatFromSequence gives for the items from before the loop, then the loop's."""
        if first:
            before = self.piece(graph, first)
            # A loop that never ran does not know the other axes of its pieces.
            pieces = graph.reshape(pieces, (pieces.shape[0], *before.shape[1:]))
            pieces = graph.concat([before, pieces], 0)
        order = list(range(1, pieces.rank))
        order.insert(normalize_axis(self.axis, pieces.rank), 0)
        return graph.transpose(pieces, order)


def _only_grows(body: onnx.GraphProto, name: str, output: int) -> bool:
    results, has_grown = [info.name for info in body.output], False
    while readers := [node for node in body.node if name in names_read(node)]:
        node, *others = readers
        appends = node.op_type == "SequenceInsert" and not any(node.input[2:])
        if others or name in results or not (appends or node.op_type == "Identity"):
            return False
        name, has_grown = node.output[0], has_grown or appends
    return has_grown and results[output] == name and results.count(name) == 1
