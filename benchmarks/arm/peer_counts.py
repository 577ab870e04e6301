"""What one inference executes in a peer's own AArch64 build. Counts are kept on disk."""

import json
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from benchmarks.arm.cores import Core
from benchmarks.arm.emulation import GETPPID, Runs, trace
from benchmarks.arm.peer_machine import WHEELS, PeerMachine
from benchmarks.arm.subjects import Job, Subject
from benchmarks.peers.conversion import digest
from benchmarks.peers.runtimes import flag_of
from benchmarks.peers.worker import SideError
from tvmdeploy.errors import CheckError
from tvmdeploy.files import atomic_write


@dataclass(frozen=True)
class Count:
    """`error` is None if the outputs were not computed."""

    runs: Runs
    error: float | None = None


def count_peer(peer: str, job: Job, subject: Subject, core: Core, *, exact: bool) -> Count:
    """Raises SideError if the peer cannot run the model."""
    machine, case = PeerMachine(subject.cache / "arm"), subject.case
    settings = (WHEELS[peer], job.file.name, job.extra, case.shapes, core.emulated, exact)
    name = f"{case.name}.{subject.precision}.{flag_of(peer)}.{core.name}"
    path = machine.folder / "counts" / f"{name}.{digest(case.tflite or case.model, settings)}.json"
    if not path.exists():
        print(f"Counting {peer} on the {core.name.upper()}", file=sys.stderr)
        count = _count(machine, peer, job, subject, core, exact)
        blocks = {code.hex(): times for code, times in count.runs.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"error": count.error, "runs": blocks}).encode())
    stored = json.loads(path.read_bytes())
    runs = Counter({bytes.fromhex(code): times for code, times in stored["runs"].items()})
    return Count(runs, stored["error"])


def _count(
    machine: PeerMachine, peer: str, job: Job, subject: Subject, core: Core, exact: bool
) -> Count:
    case = subject.case
    request = {
        "side": peer,
        "file": str(job.file),
        "inputs": str(case.inputs_file),
        "input_names": list(case.inputs),
        "output_names": list(subject.original.expected),
        "extra": job.extra,
        "save": str(saved := case.folder / "outputs.npz"),
    }
    python = machine.python(peer, core, exact=exact)
    try:
        spans, _ = trace(
            core, [*python, "-m", "benchmarks.arm.guest", json.dumps(request)], GETPPID
        )
    except CheckError as error:
        raise SideError(str(error).splitlines()[-1][-200:]) from error
    (inference,) = spans[-1]
    if not exact:
        return Count(inference.runs(machine.originals(peer)))
    with np.load(saved) as outputs:
        return Count(inference.runs(), subject.error(list(outputs.values())))
