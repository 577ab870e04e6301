"""Finds attention, however it is spelled, and makes each one `ops.Attend`.

So nothing repeats, scales or widens a cache. Models without state are left to
`fusion/attention.py`, which serves every back end.
"""

from typing import NamedTuple

from tvmdeploy.compiler.passes.attention_heads import shared_heads
from tvmdeploy.compiler.passes.attention_scores import adjusted, scores_of, ungrouped
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.matching import made_by, positive_factor, repeated_number
from tvmdeploy.compiler.passes.rotary import rotate_in_one_step
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, op_of
from tvmdeploy.sizes import lower, product


class _Softmax(NamedTuple):
    node: Node
    zeroes_nan: bool


def attend_in_place(graph: Graph) -> None:
    Editor(graph).walk(rotate_in_one_step, _attend)


def _attend(editor: Editor, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Matmul) or node.output.dtype != "float32":
        return None
    softmax = _softmax_of(node.inputs[0])
    scores = scores_of(softmax.node.inputs[0]) if softmax else None
    if not softmax or not scores:
        return None
    queries, right = scores.product.inputs
    *batch, rows, width = node.output.shape
    heads, depth = product(batch), queries.shape[-1]
    keys = shared_heads(right, scores.product.output.shape[:-2], is_transposed=True)
    values = shared_heads(node.inputs[1], tuple(batch), is_transposed=False)
    if not keys or not values or keys.shape[:2] != values.shape[:2] or values.factor != 1:
        return None
    length = keys.shape[1]
    if queries.dtype != "float32" or queries.size != heads * rows * depth or lower(length) < 1:
        return None
    editor.absorb(scores.product, *(each.node for each in scores.changes), softmax.node)
    scale, cap, bias = adjusted(editor, scores)
    queries, factor = (queries.producer and positive_factor(queries.producer)) or (queries, 1.0)
    inputs = [editor.reshape(queries, (heads, rows, depth)), keys.view(editor), values.view(editor)]
    if bias:
        bias = editor.broadcast(bias, (*bias.shape[:2], length))
        inputs += [bias, *_visible_keys(editor, bias)]
    op = ops.Attend(scale * factor * keys.factor, cap, softmax.zeroes_nan)
    return editor.reshape(editor.add(op, inputs, (heads, rows, width)), node.output.shape)


def _softmax_of(weights: Value) -> _Softmax | None:
    """PyTorch guards its softmax with `where(isnan(p), 0, p)`, for rows that see no key."""
    weights, is_guarded = ungrouped(weights), False
    if guard := made_by(weights, "select"):
        is_nan, zero, weights = guard.inputs
        negation = made_by(is_nan, "not")
        test = negation and made_by(negation.inputs[0], "equal")
        if not test or test.inputs != [weights, weights] or repeated_number(zero) != 0:
            return None
        weights, is_guarded = ungrouped(weights), True
    node = weights.producer
    is_softmax = op_of(node, ops.Softmax) == ops.Softmax((weights.rank - 1,))
    return _Softmax(node, is_guarded) if node and is_softmax else None


def _visible_keys(editor: Editor, bias: Value) -> list[Value]:
    """For each row: its first visible key, the end of its last, and the keys whose bias is 0.

    Each run works these out from the mask itself, once for all the layers that share it.
    """
    length = bias.shape[2]
    is_hidden = editor.apply("less_equal", bias, ops.Attend.HIDDEN)
    keys = editor.positions(length, "int32")
    first = editor.reduce(editor.apply("select", is_hidden, length, keys), [2], "min")
    ends = editor.apply("select", is_hidden, 0, editor.apply("add", keys, 1))
    stop = editor.reduce(ends, [2], "max")
    zeros = editor.reduce(editor.cast(editor.apply("equal", bias, 0), "int32"), [2], "sum")
    # A row that hides all of its keys has these two crossed, and has to weigh them all.
    first, stop = editor.apply("min", first, stop), editor.apply("max", first, stop)
    found: list[tuple[Value, ops.ReduceFunction]] = [(first, "min"), (stop, "max"), (zeros, "min")]
    return [
        editor.reshape(x if x.shape[0] == 1 else editor.reduce(x, [0], over_heads), x.shape[1:2])
        for x, over_heads in found
    ]
