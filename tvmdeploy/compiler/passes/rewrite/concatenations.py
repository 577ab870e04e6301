"""Lets a concatenation extend an earlier one, so that both can share their memory."""

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value


def extend_concatenations(graph: Graph) -> None:
    """Rewrite concat(a, b, c) as concat(concat(a, b), c) if that exists, as in a DenseNet."""
    # The parts and result of the latest concat, by its axis, direction and outermost part.
    latest: dict[tuple[int, int, Value], tuple[list[Value], Value]] = {}

    def extend(editor: Editor, node: Node) -> None:
        parts = node.inputs
        if not isinstance(node.op, ops.Concat):
            return
        for direction in (1, -1):
            own = parts[::direction]
            key = node.op.axis, direction, own[0]
            earlier, result = latest.get(key, (own, node.output))
            if len(earlier) < len(own) and own[: len(earlier)] == earlier:
                editor.set_inputs(node, [result, *own[len(earlier) :]][::direction])
            latest[key] = own, node.output

    Editor(graph).walk(extend)
