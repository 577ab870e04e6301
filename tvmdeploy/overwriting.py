"""The rule for every command: an output replaces none of its inputs, and no other output."""

import contextlib
import os
import stat
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import StrPath, check_writable
from tvmdeploy.frontend.external_data import external_locations
from tvmdeploy.frontend.formats.choice import SAVED_MODEL_FILE, is_model_file
from tvmdeploy.frontend.formats.contents import model_files
from tvmdeploy.frontend.generative.kinds import fingerprint_files, is_generative
from tvmdeploy.package.manifest import LIBRARY, MEMBER_NAMES, PROGRAMS


def check_outputs(outputs: Iterable[object], *options: Mapping[str, object]) -> None:
    """Raise before the work what writing `outputs` would raise, or what it would destroy."""
    paths = [path for path in outputs if isinstance(path, str | os.PathLike)]
    refuse_overwriting(paths, *options)
    for path in paths:
        check_writable(path)


def refuse_overwriting(outputs: Iterable[object], *options: Mapping[str, object]) -> None:
    """`options` are a command's, by keyword, and `_INPUTS` knows which of them name files.

    Whatever is no path, such as None or arrays, is skipped here and among `outputs`.
    """
    written: dict[Hashable, StrPath] = {}
    for path in outputs:
        if isinstance(path, str | os.PathLike) and (identity := _identity(path)):
            if identity in written:
                raise UsageError(f"two outputs go to {path}. Give each its own path.")
            written[identity] = path
    # Searching a model for its external data would slow a hit in the compile cache.
    may_be_weights = any(map(_may_be_weights, written.values()))
    inputs = dict.fromkeys(entry for each in options for entry in input_paths(each).items())
    for name, given in inputs:
        title, parts_of = _INPUTS[name]
        files = [given] if name == "history" or os.access(given, os.F_OK) else []
        # An input that cannot be read is its reader's to explain.
        with contextlib.suppress(InputError, OSError, ValueError):
            if may_be_weights or parts_of not in (_model_parts, _package_or_model_parts):
                files += parts_of(given)
        for file in files:
            if (output := written.get(_identity(file))) is not None:
                what = f"{title} {given}" if file == given else f"{file}, part of {title} {given}"
                raise UsageError(f"writing {output} would replace {what}. Choose another path.")


def input_paths(options: Mapping[str, object]) -> dict[str, Path]:
    values = {name: options.get(name) for name in _INPUTS}
    return {name: Path(v) for name, v in values.items() if isinstance(v, str | os.PathLike)}


def _identity(path: StrPath) -> Hashable:
    """The same for all names of a file. None for a device such as /dev/null, which keeps none."""
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        future = Path(os.path.realpath(path))
        return _identity(future.parent), future.name
    except (OSError, ValueError):
        return None
    return None if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


def _may_be_weights(output: StrPath) -> bool:
    """False for what cannot be part of a model or of a package's folder: nothing, or a tar."""
    try:
        if not Path(output).is_file():
            return False
        with Path(output).open("rb") as file:
            return file.read(len(LIBRARY) + 1) != f"{LIBRARY}\0".encode()
    except OSError:
        return True


def _model_parts(model: Path) -> list[Path]:
    if model.is_dir() and is_generative(model, None):
        return fingerprint_files(model)
    if model.is_dir() or model.name == SAVED_MODEL_FILE:
        files = model_files(model, "savedmodel")
        return [*files, *files[0].parent.glob("*.pb")]
    # Reading a pipe would take its content away from the compiler.
    locations = external_locations(model) if model.is_file() else ()
    return [model.parent / location for location in locations if location]


def _package_or_model_parts(path: Path) -> list[Path]:
    if is_model_file(path) or (path.is_dir() and is_generative(path, None)):
        return _model_parts(path)
    return [path / name for name in (*MEMBER_NAMES, PROGRAMS)] if path.is_dir() else []


def _array_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix.lower() in (".npz", ".npy")]


def _history_parts(history: Path) -> list[Path]:
    # SQLite takes a file named like its journal for one, and deletes it.
    real = os.path.realpath(history)
    named = [Path(f"{real}{suffix}") for suffix in ("-journal", "-wal", ".packages")]
    return [*named, *named[-1].rglob("*")]


def _no_parts(path: Path) -> list[Path]:
    return []


# By keyword: what messages call the file, and the other files that belong to it.
_INPUTS: dict[str, tuple[str, Callable[[Path], list[Path]]]] = {
    "model": ("the model", _model_parts),
    "float_model": ("the model", _model_parts),
    "package": ("the input", _package_or_model_parts),
    "inputs": ("the inputs", _array_files),
    "calibration": ("the calibration data", _array_files),
    "history": ("the history", _history_parts),
    "audio": ("the audio", _no_parts),
    "prompt_file": ("the prompt in", _no_parts),
    "input_values": ("the input values", _no_parts),
    "expected_outputs": ("the expected outputs", _no_parts),
    "tuning_records": ("the records", _no_parts),
    "key_file": ("the key file", _no_parts),
    "target": ("the target", _no_parts),
    "target_host": ("the target", _no_parts),
    "config": ("the config", _no_parts),
    "ssh_config": ("the ssh configuration", _no_parts),
    "suite": ("the suite", _no_parts),
    "profile": ("the profile", _no_parts),
    "cross_compiler": ("the cross compiler", _no_parts),
    "opencl_library": ("the OpenCL library", _no_parts),
}
