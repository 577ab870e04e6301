"""From a session's options to a loaded package, compiling first if it is given a model."""

import os
import tempfile
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tvmdeploy.embedding import c_api
from tvmdeploy.embedding.loaded import NativeSession, open_session
from tvmdeploy.errors import UsageError
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.formats import is_model_file
from tvmdeploy.options import PROCESSORS
from tvmdeploy.package import Package

_DRIVER_OPTIONS = ("opencl_library", "opencl_device")


@dataclass(frozen=True)
class OpenOptions:
    """The keywords of `Session` that are not for compiling."""

    threads: int | None
    device: str | None
    method: str | None
    variant: str | None
    key_file: StrPath | None
    verify_weights: bool
    memory_limit: int | None

    def __post_init__(self) -> None:
        threads: object = self.threads
        if threads is not None and not (
            isinstance(threads, Integral) and 1 <= int(threads) <= c_api.MOST_THREADS
        ):
            raise UsageError(f"threads is {threads!r}. Give 1 to {c_api.MOST_THREADS}.")
        limit: object = self.memory_limit
        if limit is not None and not (isinstance(limit, Integral) and 0 < int(limit) < 2**63):
            raise UsageError(f"memory_limit is {limit!r}. Give a positive number of bytes.")
        if self.device not in (None, *PROCESSORS):
            raise UsageError(f"device is {self.device!r}. Give one of {', '.join(PROCESSORS)}.")


def load(path: StrPath, opening: OpenOptions, options: dict[str, Any]) -> NativeSession:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"a session cannot be made from {type(path).__name__}. "
            "Pass the path of a package or of a model file."
        )
    driver = {name: options[name] for name in _DRIVER_OPTIONS if options.get(name) is not None}
    if isinstance(path, Package) or not (is_model_file(path) or options.get("model_format")):
        if others := sorted(options.keys() - set(_DRIVER_OPTIONS)):
            raise UsageError(
                f"a session of the package {os.fspath(path)} takes no option {', '.join(others)}. "
                "Compile options are for a model file."
            )
        return _open(path, opening, driver)
    if opening.key_file is not None:
        raise UsageError(f"key_file is for a sealed package, and {path} is a model. Leave it out.")
    from tvmdeploy.api.compile import compile_model

    if opening.device and PROCESSORS[opening.device] == "opencl" and options.get("target") is None:
        options = options | {"target": "opencl, llvm"}
    # The library maps the file, which therefore needs no name afterwards.
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        package = compile_model(path, Path(folder, "model.tar"), **options)
        return _open(package, opening, driver)


def _open(path: StrPath, opening: OpenOptions, driver: dict[str, Any]) -> NativeSession:
    package = Package(path, key_file=opening.key_file)
    key = package.seal.key if package.seal else None
    device = (
        PROCESSORS[opening.device] if opening.device else _first_device(package, opening.method)
    )
    options = c_api.SessionOptions(
        device=c_api.DEVICES.index(device),
        method=c_api.encode_name("method", opening.method),
        variant=c_api.encode_name("variant", opening.variant),
        key=key,
        key_size=len(key or b""),
        skip_weight_check=not opening.verify_weights,
        memory_limit=int(opening.memory_limit or 0),
        **{name: os.fsencode(str(value)) for name, value in driver.items()},
    )
    return open_session(package, int(opening.threads or 0), options)


def _first_device(package: Package, name: str | None) -> str:
    """The device of the method's first variant. The library refuses a method that is absent."""
    method = next((each for each in package.methods if each.name == name), package.methods[0])
    return next((each.device for each in method.variants if each.device in c_api.DEVICES), "cpu")
