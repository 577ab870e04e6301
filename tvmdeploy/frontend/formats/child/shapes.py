"""The input shapes at which a TensorFlow model is converted."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from tvmdeploy.frontend.formats.conversion import BATCH

Dims = list[int | None] | None  # None for an open dimension, or for an open rank


@dataclass(frozen=True)
class GivenShapes:
    by_input: Mapping[str, list[int | None]]
    names_batch: bool = False  # whether `--dim` does


def narrow_shapes(declared: Mapping[str, Dims], given: GivenShapes) -> dict[str, Dims]:
    """An open batch size is that of the given shapes. Alone among fixed sizes, it is 1.

    If a given shape is at fault, nothing changes, so that the importer's message shows the
    model's own shapes.
    """
    shapes = given.by_input
    if not all(name in declared and _fits(shape, declared[name]) for name, shape in shapes.items()):
        return dict(declared)
    narrowed = dict(declared)
    for name, shape in shapes.items():
        pairs = zip(shape, declared[name] or shape, strict=True)
        narrowed[name] = [own if size is None else size for size, own in pairs]
    batched = [name for name, dims in declared.items() if _has_batch(dims)]
    is_open = given.names_batch or any(
        dims is None or None in dims[name in batched :] for name, dims in narrowed.items()
    )
    batch = next((shapes[name][0] for name in batched if name in shapes), None if is_open else 1)
    for name in (each for each in batched if each not in shapes):
        narrowed[name] = [batch, *(declared[name] or ())[1:]]
    return narrowed


def name_dimensions(model: onnx.ModelProto) -> None:
    """tf2onnx numbers the open ones anew in each conversion, which makes useless names."""
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            if not dim.HasField("dim_value"):
                is_batch = not axis and len(dims) > 1
                dim.dim_param = BATCH if is_batch else f"{info.name}.{axis}"


def _has_batch(dims: Dims) -> bool:
    return dims is not None and len(dims) > 1 and dims[0] is None


def _fits(shape: list[int | None], dims: Dims) -> bool:
    if dims is None or len(dims) != len(shape):
        return dims is None
    return all(d == n or None in (d, n) for d, n in zip(dims, shape, strict=True))
