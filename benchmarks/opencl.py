"""The OpenCL path on this machine's device, against the CPU path and TVM's dlight schedules.

On PoCL the device is the CPU, so the figures say nothing about a GPU.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np

import tvmdeploy
from benchmarks.cases import TOLERANCE, Case, iter_cases, read_arrays
from benchmarks.checks import fail_for
from benchmarks.dlight_baseline import NotImportedError, compile_with_dlight
from benchmarks.processes import run_rtvm, timing_flags
from benchmarks.tables import print_table, with_range
from tvmdeploy.errors import CheckError
from tvmdeploy.measure import interleave

Report = dict[str, Any]
_FAMILIES = {"this device": "opencl, llvm", "generic": "opencl -device=generic, llvm"}
# These operators are pinned to the CPU in one more build, whose outputs are checked too.
_PINNED_OPERATORS = {"minilm": "Softmax"}
# A package whose inference takes longer than this is run once a round.
_SLOW_MS = 1000


class _Side:
    """A package that has run once from source, which filled its program cache."""

    def __init__(self, case: Case, package: Path, device: str) -> None:
        self._inputs, self._package, self._device = case.inputs_file, package, device
        self.outputs = package.with_suffix(".npz")
        programs = package.with_suffix(".programs")
        self._flags = [f"--output={self.outputs}", f"--pre-compiled={programs}"]
        self.uncached = self.run()
        if self.run()["median_ms"] <= _SLOW_MS:
            self._flags += timing_flags(2, 10)

    def run(self) -> Report:
        return run_rtvm(self._package, self._inputs, *self._flags, device=self._device)


def _start_s(report: Report) -> float:
    return float(report["load_ms"]["total"] + report["first_run_ms"]) / 1e3


def _speed_cells(reports: dict[str, list[Report]], family: str) -> list[str | None]:
    sides = (family, "cpu", "dlight")
    own, cpu, stock = ([r["median_ms"] for r in reports.get(side, [])] for side in sides)
    medians = [f"{np.median(times):.2f}" if times else None for times in (own, cpu, stock)]
    speed_up = with_range(np.divide(stock, own), digits=1) if stock else None
    return [*medians, with_range(np.divide(own, cpu)), speed_up]


def _start_cells(uncached: Report, cached: list[Report]) -> list[str]:
    if any(report["program_cache"] != "hit" for report in cached):
        raise CheckError("the runner did not use its program cache, so no cached start was timed.")
    starts = [_start_s(report) for report in cached]
    excess = [_start_s(report) - 2 * report["median_ms"] / 1e3 for report in cached]
    return [f"{_start_s(uncached):.1f}", f"{np.median(starts):.2f}", with_range(excess)]


def _largest_error(case: Case, sides: dict[str, _Side]) -> float:
    outputs = [read_arrays(side.outputs) for side in sides.values()]
    if operator := _PINNED_OPERATORS.get(case.name):
        split = case.compile("split", target=_FAMILIES["this device"], pin_cpu=[operator])
        outputs.append(dict(tvmdeploy.run(split, case.inputs, pre_compiled=False).outputs))
    return max(map(case.error, outputs))


def run(options: argparse.Namespace) -> None:
    os.environ["POCL_KERNEL_CACHE"] = "0"
    speeds, starts, errors = [], [], {}
    for case in iter_cases(options):
        packages = {name: case.compile(name, target=target) for name, target in _FAMILIES.items()}
        try:
            baseline = compile_with_dlight(case.model, case.folder / "dlight.tar", case.shapes)
            packages["dlight"] = baseline.path
        except NotImportedError as error:
            print(f"{case.name} has no dlight side, since TVM cannot import it: {error}\n")
        sides = {name: _Side(case, package, "opencl") for name, package in packages.items()}
        sides["cpu"] = _Side(case, case.compile("cpu"), "cpu")
        reports = interleave({name: side.run for name, side in sides.items()}, options.rounds)
        for name in _FAMILIES:
            speeds.append([case.name, name, *_speed_cells(reports, name)])
            starts.append([case.name, name, *_start_cells(sides[name].uncached, reports[name])])
        errors[case.name] = _largest_error(case, sides)
    times = ["OpenCL (ms)", "CPU path (ms)", "dlight (ms)"]
    ratios = ["Time over CPU path", "Speed-up over dlight"]
    print_table("Inference", ["Model", "Family", *times, *ratios], speeds)
    times = ["Uncached (s)", "Cached (s)", "Cached, less two steady runs (s)"]
    print_table("Load and first run", ["Model", "Family", *times], starts)
    print_table("Largest error", ["Model", "Error"], ([n, f"{e:.0e}"] for n, e in errors.items()))
    fail_for(
        (name for name, error in errors.items() if error > TOLERANCE),
        f"outputs differ from ONNX Runtime's by more than {TOLERANCE}",
    )
