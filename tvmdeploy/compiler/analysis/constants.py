"""What a constant's values say about its role."""

import math
from collections.abc import Container, Iterable

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, function_of, is_op
from tvmdeploy.sizes import is_open, product, typical

# Adding up to this much rounds a float32 by at most 2**-16. A model may add a larger constant on
# purpose, to round to a grid, so no rewrite may move or merge one.
MAX_PLAIN_SHIFT = 256
_SAMPLES = 1024
_PRIME = 1_000_003


def made_of_sizes(graph: Graph) -> set[Value]:
    """The values that would be constants if the sizes were fixed."""
    found: set[Value] = set()
    for node in graph.nodes:
        if follows_from_sizes(node, found):
            found.update(node.outputs)
    return found


def follows_from_sizes(node: Node, sized: Container[Value]) -> bool:
    """Whether the node reads only constants and `sized` values, and open sizes play a part."""
    variables = [value for value in node.inputs if value.data is None]
    if isinstance(node.op, ops.SetSize | ops.Nested) or not all(v in sized for v in variables):
        return False
    return bool(variables) or is_open((node.op, node.output.shape))


def constant_under(value: Value) -> np.ndarray | None:
    """The constant that the value is, or that it shows some of through open views."""
    while is_op(value.producer, ops.View):
        value = value.producer.inputs[0]
    return value.data


def constants_of(values: Iterable[Value]) -> list[np.ndarray]:
    return [data for data in map(constant_under, values) if data is not None]


def sample(data: np.ndarray) -> np.ndarray:
    """A scattered sample of the elements, which spares a pass over a large weight."""
    picks = np.arange(min(data.size, _SAMPLES), dtype=np.int64) * _PRIME % max(data.size, 1)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(data.flat[picks], np.float64)


def largest(data: np.ndarray) -> float:
    """The largest magnitude, ignoring NaN."""
    with np.errstate(invalid="ignore"):
        return float(np.fmax.reduce(np.abs(data, dtype=np.float64), None, initial=0))


def is_learnt(data: np.ndarray | None) -> bool:
    """Whether a constant looks trained: varied fractions, unlike a box filter or an epsilon."""
    if data is None or not data.size:
        return False
    values = sample(data)
    is_varied = 4 * len(np.unique(values)) >= min(len(values), 64)
    return is_varied and bool((values * 16 != np.rint(values * 16)).mean() > 0.5)


def may_round(shift: np.ndarray, weight: np.ndarray | None = None) -> bool:
    """Whether `shift` is so large, beside a product by `weight`, that adding it drops digits."""
    reach = 1.0
    if weight is not None and weight.size:
        terms = weight.size / min(weight.shape[:2])  # at most, in either layout
        reach = largest(sample(weight)) * terms or 1.0
    return largest(shift) > MAX_PLAIN_SHIFT * min(reach, 1)


def weight_of(node: Node) -> np.ndarray | None:
    """The constant operand of a convolution or matrix product."""
    if not isinstance(node.op, ops.Product):
        return None
    return next((value.data for value in node.inputs[::-1] if value.data is not None), None)


def depth_of(layer: Node) -> int:
    """The number of terms in each sum of a product that has a constant operand."""
    left, right = layer.inputs
    is_conv = isinstance(layer.op, ops.Conv)
    return typical(product(right.shape[1:]) if is_conv else left.shape[-1])


def gain_of(layer: Node, weight: np.ndarray) -> float:
    """An estimate of how much larger the product's results are than its inputs."""
    sizes = np.sort(np.abs(sample(weight)))
    sizes = sizes[sizes > 0]
    return float(sizes[len(sizes) // 2]) * math.sqrt(depth_of(layer)) if sizes.size else 0.0


def scale_of(node: Node) -> float:
    """The constant factor that an element-wise node applies, or else 1."""
    function = function_of(node)
    if function in ("multiply", "multiply_add"):
        return next(map(largest, constants_of(node.inputs[:2])), 1.0)
    if function == "divide" and (divisor := constant_under(node.inputs[1])) is not None:
        return 1 / max(float(np.abs(divisor).min()), 1e-38)
    return 1.0
