"""Measures each model on every side, and prints the tables."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import models
from benchmarks.cases import Case, iter_cases, with_fixed_shapes
from benchmarks.checks import fail_for, require_module
from benchmarks.peers import conversion, machine, roofline
from benchmarks.peers.growth import growths
from benchmarks.peers.report import report
from benchmarks.peers.results import ModelResult, Results, load_results
from benchmarks.peers.runtimes import ALTERNATIVES, LITERT, MNN, OURS, PEERS, TUNED, flag_of
from benchmarks.peers.timing import Candidate, time_candidates
from tvmdeploy.files import atomic_write, check_writable


def _candidates(
    case: Case, untuned: Callable[[], Path], peers: list[str], options: argparse.Namespace
) -> Iterator[Candidate]:
    def tuned(threads: int) -> Path:
        folder = options.records or case.folder
        records = conversion.tuning_records(case, folder, threads, options.tune)
        return conversion.package(case, records)

    cache = options.model_folder or models.default_folder()
    converters: dict[str, Callable[[], Path]] = {
        MNN: functools.partial(conversion.mnn_model, case.name, case.model, cache),
        LITERT: functools.partial(conversion.litert_model, case, cache),
    }
    for threads in options.threads:
        yield Candidate(OURS, threads, case, untuned)
        if options.tune or options.records:
            yield Candidate(TUNED, threads, case, functools.partial(tuned, threads))
        for peer in peers:
            file = converters.get(peer, lambda: case.model)
            yield Candidate(peer, threads, case, file)
            if threads > 1 and peer in ALTERNATIVES:
                yield Candidate(peer, threads, case, file, ALTERNATIVES[peer])


def _measure(options: argparse.Namespace) -> Results:
    peers = [peer for peer in PEERS if flag_of(peer) in options.peers]
    for peer in peers:
        conversion.require_peer(peer, "leave it out of --peers")
    if LITERT in peers and set(options.models) - set(models.TFLITE_MODELS):
        conversion.require_onnx2tf()
    options.threads = sorted(set(options.threads))
    results = Results(machine.description(), options.threads, options.rounds)
    start, others = time.monotonic(), machine.others_cpu_seconds()
    core = None if "roofline" in options.skip else machine.Core(options.folder)
    for position, original in enumerate(iter_cases(options)):
        if core and not results.bandwidths:
            results.bandwidths = core.bandwidths()
        case = with_fixed_shapes(original)
        untuned = functools.cache(functools.partial(conversion.package, case))
        candidates = list(_candidates(case, untuned, peers, options))
        result = ModelResult(case.name, time_candidates(candidates, options.rounds))
        results.models.append(result)
        if core and (ours := result.timing(OURS, options.threads[0])):
            result.peak_gflops, result.kernels = roofline.profile(
                case, untuned(), statistics.median(ours.ms), core, results.bandwidths
            )
        if "growth" not in options.skip and options.models[position] in models.MODELS:
            results.growths += growths(original, options.threads, (options.rounds + 1) // 2)
        others_s = max(machine.others_cpu_seconds() - others, 0)
        results.other_load = others_s / (time.monotonic() - start)
        if options.json:
            results.save(options.json)
    return results


def run(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.chart)):
        check_writable(path)
    if options.chart:
        require_module("matplotlib", "--chart", "Run: pip install -e '.[benchmarks]'")
    results = load_results(options.load) if options.load else _measure(options)
    print(report(results, all_kernels=options.all_kernels))
    if options.chart:
        from benchmarks.peers.chart import draw, to_svg

        with atomic_write(options.chart) as file:
            file.write(to_svg(draw(results)))
    failed = (name for name, t in results.timings() if t.failure and t.side not in PEERS)
    fail_for(failed, "tvmdeploy failed or gave wrong outputs")
