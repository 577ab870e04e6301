"""Runs an AArch64 program under qemu, and counts the blocks of instructions that it executes."""

import hashlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.arm.cores import Core
from benchmarks.arm.products import restore
from benchmarks.processes import run_command
from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain.cache import cached_file

# How often each block ran, by its bytes.
Runs = Counter[bytes]
CLOCK_GETTIME, GETPPID = 113, 173

_PLUGIN = Path(__file__).with_name("blocks.c")
# The group of branches, exceptions and system instructions.
_BRANCH_MASK, _BRANCH = 0x1C000000, 0x14000000


@dataclass
class Stretch:
    """What ran from one kernel's entry, or from a mark, up to the next of either."""

    entry: int | None
    lines: list[str] = field(default_factory=list)

    def runs(self, originals: np.ndarray | None = None) -> Runs:
        """`originals` are those of a hollow library.

        qemu also ends a block at a page's end and after 512 instructions. Such parts are joined,
        so that a loop's price does not depend on its address.
        """
        counts: Counter[int] = Counter()
        codes: dict[int, bytes] = {}
        for address, count, text in map(str.split, self.lines):
            counts[int(address, 16)] += int(count)
            codes[int(address, 16)] = bytes.fromhex(text)
        runs: Runs = Counter()
        for start in sorted(codes):
            code, times = codes[start], counts[start]
            while times and not _ends_in_branch(code) and counts[start + len(code)] >= times:
                counts[start + len(code)] -= times
                code += codes[start + len(code)]
            if times:
                runs[code if originals is None else restore(code, originals)] += times
        return runs


def _ends_in_branch(code: bytes) -> bool:
    word = int.from_bytes(code[-4:], "little")
    is_hint = word & 0xFFFFF01F == 0xD503201F
    return word & _BRANCH_MASK == _BRANCH and not is_hint


def count_instructions(runs: Runs) -> int:
    return sum(len(code) // 4 * times for code, times in runs.items())


def require_program(name: str, package: str) -> str:
    if (found := shutil.which(name)) is None:
        raise MissingDependencyError(f"{name} is missing. Run: apt-get install {package}")
    return found


def emulator(core: Core) -> list[object]:
    return [require_program("qemu-aarch64", "qemu-user"), "-cpu", core.emulated]


def trace(
    core: Core, command: Sequence[object], mark: int, entries: Iterable[int] = ()
) -> tuple[list[list[Stretch]], str]:
    """What ran before each system call numbered `mark`, and what the program printed.

    `command` may start with options for qemu.
    """
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        log, listed = Path(folder, "blocks"), Path(folder, "entries")
        listed.write_text("".join(f"{entry:x}\n" for entry in entries))
        plugin = f"{_plugin()},out={log},mark={mark},entries={listed}"
        printed = run_command([*emulator(core), "-plugin", plugin, *command]).stdout
        lines = log.read_text().splitlines()
    spans = [[Stretch(None)]]
    for line in lines:
        if line == "mark":
            spans.append([Stretch(None)])
        elif line.startswith("enter"):
            spans[-1].append(Stretch(int(line.split()[1], 16)))
        else:
            spans[-1][-1].lines.append(line)
    return spans[:-1], printed


def _plugin() -> Path:
    def build(folder: Path) -> Path:
        compiler = require_program("cc", "gcc")
        run_command([compiler, "-O2", "-shared", "-fPIC", _PLUGIN, "-o", folder / "blocks.so"])
        return folder / "blocks.so"

    digest = hashlib.sha256(_PLUGIN.read_bytes()).hexdigest()[:16]
    return cached_file(f"cycles/plugin-{digest}/blocks.so", build)
