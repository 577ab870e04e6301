"""Times the sides in short turns, each in its own process, and checks their outputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.peers.results import Timing
from benchmarks.peers.runtimes import PEERS
from benchmarks.peers.worker import SideError, Worker
from tvmdeploy.errors import Error
from tvmdeploy.measure import interleave

# MNN approximates GELU by default, and is much slower without. That is no reason to leave it out.
PEER_TOLERANCE = 1e-2
_WARM_UP_S, _TURN_S = 0.02, 0.1
# A run this long needs no warm-up: cold caches and sleeping threads cost it next to nothing.
_LONG_RUN_MS = 150


@dataclass(frozen=True)
class Candidate:
    """A side at one thread count. `file` makes the file that it loads, and `extra` has settings."""

    side: str
    threads: int
    case: Case
    file: Callable[[], Path]
    extra: dict[str, Any] = field(default_factory=dict)


def time_candidates(candidates: Sequence[Candidate], rounds: int) -> list[Timing]:
    """A candidate that fails has the reason in its timing, and the others go on."""
    timings = [Timing(each.side, each.threads, extra=each.extra) for each in candidates]
    workers: dict[int, Worker] = {}

    def take_turn(index: int) -> None:
        if not (timing := timings[index]).failure:
            with _recording_failure(timing):
                warm_up_s = _WARM_UP_S if timing.threads in need_warm_up else 0
                timing.ms.append(workers[index].turn(warm_up_s, _TURN_S))

    with contextlib.ExitStack() as stack:
        for index, each in enumerate(candidates):
            # Outside the handler, because a model without reference outputs is no side's failure.
            outputs = list(each.case.expected)
            with _recording_failure(timings[index]):
                worker = Worker(
                    each.side, each.file(), each.case, outputs, each.threads, each.extra
                )
                stack.callback(worker.close)
                workers[index], timings[index].version = worker, worker.version
        need_warm_up = {
            timings[i].threads for i, w in workers.items() if w.estimate_ms < _LONG_RUN_MS
        }
        turns = {index: functools.partial(take_turn, index) for index in workers}
        interleave(turns, rounds, group=lambda index: timings[index].threads)
        for index, worker in workers.items():
            if not timings[index].failure:
                with _recording_failure(timings[index]):
                    _check_outputs(worker, candidates[index].case, timings[index])
    return timings


@contextlib.contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except (SideError, Error) as error:
        timing.failure = str(error)


def _check_outputs(worker: Worker, case: Case, timing: Timing) -> None:
    outputs, timing.peak_bytes = worker.finish()
    error = case.error(dict(zip(case.expected, outputs, strict=True)))
    if error > max(case.tolerance, PEER_TOLERANCE if timing.side in PEERS else 0):
        raise SideError(f"wrong outputs: an error of {error:.1e}")
    timing.error = error
