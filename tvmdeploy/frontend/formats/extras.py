"""What has to be installed for each format."""

import contextlib
import importlib.metadata
import importlib.util
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError

_TENSORFLOW = ("tensorflow", "tf2onnx")
# For each format, its extra in pyproject.toml and the modules that the extra provides.
EXTRAS = {
    "tflite": ("tflite", _TENSORFLOW),
    "keras": ("keras", (*_TENSORFLOW, "keras", "h5py")),
    "savedmodel": ("tensorflow", _TENSORFLOW),
    "pb": ("tensorflow", _TENSORFLOW),
    "pytorch": ("pytorch", ("torch", "onnxscript")),
}
_TENSORFLOW_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf2onnx", "keras", "tf-keras")
_PYTORCH_DISTRIBUTIONS = ("torch", "onnxscript", "onnx-ir")


def install_command(name: str) -> str:
    return f'pip install ".[{EXTRAS[name][0]}]"'


def require_extra(model: Path, name: str) -> None:
    missing = [module for module in EXTRAS[name][1] if importlib.util.find_spec(module) is None]
    if missing:
        raise MissingDependencyError(
            f"reading {model} needs {', '.join(missing)}. "
            f"In tvmdeploy's checkout, run: {install_command(name)}"
        )


def converter_versions(name: str) -> dict[str, str]:
    versions = {}
    own = _PYTORCH_DISTRIBUTIONS if name == "pytorch" else _TENSORFLOW_DISTRIBUTIONS
    for distribution in (*own, "onnx"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[distribution] = importlib.metadata.version(distribution)
    return versions
