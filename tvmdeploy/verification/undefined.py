"""Arguments for which ONNX defines no result, so that two right runtimes may disagree."""

from collections.abc import Sequence

import numpy as np
import onnx

# These turn NaN into an ordinary number, so the model's outputs do not show it.
_HIDE_NAN = ("ArgMax", "ArgMin", "DynamicQuantizeLinear", "Hardmax", "QuantizeLinear", "TopK")
_INTEGERS: dict[int, "np.iinfo[np.integer]"] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.iinfo(name)
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
}


def partial_nodes(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Those that are not defined for every float in their first input, which a node computes."""
    computed = {name for node in nodes for name in node.output}
    return [
        node
        for node in nodes
        if (node.op_type in _HIDE_NAN or _cast_range(node)) and node.input[0] in computed
    ]


def count_undefined(node: onnx.NodeProto, argument: np.ndarray) -> int:
    if argument.dtype.kind != "f":
        return 0
    if (limits := _cast_range(node)) is None:
        return int(np.isnan(argument).sum())
    whole = np.trunc(argument.astype(np.float64))
    return int((~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))).sum())


def _cast_range(node: onnx.NodeProto) -> "np.iinfo[np.integer] | None":
    to = next((each.i for each in node.attribute if each.name == "to"), 0)
    return _INTEGERS.get(to) if node.op_type == "Cast" else None
