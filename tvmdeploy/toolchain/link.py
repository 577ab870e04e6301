"""Links object files into mod.so with zig's lld, which serves every target without a sysroot."""

import importlib.util
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain.target import Target

_EMULATIONS = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux", "armv7": "armelf_linux_eabi"}


def zig_path() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise MissingDependencyError("the linker is missing. Run: pip install ziglang")
    return Path(spec.origin).with_name("zig")


def link_library(objects: Sequence[Path], target: Target, folder: Path) -> bytes:
    """`folder` takes the intermediate files."""
    linker = [str(zig_path()), "ld.lld", "-m", _EMULATIONS[target.arch], "-shared"]
    (folder / "empty.ld").write_text("")
    # Naming libm as a dependency lets mod.so load in a process that has not loaded libm globally.
    # An empty library of the same name is enough for the linker to record that.
    libm = "libm.so" if target.is_android else "libm.so.6"
    _run([*linker, "-soname", libm, "-o", "libm.stub", "empty.ld"], folder)
    # A response file, because a large model's objects would overflow the command line.
    (folder / "objects.txt").write_text("\n".join(path.name for path in objects))
    layout = ["-z", "max-page-size=16384", "-z", "noexecstack", "--hash-style=both"]
    inputs = ["@objects.txt", "libm.stub"]
    _run([*linker, *layout, "--strip-all", "-Bsymbolic", "-o", "mod.so", *inputs], folder)
    return (folder / "mod.so").read_bytes()


def _run(command: list[str], folder: Path) -> None:
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode:
        raise MissingDependencyError(
            f"the linker failed: {process.stderr.strip()}. Check that {folder.parent} has free "
            "space, or reinstall the linker with: pip install --force-reinstall ziglang"
        )
