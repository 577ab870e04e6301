"""Cross-compiling libtvm_runner, shared and static, and the JNI library that contains it."""

import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain import sdk_symbols
from tvmdeploy.toolchain.bionic import BIONIC_ARCHES, BionicBuild
from tvmdeploy.toolchain.builds import NDK_VARIABLE, Build, ZigBuild, requested_ndk
from tvmdeploy.toolchain.cache import Progress
from tvmdeploy.toolchain.commands import run_commands, zig_path
from tvmdeploy.toolchain.library import LIBRARY_NAME
from tvmdeploy.toolchain.objects import Unit, sources_in, units
from tvmdeploy.toolchain.runner_build import build_product
from tvmdeploy.toolchain.sources import runner_sources
from tvmdeploy.toolchain.target import Target

ARCHIVE_NAME = "libtvm_runner.a"
JNI_LIBRARY_NAME = "libtvm_runner_jni.so"

_OPTIONAL_FOLDERS = ("generation", "npz", "opencl", "seal", "state")


def build_libraries(target: Target, *, minimal: bool, progress: Progress | None = None) -> Path:
    """A cached zip file that holds both libraries."""
    build = library_build(target)

    def link(folder: Path, objects: list[Path]) -> Path:
        linker = build.library_linker(LIBRARY_NAME, runner_sources() / "src/api/exports.map")
        if minimal and build == ZigBuild("aarch64", static=False):
            # Only dead code needs zig's compiler-rt, whose 36 KB would replace parts of glibc.
            linker = [*linker, "-rtlib=none", "-Wl,--hash-style=gnu"]
        run_commands([[*linker, *objects, "-o", LIBRARY_NAME]], folder)
        members = [Path(shutil.copy(path, folder)) for path in objects]
        sdk_symbols.make_private(members, has_cxx_runtime=bool(build.runtime()))
        run_commands([[zig_path(), "ar", "rcsD", ARCHIVE_NAME, *members]], folder)
        with zipfile.ZipFile(folder / "libraries.zip", "w") as libraries:
            for library in (LIBRARY_NAME, ARCHIVE_NAME):
                libraries.write(folder / library, library)
        return folder / "libraries.zip"

    what = "minimal library" if minimal else "library"
    return build_product(build, what, "libraries.zip", _sources(minimal), link, progress)


def build_jni_library(
    target: Target, jni_headers: Sequence[Path], progress: Progress | None = None
) -> Path:
    """`jni_headers` are the folders of a JDK's jni.h and jni_md.h."""
    build = library_build(target)

    def link(folder: Path, objects: list[Path]) -> Path:
        exports = runner_sources() / "android/jni/exports.map"
        linker = build.library_linker(JNI_LIBRARY_NAME, exports)
        run_commands([[*linker, *objects, "-o", JNI_LIBRARY_NAME]], folder)
        return folder / JNI_LIBRARY_NAME

    def jni() -> list[Unit]:
        flags = [f"-I{folder}" for folder in jni_headers]
        return units([*build.compiler(), *flags], sources_in("android/jni"))

    sources = sources_in("src")
    return build_product(build, "JNI library", JNI_LIBRARY_NAME, sources, link, progress, jni)


def library_build(target: Target) -> Build:
    """Raises a MissingDependencyError if the target needs a toolchain of the user's."""
    if target.is_android:
        if ndk := requested_ndk(target.arch):
            return ndk
        if target.arch in BIONIC_ARCHES:
            return BionicBuild(target.arch)
        raise MissingDependencyError(
            f"a library for 32-bit Android needs an NDK. Set {NDK_VARIABLE} to r25 or later, "
            f"or add {runner_sources()} to your app's CMake build (see docs/embedding.md)."
        )
    if target.float_abi != "hard":
        raise MissingDependencyError(
            f"there is no library for the soft-float {target.triple}. Use linux-armv7, or "
            f"build {runner_sources()} with CMake and your own toolchain."
        )
    return ZigBuild(target.arch, static=False, musl="musl" in target.triple)


def _sources(minimal: bool) -> list[Path]:
    if not minimal:
        return sources_in("src")
    replaced = {*sources_in(*(f"src/{name}" for name in _OPTIONAL_FOLDERS))}
    replaced |= {runner_sources() / "src/api" / name for name in ("features.cc", "generating.cc")}
    return [path for path in sources_in("src", "minimal") if path not in replaced]
