"""Writing what an application builds against: headers, libraries and a CMake package."""

import os
import zipfile
from pathlib import Path

from tvmdeploy.errors import InputError
from tvmdeploy.files import atomic_write
from tvmdeploy.toolchain.cache import Progress
from tvmdeploy.toolchain.library_build import build_libraries
from tvmdeploy.toolchain.sources import runner_sources
from tvmdeploy.toolchain.target import Target

_COPIED = {
    "include/tvm_runner.h": "include",
    "include/tvm_runner.hpp": "include",
    "cmake/tvm_runner-config.cmake": "lib/cmake/tvm_runner",
}


def write_sdk(
    target: Target, folder: Path, *, minimal: bool = False, progress: Progress | None = None
) -> None:
    """Replaces the SDK's own files in `folder`, and leaves any others."""
    _require_writable(folder)
    with zipfile.ZipFile(build_libraries(target, minimal=minimal, progress=progress)) as libraries:
        files = {Path("lib", name): libraries.read(name) for name in libraries.namelist()}
    for source, part in _COPIED.items():
        files[Path(part, Path(source).name)] = (runner_sources() / source).read_bytes()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / name) as file:
            file.write(content)


def _require_writable(folder: Path) -> None:
    """Before the long build, and without leaving an empty folder if that fails."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot write the SDK into {existing}. Name a writable folder.")
