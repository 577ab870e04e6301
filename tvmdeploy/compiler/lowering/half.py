"""Fits operands to the 16-bit arithmetic and storage that a node's processor has."""

from collections.abc import Callable

import numpy as np

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, op_of
from tvmdeploy.sizes import Size, product, upper


def lower_in_precision(
    emitter: Emitter,
    node: Node,
    operands: list[Tensor],
    lower_node: Callable[[Emitter, Node, list[Tensor]], View],
) -> View:
    """The casts around the node fuse into the epilogues of the kernels before them."""
    op = op_of(node, ops.Weighted)
    weight = op.weight_input if op else None
    if op and op.weight_dtype:
        operands[op.weight_input] = np.asarray(operands[op.weight_input]).astype(op.weight_dtype)
    elif node.output.dtype == "float16" and _needs_float32(emitter, node):
        operands = [
            each
            if at == weight and isinstance(each, np.ndarray)
            else _cast(emitter, each, "float32")
            for at, each in enumerate(operands)
        ]
    else:
        return lower_node(emitter, node, operands)
    return emitter.view(_cast(emitter, lower_node(emitter, node, operands), node.output.dtype))


def _needs_float32(emitter: Emitter, node: Node) -> bool:
    if not isinstance(node.op, ops.Product | ops.Pool):
        return False
    terms: Size = 1
    # A depthwise kernel sums all its taps in one register.
    if isinstance(node.op, ops.Conv) and node.inputs[1].shape[1] == 1:
        terms = product(node.inputs[1].shape[2:])
    return upper(terms) > emitter.backend.max_half_terms


def _cast(emitter: Emitter, tensor: Tensor, dtype: str) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return tensor.astype(dtype)
    return tensor if tensor.dtype == dtype else emitter.map("cast", [tensor], tensor.shape, dtype)
