"""Two builds launched in turns on one device, until it is clear whether the new one is worse."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from tvmdeploy.regression.baseline import Mark
from tvmdeploy.regression.outcome import Change

LATENCY = "median_ms"
# Smaller changes do not count, whatever share they are: they come from pages and system calls.
FLOORS = {LATENCY: 0.0, "load_ms": 2.0, "peak_rss_bytes": 1e6, "package_bytes": 16e3}
# The numbers of rounds after which the evidence is weighed. They are even, to balance the order.
LOOKS = (12, 18, 26, 36, 50, 70, 100, 140, 200)
_TAIL = 0.005  # the chance that the truth lies beyond one end of an interval
_QUIET_QUANTILE = 0.1


@dataclass(frozen=True)
class Launch:
    """One process."""

    samples_ms: tuple[float, ...]
    load_ms: float
    first_run_ms: float
    peak_rss_bytes: int

    def value(self, metric: str) -> float:
        # Other processes only ever add time, so the fast samples say most about the code.
        if metric == LATENCY:
            return sorted(self.samples_ms)[int(_QUIET_QUANTILE * len(self.samples_ms))]
        return getattr(self, metric)


Launcher = Callable[[], Launch]


@dataclass(frozen=True)
class Duel:
    """`is_settled` is False if the latency is neither shown to be worse nor within its limit."""

    latency: Change
    worse: tuple[Change, ...]
    is_settled: bool
    is_faster: bool


def run_duel(
    old: Mark,
    new: Mark,
    launchers: tuple[Launcher, Launcher],
    min_change: float,
    suspected: Collection[str] = (),
) -> Duel:
    """The burden of proof is reversed for the `suspected` metrics: they have to be cleared."""
    launches: tuple[list[Launch], list[Launch]] = ([], [])
    for rounds in LOOKS:
        while len(launches[0]) < rounds:
            # Old, new, new, old: neither gains from its place, or from a steady change of speed.
            for side in (1, 0) if len(launches[0]) % 2 else (0, 1):
                launches[side].append(launchers[side]())
        changes = [_paired(name, *launches) for name in FLOORS if name != "package_bytes"]
        if not any(_is_open(change, min_change, suspected) for change in changes):
            break
    changes.append(recorded_change("package_bytes", old, new))
    worse = tuple(change for change in changes if _is_worse(change, min_change, suspected))
    latency = changes[0]
    # At the cap the estimate decides, unless its interval is too wide to be of use.
    is_within = latency.ratio < 1 + min_change and latency.high < 1 + 1.5 * min_change
    is_faster = latency.ratio < 1 / (1 + min_change) and latency.high < 1 / (1 + min_change / 2)
    return Duel(latency, worse, latency in worse or is_within, is_faster)


def recorded_change(metric: str, old: Mark, new: Mark) -> Change:
    before, after = getattr(old.metrics, metric), getattr(new.metrics, metric)
    ratio = after / before if before and after else 1.0
    return Change(metric, before, after, ratio, ratio, ratio, interleaved=False)


def limit_of(change: Change, min_change: float) -> float:
    """The ratio from which a change counts."""
    floor = FLOORS[change.metric] / change.before if change.before else math.inf
    return 1 + max(min_change, floor)


def median_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float, float]:
    """The median, and the sign test's interval for it, which assumes nothing about the noise."""
    ordered, count = np.sort(values), len(values)
    outside = max(int((bdtr(np.arange(count), count, 0.5) <= _TAIL).sum()) - 1, 0)
    return float(np.median(ordered)), float(ordered[outside]), float(ordered[-1 - outside])


def _paired(metric: str, old: Sequence[Launch], new: Sequence[Launch]) -> Change:
    before, after = (np.array([each.value(metric) for each in side]) for side in (old, new))
    # A value is 0 where the device does not report it, or its clock is too coarse.
    ratios = np.divide(after, before, out=np.ones(len(old)), where=(before > 0) & (after > 0))
    ratio, low, high = median_interval(ratios)
    typical = float(np.median(before))
    return Change(metric, typical, typical * ratio, ratio, low, high, interleaved=True)


def _is_open(change: Change, min_change: float, suspected: Collection[str]) -> bool:
    limit = limit_of(change, min_change)
    if change.metric == LATENCY or change.metric in suspected:
        return change.low <= limit <= change.high
    return change.low <= limit < change.ratio


def _is_worse(change: Change, min_change: float, suspected: Collection[str]) -> bool:
    limit = limit_of(change, min_change)
    if change.metric in suspected:
        return change.high >= limit
    if change.metric == LATENCY:
        return change.ratio >= limit and change.low > 1 + min_change / 4
    return change.low > limit
