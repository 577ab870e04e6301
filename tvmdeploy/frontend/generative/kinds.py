"""Tells a language or speech model from other models. This has to stay light, for the cache."""

import re
from pathlib import Path

from tvmdeploy.files import StrPath
from tvmdeploy.frontend.formats.choice import is_model_file
from tvmdeploy.frontend.generative.hub import snapshot
from tvmdeploy.frontend.generative.layout import Layout, is_described, layout_of

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Models' names end in such as ".5B" or ".en", and files' names in such as ".onnx" or ".npz".
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z\d]{2,}", re.IGNORECASE)


def is_generative(model: StrPath, model_format: str | None) -> bool:
    """Whether `model` is the folder of one, or else a name on the Hugging Face Hub."""
    path = Path(model)
    try:
        if path.is_dir():
            is_onnx = model_format is None or model_format.lower() == "onnx"
            return is_onnx and not is_model_file(path) and is_described(path)
        return model_format is None and _is_hub_name(path)
    except OSError:  # the model's reader says why
        return False


def find_layout(model: StrPath) -> Layout:
    """This downloads a model that is given by its name."""
    path = Path(model)
    return layout_of(path) if path.is_dir() else snapshot(path.as_posix())


def fingerprint_files(model: StrPath) -> list[Path]:
    """Every file that decides what the model compiles to."""
    return find_layout(model).files()


def _is_hub_name(path: Path) -> bool:
    """A mistyped path is kept from the network wherever it can be told from a name."""
    is_file_name = is_model_file(path) or _FILE_SUFFIX.fullmatch(path.suffix)
    return bool(_HUB_NAME.fullmatch(path.as_posix())) and not (is_file_name or path.parent.exists())
