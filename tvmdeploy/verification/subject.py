"""The package under test, ready to run on a device or directly on this machine."""

import contextlib
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tvmdeploy.errors import CheckError, DeviceError, InputError
from tvmdeploy.execution.deploy import Deployment
from tvmdeploy.execution.generation import RunnerGenerator, host_generator, start_generator
from tvmdeploy.execution.report import parse_report
from tvmdeploy.execution.rtvm import ERRORS_BY_STATUS, RunnerCrashError, RunnerOptions
from tvmdeploy.options import COMPARED_SEED, DEFAULT_TIMEOUT_S
from tvmdeploy.package import Package
from tvmdeploy.package.npz import load_arrays, write_npz
from tvmdeploy.toolchain.runner import host_runner
from tvmdeploy.verification.model import Arrays

_NO_DRIVER_CACHES = {
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "NEO_CACHE_PERSISTENT": "0",
}


class PackageCrashError(CheckError):
    """The package hung or crashed. Unlike a DeviceError, no search for a kernel excuses it."""


class Subject(ABC):
    """One plan of a package. `staging` is an empty folder on this machine.

    Once it has run, `variant` names the variant that the runner chose for the device, and
    `symbols` has the value of each of the method's symbols that the last run set.
    """

    forced: str | None = None  # the variant to run, in place of the runner's choice

    def __init__(self, package: Package, plan: str, flags: Sequence[str], staging: Path) -> None:
        self.package, self.plan = package, plan
        self._flags = [f"--device={plan}", *flags]
        seed = f"--seed={COMPARED_SEED}"
        if package.methods[0].symbols and seed not in flags:
            self._flags.append(seed)
        self._staging = staging
        self.variant: str | None = None
        self.symbols: dict[str, int] = {}

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        self._execute(inputs, [], {"--output": "outputs.npz", "--json": "report.json"})
        report = parse_report((self._staging / "report.json").read_bytes())
        if report.fallback_reason:
            raise DeviceError(
                f"the OpenCL plan did not run. {report.fallback_reason} "
                "To check the CPU plan, give --device cpu."
            )
        self.variant, self.symbols = report.variant, report.symbols
        return self._read("outputs.npz")

    def dump(self, inputs: Arrays, steps: range) -> dict[str, np.ndarray]:
        """What those steps wrote, under the keys `STEP.OUTPUT`."""
        if self.package.seal:
            raise InputError(
                "dumps are off for a sealed package. Verify one compiled without --key-file."
            )
        flags = [f"--dump-from={steps.start}", f"--dump-count={len(steps)}"]
        results = {"--dump-steps": "steps.npz"}
        if not self.package.methods[0].symbols:
            self._execute(inputs, flags, results)
        else:
            self._execute(inputs, flags, results | {"--json": "report.json"})
            self.symbols = parse_report((self._staging / "report.json").read_bytes()).symbols
        return self._read("steps.npz")

    @contextlib.contextmanager
    def generator(self) -> Iterator[RunnerGenerator]:
        """For a package that generates tokens, which is to blame for a crash."""
        try:
            with self._start_generator() as generator:
                yield generator
        except RunnerCrashError as error:
            raise PackageCrashError(error.ending) from error

    @abstractmethod
    def _start_generator(self) -> contextlib.AbstractContextManager[RunnerGenerator]: ...

    def _read(self, name: str) -> dict[str, np.ndarray]:
        """The runner wrote it, so running out of memory is no sign of a damaged file."""
        with (self._staging / name).open("rb") as file:
            return load_arrays(file)

    def _execute(self, inputs: Arrays, flags: list[str], results: dict[str, str]) -> None:
        write_npz(self._staging / "inputs.npz", inputs)
        # The first run has checked the weights.
        again = ["--no-verify-weights"] * (self.variant is not None)
        self._launch(
            self._staging / "inputs.npz", self._flags + self._forcing + flags + again, results
        )

    @property
    def _forcing(self) -> list[str]:
        return [f"--variant={self.forced}"] if self.forced else []

    @property
    def name(self) -> str:
        return self.forced or self.plan

    @abstractmethod
    def _launch(self, inputs: Path, flags: list[str], results: dict[str, str]) -> None:
        """Run rtvm. `results` has the name in `staging` of the file that each flag writes."""


class DeployedSubject(Subject):
    def __init__(
        self,
        deployment: Deployment,
        package: Package,
        plan: str,
        flags: Sequence[str],
        staging: Path,
        timeout_s: float,
    ) -> None:
        super().__init__(package, plan, flags, staging)
        self._deployment, self._timeout_s = deployment, timeout_s

    def _start_generator(self) -> contextlib.AbstractContextManager[RunnerGenerator]:
        options = RunnerOptions(timeout_s=self._timeout_s, variant=self.forced)
        return start_generator(self._deployment, self.package, options)

    def _launch(self, inputs: Path, flags: list[str], results: dict[str, str]) -> None:
        job = self._deployment.job
        folder = self._staging if job.is_local else job.folder
        files = [f"--model={self._deployment.model}", f"--input={job.upload(inputs)}"]
        files += [f"{flag}={folder}/{name}" for flag, name in results.items()]
        self._deployment.runner.run(files + flags, self._timeout_s, self.package.seal)
        for name in () if job.is_local else results.values():
            job.download(f"{folder}/{name}", self._staging / name)


class DraftSubject(DeployedSubject):
    """A package that was just compiled for this device, and is to blame for a crash there."""

    def _launch(self, inputs: Path, flags: list[str], results: dict[str, str]) -> None:
        try:
            super()._launch(inputs, flags, results)
        except RunnerCrashError as error:
            raise PackageCrashError(error.ending) from error


class HostSubject(Subject):
    """Takes no lock: it times nothing, and its caller may hold that lock already."""

    # For the plain draft of a sealed package. What a driver caches of it goes with `staging`.
    is_secret = False
    timeout_s = DEFAULT_TIMEOUT_S

    def _start_generator(self) -> contextlib.AbstractContextManager[RunnerGenerator]:
        return host_generator(self.package, self._forcing, self.timeout_s)

    def _launch(self, inputs: Path, flags: list[str], results: dict[str, str]) -> None:
        command = [str(host_runner()), f"--model={self.package.path}", f"--input={inputs}", *flags]
        command += [f"{flag}={self._staging / name}" for flag, name in results.items()]
        key, environment = b"", None
        if self.is_secret:
            private = {"POCL_CACHE_DIR": str(self._staging / "pocl")}
            environment = {**os.environ, **_NO_DRIVER_CACHES, **private}
        if self.package.seal:
            command.append("--key-file=-")
            key = self.package.seal.key.hex().encode()
        try:
            ended = subprocess.run(
                command, input=key, env=environment, capture_output=True, timeout=self.timeout_s
            )
        except subprocess.TimeoutExpired as error:
            raise PackageCrashError(f"did not finish within {error.timeout:g} s") from error
        status, message = ended.returncode, ended.stderr.decode(errors="replace").strip()
        if not status:
            return
        _, explained, reason = message.rpartition("Error: ")
        if explained and status in ERRORS_BY_STATUS:
            raise ERRORS_BY_STATUS[status](reason)
        if status == -signal.SIGKILL:
            raise DeviceError("the runner was killed, which usually means that memory ran out.")
        ending = {-each: each.name for each in signal.Signals}.get(status, f"status {status}")
        raise PackageCrashError(f"ended with {ending}" + f" ({message})" * bool(message))
