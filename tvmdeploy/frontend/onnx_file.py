"""Reads an ONNX file, and says what is wrong with one that cannot be read."""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tvmdeploy.errors import InputError

# How files that are mistaken for models begin, and what to do about each.
_IMPOSTORS = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the model with `git lfs pull`.",
    b"<": "It looks like a web page. Download the model from its raw file link.",
    b"PK\x03\x04": "It is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.",
    b"mod.so": "It is a compiled package. Run it with `tvmdeploy run`.",
}


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its local functions inlined. External data stays on disk."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read the model {path}: {error.strerror}. Give the path of an ONNX file."
        ) from error
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    # The operator sets come last, so a file that was cut between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        advice = "It is truncated or in another format. Download or export it again, as ONNX."
        for start, specific in _IMPOSTORS.items():
            if content[:256].lstrip().startswith(start):
                advice = specific
        raise InputError(f"{path} is not an ONNX model. {advice}")
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"cannot inline the functions of {path}: {error}. Export the model again."
        ) from error


def read_tensor(tensor: onnx.TensorProto, model_path: Path) -> np.ndarray:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location")
    try:
        if location is None:
            return numpy_helper.to_array(tensor)
        file = _external_file(location, model_path)
        direct = onnx.TensorProto.FromString(tensor.SerializeToString())
        for entry in direct.external_data:
            entry.value = file.name if entry.key == "location" else entry.value
        return numpy_helper.to_array(direct, str(file.parent))
    except (OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        if location is not None:
            raise InputError(
                f"cannot read the weight {tensor.name!r} from {location!r}: {error}. "
                f"Put the complete external data file in the folder of {model_path}."
            ) from error
        raise InputError(
            f"the weight {tensor.name!r} in {model_path} is damaged: {error}. "
            "Download or export the model again."
        ) from error


def _external_file(location: str, model_path: Path) -> Path:
    """Links are followed, since a hub's cache links both files into one folder of blobs."""
    file = (model_path.parent / location).resolve()
    if not any(
        map(file.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))
    ):
        raise ValueError("that path leaves the model's folder")
    return file


def dtype_name(element_type: int) -> str:
    try:
        return str(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type)).name)
    except KeyError:
        raise ValueError(f"the element type {element_type} is unknown") from None
