"""Model formats. Each reaches the compiler as ONNX."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmdeploy.errors import UsageError
from tvmdeploy.frontend.formats.choice import is_model_file

__all__ = ["is_model_file", "onnx_file_of"]


def onnx_file_of(
    model: Path, model_format: str | None, input_shapes: Mapping[str, Sequence[int]]
) -> Path:
    if model_format not in (None, "onnx"):
        raise UsageError(f"there is no model format {model_format!r}. Export the model to ONNX.")
    return model
