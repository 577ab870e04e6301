"""npz files whose keys are arbitrary tensor names, which `numpy.savez` cannot take as keywords."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tvmdeploy.errors import InputError
from tvmdeploy.files import StrPath, atomic_write

_REMEDY = "Write one with numpy.savez(path, NAME=array)."

# What zipfile and numpy's header parser raise on malformed content.
FORMAT_ERRORS = (
    EOFError,
    MemoryError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(path: StrPath) -> dict[str, np.ndarray]:
    try:
        with Path(path).open("rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                raise InputError(f"{path} is a single unnamed array, not an npz file. {_REMEDY}")
            return load_arrays(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. {_REMEDY}") from error
    except FORMAT_ERRORS as error:
        raise InputError(
            f"{path} is truncated, damaged or not an npz file of numbers ({error}). {_REMEDY}"
        ) from error


def write_npz(path: StrPath, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic_write(path) as file:
        dump_arrays(file, arrays)


def load_arrays(file: IO[bytes]) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        return {
            name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()
        }


def dump_arrays(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """Equal arrays give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A member's size is not known in advance, so allow for one over 4 GiB.
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        return npy.read_array(member, allow_pickle=False)
