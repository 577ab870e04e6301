"""What one inference of a package executes in the static AArch64 runner, kernel by kernel."""

import io
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from benchmarks.arm.cores import Core
from benchmarks.arm.emulation import CLOCK_GETTIME, Runs, trace
from benchmarks.arm.products import hollow
from tvmdeploy.errors import InputError
from tvmdeploy.package import Package
from tvmdeploy.package.checksums import file_checksum
from tvmdeploy.package.manifest import GRAPH, LIBRARY
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner_build import build_runner

RUNNER = "(runner)"
_PREFIX, _PAGE = "__tvm_ffi_", 4096


@dataclass(frozen=True)
class Inference:
    """`calls` has each kernel's symbol and blocks, in order, after those of the runner's start.

    What the runner does after a kernel's entry, such as memset or the next call, is that kernel's.
    """

    variant: str
    calls: list[tuple[str, Runs]]

    def runs(self) -> Runs:
        total: Runs = Counter()
        for _, runs in self.calls:
            total.update(runs)
        return total


def static_runner() -> Path:
    return build_runner(ZigBuild("aarch64", static=True))


def count_inference(
    path: Path, core: Core, flags: Sequence[str] = (), *, exact: bool, runner: Path | None = None
) -> Inference:
    """Unless `exact`, the library is hollow, which is faster and gives wrong outputs."""
    package = Package(path)
    if package.target.arch != "aarch64":
        raise InputError(f"{path} is for {package.target.arch}. Compile it for android-arm64.")
    with package.members[LIBRARY].open() as file:
        library = file.read()
    entries, originals = _entries(library), None
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        if not exact:
            (library,), originals = hollow([library])
            _unpack_with(package, library, path := Path(folder))
        command = [runner or static_runner(), f"--model={path}"]
        command += ["--device=cpu", "--threads=1", "--no-verify-weights", "--quiet", "--json=-"]
        # The peers, too, have their inputs in place before they are counted.
        command += ["--zero-copy"]
        spans, report = trace(core, [*command, *flags], CLOCK_GETTIME, entries)
    # The runner reads the clock around its inference, and may have called kernels while loading.
    if not (with_kernels := [span for span in spans if len(span) > 1]):
        raise InputError(
            f"{package.path} calls no kernel on the CPU, so there is nothing to count."
        )
    calls = [
        (RUNNER if each.entry is None else entries[each.entry], each.runs(originals))
        for each in with_kernels[-1]
    ]
    return Inference(json.loads(report)["variant"], calls)


def _entries(library: bytes) -> dict[int, str]:
    """The kernels, by their distance from the first page of code."""
    elf = ELFFile(io.BytesIO(library))
    segments = elf.iter_segments("PT_LOAD")
    start = next((each["p_vaddr"] for each in segments if each["p_flags"] & P_FLAGS.PF_X), 0)
    table = elf.get_section_by_name(".dynsym")
    assert isinstance(table, SymbolTableSection)
    return {
        symbol["st_value"] - start // _PAGE * _PAGE: symbol.name.removeprefix(_PREFIX)
        for symbol in table.iter_symbols()
        if symbol.name.startswith(_PREFIX) and symbol["st_info"]["type"] == "STT_FUNC"
    }


def _unpack_with(package: Package, library: bytes, folder: Path) -> None:
    for name in package.members.keys() - {GRAPH, LIBRARY}:
        with package.members[name].open() as source, (folder / name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
    checksums = package.graph["metadata"]["checksums"]
    checksums[LIBRARY] = file_checksum([library])
    checksums.pop(GRAPH, None)
    (folder / GRAPH).write_text(json.dumps(package.graph))
    (folder / LIBRARY).write_bytes(library)
