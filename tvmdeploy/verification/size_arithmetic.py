"""The parts of a model that compute sizes and counts, in which no runtime rounds."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx

from tvmdeploy.frontend.onnx_order import all_nodes, names_read
from tvmdeploy.verification.bodies import bodies_of, constants_of
from tvmdeploy.verification.sensitive import FLOAT_TYPES

# By operator, the positions of the inputs whose values make its result larger.
GROWING_OPERANDS: dict[str, Collection[int]] = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Tile", "TopK", "Upsample"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
_SIZE_OPERANDS = {**GROWING_OPERANDS, "Reshape": (1,), "Slice": (1, 2), "Split": (1,)}
_READ_SHAPES = ("Shape", "Size")
_GIVE_WHOLE = frozenset(
    [
        *(*_READ_SHAPES, "ArgMax", "ArgMin", "Ceil", "Floor", "NonZero", "Round"),
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    ]
)
_KEEP_WHOLE = _GIVE_WHOLE | frozenset(
    [
        *("Abs", "Add", "And", "Cast", "Clip", "Concat", "CumSum", "Expand", "Flatten", "Gather"),
        *("Identity", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pad", "Range", "ReduceMax"),
        *("ReduceMin", "ReduceSum", "Reshape", "Slice", "Squeeze", "Sub", "Tile", "Transpose"),
        *("Unsqueeze", "Where"),
    ]
)
_FLOATS = (*FLOAT_TYPES, onnx.TensorProto.BFLOAT16)
_MOST_CONSTANTS = 64


def exact_tensors(
    nodes: Sequence[onnx.NodeProto], dtypes: Mapping[str, str], weights: Mapping[str, np.ndarray]
) -> set[str]:
    """Those that have no near-ties. `dtypes` are the inputs'."""
    every, constants = list(all_nodes(nodes)), constants_of(nodes) | dict(weights)
    whole = {name for name, dtype in dtypes.items() if "float" not in dtype}
    whole.update(name for name, array in constants.items() if _is_whole(array))
    return _from_shapes_to_sizes(every, dtypes) | _of_whole_numbers(every, whole)


def _is_whole(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.size > _MOST_CONSTANTS:
        return array.dtype.kind in "biu"
    return bool((array == np.floor(array)).all())


def _of_whole_numbers(nodes: Iterable[onnx.NodeProto], given: set[str]) -> set[str]:
    """As the sum of rounded durations is."""
    whole, exact = {*given, ""}, set()
    for node in nodes:
        to_integers = any(a.name == "to" and a.i not in _FLOATS for a in node.attribute)
        if node.op_type in _KEEP_WHOLE and whole.issuperset(node.input):
            exact.update(node.output)
            whole.update(node.output)
        elif node.op_type in _GIVE_WHOLE or (node.op_type == "Cast" and to_integers):
            whole.update(node.output)
    return exact


def _from_shapes_to_sizes(every: Sequence[onnx.NodeProto], inputs: Iterable[str]) -> set[str]:
    """As in floor(height * 0.5)."""
    from_data = {
        *inputs,
        *(i.name for node in every for body in bodies_of(node) for i in body.input),
    }
    for node in every:
        if node.op_type not in _READ_SHAPES and not from_data.isdisjoint(names_read(node)):
            from_data.update(node.output)
    exact: set[str] = set()
    for node in reversed(every):
        if node.op_type not in _READ_SHAPES and not exact.isdisjoint(node.output):
            exact.update(node.input)
        sizes = _SIZE_OPERANDS.get(node.op_type, ())
        exact.update(n for at, n in enumerate(node.input) if at in sizes and n not in from_data)
    return exact - {""}
