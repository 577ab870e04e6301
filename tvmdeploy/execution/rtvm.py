"""rtvm's command line, and the meaning of the ways in which it can end."""

import logging
import shlex
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from tvmdeploy import errors
from tvmdeploy.devices import Completed, Device
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.options import DEFAULT_REPEAT, PROCESSORS

_WARM_UP_RUNS = 3
_PROBE_TIMEOUT_S = 30
# Longer waits overflow the timers of sockets and subprocesses.
_LONGEST_TIMEOUT_S = 1_000_000
_ERROR_PREFIX = "Error: "
_ERRORS_BY_STATUS = {
    kind.exit_code: kind
    for kind in (
        errors.CheckError,
        errors.UsageError,
        errors.DeviceError,
        errors.InputError,
        errors.MissingDependencyError,
    )
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunnerOptions:
    """How to run and what to measure. Raises UsageError if a value is out of range."""

    device: str
    threads: int | None
    repeat: int | None
    number: int | None
    end_to_end: bool
    profile: bool
    timeout_s: float

    def __post_init__(self) -> None:
        check_choice("device", self.device, PROCESSORS)
        for name in ("threads", "repeat", "number"):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
                raise UsageError(f"{name} is {count!r}. Give a whole number of at least 1.")
        if not (isinstance(self.timeout_s, Real) and 0 < self.timeout_s <= _LONGEST_TIMEOUT_S):
            raise UsageError(
                f"timeout is {self.timeout_s!r}. Give seconds above 0, up to {_LONGEST_TIMEOUT_S}."
            )

    def flags(self) -> list[str]:
        flags = [f"--device={PROCESSORS[self.device]}", "--quiet"]
        if self.threads:
            flags.append(f"--threads={self.threads}")
        if self.repeat or self.number or self.end_to_end or self.profile:
            flags += [
                "--profile",
                f"--dry-run={_WARM_UP_RUNS}",
                f"--run-count={self.repeat or DEFAULT_REPEAT}",
                f"--number={self.number or 1}",
                "--kernel-times" if self.profile else "--no-kernel-times",
            ]
            if not self.end_to_end:
                flags.append("--no-copies")
        return flags


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Choose among {', '.join(choices)}.")


def run_rtvm(device: Device, runner: str, flags: Sequence[str], timeout_s: float) -> None:
    """Run the runner to its end, and raise the matching Error unless it succeeds."""
    _log.info("running on %s: %s", device.name, shlex.join([runner, *flags]))
    try:
        completed = device.execute([runner, *flags], timeout_s)
        if completed.status != 0:
            raise _failure(device, runner, completed)
    except TimeoutError as error:
        raise DeviceError(
            f"the run on {device.name} did not finish within {timeout_s:g} s. "
            "Raise --timeout, or lower --repeat and --number."
        ) from error
    for line in completed.stderr.splitlines():
        _log.warning("%s: %s", device.name, line)


def _failure(device: Device, runner: str, completed: Completed) -> errors.Error:
    _, explained, message = completed.stderr.strip().partition(_ERROR_PREFIX)
    if explained and completed.status in _ERRORS_BY_STATUS:
        return _ERRORS_BY_STATUS[completed.status](f"on {device.name}: {message}")
    detail = f" ({completed.stderr.strip()})" if completed.stderr.strip() else ""
    if device.execute([runner, "--probe"], _PROBE_TIMEOUT_S).status != 0:
        return DeviceError(
            f"{device.name} cannot execute the runner{detail}. The runner is built for this host, "
            "so use a device with the same architecture and C library, or --on local."
        )
    if completed.status == 128 + signal.SIGKILL:
        return DeviceError(
            f"the runner on {device.name} was killed by SIGKILL, "
            "which usually means that memory ran out. Free some, or use a smaller model."
        )
    signal_names = {128 + number: number.name for number in signal.Signals}
    ending = signal_names.get(completed.status, f"status {completed.status}")
    return DeviceError(
        f"the runner on {device.name} ended with {ending}{detail}. "
        "Check that index inputs are in range, and compile the package again."
    )
