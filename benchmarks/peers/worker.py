"""One side of the comparison, in a process of its own that is stopped between its turns.

No runtime's spinning threads then take time from another, and each has its own peak memory.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case


class SideError(Exception):
    """A runtime cannot convert, load or run the model."""


def last_line(text: bytes, status: int | None) -> str:
    if status is not None and status < 0:
        return f"ended by {signal.Signals(-status).name}"
    # LiteRT logs its shutdown after any error.
    said = text.decode(errors="replace").strip().splitlines()
    lines = [line for line in said if not line.startswith("INFO:")]
    return lines[-1][:200] if lines else f"exit status {status}"


class StoppedProcess:
    """Runs `module`, which answers requests through `serving.serve`."""

    def __init__(self, module: str, python: str | Path = sys.executable) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._process = subprocess.Popen(
            [python, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
        )

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(ValueError):
            self._process.communicate()
        self._log.close()

    def ask(self, **request: Any) -> dict[str, Any]:
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        process.send_signal(signal.SIGCONT)
        if answer := process.stdout.readline():
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            return dict(json.loads(answer))
        status = process.wait()
        self._log.seek(0)
        reason = last_line(self._log.read(), status)
        self.close()
        raise SideError(reason)


class Worker(StoppedProcess):
    def __init__(
        self,
        side: str,
        file: Path,
        case: Case,
        outputs: list[str],
        threads: int,
        extra: dict[str, Any],
    ) -> None:
        super().__init__("benchmarks.peers.serving")
        self._saved = case.folder / "outputs.npz"
        loaded = self.ask(
            side=side,
            file=str(file),
            inputs=str(case.inputs_file),
            input_names=list(case.inputs),
            output_names=outputs,
            threads=threads,
            extra=extra,
        )
        self.version: str = loaded["version"]
        self.estimate_ms: float = loaded["ms"]

    def turn(self, warm_up_s: float, turn_s: float) -> float:
        """The median time of a run, in ms."""
        return float(self.ask(warm_up_s=warm_up_s, turn_s=turn_s)["ms"])

    def finish(self) -> tuple[list[np.ndarray], int]:
        """The outputs of one more run, and the peak resident bytes over those before loading."""
        peak_bytes = self.ask(save=str(self._saved))["peak_bytes"]
        with np.load(self._saved) as arrays:
            return list(arrays.values()), peak_bytes
