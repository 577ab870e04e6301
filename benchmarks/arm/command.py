"""The portable package against the peers' own AArch64 builds, in modelled cycles."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.arm.cores import CORES, Core, by_extensions
from benchmarks.arm.inference import count_inference, static_runner
from benchmarks.arm.peer_counts import PeerRun
from benchmarks.arm.peer_machine import WHEELS
from benchmarks.arm.report import Figure, Result, missed_goals, print_results
from benchmarks.arm.subjects import FLOAT16, Subject, find_subject
from benchmarks.cases import read_arrays
from benchmarks.checks import fail_for
from benchmarks.peers.runtimes import ONNX_RUNTIME, OURS, flag_of
from benchmarks.peers.worker import SideError

# The peers' outputs are computed on one core, since that takes several times as long.
_CHECKED_CORE = CORES["x2"]
# llvm-mca overprices loops that were scheduled for the A55, so the A76's are priced there too.
_OTHER_KERNELS = {"a55": ["a76"]}


def _ours(subject: Subject, target: str, cores: list[Core]) -> Result:
    half = subject.precision == FLOAT16
    case, result = subject.case, Result(subject.case.name, subject.precision, OURS)
    package = case.compile("ours", target=target, mixed_precision=half, verify=False)
    runner = static_runner()

    def count(alike: list[Core]) -> tuple[dict[str, Figure], float]:
        saved = case.folder / f"{alike[0].name}.npz"
        flags = [f"--input={case.inputs_file}", f"--output={saved}"]
        inference = count_inference(package, alike[0], flags, exact=True, runner=runner)
        runs, outputs = inference.runs(), read_arrays(saved)
        figures = {core.name: Figure.of(core, runs, inference.variant) for core in alike}
        return figures, subject.error([outputs[name] for name in subject.original.expected])

    with ThreadPoolExecutor() as pool:
        for figures, error in pool.map(count, by_extensions(cores)):
            result.figures |= figures
            result.error = max(result.error, error)
    return _judged(result, subject)


def _peer(subject: Subject, peer: str, cores: list[Core]) -> Result:
    result = Result(subject.case.name, subject.precision, peer)
    try:
        runner = PeerRun(peer, subject, subject.job(peer))
        result.error = runner.error(_CHECKED_CORE)
        for core in [] if _judged(result, subject).failure else cores:
            sources = [core, *(CORES[name] for name in _OTHER_KERNELS.get(core.name, []))]
            figures = (Figure.of(core, runner.runs(source)) for source in sources)
            result.figures[core.name] = min(figures, key=lambda figure: figure.cycles)
    except SideError as error:
        result.failure = str(error)
    return result


def _judged(result: Result, subject: Subject) -> Result:
    if result.error > subject.tolerance:
        result.failure = f"wrong outputs: an error of {result.error:.1e}"
    return result


def _results(subject: Subject, options: argparse.Namespace) -> Iterator[Result]:
    print(f"Measuring {subject.case.name} in {subject.precision}", file=sys.stderr)
    cores = [CORES[name] for name in options.cores]
    if subject.precision == FLOAT16:
        cores = [core for core in cores if core.has_float16]
    if not options.prepare:
        yield _ours(subject, options.target, cores)
    for peer in WHEELS:
        # ONNX Runtime has no switch for half precision.
        has_mode = (peer, subject.precision) != (ONNX_RUNTIME, FLOAT16)
        if has_mode and flag_of(peer) in options.peers:
            yield _peer(subject, peer, cores)


def run(options: argparse.Namespace) -> None:
    subjects = [find_subject(model, False, options) for model in options.models]
    subjects += [find_subject(model, True, options) for model in options.half]
    results: list[Result] = []
    for subject in subjects:
        results += _results(subject, options)
        if not options.keep_files:
            shutil.rmtree(subject.case.folder)
    print_results(results)
    wrong = (each.model for each in results if each.side == OURS and each.failure)
    fail_for(wrong, "tvmdeploy gave wrong outputs")
    fail_for(missed_goals(results), "the goal is missed")
