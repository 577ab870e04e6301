"""One open package at several sizes, against packages fixed to each size and ONNX Runtime."""

import argparse
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvmdeploy
from benchmarks import models
from benchmarks.cases import Case, loudness_error, make_case, relative_error
from benchmarks.checks import fail_for
from benchmarks.models.open_sized import OPEN_MODELS
from benchmarks.peers.results import Timing
from benchmarks.peers.runtimes import ALTERNATIVES, ONNX_RUNTIME, OURS
from benchmarks.peers.timing import Candidate, time_candidates
from benchmarks.tables import print_load, print_table, with_quartiles
from tvmdeploy.errors import CheckError, InputError
from tvmdeploy.measure import Estimate, paired_ratio

MIN_MEAN_SPEED_UP = 1.25
MAX_COST_OF_OPENNESS = 1.15


@dataclass(frozen=True)
class _Row:
    case: Case
    size: str
    open: Timing
    fixed: Timing | None
    peer: Timing

    @property
    def label(self) -> str:
        return f"{self.case.name} at {self.size} on {self.open.threads}"

    @property
    def speed_up(self) -> Estimate:
        return paired_ratio(self.peer.ms, self.open.ms)

    @property
    def over_fixed(self) -> Estimate | None:
        return paired_ratio(self.open.ms, self.fixed.ms) if self.fixed else None

    def cells(self) -> list[object]:
        times = [f"{statistics.median(each.ms):.1f}" for each in (self.open, self.peer)]
        ratios = map(with_quartiles, (self.speed_up, self.over_fixed))
        megabytes = [round(each.peak_bytes / 1e6) for each in (self.open, self.peer)]
        return [self.case.name, self.size, *times, *ratios, *megabytes, f"{self.open.error:.0e}"]


def _rows(name: str, package: Path, options: argparse.Namespace) -> Iterator[_Row]:
    model, path = OPEN_MODELS[name], models.prepare(name, options.model_folder)
    reference = models.prepare(model.reference or name, options.model_folder)
    for size in model.sizes:
        case = replace(
            make_case(name, reference, model.inputs(size), options.folder),
            tolerance=model.tolerance,
            distance=loudness_error if model.is_chaotic else relative_error,
        )
        # A synthesizer's length follows from the data, so fixing its inputs fixes little.
        is_alone = options.no_fixed or model.is_chaotic
        packages = [package, *([] if is_alone else [case.compile("fixed", verify=False)])]
        for threads in options.threads:
            settings = [{}, *[ALTERNATIVES[ONNX_RUNTIME]] * (threads > 1)]
            sides: list[tuple[str, Path, dict[str, Any]]] = [(OURS, file, {}) for file in packages]
            sides += [(ONNX_RUNTIME, path, extra) for extra in settings]
            timings = time_candidates(
                [
                    Candidate(side, threads, case, file.absolute, extra)
                    for side, file, extra in sides
                ],
                options.rounds,
            )
            if failed := [each for each in timings if each.failure]:
                raise CheckError(f"{failed[0].side} fails on {name} at {size}: {failed[0].failure}")
            (ours, *fixed), peers = timings[: len(packages)], timings[len(packages) :]
            peer = min(peers, key=lambda timing: statistics.median(timing.ms))
            row = _Row(case, "x".join(map(str, size)), ours, next(iter(fixed), None), peer)
            print(threads, *row.cells(), sep=" | ", file=sys.stderr)
            yield row
        if not options.keep_files:
            shutil.rmtree(case.folder)


def _print_times(rows: Sequence[_Row], threads: int) -> float:
    """Returns the geometric mean of the speed-ups."""
    headings = ["Model", "Size", "Open (ms)", "ONNX Runtime (ms)", "Speed-up", "Open over fixed"]
    headings += ["Memory (MB)", "ONNX Runtime's", "Error"]
    mean = statistics.geometric_mean(row.speed_up.median for row in rows)
    costs = [cost.median for row in rows if (cost := row.over_fixed)]
    mean_cost = f"{statistics.geometric_mean(costs):.2f}" if costs else None
    total = ["Geometric mean", "", "", "", f"{mean:.2f}", mean_cost, "", "", ""]
    print_table(f"{threads} thread(s)", headings, [*(row.cells() for row in rows), total])
    return mean


def run(options: argparse.Namespace) -> None:
    if unknown := set(options.models) - OPEN_MODELS.keys():
        raise InputError(f"{min(unknown)!r} has no sizes. Choose among {', '.join(OPEN_MODELS)}.")
    rows: list[_Row] = []
    packages = []
    for name in options.models:
        path, package = models.prepare(name, options.model_folder), options.folder / f"{name}.tar"
        start = time.perf_counter()
        tvmdeploy.compile(path, package, verify=False, cache=False)
        seconds, size = time.perf_counter() - start, package.stat().st_size
        packages.append(
            [name, f"{seconds:.0f}", round(size / 1e6), f"{size / path.stat().st_size:.2f}"]
        )
        rows += _rows(name, package, options)
        if not options.keep_files:
            package.unlink()
    means = {
        threads: _print_times([row for row in rows if row.open.threads == threads], threads)
        for threads in options.threads
    }
    print_table("Open packages", ["Model", "Compile (s)", "MB", "Over the ONNX file"], packages)
    print_load()
    slow = (f"{threads} thread(s)" for threads, mean in means.items() if mean < MIN_MEAN_SPEED_UP)
    fail_for(slow, f"the mean speed-up is under {MIN_MEAN_SPEED_UP}")
    fail_for((row.label for row in rows if row.speed_up.median < 1), "ONNX Runtime is faster")
    costly = (r for r in rows if r.over_fixed and r.over_fixed.median > MAX_COST_OF_OPENNESS)
    fail_for((row.label for row in costly), f"open is over {MAX_COST_OF_OPENNESS} times fixed")
