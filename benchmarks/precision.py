"""Quantized models against a peer and against float32, and each kind of package's size.

The peer reads the same file: LiteRT if that is TFLite, and otherwise ONNX Runtime.
"""

import argparse
import functools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.cases import Arrays, Case, find_case, iter_cases, read_arrays
from benchmarks.checks import fail_for
from benchmarks.models import ORIGINALS, TFLITE_MODELS, example_inputs
from benchmarks.peers.conversion import require_peer
from benchmarks.peers.runtimes import LITERT, ONNX_RUNTIME, RUNTIMES, Run
from benchmarks.processes import run_rtvm, timing_flags
from benchmarks.tables import print_table, speed_up_cells
from tvmdeploy.errors import InputError
from tvmdeploy.measure import interleave
from tvmdeploy.package.npz import write_npz

_MAX_ERROR_RATIO = 1.25
_WARM_UPS, _TURN_MS = 3, 500
# A peer's idle threads spin for a while, which would slow the other side's turn.
_PAUSE_S = 0.2
_FLOAT32_ROUNDS, _FLOAT32_RUNS = 3, 10
_ARM_TARGET = "llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+fullfp16,+dotprod"
_HALF_PRECISIONS: dict[str, dict[str, Any]] = {
    "--weight-dtype float16": {"weight_dtype": "float16"},
    "--weight-dtype bfloat16": {"weight_dtype": "bfloat16"},
    "--mixed-precision, ARMv8.2": {"mixed_precision": True, "target": _ARM_TARGET},
}


def _latency_ms(case: Case, package: Path, threads: int, runs: int) -> float:
    """Steady inference, with the copies in and out."""
    time.sleep(_PAUSE_S)
    flags = [f"--threads={threads}", *timing_flags(_WARM_UPS, runs)]
    return float(run_rtvm(package, case.inputs_file, *flags)["median_ms"])


def _peer_of(case: Case) -> tuple[str, str]:
    """Its name and version."""
    peer = LITERT if case.tflite else ONNX_RUNTIME
    return peer, RUNTIMES[peer]()[0]


def _load_in_peer(case: Case, threads: int) -> Callable[[Arrays], Run]:
    """The result takes inputs, and gives the function that runs the model on them."""
    if case.tflite:
        _, load = RUNTIMES[LITERT]()
        return lambda feeds: load(str(case.tflite), feeds, list(case.expected), threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(case.model, options, ["CPUExecutionProvider"])
    return lambda feeds: functools.partial(session.run, None, feeds)


def _against_peer(case: Case, package: Path, threads: int, rounds: int) -> list[str]:
    timer = timeit.Timer(_load_in_peer(case, threads)(case.inputs))

    def times_ms(count: int) -> list[float]:
        time.sleep(_PAUSE_S)
        return [seconds * 1e3 for seconds in timer.repeat(count, number=1)]

    runs = max(round(_TURN_MS / min(times_ms(_WARM_UPS))), 5)
    sides = {
        "ours": lambda: _latency_ms(case, package, threads, runs),
        "theirs": lambda: statistics.median(times_ms(_WARM_UPS + runs)[_WARM_UPS:]),
    }
    return speed_up_cells(**interleave(sides, rounds))


def _against_float32(case: Case, int8: Path, float32: Path, threads: int) -> list[str]:
    sides = {
        package: functools.partial(_latency_ms, case, package, threads, _FLOAT32_RUNS)
        for package in (int8, float32)
    }
    return speed_up_cells(*interleave(sides, _FLOAT32_ROUNDS).values())


def _rms_errors(case: Case, package: Path, original: Case, samples: int) -> list[float]:
    """Ours and the peer's, over the RMS of the float32 model's outputs in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    exact, theirs = onnxruntime.InferenceSession(original.model, options), _load_in_peer(case, 1)
    names = [output.name for output in exact.get_outputs()]
    inputs_file, outputs_file = case.folder / "sample.npz", case.folder / "outputs.npz"
    squares = np.zeros(3)
    for seed in range(samples):
        write_npz(inputs_file, feeds := example_inputs(case.name, seed))
        run_rtvm(package, inputs_file, "--threads=1", f"--output={outputs_file}")
        saved = read_arrays(outputs_file)
        ours = [saved[name] for name in names]
        wanted, *found = (
            np.concatenate([np.ravel(each) for each in side], dtype=np.float64)
            for side in (exact.run(names, feeds), ours, theirs(feeds)())
        )
        squares += [np.square(each).sum() for each in (wanted, *(f - wanted for f in found))]
    return list(np.sqrt(squares[1:] / squares[0]))


def _size_rows(original: Case, int8: Path, float32: Path) -> Iterator[list[str]]:
    """Each package is compared with the float32 package for its own target."""

    def compiled_size(**options: Any) -> int:
        return original.compile("sized", verify=False, **options).stat().st_size

    baselines = {None: float32.stat().st_size, _ARM_TARGET: compiled_size(target=_ARM_TARGET)}
    sizes = [("float32", baselines[None], None), ("int8", int8.stat().st_size, None)]
    sizes += [(k, compiled_size(**how), how.get("target")) for k, how in _HALF_PRECISIONS.items()]
    for kind, size, target in sizes:
        shares = (size / baselines[target], size / original.model.stat().st_size)
        yield [original.name, kind, f"{size / 1e6:.1f}", *(f"{share:.1%}" for share in shares)]


def run(options: argparse.Namespace) -> None:
    if unknown := set(options.models) - set(ORIGINALS):
        raise InputError(f"{min(unknown)!r} is not one of the models {', '.join(ORIGINALS)}.")
    if set(options.models) & set(TFLITE_MODELS):
        require_peer(LITERT, "name only ONNX models")
    float32_rows, errors = [], {}
    peer_rows: dict[tuple[str, str], list[list[object]]] = {}
    size_rows: list[list[str]] = []
    for case in iter_cases(options):
        original = find_case(ORIGINALS[case.name], options)
        int8, float32 = case.compile("int8"), original.compile("float32")
        rows = peer_rows.setdefault(peer := _peer_of(case), [])
        for n in options.threads:
            rows.append([case.name, n, *_against_peer(case, int8, n, options.rounds)])
            float32_rows.append([case.name, n, *_against_float32(case, int8, float32, n)])
        errors[case.name, peer[0]] = _rms_errors(case, int8, original, options.samples)
        if not options.no_sizes and not case.tflite:
            size_rows += _size_rows(original, int8, float32)
    for (name, version), rows in peer_rows.items():
        print_table(
            f"Inference, against {name} {version} on the same file",
            ["Model", "Threads", "tvmdeploy (ms)", f"{name} (ms)", "Speed-up (range)"],
            rows,
        )
    print_table(
        "Inference, against the float32 package",
        ["Model", "Threads", "int8 (ms)", "float32 (ms)", "Speed-up (range)"],
        float32_rows,
    )
    print_table(
        f"RMS error against the float32 model, over {options.samples} seeded inputs",
        ["Model", "Peer", "tvmdeploy", "The peer", "Ratio"],
        ([*key, f"{a:.2%}", f"{b:.2%}", f"{a / b:.3f}"] for key, (a, b) in errors.items()),
    )
    if size_rows:
        headings = ["Model", "Package", "MB", "Of the float32 package", "Of the float32 ONNX file"]
        print_table("Package size", headings, size_rows)
    fail_for(
        (key[0] for key, (ours, theirs) in errors.items() if not ours <= _MAX_ERROR_RATIO * theirs),
        f"the error is more than {_MAX_ERROR_RATIO} times the peer's",
    )
