"""The runner's object files, each compiled once for all the programs and libraries that have it."""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.toolchain.cache import cache_folder
from tvmdeploy.toolchain.commands import Command, package_folder, run_commands, zig_path
from tvmdeploy.toolchain.sources import runner_sources

OPTIMISE = ("-O2", "-g0", "-DNDEBUG", "-ffunction-sections", "-fdata-sections")
USE_PRECOMPILED = ("-include-pch", "precompiled.pch")
# For a zig file that becomes one object among C++ ones.
ZIG_OBJECT = ("-OReleaseFast", "-fPIC", "-fstrip", "-ffunction-sections", "-fno-compiler-rt")

# Android keeps x18 for its shadow call stack.
BASELINE_CPUS = {"x86_64": "baseline", "aarch64": "baseline+reserve_x18", "armv7": "baseline"}

# The cipher is compiled with each of these. runner_cpp/cmake/cipher.cmake has the same table.
_CIPHER_FEATURES = {"x86_64": ("", "+aes+avx+pclmul"), "aarch64": ("", "+aes"), "armv7": ("",)}
_INCLUDE = re.compile(rb'^ *# *include *["<]([^">]+)', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """A command that compiles `source` to the file `output` in the current folder."""

    source: Path
    output: str
    command: Command


def sources_in(*parts: str) -> list[Path]:
    return [path for part in parts for path in sorted((runner_sources() / part).rglob("*.cc"))]


def ffi_headers() -> Path:
    return package_folder("tvm_ffi", "apache-tvm-ffi") / "include"


def zig_libraries() -> Path:
    return zig_path().with_name("lib")


def units(compiler: Command, sources: Sequence[Path]) -> list[Unit]:
    names = [f"{source.parent.name}-{source.name}.o" for source in sources]
    return [
        Unit(source, name, [*compiler, "-c", source, "-o", name])
        for source, name in zip(sources, names, strict=True)
    ]


def own_flags() -> list[str]:
    root = runner_sources()
    flags = ["-std=c++17", "-fvisibility=hidden", "-D_FILE_OFFSET_BITS=64"]
    return [*flags, f"-I{root / 'include'}", f"-I{root / 'src'}", f"-I{ffi_headers()}"]


def precompile_header(compiler: Command, folder: Path) -> Command:
    """Makes what USE_PRECOMPILED names. Parsing libc++ only once takes a third off a build."""
    shutil.copy(runner_sources() / "cxx_runtime/precompiled.h", folder)
    flags = ["-x", "c++-header", "precompiled.h", "-fpch-instantiate-templates"]
    # zig's cache could return one that refers to the files of an earlier build.
    return ["env", "ZIG_LOCAL_CACHE_DIR=zig", *compiler, *flags, "-o", USE_PRECOMPILED[1]]


def cxx_runtime_units(compiler: Command) -> list[Unit]:
    """The parts of zig's libc++ that the runner uses."""
    flags = ["-std=c++23", "-w", "-D_LIBCPP_BUILDING_LIBRARY", "-DLIBCXX_BUILDING_LIBCXXABI"]
    # zig ignores the list of exports in a program, and would export all that is not hidden.
    flags += ["-fvisibility=hidden", "-fvisibility-global-new-delete=force-hidden"]
    flags += [f"-I{zig_libraries() / part}" for part in ("libcxx/src", "libcxxabi/src")]
    return units([*compiler, *flags], sources_in("cxx_runtime"))


def cipher_units(arch: str, zig_target: str) -> list[Unit]:
    source = runner_sources() / "src/seal/aes_gcm.zig"
    compiler: Command = [zig_path(), "build-obj", source, "-target", zig_target, *ZIG_OBJECT]
    cpus = [BASELINE_CPUS[arch] + features for features in _CIPHER_FEATURES[arch]]
    names = {cpu: f"aes_gcm-{cpu}.o" for cpu in cpus}
    return [
        Unit(source, name, [*compiler, "-fno-stack-check", f"-mcpu={cpu}", f"-femit-bin={name}"])
        for cpu, name in names.items()
    ]


def digest_of(text: str, files: Sequence[Path]) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogateescape"))
    for path in files:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def project_files(*suffixes: str) -> list[Path]:
    parts = ("android", "cxx_runtime", "include", "minimal", "src", "tools")
    paths = [path for part in parts for path in sorted((runner_sources() / part).rglob("*"))]
    return [path for path in paths if path.suffix in suffixes]


def system_headers() -> list[Path]:
    """Those that the compiler's version does not stand for."""
    foreign = [ffi_headers() / name for name in ("tvm/ffi/c_api.h", "dlpack/dlpack.h")]
    return [*sorted((runner_sources() / "android/bionic/include").glob("*.h")), *foreign]


def _included_by(path: Path) -> list[Path]:
    """The project's files that it may include, whatever the conditions."""
    root = runner_sources()
    names = map(os.fsdecode, _INCLUDE.findall(path.read_bytes()))
    headers = [at / name for name in names for at in (path.parent, root / "include", root / "src")]
    return [header for header in headers if header.is_file() and header.is_relative_to(root)]


class ObjectCache:
    """An object is kept under a hash of its compiler, its command, and the files that it reads."""

    def __init__(self, name: str, compiler_version: str) -> None:
        self._folder = cache_folder() / "objects" / name
        self._common = digest_of(compiler_version, system_headers())
        self._paths: dict[str, Path] = {}
        self._included_by = functools.cache(_included_by)

    def path(self, unit: Unit) -> Path:
        # Installs in different folders share what is the same.
        command = " ".join(map(str, unit.command)).replace(str(runner_sources()), "")
        if command not in self._paths:
            key = digest_of(self._common + command, self._with_includes(unit.source))
            self._paths[command] = self._folder / f"{key}-{unit.output}"
        return self._paths[command]

    def lacking(self, wanted: Sequence[Unit]) -> list[Unit]:
        return [unit for unit in wanted if not self.path(unit).is_file()]

    def compile(
        self,
        wanted: Sequence[Unit],
        folder: Path,
        on_finish: Callable[[], None],
        beside: Sequence[Command] = (),
    ) -> None:
        """Works in `folder`, and runs the commands `beside` at the same time."""
        self._folder.mkdir(parents=True, exist_ok=True)
        outputs = {id(unit.command): unit for unit in wanted}

        def keep(command: Command) -> None:
            if unit := outputs.get(id(command)):
                (folder / unit.output).replace(self.path(unit))
            on_finish()

        run_commands([*beside, *(unit.command for unit in wanted)], folder, keep)

    def _with_includes(self, source: Path) -> list[Path]:
        found, seen = [source], {source}
        for path in found:
            for header in self._included_by(path):
                if header not in seen:
                    seen.add(header)
                    found.append(header)
        return found
