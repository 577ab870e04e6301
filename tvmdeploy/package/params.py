"""mod.params: TVM's parameter file, with fillers that let the runner map the weights in place."""

import itertools
import struct
from collections.abc import Iterator, Mapping

import numpy as np

ALIGNMENT = 64

_FILE_MAGIC = 0xF7E58D4F05049CB7
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_DLPACK_CPU = 1
_DLPACK_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


def encode_params(weights: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The file, piece by piece. A contiguous little-endian weight is not copied."""
    # The names precede the data, so adding a filler only where needed would move every weight.
    fillers = (name for index in itertools.count() if (name := f"__pad{index}") not in weights)
    names = [name.encode() for weight in weights for name in (next(fillers), weight)]
    index = b"".join(
        [
            struct.pack("<QQQ", _FILE_MAGIC, 0, len(names)),
            *(struct.pack("<Q", len(name)) + name for name in names),
            struct.pack("<Q", len(names)),
        ]
    )
    yield index
    position = len(index)
    for weight in weights.values():
        header = _tensor_header(weight)
        prefix = _filler(position + len(header)) + header
        yield prefix
        little_endian = weight.astype(weight.dtype.newbyteorder("<"), order="C", copy=False)
        yield little_endian.reshape(-1).view(np.uint8).data
        position += len(prefix) + weight.nbytes


def _filler(position: int) -> bytes:
    """A whole tensor whose length takes `position` to the next boundary."""
    header_size = len(_tensor_header(np.zeros(1, np.uint8)))
    padding = np.zeros(ALIGNMENT - (position + header_size) % ALIGNMENT, np.uint8)
    return _tensor_header(padding) + padding.tobytes()


def _tensor_header(array: np.ndarray) -> bytes:
    code = _DLPACK_TYPE_CODES[array.dtype.name.rstrip("0123456789")]
    return b"".join(
        [
            struct.pack("<QQiii", _TENSOR_MAGIC, 0, _DLPACK_CPU, 0, array.ndim),
            struct.pack("<BBH", code, array.itemsize * 8, 1),
            struct.pack(f"<{array.ndim}qq", *array.shape, array.nbytes),
        ]
    )
