"""Cross-compiling libtvm_runner, shared and static, from one set of objects."""

import itertools
import os
import zipfile
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError, UsageError
from tvmdeploy.toolchain import sdk_symbols
from tvmdeploy.toolchain.cache import Progress, cached_file
from tvmdeploy.toolchain.commands import Command, CommandError, run_commands, zig_path
from tvmdeploy.toolchain.library import LIBRARY_NAME
from tvmdeploy.toolchain.runner_build import (
    NDK_VARIABLE,
    OLDEST_GLIBC,
    OPTIMISE,
    NdkBuild,
    RunnerBuild,
    ZigBuild,
    compile_cxx_runtime,
    compile_own,
    content_key,
    link_flags,
    page_size,
    sources_in,
)
from tvmdeploy.toolchain.sources import runner_sources
from tvmdeploy.toolchain.target import Target

ARCHIVE_NAME = "libtvm_runner.a"

_OPTIONAL_FOLDERS = ("npz", "opencl", "seal")


def build_libraries(target: Target, *, minimal: bool, progress: Progress | None = None) -> Path:
    """A cached zip file that holds both libraries."""
    build = _choose_build(target)
    name = target.triple + "-minimal" * minimal

    def make(folder: Path) -> Path:
        objects, linker = _commands(build, target, _sources(minimal), folder)
        done = itertools.count()

        def report() -> None:
            if progress:
                progress(f"Building the {name} library, once: {next(done)}/{len(objects) + 2}")

        try:
            report()
            run_commands(list(objects.values()), folder, report)
            run_commands([[*linker, *objects, "-o", folder / LIBRARY_NAME]], folder, report)
            sdk_symbols.make_private(list(objects), has_cxx_runtime=isinstance(build, ZigBuild))
            run_commands([[zig_path(), "ar", "rcsD", ARCHIVE_NAME, *objects]], folder, report)
        except CommandError as error:
            raise MissingDependencyError(
                f"cannot build the {name} library:\n{error}\n{_remedy(build)}"
            ) from error
        with zipfile.ZipFile(folder / "libraries.zip", "w") as libraries:
            for library in (LIBRARY_NAME, ARCHIVE_NAME):
                libraries.write(folder / library, library)
        return folder / "libraries.zip"

    key = content_key(build, Path(__file__), Path(sdk_symbols.__file__), *sources_in("minimal"))
    return cached_file(f"runners/library-{name}-{key}/libraries.zip", make, progress)


def _choose_build(target: Target) -> RunnerBuild:
    if not target.is_android:
        if target.float_abi != "hard":
            raise UsageError(
                f"there is no library for the soft-float {target.triple}. Use linux-armv7, or "
                f"build {runner_sources()} with CMake and your own toolchain."
            )
        return ZigBuild(target.arch, static=False)
    if ndk := os.environ.get(NDK_VARIABLE):
        return NdkBuild(target.arch, Path(ndk).expanduser().absolute())
    raise MissingDependencyError(
        f"a library for Android needs the NDK's C library. Set {NDK_VARIABLE} to an NDK of r25 or "
        f"later, or add {runner_sources()} to your app's CMake build (see docs/embedding.md)."
    )


def _remedy(build: RunnerBuild) -> str:
    if isinstance(build, NdkBuild):
        return f"Point {NDK_VARIABLE} at an NDK of r25 or later."
    return build.remedy


def _sources(minimal: bool) -> list[Path]:
    if not minimal:
        return sources_in("src")
    replaced = {*sources_in(*(f"src/{name}" for name in _OPTIONAL_FOLDERS))}
    replaced.add(runner_sources() / "src/api/features.cc")
    return [path for path in sources_in("src", "minimal") if path not in replaced]


def _commands(
    build: RunnerBuild, target: Target, sources: list[Path], folder: Path
) -> tuple[dict[Path, Command], Command]:
    """The objects with their commands, and the start of the shared library's link."""
    flags = ["-shared", f"-Wl,-soname,{LIBRARY_NAME}", "-Wl,-z,defs"]
    flags += [f"-Wl,--version-script={runner_sources() / 'src/api/exports.map'}"]
    flags += link_flags(page_size(target.arch, android=target.is_android))
    if isinstance(build, NdkBuild):
        objects = compile_own([*build.compiler(), "-fPIC"], sources, folder)
        return objects, [*build.compiler(), *flags, "-static-libstdc++", "-lm", "-ldl"]
    triple = target.triple.replace("armv7", "arm")
    if "gnu" in triple:
        triple += "." + ".".join(map(str, OLDEST_GLIBC))
    # zig's code for glibc is position-independent anyway, so it shares these objects with rtvm.
    common = ["-target", triple, "-mcpu=baseline", *OPTIMISE, "-fPIC"]
    compiler: Command = [zig_path(), "c++", *common]
    objects = compile_cxx_runtime(compiler, folder) | compile_own(compiler, sources, folder)
    # As C, so that zig does not build the whole of libc++.
    return objects, [zig_path(), "cc", *common, *flags, "-lunwind"]
