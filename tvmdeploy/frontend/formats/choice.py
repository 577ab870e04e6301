"""Which format a model is in. The command line imports this, so it has to stay light."""

from pathlib import Path

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import StrPath

SAVED_MODEL_FILE = "saved_model.pb"
FORMAT_NAMES = ("onnx", "tflite", "pytorch", "keras", "savedmodel", "pb")

_SUFFIXES = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".pt2": "pytorch",
    ".pt": "pytorch",
    ".pth": "pytorch",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
    ".pb": "pb",
    ".pdmodel": "paddle",
    ".relay": "relay",
}
_DROPPED = {
    "paddle": "Paddle models are not read directly. Convert the model with paddle2onnx, and give "
    "the .onnx file.",
    "relay": "Relay was removed from TVM, so its text cannot be read. Give the model that it was "
    "imported from.",
}


def is_model_file(path: StrPath) -> bool:
    """Whether `path` names a model rather than a package, even one that will be refused."""
    path = Path(path)
    if path.is_dir():
        return (path / SAVED_MODEL_FILE).is_file()
    return path.suffix.lower() in _SUFFIXES


def format_of(model: Path, model_format: str | None) -> str:
    """One of FORMAT_NAMES. A file with an unknown suffix is taken for ONNX."""
    if model_format is None:
        name = "savedmodel" if is_model_file(model) and model.is_dir() else _by_suffix(model)
        if name in _DROPPED:
            raise InputError(f"cannot use {model}: {_DROPPED[name]}")
    else:
        name = model_format.lower()
        if name in _DROPPED:
            raise UsageError(f"cannot use --model-format {name}: {_DROPPED[name]}")
        if name not in FORMAT_NAMES:
            raise UsageError(
                f"there is no model format {model_format!r}. Use one of {', '.join(FORMAT_NAMES)}."
            )
    if name == "pb" and (model.is_dir() or model.name == SAVED_MODEL_FILE):
        return "savedmodel"
    return name


def _by_suffix(model: Path) -> str:
    name = _SUFFIXES.get(model.suffix.lower(), "onnx")
    # ONNX files are called .pb too. They begin with a version number, and frozen graphs do not.
    if name == "pb" and model.name != SAVED_MODEL_FILE and model.is_file():
        try:
            with model.open("rb") as file:
                return "onnx" if file.read(1) == b"\x08" else name
        except OSError:
            return name
    return name
