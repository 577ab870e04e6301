"""Rewrites of the graph that remove work before any kernel is chosen."""

import math
from dataclasses import replace

import numpy as np

from tvmdeploy.graph.ir import Graph, Node, Value, merge_sources

# A last-bit change in the argument of these cannot flip a later rounding or comparison.
_SMOOTH_FUNCTIONS = ("erf", "tanh", "sigmoid", "exp")


def simplify(graph: Graph) -> None:
    for rule in (_recognise_layer_norm, _absorb_padding, _fold_scale_and_shift, _avoid_division):
        graph.remove_dead_nodes()
        readers = graph.readers()
        for node in graph.nodes:
            rule(node, readers)
    graph.remove_dead_nodes()


Readers = dict[Value, list[Node | None]]


def _made_by(value: Value, kind: str) -> Node | None:
    """The producer of `value`, if it is the operation or the element-wise function `kind`."""
    node = value.producer
    if node is None:
        return None
    return node if (node.attrs["function"] if node.op == "map" else node.op) == kind else None


def _with_constant(node: Node | None) -> tuple[Value, np.ndarray] | None:
    """The variable and the constant of a binary function; only add and multiply may swap them."""
    if node is None or node.op != "map" or len(node.inputs) != 2:
        return None
    first, second = node.inputs
    if first.data is not None and node.attrs["function"] in ("add", "multiply"):
        first, second = second, first
    if second.data is None or first.data is not None or first.shape != node.output.shape:
        return None
    return first, second.data


def _mean_of(value: Value) -> Node | None:
    node = _made_by(value, "reduce")
    return node if node and node.attrs["function"] == "mean" else None


def _recognise_layer_norm(node: Node, readers: Readers) -> None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), as older exporters spell it."""
    if node is not _made_by(node.output, "divide"):
        return
    centre, root = _made_by(node.inputs[0], "subtract"), _made_by(node.inputs[1], "sqrt")
    if not centre or not root:
        return
    mean, shift = _mean_of(centre.inputs[1]), _made_by(root.inputs[0], "add")
    shifted = _with_constant(shift)
    if not mean or not shift or not shifted or shifted[1].size != 1:
        return
    variance = _mean_of(shifted[0])
    square = variance and _made_by(variance.inputs[0], "multiply")
    if not variance or not square or square.inputs[0] is not square.inputs[1]:
        return
    deviation, x = _made_by(square.inputs[0], "subtract"), centre.inputs[0]
    if (
        deviation
        and deviation.inputs == centre.inputs
        and mean.inputs[0] is x
        and mean.attrs == variance.attrs
    ):
        parts = (mean, centre, square, variance, shift, root, node)
        node.op, node.inputs = "normalize", [x]
        node.attrs = {"axes": mean.attrs["axes"], "epsilon": shifted[1].item()}
        node.sources = merge_sources(*(part.sources for part in parts))


def _absorb_padding(node: Node, readers: Readers) -> None:
    """Zeros padded just before a convolution become its own padding."""
    pad = _made_by(node.inputs[0], "pad") if node.op == "conv" else None
    if not pad or pad.attrs["fill"] != node.attrs.get("zero", 0):
        return
    if pad.attrs["widths"][:2] != ((0, 0), (0, 0)):
        return
    node.inputs[0] = pad.inputs[0]
    node.attrs["window"] = tuple(
        replace(axis, inputs=axis.inputs - before - after, pad_before=axis.pad_before + before)
        for axis, (before, after) in zip(node.attrs["window"], pad.attrs["widths"][2:], strict=True)
    )
    node.sources = merge_sources(pad.sources, node.sources)


def _fold_scale_and_shift(node: Node, readers: Readers) -> None:
    """Merge a constant scale or shift, such as batch norm, into the weights and bias before it."""
    pair = _with_constant(node)
    if not pair or node.attrs["function"] not in ("add", "multiply") or not _is_finite(pair[1]):
        return
    value, number = pair

    def sole_producer(value: Value) -> Node | None:
        # Folded nodes stay behind as reshapes to the same shape.
        while len(readers[value]) == 1 and value.producer is not None:
            if value.producer.op != "reshape" or value.producer.inputs[0].shape != value.shape:
                return value.producer
            value = value.producer.inputs[0]
        return None

    product = sole_producer(value)
    bias_node = product if product and product is _made_by(product.output, "add") else None
    biased = _with_constant(bias_node)
    if biased:
        product = sole_producer(biased[0])
    if not product or product.op not in ("conv", "matmul"):
        return
    if node.attrs["function"] == "multiply":
        if not _scale_weights(product, number):
            return
    elif not biased or node.sources[0] not in product.sources:
        # Only a batch norm's own shift: two other additions may be there to round.
        return
    if bias_node and biased:
        combine = np.add if node.attrs["function"] == "add" else np.multiply
        bias_node.inputs = [biased[0], Value.constant(combine(biased[1], number))]
    _forget_names(value, product)
    product.sources = merge_sources(product.sources, node.sources)
    node.op, node.inputs, node.attrs = "reshape", [value], {}


def _forget_names(last: Value, first: Node) -> None:
    """The results from `first` to `last` no longer equal the model's tensors of their names."""
    last.name = ""
    while last.producer is not None and last.producer is not first:
        last = next(value for value in last.producer.inputs if value.data is None)
        last.name = ""


def _is_finite(number: np.ndarray) -> bool:
    return number.dtype.kind == "f" and bool(np.isfinite(number).all())


def _scale_weights(product: Node, scale: np.ndarray) -> bool:
    weight, shape = product.inputs[1].data, product.output.shape
    axis = 1 if product.op == "conv" else len(shape) - 1
    aligned = (1,) * (len(shape) - scale.ndim) + scale.shape
    if weight is None or aligned[axis] != scale.size:
        return False
    factors = scale.reshape(-1, *[1] * (weight.ndim - 1 if product.op == "conv" else 0))
    with np.errstate(all="ignore"):
        scaled = weight * factors
    if not _is_finite(scaled):
        return False
    product.inputs[1] = Value.constant(scaled)
    return True


def _avoid_division(node: Node, readers: Readers) -> None:
    """Multiply by the reciprocal of a constant, where that is exact or the last bit is harmless."""
    pair = _with_constant(node) if node is _made_by(node.output, "divide") else None
    if not pair or pair[1].size != 1 or not _is_finite(pair[1]):
        return
    divisor = abs(pair[1].item())
    if 1e-30 < divisor < 1e30 and (math.frexp(divisor)[0] == 0.5 or _feeds_smooth(node, readers)):
        node.inputs = [pair[0], Value.constant(1 / pair[1], pair[0].dtype)]
        node.attrs = {"function": "multiply"}


def _feeds_smooth(node: Node, readers: Readers, *, through_add: bool = True) -> bool:
    def is_smooth(reader: Node | None) -> bool:
        if reader is None or reader.op != "map":
            return reader is not None and reader.op == "softmax"
        if reader.attrs["function"] == "add" and through_add:  # an attention mask
            return _feeds_smooth(reader, readers, through_add=False)
        return reader.attrs["function"] in _SMOOTH_FUNCTIONS

    return all(is_smooth(reader) for reader in readers[node.output])
