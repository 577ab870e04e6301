"""Reads an ONNX file, and says what is wrong with one that cannot be read."""

import math
import sys
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.contents import BAD_DOWNLOADS, LFS_POINTER
from tvmdeploy.frontend.local_functions import inline_functions
from tvmdeploy.frontend.onnx_order import all_nodes
from tvmdeploy.graph.ir import DTYPES
from tvmdeploy.graph.recorder import check_tensor

_LARGEST_MESSAGE = 2**31 - 1  # protobuf's limit

# How files that are mistaken for models begin, and what to do about each.
_IMPOSTORS = {
    **BAD_DOWNLOADS,
    b"PK\x03\x04": "It is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.",
    b"mod.so": "It is a compiled package. Run it with `tvmdeploy run`.",
}


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its local functions inlined. External data stays on disk."""
    try:
        if path.is_char_device() or path.stat().st_size > _LARGEST_MESSAGE:
            raise InputError(
                f"{path} is not an ONNX model, which is a file of less than 2 GB. Name the "
                ".onnx file; a larger model keeps its weights beside that, as external data."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read the model {path}: {error.strerror}. Give the path of an ONNX file."
        ) from error
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    # The operator sets come last, so a file that was cut between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        advice = "It is truncated or in another format. Download or export it again, as ONNX."
        for start, specific in _IMPOSTORS.items():
            if content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(start):
                advice = specific
        raise InputError(f"{path} is not an ONNX model. {advice}")
    _check_names(model.graph, path)
    return inline_functions(model, path) if model.functions else model


def _check_names(graph: onnx.GraphProto, path: Path) -> None:
    """Protobuf hands over bytes in place of text that is not UTF-8."""
    names: list[object] = [info.name for info in (*graph.input, *graph.output)]
    for node in all_nodes(graph.node):
        names += (node.name, node.op_type, node.domain, *node.output)
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"the name {name!r} in {path} is damaged. Export the model again.")


def read_tensor(tensor: onnx.TensorProto, model_path: Path) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "") if tensor.data_location == tensor.EXTERNAL else None
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape {list(tensor.dims)} has a negative dimension")
        if location is None:
            return numpy_helper.to_array(tensor)
        return _read_external(tensor, external_file(location, model_path), entries)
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


def read_sparse_tensor(sparse: onnx.SparseTensorProto, model_path: Path) -> np.ndarray:
    values, indices = (read_tensor(part, model_path) for part in (sparse.values, sparse.indices))
    try:
        check_tensor(tuple(sparse.dims), values.dtype.name)
        dense = np.zeros(sparse.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(
            f"cannot use the sparse weight {sparse.values.name!r} in {model_path}: {error}. "
            "Export the model again."
        ) from error
    return dense


def _read_external(tensor: onnx.TensorProto, file: Path, entries: dict[str, str]) -> np.ndarray:
    """Plain numbers go straight into the array: through protobuf they are copied, up to 2 GB."""
    if not file.is_file():
        raise ValueError("there is no such file")
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer, which `git lfs pull` replaces")
    name = dtype_name(tensor.data_type)
    if name not in DTYPES or sys.byteorder != "little":
        direct = onnx.TensorProto.FromString(tensor.SerializeToString())
        for entry in direct.external_data:
            entry.value = file.name if entry.key == "location" else entry.value
        return numpy_helper.to_array(direct, str(file.parent))
    count, offset = math.prod(tensor.dims), int(entries.get("offset") or 0)
    length = count * np.dtype(name).itemsize
    if int(entries.get("length") or length) not in (0, length):
        raise ValueError(f"{entries['length']} bytes do not fit its shape {list(tensor.dims)}")
    if not 0 <= offset <= file.stat().st_size - length:
        raise ValueError(f"the file does not have {length:,} bytes at offset {offset:,}")
    return np.fromfile(file, name, count, offset=offset).reshape(tensor.dims)


def external_file(location: str, model_path: Path) -> Path:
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
