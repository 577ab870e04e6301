"""What a night found, case by case. The field names are those of the history and the exports."""

from dataclasses import dataclass, field
from enum import StrEnum

from tvmdeploy.errors import CheckError, DeviceError, InputError


class Status(StrEnum):
    NEW = "new"  # the first measurement of a series, which becomes its baseline
    OK = "ok"
    IMPROVED = "improved"
    DEVICE_SLOWER = "device-slower"  # slower than its history, but so is the last good package
    INCONCLUSIVE = "inconclusive"  # measured, but the device kept it from being judged
    REGRESSION = "regression"
    DRIFT = "drift"  # a regression that came in steps too small to count alone
    OVER_BUDGET = "over-budget"
    WRONG = "wrong-outputs"
    DEVICE_ERROR = "device-error"
    ERROR = "error"  # the case could not be compiled or read

    @property
    def is_failure(self) -> bool:
        """The case ran and failed a check."""
        return self in (Status.REGRESSION, Status.DRIFT, Status.OVER_BUDGET, Status.WRONG)

    @property
    def is_error(self) -> bool:
        """The case could not be measured."""
        return self in (Status.DEVICE_ERROR, Status.ERROR)


@dataclass(frozen=True, slots=True)
class Metrics:
    """`low_ms` and `high_ms` are the noise band: the 10th and 90th percentile of the launches'
    medians. The other latencies are over the samples of all launches."""

    median_ms: float
    p90_ms: float
    p99_ms: float
    low_ms: float
    high_ms: float
    load_ms: float
    first_run_ms: float
    peak_rss_bytes: int
    package_bytes: int


@dataclass(frozen=True, slots=True)
class Run:
    """One `bench` command. `started` is in seconds since the epoch, and `label` may be empty."""

    id: int
    started: float
    label: str


@dataclass(frozen=True, slots=True)
class Change:
    """`ratio` is new over old, so 1.1 is 10% worse, and lies between `low` and `high`.

    `metric` is a field of Metrics. `interleaved` means that both packages ran on this night;
    otherwise `before` is from the history.
    """

    metric: str
    before: float
    after: float
    ratio: float
    low: float
    high: float
    interleaved: bool


@dataclass(frozen=True, slots=True)
class Cause:
    """Something that differs from the baseline's night, such as the model or the compiler."""

    what: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class RecordedKernel:
    """A kernel's median time in a launch. `sources` are the model's nodes that it computes."""

    name: str
    template: str
    device: str
    sources: tuple[str, ...]
    median_ms: float


@dataclass(frozen=True, slots=True)
class KernelChange:
    """A time is 0 on the side that lacks the kernel."""

    name: str
    sources: tuple[str, ...]
    before_ms: float
    after_ms: float


@dataclass(frozen=True, slots=True)
class Overrun:
    """A budget that was exceeded. `metric` is a field of Metrics."""

    metric: str
    limit: float
    value: float


@dataclass(frozen=True, slots=True)
class Conditions:
    """The device's state around a measurement. None and () mean that it does not say."""

    start_c: float | None = None
    end_c: float | None = None
    start_mhz: tuple[int, ...] = ()
    end_mhz: tuple[int, ...] = ()
    throttled: bool = False


@dataclass(frozen=True)
class Outcome:
    """One case on one device, on one night. `metrics` is None if it was not measured.

    `change` is the latency's, whatever the status. `regressions` has each metric that is
    confirmed worse, which may include the latency. `since` is the run in which the present
    trouble began. `kernel_changes` has the largest slowdown first. `message` is plain text,
    and is empty if there is nothing to say. `tokens_per_s` restates the median latency of a case
    that generates.
    """

    case: str
    device: str
    status: Status
    message: str = ""
    metrics: Metrics | None = None
    change: Change | None = None
    regressions: tuple[Change, ...] = ()
    since: Run | None = None
    causes: tuple[Cause, ...] = ()
    kernel_changes: tuple[KernelChange, ...] = ()
    overruns: tuple[Overrun, ...] = ()
    conditions: Conditions = Conditions()
    duration_s: float = 0.0
    tokens_per_s: float | None = None


@dataclass(frozen=True)
class Evidence:
    """An outcome's raw data. `package` is a digest, and `samples_ms` has a row per launch.

    `context` describes whatever could cause a change, by the names that a Cause uses.
    """

    package: str = ""
    context: dict[str, str] = field(default_factory=dict)
    samples_ms: tuple[tuple[float, ...], ...] = ()
    kernels: tuple[RecordedKernel, ...] = ()


@dataclass(frozen=True)
class Night:
    """The outcomes are in the suite's order."""

    run: Run
    outcomes: tuple[Outcome, ...]

    @property
    def exit_code(self) -> int:
        """A failed check comes first, so that a flaky device cannot hide a regression."""
        statuses = {outcome.status for outcome in self.outcomes}
        # A case that could not be measured has a `since` if its regression is still open.
        is_open = any(each.status.is_error and each.since for each in self.outcomes)
        if is_open or any(status.is_failure for status in statuses):
            return CheckError.exit_code
        if Status.ERROR in statuses:
            return InputError.exit_code
        return DeviceError.exit_code if statuses & {Status.DEVICE_ERROR, Status.INCONCLUSIVE} else 0
