"""A worker's process: loads one model into one runtime, then times a turn for each request."""

import ctypes
import gc
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.runtimes import RUNTIMES, Run

_PR_SET_PDEATHSIG = 1


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _times_ms(run: Run, seconds: float) -> list[float]:
    """The times of the runs that fit in `seconds`: at least one, unless that is 0."""
    times, end = [], time.perf_counter() + seconds
    while seconds:
        start = time.perf_counter()
        run()
        times.append((elapsed := time.perf_counter() - start) * 1e3)
        if start + 1.5 * elapsed >= end:
            break
    return times


def _answers(requests: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    job = next(requests)
    version, load = RUNTIMES[job["side"]]()
    with np.load(job["inputs"]) as arrays:
        feeds = {name: arrays[f"{name}.npy"] for name in job["input_names"]}
    resident = status_bytes("VmRSS")
    run = load(job["file"], feeds, job["output_names"], job["threads"], **job["extra"])
    run()
    gc.disable()
    yield {"version": version, "ms": _times_ms(run, 1e-9)[0]}
    for request in requests:
        if "save" in request:
            growth = status_bytes("VmHWM") - resident
            np.savez(request["save"], *run())
            yield {"peak_bytes": growth}
        else:
            _times_ms(run, request["warm_up_s"])
            yield {"ms": statistics.median(_times_ms(run, request["turn_s"]))}


def serve(answers: Callable[[Iterator[dict[str, Any]]], Iterator[dict[str, Any]]]) -> None:
    # Die with the parent, because a stopped worker would never see its pipe close.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Some runtimes print on standard output, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for answer in answers(map(json.loads, sys.stdin)):
        print(json.dumps(answer), file=replies, flush=True)


if __name__ == "__main__":
    serve(_answers)
