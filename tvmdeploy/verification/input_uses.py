"""The values that an input takes in real use, as far as the model shows them."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx

from tvmdeploy.frontend.onnx_order import all_nodes
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.input_roles import counted_axis, is_few_floats, is_named_lengths
from tvmdeploy.sizes import OpenSize
from tvmdeploy.verification.bodies import constants_of
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.size_arithmetic import GROWING_OPERANDS

SMALL = (1, 8)
_POSITIONS = (0, 4096)

# The operators whose results hold the values of an input, with that input's positions.
_KEEP_VALUES: dict[str, Collection[int]] = {
    **dict.fromkeys(("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice"), (0,)),
    **dict.fromkeys(("Squeeze", "Tile", "Transpose", "Unsqueeze"), (0,)),
}
_SELECT_VALUES: dict[str, Collection[int]] = {
    **_KEEP_VALUES,
    **dict.fromkeys(("Clip", "Gather", "Pad", "Split"), (0,)),
    **dict.fromkeys(("Concat", "Max", "Min"), range(2**31)),
    "Where": (1, 2),
}
_MAKE_ANGLES: dict[str, Collection[int]] = {
    **_SELECT_VALUES,
    **dict.fromkeys(("Add", "Einsum", "Gemm", "MatMul", "Mul", "Sub"), (0, 1)),
    **dict.fromkeys(("Div", "Neg", "Range"), (0,)),
}
# By operator and position of the indices, the position of the table.
_TABLES = {
    **{(kind, 1): 0 for kind in ("Gather", "GatherBlockQuantized", "GatherElements")},
    **{("EmbedLayerNormalization", at): table for at, table in ((0, 2), (1, 4), (8, 3))},
    ("RotaryEmbedding", 1): 2,  # com.microsoft's
    ("RotaryEmbedding", 3): 1,
}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LONGEST: dict[str, Collection[int]] = {**_SELECT_VALUES, "ReduceMax": (0,)}
# No result of these grows with their inputs' values.
_FORGET_VALUES = (
    *_COMPARISONS,
    "ArgMax",
    "ArgMin",
    "NonMaxSuppression",
    "NonZero",
    "Shape",
    "Size",
)


class Uses:
    """What a model does with the values of its inputs."""

    def __init__(self, model: ReferenceModel) -> None:
        self._model = model
        self._readers = defaultdict(list)
        self._constants = model.weights | constants_of(model.nodes)
        self._ranges = {node.output[0] for node in model.nodes if node.op_type == "Range"}
        for node in all_nodes(model.nodes):
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))

    def of(
        self, name: str, through: dict[str, Collection[int]] = _KEEP_VALUES
    ) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nodes that read the values of the tensor `name`, each with the input's position."""
        pending, seen = [name], {name}
        while pending:
            for node, position in self._readers[pending.pop()]:
                if position not in through.get(node.op_type, ()):
                    yield node, position
                    continue
                pending += [each for each in node.output if each and each not in seen]
                seen.update(node.output)

    def divides(self, name: str) -> bool:
        return any(node.op_type in ("Div", "Mod") and at == 1 for node, at in self.of(name))

    def scales_a_size(self, name: str) -> bool:
        """Whether the input is a few floats, such as a speed, that a size is computed from."""
        spec = next(each for each in self._model.inputs if each.name == name)
        if not is_few_floats(spec):
            return False
        pending, seen = [name], {name}
        while pending:
            for node, position in self._readers[pending.pop()]:
                if position in GROWING_OPERANDS.get(node.op_type, ()):
                    return True
                if node.op_type not in _FORGET_VALUES:
                    pending += [each for each in node.output if each and each not in seen]
                    seen.update(node.output)
        return False

    def axis_counted_by(self, name: str) -> OpenSize | None:
        """The open axis of another input, if this one holds the lengths of its sequences."""
        inputs = self._model.inputs
        spec = next(each for each in inputs if each.name == name)
        is_lengths = is_named_lengths(spec) or self._is_read_as_lengths(name)
        return counted_axis(spec, inputs) if is_lengths else None

    def _is_read_as_lengths(self, name: str) -> bool:
        masks = (
            id(node)
            for each in self._ranges
            for node, _ in self.of(each)
            if node.op_type in _COMPARISONS[1:]
        )
        sequence_lengths = {("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)}
        readers = list(self.of(name, _LONGEST))
        return not {id(node) for node, _ in readers}.isdisjoint(masks) or any(
            (node.op_type, position) in sequence_lengths for node, position in readers
        )

    def integer_range(self, spec: TensorSpec) -> tuple[int, int]:
        """Its first value, and the one after its last."""
        limits = np.iinfo(spec.dtype)
        if self.divides(spec.name):
            return SMALL
        if ranges := list(self._index_ranges(spec.name)):
            low, high = max(0, *(low for low, _ in ranges)), min(high for _, high in ranges)
            return (low, min(high, limits.max + 1)) if low < min(high, limits.max) else (0, 1)
        if limits.bits == 8:  # pixels, or quantized values
            return int(limits.min), int(limits.max) + 1
        angles = (node.op_type in ("Cos", "Sin") for node, _ in self.of(spec.name, _MAKE_ANGLES))
        if "position" in spec.name.lower() or any(angles):
            return _POSITIONS
        if limits.bits == 16:  # samples of sound or depth
            return int(limits.min), int(limits.max) + 1
        return SMALL

    def _index_ranges(self, name: str, may_shift: bool = True) -> Iterator[tuple[int, int]]:
        for node, position in self.of(name, _SELECT_VALUES):
            kind = node.op_type
            if (table := _TABLES.get((kind, position))) is not None:
                axes = (each.i for each in node.attribute if each.name in ("axis", "gather_axis"))
                axis, shape = next(axes, 0), self._shape(node.input[table])
                if -len(shape) <= axis < len(shape) and shape[axis]:
                    yield 0, shape[axis]
            elif (kind, position) == ("OneHot", 0) and node.input[1] in self._constants:
                yield 0, int(self._constants[node.input[1]].max(initial=1))
            elif may_shift and (kind == "Add" or (kind, position) == ("Sub", 0)):
                shift = self._constants.get(node.input[1 - position])
                if shift is not None and shift.size and shift.dtype.kind == "i":
                    shift = shift if kind == "Add" else -shift
                    for low, high in self._index_ranges(node.output[0], may_shift=False):
                        yield low - int(shift.min()), high - int(shift.max())

    def _shape(self, name: str) -> tuple[int, ...]:
        """With 0 for a dimension that is not known."""
        if name in self._constants:
            return self._constants[name].shape
        return self._inferred_shapes.get(name, ())

    @functools.cached_property
    def _inferred_shapes(self) -> dict[str, tuple[int, ...]]:
        model = self._model
        shapes = {
            s.name: tuple(n if isinstance(n, int) else 0 for n in s.sizes) for s in model.inputs
        }
        inputs = {
            spec.name: np.broadcast_to(
                np.zeros((), spec.dtype.replace("bfloat16", "float32")), shapes[spec.name]
            )
            for spec in model.inputs
        }
        proto = model.build(model.nodes, inputs, [])[0]
        try:
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        except onnx.shape_inference.InferenceError:
            return shapes
        return {
            info.name: tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim)
            for info in (*proto.graph.input, *proto.graph.value_info)
        }
