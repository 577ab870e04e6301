"""Changes to the weights that come before the quantizer."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from tvmdeploy.frontend.quantizing.draft import Draft, attribute, operator
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import fixed

_SMALLEST_TABLE = 4096  # elements; rounding a smaller one saves nothing worth its error
_SHORTEST_ROW = 8  # each row has a float32 scale


def channel_axis(draft: Draft, node: onnx.NodeProto) -> int | None:
    """The axis of the node's weight that has its output channels, if it can be quantized."""
    axis = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1 - attribute(node, "transB", 0)}
    if operator(node) not in axis or not draft.is_float_activation(node.input[0]):
        return None
    weight = draft.constant(node.input[1])
    if weight is None or not weight.size or not np.isfinite(weight).all():
        return None
    return None if node.op_type == "MatMul" and weight.ndim != 2 else int(axis[node.op_type])


def fold_into_convolutions(draft: Draft) -> None:
    """Fold batch norm, and any other per-channel scale or shift, into the convolution before."""
    uses, kept = draft.uses(), []
    convolutions: dict[str, onnx.NodeProto] = {}
    for node in draft.nodes:
        x = next((name for name in node.input[:2] if name in convolutions), "")
        if uses[x] != 1 or (affine := _affine(draft, node, x)) is None:
            kept.append(node)
            has_bias_input = any(name and draft.constant(name) is None for name in node.input[2:])
            if operator(node) == "Conv" and channel_axis(draft, node) == 0 and not has_bias_input:
                convolutions[node.output[0]] = node
            continue
        conv, (scale, shift) = convolutions.pop(x), affine
        weight = np.asarray(draft.constant(conv.input[1]))
        bias = draft.constant(conv.input[2]) if len(conv.input) > 2 else None
        scaled = weight * scale.reshape(-1, *[1] * (weight.ndim - 1)).astype(np.float32)
        shifted = (shift if bias is None else shift + bias * scale).astype(np.float32)
        conv.input[1:] = [
            _replace(draft, conv.input[1], scaled, is_shared=uses[conv.input[1]] > 1),
            draft.add(f"{node.output[0]}_bias", shifted),
        ]
        conv.output[0] = node.output[0]
        convolutions[node.output[0]] = conv
    draft.nodes = kept


def _affine(draft: Draft, node: onnx.NodeProto, x: str) -> tuple[np.ndarray, np.ndarray] | None:
    shape = draft.values[x].shape
    others = [draft.constant(name) for name in node.input if name != x]
    constants = [each.astype(np.float64) for each in others if each is not None]
    if len(constants) < len(others) or any(node.output[1:]):
        return None
    if operator(node) == "BatchNormalization" and not attribute(node, "training_mode", 0):
        gain, shift, mean, variance = constants
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return (scale, shift - mean * scale) if scale.shape == shape[1:2] else None
    if operator(node) not in ("Add", "Mul") or constants[0].ndim > len(shape):
        return None
    spread = (1,) * (len(shape) - constants[0].ndim) + constants[0].shape
    if spread[1] != constants[0].size or spread[1] not in (1, shape[1]):
        return None
    row = np.broadcast_to(constants[0].reshape(-1), fixed(shape[1]))
    return (row, np.zeros_like(row)) if node.op_type == "Mul" else (np.ones_like(row), row)


def _replace(draft: Draft, name: str, array: np.ndarray, *, is_shared: bool) -> str:
    if is_shared:
        return draft.add(name, array)
    draft.values[name] = Value.constant(array)
    return name


def quantize_tables(draft: Draft) -> int:
    """Store embedding tables as int8 with a scale for each row. Returns how many there are.

    The quantizer would give a table one scale, and dequantize all of it before the lookup.
    """
    stored: dict[str, tuple[str, str]] = {}
    nodes = []
    for node in draft.nodes:
        if (table := _table(draft, node)) is None:
            nodes.append(node)
            continue
        name, result = node.input[0], node.output[0]
        if name not in stored:
            scales = np.abs(table).max(axis=1, keepdims=True) / np.float32(127)
            scales[scales < np.finfo(np.float32).tiny] = 1
            levels = np.rint(table / scales).astype(np.int8)
            stored[name] = (
                draft.add(f"{name}_quantized", levels),
                draft.add(f"{name}_scale", scales),
            )
        shape = draft.values[result].shape
        rows = draft.add(f"{result}_quantized", Value(shape, "int8"))
        wide = draft.add(f"{result}_levels", Value(shape, "float32"))
        steps = draft.add(f"{result}_steps", Value((*shape[:-1], 1), "float32"))
        nodes += [
            helper.make_node("Gather", [stored[name][0], node.input[1]], [rows], node.name),
            helper.make_node("Gather", [stored[name][1], node.input[1]], [steps], steps),
            helper.make_node("Cast", [rows], [wide], wide, to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [wide, steps], [result], f"{result}_DequantizeLinear"),
        ]
    draft.nodes = nodes
    return len(stored)


def _table(draft: Draft, node: onnx.NodeProto) -> np.ndarray | None:
    if operator(node) != "Gather" or not draft.is_float_activation(node.output[0]):
        return None
    table = draft.constant(node.input[0])
    if table is None or table.ndim != 2 or attribute(node, "axis", 0) % 2:
        return None
    is_large = table.size >= _SMALLEST_TABLE and table.shape[1] >= _SHORTEST_ROW
    return table if is_large and np.isfinite(table).all() else None


def weight_axes(draft: Draft) -> Mapping[str, int]:
    axes = ((node, channel_axis(draft, node)) for node in draft.nodes)
    return {node.input[1]: axis for node, axis in axes if axis is not None}
