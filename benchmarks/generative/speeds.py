"""From the times of the rounds to the figures of a table."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.generative.sides import Side
from tvmdeploy.measure import Estimate, paired_ratio

_HOPELESS = 2.5


@dataclass(frozen=True)
class Standing:
    """One name's fastest settings, and for ours the speed-up over the fastest peer."""

    side: Side
    seconds: float
    speed_up: Estimate | None


def is_contender(side: Side, seconds: Mapping[Side, float]) -> bool:
    """False for settings that one run shows to be far slower than the same runtime's others."""
    return seconds[side] <= _HOPELESS * min(
        s for each, s in seconds.items() if each.name == side.name
    )


def standings(times: Mapping[Side, Sequence[float]]) -> dict[str, Standing]:
    """`times` has each side's seconds, round by round."""

    def median(side: Side) -> float:
        return statistics.median(times[side])

    rival = min((side for side in times if side.is_peer), key=median)
    found = {}
    for name in dict.fromkeys(side.name for side in times):
        best = min((side for side in times if side.name == name), key=median)
        speed_up = None if best.is_peer else paired_ratio(times[rival], times[best])
        found[name] = Standing(best, median(best), speed_up)
    return found
