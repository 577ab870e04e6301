"""The settings of a tuning run. The command line imports this, so it imports nothing heavy."""

import math
from dataclasses import dataclass

from tvmdeploy.errors import UsageError

DEFAULT_TRIALS = 1000
DEFAULT_TRIAL_TIMEOUT_S = 10.0
DEFAULT_MAX_TEMPERATURE_C = 75.0
TUNERS = ("xgb", "random")


@dataclass(frozen=True)
class Budget:
    """None sets no limit. `trials` includes those that are already recorded."""

    trials: int | None
    seconds: float | None
    early_stopping: int | None

    def __post_init__(self) -> None:
        check_positive(
            trials=self.trials, time_budget=self.seconds, early_stopping=self.early_stopping
        )


@dataclass(frozen=True)
class Timing:
    """How one candidate is timed. Without `repeat`, shorter kernels get more samples."""

    threads: int | None = None
    repeat: int | None = None
    number: int = 1
    min_repeat_ms: float = 0
    timeout_s: float = DEFAULT_TRIAL_TIMEOUT_S

    def __post_init__(self) -> None:
        check_positive(
            threads=self.threads,
            repeat=self.repeat,
            number=self.number,
            min_repeat_ms=self.min_repeat_ms or None,
            timeout=self.timeout_s,
        )


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise UsageError(f"{name} is {value!r}. Give a number above 0.")
