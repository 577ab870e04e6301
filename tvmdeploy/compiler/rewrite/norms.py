"""Recognises normalisations that are spelled out in means and element-wise steps."""

from tvmdeploy.compiler.rewrite.editor import Editor
from tvmdeploy.compiler.rewrite.matching import kind_of, made_by, with_number
from tvmdeploy.graph.ir import Node, Value


def recognise_layer_norm(editor: Editor, node: Node) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), as older exporters spell it."""
    if kind_of(node) != "divide":
        return None
    centre, root = made_by(node.inputs[0], "subtract"), made_by(node.inputs[1], "sqrt")
    if not centre or not root:
        return None
    mean, shift = _mean_of(centre.inputs[1]), made_by(root.inputs[0], "add")
    shifted = with_number(shift, "add")
    if not mean or not shift or not shifted:
        return None
    variance = _mean_of(shifted[0])
    square = variance and made_by(variance.inputs[0], "multiply")
    if not variance or not square or square.inputs[0] is not square.inputs[1]:
        return None
    deviation, x = made_by(square.inputs[0], "subtract"), centre.inputs[0]
    if (
        deviation
        and deviation.inputs == centre.inputs
        and mean.inputs[0] is x
        and mean.attrs == variance.attrs
    ):
        editor.absorb(mean, centre, square, variance, shift, root)
        return editor.normalize(x, mean.attrs["axes"], shifted[1])
    return None


def _mean_of(value: Value) -> Node | None:
    node = made_by(value, "reduce")
    return node if node and node.attrs["function"] == "mean" else None
