"""Arrays in files or in memory, read a piece at a time."""

import contextlib
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import StrPath
from tvmdeploy.package.npz import is_bare_array, open_member, read_header, reading

CalibrationData = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | StrPath
UNNAMED = "arr_0"  # what numpy.savez calls the first array that has no name

_REMEDY = "Save the samples with numpy.savez(path, NAME=array), as one regular array of numbers."


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[int], Iterator[np.ndarray]]  # flat, of so many elements but for the last


def stored_groups(data: CalibrationData) -> list[tuple[str, dict[str, StoredArray]]]:
    """The arrays of each file or mapping, with what messages call it."""
    if isinstance(data, str | os.PathLike):
        return [(str(path), _in_file(path)) for path in _files(Path(data))]
    groups = [data] if isinstance(data, Mapping) else data
    if not isinstance(groups, Sequence) or not all(isinstance(g, Mapping) for g in groups):
        raise UsageError(
            f"calibration is of type {type(data).__name__}. Pass a dict of arrays by input name, "
            "a list of such dicts, or the path of an npz file or of a folder of them."
        )
    return [
        ("the calibration data", {name: _in_memory(name, value) for name, value in group.items()})
        for group in groups
    ]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    with reading(path, _REMEDY):
        visible = [each for each in path.iterdir() if not each.name.startswith(".")]
    if not (files := sorted(each for each in visible if each.suffix.lower() in (".npz", ".npy"))):
        raise InputError(f"the folder {path} has no npz files. {_REMEDY}")
    return files


def _in_memory(name: str, value: ArrayLike) -> StoredArray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"the calibration data for {name!r} is not an array ({error}). "
            "Stack samples of one shape, or give a list with a dict of arrays for each size."
        ) from error
    return StoredArray(array.shape, array.dtype, partial(_slices, array))


def _slices(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + size] for start in range(0, array.size, size))


def _in_file(path: Path) -> dict[str, StoredArray]:
    with reading(path, _REMEDY):
        members: dict[str, str | None] = {UNNAMED: None}
        if not is_bare_array(path):
            with zipfile.ZipFile(path) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        arrays = {}
        for name, member in members.items():
            with _opened(path, member) as stream:
                shape, _, dtype = read_header(stream)
            arrays[name] = StoredArray(shape, dtype, partial(_read_pieces, path, member))
        return arrays


def _read_pieces(path: Path, member: str | None, size: int) -> Iterator[np.ndarray]:
    with reading(path, _REMEDY), _opened(path, member) as stream:
        shape, is_fortran, dtype = read_header(stream)
        total = math.prod(shape)

        def read(count: int) -> np.ndarray:
            return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

        if is_fortran:  # each sample is spread over the whole file
            yield from _slices(read(total).reshape(shape, order="F"), size)
        else:
            yield from (read(min(size, total - start)) for start in range(0, total, size))


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with path.open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive, open_member(archive, member) as stream:
            yield stream
