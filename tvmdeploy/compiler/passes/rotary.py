"""Makes a rotary embedding element-wise, so that it is one step together with the cache's store."""

from itertools import permutations

from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.matching import made_by, with_number
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of, op_of
from tvmdeploy.sizes import Span


def rotate_in_one_step(editor: Editor, node: Node) -> Value | None:
    """x * cos + concat(-x2, x1) * sin reads the halves of x swapped, and negates half of sin."""
    if function_of(node) != "add":
        return None
    products = [product for each in node.inputs if (product := made_by(each, "multiply"))]
    for straight, turned in permutations(products, 2):
        for rotated, sin in permutations(turned.inputs):
            x = _unrotated(rotated)
            if x is None or x not in straight.inputs or x.shape != node.output.shape:
                continue
            cos = straight.inputs[straight.inputs[0] is x]
            if not cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]:
                continue
            editor.absorb(straight, turned, *filter(None, [rotated.producer]))
            x, cos, sin = (editor.reshape(v, (*v.shape[:-1], 2, -1)) for v in (x, cos, sin))
            signed = editor.apply("multiply", sin, Value.constant([[-1], [1]], sin.dtype))
            swapped = editor.slice(x, x.rank - 2, range(1, -1, -1))
            terms = editor.apply("multiply", x, cos), editor.apply("multiply", swapped, signed)
            return editor.reshape(editor.apply("add", *terms), node.output.shape)
    return None


def _unrotated(rotated: Value) -> Value | None:
    """x, if this is concat(-x2, x1) of the halves of its last axis."""
    node, axis = rotated.producer, rotated.rank - 1
    if node is None or node.op != ops.Concat(axis) or len(node.inputs) != 2:
        return None
    negated, half = with_number(node.inputs[0].producer, "multiply"), node.inputs[1].shape[axis]
    if not negated or negated[1] != -1:
        return None
    sources = []
    for part, start in ((node.inputs[1], 0), (negated[0], half)):
        if part.producer and op_of(part.producer, ops.Slice) == ops.Slice(axis, Span(start, half)):
            sources.append(part.producer.inputs[0])
    is_whole = len(sources) == 2 and sources[0] is sources[1] and sources[0].shape == rotated.shape
    return sources[0] if is_whole else None
