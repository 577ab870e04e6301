"""mod.params: TVM's parameter file, with fillers that let the runner map the weights in place."""

import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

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


def read_params(file: BinaryIO, size: int) -> Iterator[tuple[str, bytes]]:
    """The name and data of each tensor in a file of `size` bytes. ValueError if it is malformed."""

    def take(count: int) -> bytes:
        if not 0 <= count <= size or len(data := file.read(count)) < count:
            raise ValueError("it ends inside a tensor")
        return data

    def number(layout: str) -> int:
        return struct.unpack(layout, take(struct.calcsize(layout)))[0]

    names = [take(number("<Q")).decode() for _ in range(number("<16xQ"))]
    take(8)
    for name in names:
        take(8 * number("<24xi4x"))
        yield name, take(number("<Q"))


def dlpack_dtype(name: str) -> bytes:
    kind = name.rstrip("0123456789")
    return struct.pack("<BBH", _DLPACK_TYPE_CODES[kind], int(name[len(kind) :] or 8), 1)


def _filler(position: int) -> bytes:
    """A whole tensor whose length takes `position` to the next boundary."""
    header_size = len(_tensor_header(np.zeros(1, np.uint8)))
    padding = np.zeros(ALIGNMENT - (position + header_size) % ALIGNMENT, np.uint8)
    return _tensor_header(padding) + padding.tobytes()


def _tensor_header(array: np.ndarray) -> bytes:
    return b"".join(
        [
            struct.pack("<QQiii", _TENSOR_MAGIC, 0, _DLPACK_CPU, 0, array.ndim),
            dlpack_dtype(array.dtype.name),
            struct.pack(f"<{array.ndim}qq", *array.shape, array.nbytes),
        ]
    )
