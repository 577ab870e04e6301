"""An outcome's message. The figures are in its other fields."""

from collections.abc import Sequence

from tvmdeploy.regression.detection import Verdict
from tvmdeploy.regression.outcome import Overrun, Status

_NAMES = {
    "median_ms": "latency",
    "p90_ms": "p90 latency",
    "p99_ms": "p99 latency",
    "load_ms": "load time",
    "first_run_ms": "the first run",
    "peak_rss_bytes": "peak memory",
    "package_bytes": "package size",
}
_SENTENCES = {
    Status.REGRESSION: "Worse than the last good package in {}.",
    Status.DRIFT: "Small steps have added up in {}. The figures are against the package from "
    "before them.",
    Status.IMPROVED: "Faster than the last good package.",
    Status.DEVICE_SLOWER: "Slower than recent nights. The package does not account for that, so "
    "the device or its system is slower.",
}


def explain(verdict: Verdict, overruns: Sequence[Overrun]) -> str:
    worse = " and ".join(_NAMES[each.metric] for each in verdict.regressions)
    over = " and ".join(_NAMES[each.metric] for each in overruns)
    parts = [_SENTENCES.get(verdict.status, "").format(worse), verdict.note]
    return " ".join(filter(None, [*parts, over and f"Over budget in {over}."]))
