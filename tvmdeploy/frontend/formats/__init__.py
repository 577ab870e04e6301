"""Model formats. Each reaches the compiler as ONNX."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tvmdeploy.extents import Extent
from tvmdeploy.frontend.formats.choice import format_of, is_model_file

__all__ = ["is_model_file", "onnx_file_of"]


def onnx_file_of(
    model: Path,
    model_format: str | None,
    input_shapes: Mapping[str, Sequence[Extent]],
    accept_conversion: bool = False,
    dims: Collection[str] = (),
) -> Path:
    """The model itself if it is ONNX, and otherwise its conversion, in the cache."""
    name = format_of(model, model_format)
    if name == "onnx":
        return model
    from tvmdeploy.frontend.formats.conversion import converted

    return converted(model, name, input_shapes, accept_conversion, dims)
