"""Seeded inputs that exercise a model, and that it accepts."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tvmdeploy.execution.inputs import prepare_inputs
from tvmdeploy.package import TensorSpec
from tvmdeploy.verification.model import Arrays, ReferenceModel
from tvmdeploy.verification.quantized import grid_of
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.undefined import count_undefined, partial_nodes

_KEEP_VALUES = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)
# The range of floats, and the range of integers where the model does not suggest one. Each is
# tamer than the one before: logarithms and roots need positive numbers, and indices small ones.
_RANGES = (
    ((-1.0, 1.0), None),
    ((0.1, 1.0), None),
    ((-1.0, 1.0), (0, 2)),
    ((0.1, 1.0), (1, 2)),
    ((-1.0, 1.0), (0, 1)),
    ((0.001, 0.01), (0, 2)),
)


def complete_inputs(reference: Reference, given: Mapping[str, ArrayLike]) -> tuple[Arrays, Arrays]:
    """`given` with seeded values for the other inputs, and the reference's outputs for them.

    It takes the first values that give finite outputs and nothing that ONNX leaves undefined, or
    else those that come closest.
    """
    model, results, refusals = reference.model, [], []
    is_seeded = any(spec.name not in given for spec in model.inputs)
    if partial := partial_nodes(model.nodes) if is_seeded else []:
        watched = [*model.outputs, *(node.input[0] for node in partial)]
        reference = Reference(reference.runtime, model, watched)
    for inputs in _candidates(model, given):
        try:
            tensors = reference.run(inputs)
        except CannotRunError as refusal:
            refusals.append(refusal)
            continue
        outputs = {name: tensors[name] for name in model.outputs}
        flaws = sum(int((~np.isfinite(each)).sum()) for each in outputs.values())
        flaws += sum(count_undefined(node, tensors[node.input[0]]) for node in partial)
        results.append((flaws, inputs, outputs))
        if not flaws:
            break
    if not results:
        raise refusals[0]
    return min(results, key=lambda result: result[0])[1:]


def _candidates(model: ReferenceModel, given: Mapping[str, ArrayLike]) -> Iterator[Arrays]:
    missing = [spec for spec in model.inputs if spec.name not in given]
    has_floats = any("float" in spec.dtype for spec in missing)
    has_integers = any("int" in spec.dtype for spec in missing)
    ranges = ((f if has_floats else (0, 1), i if has_integers else None) for f, i in _RANGES)
    for floats, integers in dict.fromkeys(ranges):
        seeded = {spec.name: _seeded(model, spec, floats, integers) for spec in missing}
        yield prepare_inputs(model.inputs, {**seeded, **given}, "zeros")


def _seeded(
    model: ReferenceModel,
    spec: TensorSpec,
    floats: tuple[float, float],
    integers: tuple[int, int] | None,
) -> np.ndarray:
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    if "mask" in spec.name.lower() and (integers is None or "float" in spec.dtype):
        return _padding_mask(spec.shape)
    if "float" in spec.dtype:
        calibrated = _calibrated_range(model, spec.name) if floats == _RANGES[0][0] else None
        return random.uniform(*(calibrated or floats), spec.shape)
    if spec.dtype == "bool":
        return np.asarray(random.integers(2, size=spec.shape))
    low, high = integers or _integer_range(model, spec)
    return np.asarray(random.integers(low, min(high, np.iinfo(spec.dtype).max + 1), spec.shape))


def _calibrated_range(model: ReferenceModel, name: str) -> tuple[float, float] | None:
    """The middle third of what a quantized input can hold, since its ends are those of outliers."""
    for node, position in _uses(model, name):
        grid = grid_of(node, model.weights) if node.op_type == "QuantizeLinear" else None
        if grid and position == 0 and np.isfinite(grid.range).all():
            low, high = grid.range
            return (2 * low + high) / 3, (low + 2 * high) / 3
    return None


def _padding_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Ones, then a quarter of zeros, as for a sequence that is shorter than its tensor."""
    mask = np.ones(shape, np.uint8)
    if shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _integer_range(model: ReferenceModel, spec: TensorSpec) -> tuple[int, int]:
    shapes = {name: array.shape for name, array in model.weights.items()}
    shapes |= {each.name: each.shape for each in model.inputs}
    extents = []
    for node, position in _uses(model, spec.name):
        if node.op_type in ("Gather", "GatherElements") and position == 1:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            if -len(shape := shapes.get(node.input[0], ())) <= axis < len(shape):
                extents.append(shape[axis])
        elif node.op_type in ("Div", "Mod") and position == 1:
            return 1, 8
    if extents:
        return 0, max(min(extents), 1)
    if spec.dtype in ("int8", "uint8"):  # pixels, or quantized values
        return int(np.iinfo(spec.dtype).min), int(np.iinfo(spec.dtype).max) + 1
    return 1, 8


def _uses(model: ReferenceModel, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
    """The nodes that read the values of the tensor `name`, each with the input's position."""
    readers = defaultdict(list)
    for node in model.nodes:
        for position, each in enumerate(node.input):
            readers[each].append((node, position))
    pending = [name]
    while pending:
        for node, position in readers[pending.pop()]:
            if node.op_type in _KEEP_VALUES and position == 0:
                pending.append(node.output[0])
            else:
                yield node, position
