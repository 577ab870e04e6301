"""Cross-compiling rtvm, with zig or the Android NDK, and without CMake."""

import hashlib
import importlib.metadata
import itertools
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain.cache import Progress, cached_file
from tvmdeploy.toolchain.commands import (
    Command,
    CommandError,
    package_folder,
    run_commands,
    zig_path,
)
from tvmdeploy.toolchain.sources import runner_sources

NDK_VARIABLE = "ANDROID_NDK_HOME"
OLDEST_GLIBC = (2, 17)

_ANDROID_API = 24
_NDK_TARGETS = {
    "aarch64": "aarch64-linux-android",
    "armv7": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
}
OPTIMISE = ("-O2", "-g0", "-DNDEBUG", "-ffunction-sections", "-fdata-sections")


def page_size(arch: str, *, android: bool) -> int:
    """The largest page that a device may have: 16 KB on Android, 64 KB on AArch64 Linux."""
    return 65536 if arch == "aarch64" and not android else 16384


def zig_target(arch: str, libc: str) -> str:
    """`libc` is "musl" or "gnu"."""
    return f"arm-linux-{libc}eabihf" if arch == "armv7" else f"{arch}-linux-{libc}"


@dataclass(frozen=True)
class ZigBuild:
    """Static with musl, which runs on any Linux kernel, or else dynamic against an old glibc."""

    arch: str
    static: bool

    @property
    def name(self) -> str:
        return f"{self.arch}-{'static' if self.static else 'glibc'}"

    @property
    def remedy(self) -> str:
        return "Check the cache's free space, or run: pip install --force-reinstall ziglang"

    def compiler_version(self) -> str:
        zig_path()  # Names the remedy if zig is absent.
        return importlib.metadata.version("ziglang")

    def commands(self, folder: Path) -> tuple[list[Command], Command]:
        """The commands that can run side by side, and the link that makes `folder`/rtvm."""
        target = zig_target(self.arch, "musl" if self.static else "gnu")
        if not self.static:
            target += "." + ".".join(map(str, OLDEST_GLIBC))
        common = ["-target", target, "-mcpu=baseline", *OPTIMISE]
        zig = zig_path()
        compiler: Command = [zig, "c++", *common]
        own = compile_own(
            [*compiler, *["-DTVMDEPLOY_STATIC"] * self.static], _rtvm_sources(), folder
        )
        runtime = compile_cxx_runtime(compiler, folder)
        # As C, so that zig does not build the whole of libc++.
        page = page_size(self.arch, android=False)
        linker: Command = [zig, "cc", *common, *link_flags(page), "-lunwind"]
        # zig builds the C library at its first link. An empty program starts that now.
        (folder / "empty.c").write_text("int main(void) { return 0; }\n")
        libc: Command = [*linker, folder / "empty.c", "-o", folder / "empty"]
        objects = runtime | own
        exports = [] if self.static else _export_flags()
        return [libc, *objects.values()], [*linker, *exports, *objects, "-o", folder / "rtvm"]


@dataclass(frozen=True)
class NdkBuild:
    """Against Android's own C library, which lets the runner open OpenCL."""

    arch: str
    ndk: Path

    @property
    def name(self) -> str:
        return f"{self.arch}-android"

    @property
    def remedy(self) -> str:
        return (
            f"Point {NDK_VARIABLE} at an NDK of r25 or later, or unset it to use the static runner."
        )

    def compiler_version(self) -> str:
        properties = self.ndk / "source.properties"
        return f"{self._compiler()} {properties.read_text() if properties.is_file() else ''}"

    def commands(self, folder: Path) -> tuple[list[Command], Command]:
        compiler: Command = [*self.compiler(), "-fPIE"]
        objects = compile_own(compiler, _rtvm_sources(), folder)
        flags = ["-pie", "-static-libstdc++", *link_flags(page_size(self.arch, android=True))]
        flags += _export_flags()
        link: Command = [*compiler, *flags, *objects, "-lm", "-ldl", "-o", folder / "rtvm"]
        return list(objects.values()), link

    def compiler(self) -> Command:
        return [self._compiler(), f"--target={_NDK_TARGETS[self.arch]}{_ANDROID_API}", *OPTIMISE]

    def _compiler(self) -> Path:
        for compiler in sorted(self.ndk.glob("toolchains/llvm/prebuilt/*/bin/clang++")):
            return compiler
        raise MissingDependencyError(f"there is no NDK compiler in {self.ndk}. {self.remedy}")


RunnerBuild = ZigBuild | NdkBuild


def build_runner(build: RunnerBuild, progress: Progress | None = None) -> Path:
    """The cached runner, which is built first if its sources or its compiler have changed."""

    def make(folder: Path) -> Path:
        steps, link = build.commands(folder)
        done = itertools.count()

        def report() -> None:
            if progress:
                progress(f"Building the {build.name} runner, once: {next(done)}/{len(steps) + 1}")

        try:
            report()
            run_commands(steps, folder, report)
            run_commands([link], folder, report)
        except CommandError as error:
            raise MissingDependencyError(
                f"cannot build the {build.name} runner:\n{error}\n{build.remedy}"
            ) from error
        return folder / "rtvm"

    return cached_file(f"runners/{build.name}-{content_key(build)}/rtvm", make, progress)


def content_key(build: RunnerBuild, *more: Path) -> str:
    digest = hashlib.sha256(build.compiler_version().encode())
    root, headers = runner_sources(), _ffi_headers()
    sources = [
        path
        for part in ("cxx_runtime", "include", "src", "tools")
        for path in sorted((root / part).rglob("*"))
        if path.suffix in (".cc", ".h", ".inc", ".map")
    ]
    # This file stands for the compiler's flags.
    others = [Path(__file__), headers / "tvm/ffi/c_api.h", headers / "dlpack/dlpack.h"]
    for path in [*sources, *others, *more]:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _ffi_headers() -> Path:
    return package_folder("tvm_ffi", "apache-tvm-ffi") / "include"


def sources_in(*parts: str) -> list[Path]:
    return [path for part in parts for path in sorted((runner_sources() / part).rglob("*.cc"))]


def _rtvm_sources() -> list[Path]:
    return [path for path in sources_in("src", "tools") if path.parent.name != "api"]


def compile_own(compiler: Command, sources: list[Path], folder: Path) -> dict[Path, Command]:
    root = runner_sources()
    flags = ["-std=c++17", "-fvisibility=hidden", "-D_FILE_OFFSET_BITS=64"]
    flags += [f"-I{root / 'include'}", f"-I{root / 'src'}", f"-I{_ffi_headers()}"]
    return _compile([*compiler, *flags], sources, folder)


def compile_cxx_runtime(compiler: Command, folder: Path) -> dict[Path, Command]:
    """The parts of zig's libc++ that the runner uses."""
    libraries = zig_path().with_name("lib")
    flags = ["-std=c++23", "-w", "-D_LIBCPP_BUILDING_LIBRARY", "-DLIBCXX_BUILDING_LIBCXXABI"]
    # zig ignores the list of exports in a program, and would export all that is not hidden.
    flags += ["-fvisibility=hidden", "-fvisibility-global-new-delete=force-hidden"]
    flags += [f"-I{libraries / p}" for p in ("libcxx/src", "libcxxabi/src")]
    return _compile([*compiler, *flags], sources_in("cxx_runtime"), folder)


def _compile(compiler: Command, sources: list[Path], folder: Path) -> dict[Path, Command]:
    """Each object file and the command that makes it."""
    objects: dict[Path, Command] = {}
    for source in sources:
        output = folder / ("-".join(source.relative_to(runner_sources()).parts) + ".o")
        objects[output] = [*compiler, "-c", source, "-o", output]
    return objects


def _export_flags() -> list[str]:
    return ["-rdynamic", f"-Wl,--version-script={runner_sources() / 'tools' / 'exports.map'}"]


def link_flags(page: int) -> list[str]:
    return ["-s", "-Wl,--gc-sections", f"-Wl,-z,max-page-size={page}"]
