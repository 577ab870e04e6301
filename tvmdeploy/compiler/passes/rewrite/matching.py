"""Questions that several rules ask about a node."""

import numpy as np

from tvmdeploy.compiler.analysis.constants import constant_under
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value, function_of, is_op
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Shape, at_most

NON_REPEATING_VIEWS = ops.Reshape | ops.Transpose | ops.Slice


def made_by(value: Value, function: str) -> Node | None:
    """The value's producer, if that applies this element-wise function."""
    return value.producer if function_of(value.producer) == function else None


def with_constant(node: Node | None, *kinds: str) -> tuple[Value, np.ndarray] | None:
    """(x, constant), if the node is one of the binary functions `kinds` and x is not broadcast.

    The constant must be the second operand, unless the function is commutative.
    """
    if node is None or function_of(node) not in kinds:
        return None
    first, second = node.inputs
    if first.data is not None and function_of(node) in ("add", "multiply", "max", "min"):
        first, second = second, first
    if second.data is None or first.data is not None or first.shape != node.output.shape:
        return None
    return first, second.data


def with_number(node: Node | None, *kinds: str) -> tuple[Value, float] | None:
    """Like `with_constant`, for a constant that is one finite float."""
    pair = with_constant(node, *kinds)
    return (pair[0], pair[1].item()) if pair and pair[1].size == 1 and is_finite(pair[1]) else None


def positive_factor(node: Node) -> tuple[Value, float] | None:
    """(x, factor), if the node multiplies or divides x by one positive number."""
    pair = with_number(node, "multiply", "divide")
    if not pair or pair[1] <= 0:
        return None
    return (pair[0], 1 / pair[1]) if function_of(node) == "divide" else pair


def repeated_number(value: Value) -> float | None:
    """The one number that all of its elements are, if it is a constant or a view of one."""
    data = constant_under(value)
    is_uniform = data is not None and data.size and (data == data.flat[0]).all()
    return float(data.flat[0]) if data is not None and is_uniform else None


def is_finite(number: np.ndarray) -> bool:
    return number.dtype.kind == "f" and bool(np.isfinite(number).all())


def constant_weight(node: Node | None) -> np.ndarray | None:
    """The weight of a float convolution or matrix product, if only the weight is constant."""
    if not is_op(node, ops.Product) or node.output.dtype not in ("float32", "float64"):
        return None
    return node.inputs[1].data if node.inputs[0].data is None else None


def channel_axis(product: Node) -> int:
    """The axis of the channels, in both the input and the result of a product."""
    return 1 if isinstance(product.op, ops.Conv) else product.output.rank - 1


def is_padded(window: Window) -> bool:
    return any(axis.pad_before or not at_most(axis.pad_after, 0) for axis in window)


def aligned(number: np.ndarray, rank: int) -> np.ndarray:
    return number.reshape((1,) * (rank - number.ndim) + number.shape)


def aligned_shape(value: Value, rank: int) -> Shape:
    return (1,) * (rank - value.rank) + value.shape


def along(number: np.ndarray, value: Value, axis: int) -> np.ndarray | None:
    """One number for each position on `axis` of `value`, if `number` varies on no other axis."""
    length = value.shape[axis]
    if aligned(number, value.rank).shape[axis] != number.size or not isinstance(length, int):
        return None
    return np.broadcast_to(number.reshape(-1), length)
