"""What a comparison has to know about the operators of quantized models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

# These round inside themselves. The number is the position of the result's scale in their inputs.
RESULT_SCALES = {
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), 3),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
# These round their first input, which is a float.
QUANTIZERS = frozenset(
    ["DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeLinear"]
)
# For each product: the positions of the left operand's zero point, the weight, and its zero point.
_PRODUCTS: dict[str, list[tuple[int | None, int, int]]] = {
    "ConvInteger": [(2, 1, 3)],
    "DynamicQuantizeLSTM": [(None, 1, 9), (None, 2, 11)],
    "DynamicQuantizeMatMul": [(None, 1, 3)],
    "MatMulInteger": [(2, 1, 3)],
    "MatMulIntegerToFloat": [(4, 1, 5)],
    "QGemm": [(2, 3, 5)],
    "QLinearConv": [(2, 3, 5)],
    "QLinearMatMul": [(2, 3, 5)],
}
_UNSIGNED = "tvmdeploy.verify/unsigned/"


@dataclass(frozen=True)
class Grid:
    """The real numbers that the integers of a tensor stand for."""

    scale: float
    zero_point: int
    dtype: str

    def real(self, integers: np.ndarray) -> np.ndarray:
        steps = with_signedness(integers, np.dtype(self.dtype)).astype(np.float32)
        return (steps - self.zero_point) * np.float32(self.scale)

    @property
    def range(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        low, high = ((end - self.zero_point) * self.scale for end in (limits.min, limits.max))
        return min(low, high), max(low, high)


def operand(node: onnx.NodeProto, position: int) -> str:
    return str(node.input[position]) if position < len(node.input) else ""


def with_signedness(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A package may store an 8-bit tensor with the other signedness, moved by 128."""
    if {array.dtype.name, dtype.name} != {"int8", "uint8"}:
        return array
    return np.asarray(array.view(np.uint8) ^ np.uint8(128)).view(dtype)


def is_quantized(nodes: Sequence[onnx.NodeProto]) -> bool:
    kinds = {*RESULT_SCALES, *QUANTIZERS, *_PRODUCTS, "DequantizeLinear"}
    return any(node.op_type in kinds for node in nodes)


def grid_of(node: onnx.NodeProto, weights: Mapping[str, np.ndarray]) -> Grid | None:
    """That of the integers that a node makes or dequantizes, if it is one for the whole tensor."""
    is_plain = node.op_type in ("QuantizeLinear", "DequantizeLinear")
    position = 1 if is_plain else RESULT_SCALES.get(node.op_type)
    if position is None:
        return None
    scale, zero = (weights.get(operand(node, at)) for at in (position, position + 1))
    if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
        return None
    return Grid(float(scale.item()), int(zero.item()), zero.dtype.name)


def avoid_saturation(
    nodes: Sequence[onnx.NodeProto], weights: dict[str, np.ndarray], dtypes: Mapping[str, str]
) -> None:
    """Give the same products unsigned weights. `dtypes` are those of the model's inputs.

    Without VNNI, ONNX Runtime adds pairs of unsigned-by-signed products in 16 bits, which overflow.
    """
    unsigned = {name for name, dtype in dtypes.items() if dtype == "uint8"}
    unsigned |= {name for name, array in weights.items() if array.dtype == np.uint8}
    for node in nodes:
        if node.op_type == "DynamicQuantizeLinear":
            unsigned.update(node.output)
        for left_zero, weight, zero in _PRODUCTS.get(node.op_type, ()):
            if left_zero is None or unsigned & {node.input[0], operand(node, left_zero)}:
                _make_unsigned(node, weight, zero, weights)


def _make_unsigned(
    node: onnx.NodeProto, weight: int, zero: int, weights: dict[str, np.ndarray]
) -> None:
    names = {at: operand(node, at) for at in (weight, zero)}
    arrays = {at: weights.get(n) if n else np.zeros((), np.int8) for at, n in names.items()}
    signed = {at: a for at, a in arrays.items() if a is not None and a.dtype == np.int8}
    if len(signed) == len(names):
        node.input.extend([""] * (zero + 1 - len(node.input)))
        for at, array in signed.items():
            node.input[at] = _UNSIGNED + names[at]
            weights[node.input[at]] = with_signedness(array, np.dtype(np.uint8))
