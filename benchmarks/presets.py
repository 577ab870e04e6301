"""What a preset's package costs, with its variants, against one that is built for this machine."""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import TOLERANCE, Case, iter_cases, read_arrays, relative_error
from benchmarks.checks import fail_for
from benchmarks.compare import Installation, find_installation
from benchmarks.models import ORIGINALS
from benchmarks.processes import Finished, run_rtvm, run_tvmdeploy, timing_flags
from benchmarks.tables import print_load, print_table, with_quartiles, with_range
from tvmdeploy.measure import interleave, paired_ratio

# Each preset, and the option that leaves only its baseline variant.
_PRESETS = {"android-arm64": "-mcpu=generic", "linux-x86-64": "-mcpu=x86-64"}
_RUNS_HERE = "linux-x86-64"
_MAX_GROWTH, _MAX_COMPILE_RATIO = 1.15, 2
# A smaller model's package is mostly code.
_JUDGED_BYTES = 1e6
# A tie may round either way in two kernels, and later layers carry that on.
_QUANTIZED_TOLERANCE = 0.2
_TURN_MS = 200


def _compile(side: Installation, case: Case, target: str, package: Path) -> Finished:
    arguments = [*case.compile_arguments(package), "--no-cache", "--target", target]
    return run_tvmdeploy(*arguments, python=side.python, env=side.environment)


def _time_compiles(
    case: Case, preset: str, sides: Sequence[Installation], rounds: int
) -> tuple[list[str], float]:
    """The cells, and the median ratio. Leaves the preset's package in the case's folder."""
    one = f"{preset} {_PRESETS[preset]}"
    commands = {
        "all": functools.partial(_compile, sides[0], case, preset, case.folder / f"{preset}.tar"),
        "one": functools.partial(_compile, sides[-1], case, one, case.folder / "one.tar"),
    }
    done = list(interleave(commands, rounds).values())
    ratios = [(a.wall_s / b.wall_s, a.cpu_s / b.cpu_s) for a, b in zip(*done, strict=True)]
    walls, cpus = zip(*ratios, strict=True)
    seconds = [f"{statistics.median(each.wall_s for each in side):.1f}" for side in done]
    return [*seconds, with_range(walls), with_range(cpus)], statistics.median(walls)


def _time_runs(
    case: Case, packages: Sequence[Path], threads: int, rounds: int
) -> tuple[list[object], float]:
    """The cells, and the difference between the two packages' outputs."""
    flag, saved = f"--threads={threads}", [each.with_suffix(".npz") for each in packages]
    first = [
        run_rtvm(package, case.inputs_file, flag, f"--output={file}")
        for package, file in zip(packages, saved, strict=True)
    ]
    runs = math.ceil(_TURN_MS / max(min(report["first_run_ms"] for report in first), 0.1))
    flags = [flag, *timing_flags(2, max(runs, 2))]
    sides = {p: functools.partial(run_rtvm, p, case.inputs_file, *flags) for p in packages}
    reports = list(interleave(sides, rounds).values())
    loads = [[each["load_ms"]["total"] for each in side] for side in reports]
    starts = [[e["load_ms"]["total"] + e["first_run_ms"] for e in side] for side in reports]
    steady = [[each["median_ms"] for each in side] for side in reports]
    medians = (f"{statistics.median(times):.1f}" for times in (*loads, *starts, steady[0]))
    ratio = with_quartiles(paired_ratio(steady[0], steady[1]))
    ours, theirs = (list(read_arrays(file).values()) for file in saved)
    return [first[0]["variant"], *medians, ratio], relative_error(ours, theirs)


def run(options: argparse.Namespace) -> None:
    sides = [find_installation("candidate", sys.executable, options.folder)]
    if options.against:
        sides.append(find_installation("baseline", options.against, options.folder))
    size_rows, run_rows, wrong, large, slow = [], [], [], [], []
    compile_rows: list[list[str]] = []
    for case in iter_cases(options):
        if not compile_rows:
            # An installation's first compilation also fills the caches of bytecode and of zig.
            _time_compiles(case, _RUNS_HERE, sides, rounds=1)
        for preset in _PRESETS:
            cells, ratio = _time_compiles(case, preset, sides, options.compile_rounds)
            compile_rows.append([case.name, preset, *cells])
            slow += [case.name] if options.against and ratio > _MAX_COMPILE_RATIO else []
        own = case.compile("own", verify=False)
        size = (case.tflite or case.model).stat().st_size
        packages = [*(case.folder / f"{preset}.tar" for preset in _PRESETS), own]
        growths = [package.stat().st_size / size for package in packages]
        size_rows.append([case.name, f"{size / 1e6:.1f}", *(f"{each:.2f}" for each in growths)])
        large += [case.name] if size >= _JUDGED_BYTES and max(growths[:-1]) > _MAX_GROWTH else []
        for threads in options.threads:
            pair = [case.folder / f"{_RUNS_HERE}.tar", own]
            timed, error = _time_runs(case, pair, threads, options.rounds)
            run_rows.append([case.name, threads, *timed])
            tolerance = _QUANTIZED_TOLERANCE if case.name in ORIGINALS else TOLERANCE
            wrong += [case.name] if error > tolerance else []

    headings = ["Model", "Its file (MB)", *_PRESETS, "This machine"]
    print_table("Package size over the model's", headings, size_rows)
    headings = ["Model", "Threads", "Variant", "Load (ms)", "Its own (ms)", "With a first run (ms)"]
    headings += ["Its own (ms)", "Steady run (ms)", "Over its own (quartiles)"]
    print_table(f"{_RUNS_HERE} against this machine's own package", headings, run_rows)
    headings = ["Model", "Preset", "All variants (s)", "One (s)", "Ratio (range)", "Of CPU time"]
    print_table(
        f"Compile time, against one variant by the {sides[-1].role}", headings, compile_rows
    )
    print_load()
    fail_for(wrong, "the two packages' outputs differ")
    fail_for(large, f"a preset's package is more than {_MAX_GROWTH} times its model")
    fail_for(slow, f"all variants take more than {_MAX_COMPILE_RATIO} times as long as one")
