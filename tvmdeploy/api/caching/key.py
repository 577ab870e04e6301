"""The cache's key: a digest of everything that a compile's result depends on."""

import dataclasses
import hashlib
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmdeploy import version
from tvmdeploy.api.request import Request
from tvmdeploy.errors import Error
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.external_data import external_locations
from tvmdeploy.frontend.formats.choice import format_of
from tvmdeploy.frontend.formats.contents import model_files
from tvmdeploy.frontend.formats.extras import CHECKPOINT, converter_versions
from tvmdeploy.frontend.generative.kinds import find_layout, is_generative
from tvmdeploy.toolchain.link import CrossCompiler
from tvmdeploy.toolchain.runner import host_cpu_features, host_runner
from tvmdeploy.toolchain.sources import kernel_imports

_SOURCES = Path(version.__file__).parent
_LIBRARIES = (
    "apache-tvm",
    "apache-tvm-ffi",
    "onnx",
    "onnxruntime",
    "numpy",
    "ml_dtypes",
    "ziglang",
)
_VERSION_TIMEOUT_S = 30


class NoKeyError(Exception):
    """Something that the result depends on cannot be pinned down, so the cache is not used."""


def request_key(request: Request, extra: object) -> str:
    try:
        parts = [_plain(extra), _software(), _plain(host_cpu_features()), _fields(request)]
        if request.check.verify:
            parts.append(_file(host_runner()))
    except (Error, OSError, TypeError, ValueError, subprocess.TimeoutExpired) as error:
        # The compiler explains bad input better, so let it run.
        raise NoKeyError(str(error)) from error
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _fields(record: Any) -> object:
    """Every field of a request or of a record in it. A file counts by its content, not its name."""
    special: dict[str, Callable[[Any], object]] = {
        "source": _fields,
        "build": _fields,
        "model": lambda model: _model(Path(model), record.model_format),
        "input_values": _arrays,
        "calibration": _arrays,
        "tuning_records": _file,
        "linker": _linker,
        # A check that runs out of time fails, and a failed compile is not cached.
        "check": lambda check: _plain(vars(check) | {"check_timeout_s": None}),
    }
    return {
        name: None if value is None else special.get(name, _plain)(value)
        for name, value in vars(record).items()
    }


def _plain(value: Any) -> object:
    """`value` as JSON, distinct for any two values that the compiler could treat differently."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            raise NoKeyError("an array holds objects")
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return {"array": [str(value.dtype), value.shape, hashlib.sha256(content.data).hexdigest()]}
    if isinstance(value, Mapping):
        return {"mapping": [[_plain(name), _plain(item)] for name, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, frozenset):
        return {"set": sorted(value)}
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    raise NoKeyError(f"an option holds a value of type {type(value).__name__}")


def _regular(path: StrPath) -> Path:
    # Reading a pipe would take its content away from the compiler.
    if not Path(path).is_file():
        raise NoKeyError(f"{path} is not a regular file")
    return Path(path)


def _file(path: StrPath) -> str:
    with _regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _arrays(data: Any) -> object:
    if not isinstance(data, str | os.PathLike):
        return _plain(data)
    if not Path(data).is_dir():
        return {"file": _file(data)}
    files = sorted(path for path in Path(data).iterdir() if path.suffix.lower() in (".npz", ".npy"))
    return {"folder": [[path.name, _file(path)] for path in files]}


def _model(model: Path, model_format: str | None) -> object:
    if is_generative(model, model_format):
        layout = find_layout(model)
        versions = converter_versions(CHECKPOINT) if layout.checkpoint else None
        return [[[path.name, _file(path)] for path in layout.files()], versions]
    name = format_of(model, model_format)
    if name == "onnx":
        return _onnx_model(model)
    first, *others = model_files(model, name)
    parts = [[os.path.relpath(path, first.parent), _file(path)] for path in others]
    return [name, _file(first), parts, converter_versions(name)]


def _onnx_model(model: Path) -> object:
    digest = hashlib.sha256()
    locations = external_locations(_regular(model), digest.update)
    if None in locations:
        raise NoKeyError("the model names its external data in an unusual way")
    folders = (model.parent.resolve(), model.resolve().parent)
    external = {}
    for location in sorted(each for each in locations if each is not None):
        path = (model.parent / location).resolve()
        is_usable = any(map(path.is_relative_to, folders)) and path.is_file()
        external[location] = _file(path) if is_usable else None
    return ["onnx", digest.hexdigest(), external]


def _linker(linker: CrossCompiler) -> object:
    # The linker may be a wrapper script, so its own content does not show an upgrade.
    printed = subprocess.run(
        [linker.program, "--version"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_VERSION_TIMEOUT_S,
    ).stdout
    paths = _named_paths(linker.options)
    files = [_file(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113 (never raises)
    return [linker.program, _file(linker.program), printed.hex(), linker.options, files]


def _named_paths(options: Sequence[str]) -> Iterator[str]:
    """Whatever in a linker's options may be a file that it reads."""
    words = [word for option in options for word in re.split("[,=@]", option)]
    yield from (*options, *words, *_values_of("-T", words))
    for folder, name in itertools.product(_values_of("-L", words), _values_of("-l", words)):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.a", f"lib{name}.so"]
        yield from (f"{folder}/{file}" for file in files)


def _values_of(flag: str, words: list[str]) -> list[str]:
    pairs = itertools.pairwise([*words, ""])
    return [word.removeprefix(flag) or after for word, after in pairs if word.startswith(flag)]


def _software() -> object:
    """The libraries' versions, and our own sources, which may be edited without a new version."""
    digest = hashlib.sha256()
    for path in sorted(_SOURCES.rglob("*.py")):
        content = path.read_bytes()
        if path.stat().st_ctime_ns > version.IMPORTED_NS:
            raise NoKeyError(f"{path} has changed since this process imported tvmdeploy")
        digest.update(f"{path.relative_to(_SOURCES)} {len(content)} ".encode() + content)
    try:
        versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    except importlib.metadata.PackageNotFoundError as error:
        raise NoKeyError(f"the version of {error.name} is unknown") from error
    return [digest.hexdigest(), sorted(kernel_imports()), versions]
