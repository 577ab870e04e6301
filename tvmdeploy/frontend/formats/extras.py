"""What has to be installed for each format."""

import contextlib
import importlib.metadata
import importlib.util
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError

CHECKPOINT = "transformers"  # the format of Hugging Face's checkpoints
_TENSORFLOW = ("tensorflow", "tf2onnx")
# For each format, its extra in pyproject.toml and the modules that the extra provides.
EXTRAS = {
    "tflite": ("tflite", _TENSORFLOW),
    "keras": ("keras", (*_TENSORFLOW, "keras", "h5py")),
    "savedmodel": ("tensorflow", _TENSORFLOW),
    "pb": ("tensorflow", _TENSORFLOW),
    "pytorch": ("pytorch", ("torch", "onnxscript")),
    CHECKPOINT: ("transformers", ("torch", "onnxscript", "transformers")),
}
_TENSORFLOW_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf2onnx", "keras", "tf-keras")
_PYTORCH_DISTRIBUTIONS = ("torch", "onnxscript", "onnx-ir")
_DISTRIBUTIONS = {
    "pytorch": _PYTORCH_DISTRIBUTIONS,
    CHECKPOINT: (*_PYTORCH_DISTRIBUTIONS, "transformers"),
}


def install_command(name: str) -> str:
    return f'pip install ".[{EXTRAS[name][0]}]"'


def missing_modules(name: str) -> list[str]:
    return [module for module in EXTRAS[name][1] if importlib.util.find_spec(module) is None]


def require_extra(model: Path, name: str) -> None:
    if missing := missing_modules(name):
        raise MissingDependencyError(
            f"reading {model} needs {', '.join(missing)}. "
            f"In tvmdeploy's checkout, run: {install_command(name)}"
        )


def converter_versions(name: str) -> dict[str, str]:
    versions = {}
    for distribution in (*_DISTRIBUTIONS.get(name, _TENSORFLOW_DISTRIBUTIONS), "onnx"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[distribution] = importlib.metadata.version(distribution)
    return versions
