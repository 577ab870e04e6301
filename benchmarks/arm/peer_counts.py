"""What one inference executes in a peer's own AArch64 build. Results are kept on disk."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arm.cores import Core
from benchmarks.arm.emulation import GETPPID, Runs, emulator, trace
from benchmarks.arm.peer_machine import WHEELS, PeerMachine
from benchmarks.arm.subjects import Job, Subject
from benchmarks.peers.conversion import digest
from benchmarks.peers.runtimes import flag_of
from benchmarks.peers.worker import SideError, last_line
from benchmarks.processes import made, run_command
from tvmdeploy.errors import CheckError


@dataclass(frozen=True)
class PeerRun:
    """Its methods raise SideError if the peer cannot run the model."""

    peer: str
    subject: Subject
    job: Job

    def error(self, core: Core) -> float:
        def measure() -> float:
            saved = self.subject.case.folder / "outputs.npz"
            run_command([*emulator(core), *self._command(core, exact=True, save=saved)])
            with np.load(saved) as outputs:
                return self.subject.error(list(outputs.values()))

        return float(self._kept("error", core, measure))

    def runs(self, core: Core) -> Runs:
        def measure() -> dict[str, int]:
            exact = self.subject.is_dynamic
            spans, _ = trace(core, self._command(core, exact=exact), GETPPID)
            (inference,) = spans[-1]
            runs = inference.runs(None if exact else self._machine.originals(self.peer))
            return {code.hex(): times for code, times in runs.items()}

        kept = self._kept("runs", core, measure)
        return Counter({bytes.fromhex(code): times for code, times in kept.items()})

    @property
    def _machine(self) -> PeerMachine:
        return PeerMachine(self.subject.cache / "arm")

    def _command(self, core: Core, *, exact: bool, save: Path | None = None) -> list[object]:
        request = {
            "side": self.peer,
            "file": str(self.job.file),
            "inputs": str(self.subject.case.inputs_file),
            "input_names": list(self.subject.case.inputs),
            "output_names": list(self.subject.original.expected),
            "extra": self.job.extra,
            "save": save and str(save),
        }
        python = self._machine.python(self.peer, core, exact=exact)
        return [*python, "-m", "benchmarks.arm.guest", json.dumps(request)]

    def _kept(self, kind: str, core: Core, measure: Callable[[], object]) -> Any:
        case, job = self.subject.case, self.job
        settings = (WHEELS[self.peer], job.file.name, job.extra, case.shapes)
        parts = [case.name, self.subject.precision, flag_of(self.peer), core.name, kind]
        name = ".".join([*parts, digest(case.tflite or case.model, settings), "json"])
        try:
            path = self._machine.folder / "results" / name
            made(path, lambda draft: draft.write_text(json.dumps(measure())))
        except CheckError as error:
            raise SideError(last_line(str(error).encode(), None)) from error
        return json.loads(path.read_bytes())
