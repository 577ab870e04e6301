"""What tuning tells its caller, while it runs and at the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Status:
    """`estimated_ms` is the model's latency with the best kernels so far."""

    stage: str
    trials: int = 0
    untuned_ms: float | None = None
    estimated_ms: float | None = None
    seconds_left: float | None = None


Observer = Callable[[Status], None]


@dataclass(frozen=True)
class TunedKernel:
    """The times are those inside the model, summed over the kernel's `uses`."""

    description: str
    uses: int
    trials: int
    default_ms: float
    tuned_ms: float
    config: dict[str, int]


@dataclass(frozen=True)
class TuneResult:
    """`trials`, `failed_trials` and `search_s` are this run's, without the resumed ones.

    If tuning made the model no faster, the records choose the defaults and both times are equal.
    """

    records: Path
    target: str
    device: str
    trials: int
    failed_trials: int
    resumed_trials: int
    search_s: float
    untuned_ms: float
    tuned_ms: float
    changed_algorithms: int
    kernels: tuple[TunedKernel, ...]
    dims: dict[str, int] = field(default_factory=dict)  # the open dimensions' sizes when measured
