"""rtvm's command line, and the meaning of the ways in which it can end."""

import logging
import os
import shlex
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from tvmdeploy import errors
from tvmdeploy.devices import Completed, DeviceInfo, Job, Store
from tvmdeploy.devices.info import check_cpu_choice, format_cpus
from tvmdeploy.errors import DeviceError, InputError, UsageError
from tvmdeploy.execution.foreign import check_permission
from tvmdeploy.files import StrPath
from tvmdeploy.options import (
    DEFAULT_REPEAT,
    DEFAULT_TIMEOUT_S,
    EVERY_PLAN,
    PROCESSORS,
    byte_count,
    check_choice,
    check_timeout,
)
from tvmdeploy.package import PackageTarget
from tvmdeploy.package.sealing import Seal
from tvmdeploy.toolchain.target import variant_device

_WARM_UP_RUNS = 3
_MOST_THREADS = 64
_PROBE_TIMEOUT_S = 30
_ERROR_PREFIX = "Error: "
# A refused package, and a mapped file that the storage cannot read.
_SIGNS_OF_DAMAGE = (InputError.exit_code, 128 + signal.SIGBUS)
ERRORS_BY_STATUS = {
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


class NoLibcError(InputError):
    """The device can execute the runner's architecture, but has no C library for it."""


class RunnerCrashError(DeviceError):
    """The runner hung, or ended without saying why. `ending` completes "it ..."."""

    def __init__(self, message: str, ending: str = "") -> None:
        super().__init__(message)
        self.ending = ending


@dataclass(frozen=True)
class DriverChoice:
    """Which OpenCL library and device the runner uses, where it should not choose itself."""

    opencl_library: str | None = None
    opencl_device: str | int | None = None

    def flags(self) -> list[str]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


@dataclass(frozen=True)
class RunnerOptions:
    """How to run and what to measure. Raises UsageError if a value is out of range."""

    device: str | None = None
    threads: int | None = None
    cpus: str | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    repeat: int | None = None
    number: int | None = None
    end_to_end: bool = False
    profile: bool = False
    zero_copy: bool = False
    pre_compiled: StrPath | bool = True
    verify_weights: bool = True
    seed: int | None = None
    memory_limit: int | str | None = None  # bytes, or as in "512M"
    variant: str | None = None  # in place of the first that the device can run

    def __post_init__(self) -> None:
        if self.device is not None:
            check_choice("device", self.device, [*PROCESSORS, EVERY_PLAN])
        if self.variant is not None and not (isinstance(self.variant, str) and self.variant):
            raise UsageError(f"variant is {self.variant!r}. Give a name that `inspect` lists.")
        if self.variant and self.device:
            raise UsageError("--variant and --device both choose what runs. Keep one.")
        if not isinstance(self.pre_compiled, bool | str | os.PathLike) or self.pre_compiled == "":
            raise UsageError(f"pre_compiled is {self.pre_compiled!r}. Give a path, True or False.")
        for name in ("threads", "repeat", "number"):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
                raise UsageError(f"{name} is {count!r}. Give a whole number of at least 1.")
        if self.cpus is not None:
            check_cpu_choice(self.cpus)
        check_timeout("timeout", self.timeout_s)
        seed = self.seed
        if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 1 << 64):
            raise UsageError(f"seed is {seed!r}. Give a whole number from 0 to 2**64 - 1.")
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", byte_count("memory_limit", self.memory_limit))

    @property
    def is_timed(self) -> bool:
        is_comparison = self.device == EVERY_PLAN
        return bool(self.repeat or self.number or self.end_to_end or self.profile or is_comparison)

    def choose_plans(self, available: Sequence[str]) -> list[str]:
        """The devices whose plans are to run. The runner refuses any that the package lacks."""
        if self.device in PROCESSORS:
            return [PROCESSORS[self.device]]
        plans = list(dict.fromkeys(available)) or ["cpu"]
        if self.variant and (named := variant_device(self.variant)) in plans:
            return [named]
        return plans if self.device == EVERY_PLAN else plans[:1]

    def flags(self, device: DeviceInfo, driver: DriverChoice) -> list[str]:
        """The flags that are the same for every plan."""
        return self.loading_flags(device, driver) + self._timing_flags()

    def loading_flags(self, device: DeviceInfo, driver: DriverChoice) -> list[str]:
        flags = ["--quiet"]
        if self.zero_copy:
            flags.append("--zero-copy")
        if not self.verify_weights:
            flags.append("--no-verify-weights")
        if self.seed is not None:
            flags.append(f"--seed={self.seed}")
        if self.memory_limit is not None:
            flags.append(f"--memory-limit={self.memory_limit}")
        if self.variant:
            flags.append(f"--variant={self.variant}")
        flags += driver.flags()
        cpus = device.choose_cpus(self.cpus) if self.cpus else ()
        if cpus:
            flags.append(f"--cpus={format_cpus(cpus)}")
        if threads := self.threads or min(len(cpus), _MOST_THREADS):
            flags.append(f"--threads={threads}")
        return flags

    def _timing_flags(self) -> list[str]:
        if not self.is_timed:
            return []
        flags = [
            "--profile",
            f"--dry-run={_WARM_UP_RUNS}",
            f"--run-count={self.repeat or DEFAULT_REPEAT}",
            f"--number={self.number or 1}",
            "--kernel-times" if self.profile else "--no-kernel-times",
        ]
        if not (self.end_to_end or self.zero_copy):
            flags.append("--no-copies")
        return flags


def printed_json(printed: str) -> str:
    """The line of `--json=-`. A driver may have printed lines of its own."""
    return next((line for line in reversed(printed.split("\n")) if line.startswith("{")), "")


@dataclass(frozen=True)
class Runner:
    """The rtvm at `path` on a job's device, built for packages of `target`."""

    job: Job
    store: Store
    path: str
    target: PackageTarget
    device: DeviceInfo
    program: Path | None = None  # the file on this machine that `path` is a copy of

    def run(self, flags: Sequence[str], timeout_s: float, seal: Seal | None = None) -> str:
        """Run it to its end and return what it printed, or raise the matching Error."""
        name = self.job.name
        given, flags = flags, [*flags, "--key-file=-"] if seal else flags
        key = seal.key.hex().encode() if seal else b""
        _log.info("running on %s: %s", name, shlex.join([self.path, *flags]))
        try:
            completed = self.job.execute([self.path, *flags], timeout_s, key)
        except TimeoutError as error:
            raise RunnerCrashError(
                f"the run on {name} did not finish within {timeout_s:g} s. "
                "Raise --timeout, or lower --repeat and --number.",
                f"did not finish within {timeout_s:g} s",
            ) from error
        if self.repair(completed):
            return self.run(given, timeout_s, seal)
        if completed.status != 0:
            raise self.failure(completed)
        for line in completed.stderr.splitlines():
            _log.warning("%s: %s", name, line.removeprefix("Warning: "))
        return completed.stdout

    def repair(self, completed: Completed) -> bool:
        """Whether a damaged copy of the package explains this ending, and is now replaced."""
        return completed.status in _SIGNS_OF_DAMAGE and self.store.repair()

    def check_executable(self) -> None:
        """Only trying can tell: a device may execute more than its own architecture."""
        name = self.job.name
        try:
            completed = self.job.execute([self.path, "--probe"], _PROBE_TIMEOUT_S)
        except TimeoutError as error:
            raise DeviceError(
                f"the runner on {name} did not start within {_PROBE_TIMEOUT_S} s. "
                "Restart the device."
            ) from error
        if completed.status == 0:
            return
        check_permission(self.job, completed)
        # The shell says it after its own name and the program's. bash may add a line of "Success".
        said = completed.stderr.strip().partition("\n")[0]
        reason = said.rpartition(": ")[2] or _ending(completed)
        refusal = NoLibcError if reason == "No such file or directory" else InputError
        raise refusal(
            f"the package is compiled for {self.target.arch} ({self.target.triple}), and {name} "
            f"is {self.device.platform}, which cannot execute the runner for that ({reason}). "
            f"Compile the model for it: tvmdeploy compile MODEL --on {shlex.quote(name)}"
        )

    def failure(self, completed: Completed) -> errors.Error:
        if explained := explained_failure(self.job.name, completed):
            return explained
        self.check_executable()
        return crash(self.job.name, completed)


def explained_failure(name: str, completed: Completed) -> errors.Error | None:
    """The error that the runner on device `name` gave as it ended, if it gave one."""
    _, explained, message = completed.stderr.strip().partition(_ERROR_PREFIX)
    if explained and completed.status in ERRORS_BY_STATUS:
        return ERRORS_BY_STATUS[completed.status](f"on {name}: {message}")
    return None


def crash(name: str, completed: Completed) -> DeviceError:
    if completed.status == 128 + signal.SIGKILL:
        return DeviceError(
            f"the runner on {name} was killed by SIGKILL, "
            "which usually means that memory ran out. Free some, or use a smaller model."
        )
    detail = f" ({completed.stderr.strip()})" if completed.stderr.strip() else ""
    return RunnerCrashError(
        f"the runner on {name} ended with {_ending(completed)}{detail}. "
        "Check that index inputs are in range, and compile the package again.",
        f"ended with {_ending(completed)}{detail}",
    )


def _ending(completed: Completed) -> str:
    signal_names = {128 + number: number.name for number in signal.Signals}
    return signal_names.get(completed.status, f"status {completed.status}")
