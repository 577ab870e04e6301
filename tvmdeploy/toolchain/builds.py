"""The ways to cross-compile the runner's sources. bionic.py has Android's default one."""

import abc
import importlib.metadata
import os
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain.commands import Command, zig_path
from tvmdeploy.toolchain.objects import (
    OPTIMISE,
    USE_PRECOMPILED,
    ZIG_OBJECT,
    Unit,
    cxx_runtime_units,
    own_flags,
    precompile_header,
    zig_libraries,
)
from tvmdeploy.toolchain.sources import runner_sources

NDK_VARIABLE = "TVMDEPLOY_NDK"
OLDEST_GLIBC = (2, 17)
OLDEST_ANDROID_API = 24

_LLD_EMULATIONS = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux", "armv7": "armelf_linux_eabi"}
_NDK_TARGETS = {
    "aarch64": "aarch64-linux-android",
    "armv7": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
}
# Sources that a load passes through once, and in which it spends no time to speak of.
_RUN_ONCE = {
    "api": "loading metadata npz_files",
    "package": "manifest package params plan signature sizes steps tar",
    "runtime": "cpu_topology deriver elf_file program step_errors tensor_table variants",
}


@dataclass(frozen=True)
class Build(abc.ABC):
    """A compiler and a C library. Every command runs in one temporary folder."""

    arch: str
    remedy = "Check the cache's free space, or run: pip install --force-reinstall ziglang"

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    def cipher_target(self) -> str:
        """zig's name for a target with the same calling convention."""
        return zig_target(self.arch, "musl")

    def compiler_version(self) -> str:
        return zig_version()

    @abc.abstractmethod
    def compiler(self) -> Command:
        """For the runner's own sources."""

    def compiler_for(self, source: Path) -> Command:
        return self.compiler()

    def runtime(self) -> list[Unit]:
        """What the system lacks of a C++ runtime."""
        return []

    def prepare(self, folder: Path) -> list[Command]:
        """Commands that make what `compiler` and the linkers need."""
        return []

    @abc.abstractmethod
    def program_linker(self) -> Command: ...

    @abc.abstractmethod
    def library_linker(self, soname: str, exports: Path) -> Command: ...


def page_size(arch: str, *, android: bool) -> int:
    """The largest page that a device may have: 16 KB on Android, 64 KB on AArch64 Linux."""
    return 65536 if arch == "aarch64" and not android else 16384


def zig_target(arch: str, libc: str) -> str:
    """`libc` is "musl" or "gnu"."""
    return f"arm-linux-{libc}eabihf" if arch == "armv7" else f"{arch}-linux-{libc}"


def zig_lld(arch: str) -> Command:
    return [zig_path(), "ld.lld", "-m", _LLD_EMULATIONS[arch]]


def compile_compiler_rt(mode: str, target: str, cpu: str, output: str) -> Command:
    """Compiles the helper functions that LLVM's code calls. `mode` is build-obj or build-lib."""
    flags = [f"-mcpu={cpu}", *ZIG_OBJECT, "-fdata-sections", "-fno-builtin", f"-femit-bin={output}"]
    return [zig_path(), mode, zig_libraries() / "compiler_rt.zig", "-target", target, *flags]


def zig_version() -> str:
    zig_path()  # Names the remedy if zig is absent.
    return importlib.metadata.version("ziglang")


@dataclass(frozen=True)
class ZigBuild(Build):
    """Static with musl, which runs on any Linux kernel, or dynamic against musl or an old glibc."""

    static: bool
    musl: bool = False

    @property
    def name(self) -> str:
        return f"{self.arch}-{'static' if self.static else 'musl' if self.musl else 'glibc'}"

    def compiler(self) -> Command:
        return [*self._cxx(), *USE_PRECOMPILED]

    @property
    def _is_kept_small(self) -> bool:
        """The minimal AArch64 library has a limit on its size."""
        return self.arch == "aarch64" and not self.static

    def compiler_for(self, source: Path) -> Command:
        runs_once = source.stem in _RUN_ONCE.get(source.parent.name, "").split()
        # The precompiled header serves only its own level of optimisation.
        return [*self._cxx(), "-Os"] if runs_once and self._is_kept_small else self.compiler()

    def runtime(self) -> list[Unit]:
        # The C++ runtime mostly handles failures, and -Os takes 3 KB off the AArch64 library.
        return cxx_runtime_units([*self._zig("c++"), *["-Os"] * self._is_kept_small])

    def prepare(self, folder: Path) -> list[Command]:
        # zig builds the C library at its first link. An empty program starts that early.
        (folder / "empty.c").write_text("int main(void) { return 0; }\n")
        return [[*self._linker(), "empty.c", "-o", "empty"], precompile_header(self._cxx(), folder)]

    def program_linker(self) -> Command:
        return [*self._linker(), *([] if self.static else _program_exports())]

    def library_linker(self, soname: str, exports: Path) -> Command:
        return [*self._linker(), *_library_flags(soname, exports)]

    def _linker(self) -> Command:
        # As C, so that zig does not build the whole of libc++.
        return [*self._zig("cc"), *_link_flags(page_size(self.arch, android=False)), "-lunwind"]

    def _cxx(self) -> Command:
        return [*self._zig("c++"), *["-DTVMDEPLOY_STATIC"] * self.static, *own_flags()]

    def _zig(self, driver: str) -> Command:
        target = zig_target(self.arch, "musl")
        if not (self.static or self.musl):
            target = ".".join([zig_target(self.arch, "gnu"), *map(str, OLDEST_GLIBC)])
        flags = ["-target", target, "-mcpu=baseline", *OPTIMISE, *["-fPIC"] * (not self.static)]
        if driver == "c++" and self._is_kept_small:
            # Exceptions need unwind tables only at calls, which takes 9 KB off the library.
            flags += ["-fno-asynchronous-unwind-tables", "-funwind-tables"]
            # free needs no size, and working it out for every string and vector takes 5 KB.
            flags += ["-fno-sized-deallocation"]
        return [zig_path(), driver, *flags]


@dataclass(frozen=True)
class NdkBuild(Build):
    """With the user's own NDK, which also has a C library for 32-bit Android."""

    ndk: Path
    remedy = f"Point {NDK_VARIABLE} at an NDK of r25 or later, or unset it to build without one."

    @property
    def name(self) -> str:
        return f"{self.arch}-ndk"

    @property
    def cipher_target(self) -> str:
        return zig_target(self.arch, "musl").removesuffix("hf")

    def compiler_version(self) -> str:
        properties = self.ndk / "source.properties"
        version = properties.read_text() if properties.is_file() else ""
        return f"{self._clang()[0]} {version} zig {zig_version()}"

    def compiler(self) -> Command:
        return [*self._clang(), "-fPIC", *own_flags()]

    def program_linker(self) -> Command:
        return [*self._linker(), "-pie", *_program_exports()]

    def library_linker(self, soname: str, exports: Path) -> Command:
        return [*self._linker(), *_library_flags(soname, exports)]

    def _linker(self) -> Command:
        page = page_size(self.arch, android=True)
        flags = [*_link_flags(page), f"-Wl,-z,common-page-size={page}"]
        return [*self._clang(), *flags, "-static-libstdc++", "-lm", "-ldl"]

    def _clang(self) -> Command:
        for clang in sorted(self.ndk.glob("toolchains/llvm/prebuilt/*/bin/clang++")):
            return [clang, f"--target={_NDK_TARGETS[self.arch]}{OLDEST_ANDROID_API}", *OPTIMISE]
        raise MissingDependencyError(f"there is no NDK compiler in {self.ndk}. {self.remedy}")


def requested_ndk(arch: str) -> NdkBuild | None:
    """ANDROID_NDK_HOME is no request: Android Studio and CI images set it for other work."""
    folder = os.environ.get(NDK_VARIABLE)
    return NdkBuild(arch, Path(folder).expanduser().absolute()) if folder else None


def _program_exports() -> list[str]:
    return ["-rdynamic", f"-Wl,--version-script={runner_sources() / 'tools' / 'exports.map'}"]


def _library_flags(soname: str, exports: Path) -> list[str]:
    return ["-shared", f"-Wl,-soname,{soname}", "-Wl,-z,defs", f"-Wl,--version-script={exports}"]


def _link_flags(page: int) -> list[str]:
    return ["-s", "-Wl,--gc-sections", f"-Wl,-z,max-page-size={page}"]
