"""Prices blocks of AArch64 instructions with llvm-mca, each as if it ran in a loop of its own."""

import contextlib
import hashlib
import re
import sqlite3
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.arm.cores import Core
from benchmarks.arm.emulation import Runs, count_instructions, require_program
from benchmarks.processes import run_command
from tvmdeploy.toolchain.cache import cache_folder

LLVM_VERSION = 22
# The share of the executed instructions whose blocks are priced. The rest get their mean price.
_COVERED = 0.995
# Enough iterations that filling the pipeline hardly counts, by the most instructions in a block.
_ITERATIONS = {32: 100, 128: 40, 512: 12, 1 << 30: 4}
# llvm-mca charges a call 100 cycles, drains the pipeline for a hint, and lacks the X2's atomics.
_MISPRICED = re.compile(r"(blr?|hint|bti|(pac|aut|cas|swp|(ld|st)(add|set|clr|eor))\w*)\b.*")


@dataclass(frozen=True)
class Prices:
    blocks: dict[bytes, float]
    per_instruction: float

    def of(self, code: bytes) -> float:
        return self.blocks.get(code, len(code) // 4 * self.per_instruction)

    def cycles(self, runs: Runs) -> float:
        return sum(self.of(code) * times for code, times in runs.items())


def price(core: Core, runs: Runs) -> Prices:
    """Prices are kept on disk, so that only new blocks cost time."""
    hot, covered, wanted = [], 0, _COVERED * count_instructions(runs)
    for code in sorted(runs, key=lambda code: (-len(code) * runs[code], code)):
        if covered < wanted:
            hot.append(code)
            covered += len(code) // 4 * runs[code]
    path = cache_folder() / "cycles" / f"prices-{LLVM_VERSION}-{core.model}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    keys = {code: hashlib.sha256(code).digest() for code in hot}
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as store, store:
        store.execute("CREATE TABLE IF NOT EXISTS prices (block BLOB PRIMARY KEY, cycles REAL)")
        query = "SELECT cycles FROM prices WHERE block = ?"
        known = {code: row[0] for code in hot for row in store.execute(query, [keys[code]])}
        new = _simulate(core, [code for code in hot if code not in known])
        rows = [(keys[code], cycles) for code, cycles in new.items()]
        store.executemany("INSERT OR REPLACE INTO prices VALUES (?, ?)", rows)
    known |= new
    return Prices(known, sum(known[code] * runs[code] for code in hot) / covered)


def disassemble(blocks: Sequence[bytes]) -> list[list[str]]:
    text = "\n".join(" ".join(map(hex, code)) for code in blocks)
    listing = _llvm("llvm-mc", ["--disassemble", "-triple=aarch64", "-mattr=+all"], text)
    stripped = (" ".join(line.partition("//")[0].split()) for line in listing.splitlines())
    lines = [line for line in stripped if line not in ("", ".text")]
    assert len(lines) == sum(map(len, blocks)) // 4, "llvm-mc does not know an instruction"
    remaining = iter(lines)
    return [[next(remaining) for _ in range(len(code) // 4)] for code in blocks]


def _simulate(core: Core, blocks: Sequence[bytes]) -> dict[bytes, float]:
    regions: dict[int, dict[bytes, str]] = {}
    for code, lines in zip(blocks, disassemble(blocks) if blocks else [], strict=True):
        iterations = next(count for most, count in _ITERATIONS.items() if len(lines) <= most)
        body = "\n".join("nop" if _MISPRICED.fullmatch(line) else line for line in lines)
        regions.setdefault(iterations, {})[code] = f"# LLVM-MCA-BEGIN\n{body}\n# LLVM-MCA-END\n"
    prices: dict[bytes, float] = {}
    for iterations, sources in regions.items():
        flags = ["-mtriple=aarch64", f"-mcpu={core.model}", f"-iterations={iterations}"]
        flags += ["-all-views=0", "-summary-view"]
        report = _llvm("llvm-mca", flags, "".join(sources.values()))
        totals = re.findall(r"Total Cycles:\s+(\d+)", report)
        prices |= {code: int(n) / iterations for code, n in zip(sources, totals, strict=True)}
    return prices


def _llvm(tool: str, flags: Sequence[str], text: str) -> str:
    program = require_program(f"{tool}-{LLVM_VERSION}", f"llvm-{LLVM_VERSION}")
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        (source := Path(folder, "blocks.s")).write_text(text + "\n")
        run_command([program, *flags, source, "-o", report := Path(folder, "report")])
        return report.read_text()
