"""Folds constant scales and shifts into the weights and the bias of the product before them."""

import numpy as np

from tvmdeploy.compiler.rewrite.editor import Editor
from tvmdeploy.compiler.rewrite.matching import (
    PRODUCTS,
    aligned,
    channel_axis,
    is_finite,
    kind_of,
    with_constant,
)
from tvmdeploy.graph.ir import Node, Value, merge_sources


def fold_backwards(editor: Editor, node: Node) -> Value | None:
    """Merge a constant scale or shift, such as batch norm, into the weights and bias before it."""
    pair = with_constant(node, "add", "multiply")
    if not pair or not is_finite(pair[1]):
        return None
    value, number = pair
    product = bias_node = editor.sole_producer(value)
    if biased := with_constant(bias_node, "add"):
        product = editor.sole_producer(biased[0])
    if not product or product.op not in PRODUCTS:
        return None
    if kind_of(node) == "multiply":
        if not _scale_weights(editor, product, number):
            return None
    elif not biased or node.sources[0] not in product.sources:
        # Only a batch norm's own shift: two other additions may be there to round.
        return None
    if bias_node and biased:
        combine = np.add if kind_of(node) == "add" else np.multiply
        editor.set_inputs(bias_node, [biased[0], Value.constant(combine(biased[1], number))])
    # These no longer equal the model's tensors of their names.
    product.output.name = value.name = ""
    product.sources = merge_sources(product.sources, node.sources)
    return value


def _scale_weights(editor: Editor, product: Node, scale: np.ndarray) -> bool:
    weight = product.inputs[1].data
    if weight is None:
        return False
    if aligned(scale, product.output.rank).shape[channel_axis(product)] != scale.size:
        return False
    factors = scale.reshape(-1, *[1] * (weight.ndim - 1 if product.op == "conv" else 0))
    with np.errstate(all="ignore"):
        scaled = weight * factors
    if not is_finite(scaled):
        return False
    editor.set_inputs(product, [product.inputs[0], Value.constant(scaled)])
    return True
