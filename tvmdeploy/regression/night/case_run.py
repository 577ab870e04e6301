"""One case's night on its device: check, measure, decide and record."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvmdeploy.errors import DeviceError
from tvmdeploy.regression.detection import trend
from tvmdeploy.regression.detection.verdict import Verdict, decide, explain
from tvmdeploy.regression.history import History, Point
from tvmdeploy.regression.history.baseline import MeasuredBuild
from tvmdeploy.regression.night.deployed import DeployedCase
from tvmdeploy.regression.night.measurement import conditions_between, summarize
from tvmdeploy.regression.night.output_check import BrokenBuildError, check_outputs
from tvmdeploy.regression.night.preparation import Prepared
from tvmdeploy.regression.outcome import (
    Cause,
    Evidence,
    KernelChange,
    Metrics,
    Outcome,
    Overrun,
    Run,
    Status,
)

# From this many throttled nights in a row, the device needs attention.
_THROTTLED_NIGHTS = 3


def run_case(deployed: DeployedCase, history: History, run: Run) -> Outcome:
    """The caller holds the device's lock, which also keeps other jobs off this series."""
    prepared, settings = deployed.prepared, deployed.settings
    case, started = prepared.case, time.monotonic()
    series = history.find(case.name, case.on)
    baseline = history.baseline(case.name, case.on)
    past = history.points(series, trend.NIGHTS_READ) if series else []
    were_accepted = series is not None and history.has_accepted(series, Status.WRONG)
    fault, outputs = check_outputs(deployed, baseline.good, were_accepted)

    try:
        start = deployed.cool_down()
        launches = [deployed.candidate.launch(settings.runs) for _ in range(settings.launches)]
        conditions = conditions_between(start, deployed.thermal_state(), settings)
        metrics, context = summarize(launches, prepared.package.size), deployed.context(start)
        kernels = deployed.candidate.kernels(settings.runs)
    except DeviceError as error:
        if fault:
            raise BrokenBuildError(f"{fault} It could not be timed: {error}") from error
        raise
    samples = tuple(launch.samples_ms for launch in launches)
    evidence = Evidence(deployed.build.package, context, samples, kernels)
    candidate = MeasuredBuild(deployed.build, run, metrics, outputs, context)

    throttled = conditions.throttled
    if fault:
        is_first = baseline.good is None and prepared.expectation is None
        verdict = Verdict(
            Status.WRONG, baseline, against=baseline.good, note=fault, is_unmatched=is_first
        )
    else:
        verdict = decide(
            baseline, candidate, past, deployed.launchers, settings.min_change, throttled
        )
    candidate = replace(candidate, is_unmatched=verdict.is_unmatched)
    overruns, doubts = _check_budgets(_budgets(prepared), metrics, throttled)
    if throttled and _was_always_throttled(history, past):
        doubts.append(
            f"Its full speed has not been seen for {_THROTTLED_NIGHTS} nights. "
            "Check the device's cooling and power."
        )
    verdict = _with_doubts(verdict, doubts, throttled)
    status = Status.OVER_BUDGET if overruns and not verdict.status.is_failure else verdict.status
    since = verdict.since
    if status in (Status.WRONG, Status.OVER_BUDGET):
        since = _streak_start(history, past, status) or run
    against = verdict.against
    earlier = against.context if against else context
    if status == Status.DEVICE_SLOWER and since:
        earlier = _last_context(history, [p for p in past if p.run.id < since.id]) or earlier
    changes: tuple[KernelChange, ...] = ()
    if against and verdict.change in verdict.regressions:
        # The verdict stands, even if the device is lost while it is being explained.
        with contextlib.suppress(DeviceError):
            changes = deployed.kernel_changes(against)
    outcome = Outcome(
        case.name,
        case.on,
        status,
        explain(verdict, overruns),
        metrics,
        verdict.change,
        verdict.regressions,
        since,
        _causes(earlier, context),
        changes,
        overruns,
        conditions,
        time.monotonic() - started,
        1000 * prepared.timed_tokens / metrics.median_ms if prepared.timed_tokens else None,
    )
    changed = [cause.what for cause in _causes(_last_context(history, past) or context, context)]
    with history.transaction():
        history.record(run, outcome, evidence, changed)
        # If `accept` changed the baseline during the measurement, keep that one.
        current = history.baseline(case.name, case.on)
        following = verdict.baseline if current == baseline else current
        deployed.artifacts.add(deployed.files)
        following = following.remembering(candidate, settings.keep_packages)
        history.set_baseline(case.name, case.on, following)
    return outcome


def _budgets(prepared: Prepared) -> dict[str, float]:
    """A least rate of tokens becomes a limit on the median latency."""
    budgets, rate = dict(prepared.case.budgets), prepared.case.min_tokens_per_s
    if rate and prepared.timed_tokens:
        limit = 1000 * prepared.timed_tokens / rate
        budgets["median_ms"] = min(limit, budgets.get("median_ms", limit))
    return budgets


def _check_budgets(
    budgets: Mapping[str, float], metrics: Metrics, throttled: bool
) -> tuple[tuple[Overrun, ...], list[str]]:
    """The exceeded budgets, and a sentence on each budget that cannot be judged."""
    overruns, doubts = [], []
    for metric, limit in budgets.items():
        value = getattr(metrics, metric)
        if value > limit and throttled and metric.endswith("_ms"):
            doubts.append(f"That may be why {metric} is {value:.4g}, for a budget of {limit:g}.")
        elif value > limit:
            overruns.append(Overrun(metric, limit, value))
        elif metric == "peak_rss_bytes" and not value:
            doubts.append("The device does not report memory, so remove that budget.")
    return tuple(overruns), doubts


def _was_always_throttled(history: History, past: Sequence[Point]) -> bool:
    recent = [point for point in past if point.metrics][1 - _THROTTLED_NIGHTS :]
    throttled = sum(history.outcome(point.id).conditions.throttled for point in recent)
    return throttled == _THROTTLED_NIGHTS - 1


def _with_doubts(verdict: Verdict, doubts: Sequence[str], throttled: bool) -> Verdict:
    """Add `doubts` to the note. They make a passing verdict inconclusive; a failure stands."""
    heat = "The device was throttled or too hot." if throttled else ""
    verdict = replace(verdict, note=" ".join(filter(None, [verdict.note, heat, *doubts])))
    if doubts and not (verdict.status.is_failure or verdict.status.is_error):
        return replace(verdict, status=Status.INCONCLUSIVE, since=None)
    return verdict


def _streak_start(history: History, points: Sequence[Point], status: Status) -> Run | None:
    """The run in which `status` began, if the last measured night had it and was not accepted."""
    last = next((point for point in reversed(points) if point.metrics), None)
    if last is None or last.status != status or last.accepted is not None:
        return None
    return history.outcome(last.id).since


def _last_context(history: History, points: Sequence[Point]) -> dict[str, str] | None:
    last = next((point for point in reversed(points) if point.metrics), None)
    return history.evidence(last.id).context if last else None


def _causes(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Cause, ...]:
    causes = [
        Cause(what, before.get(what, "none"), after.get(what, "none"))
        for what in {**after, **before}
        if before.get(what) != after.get(what)
    ]
    # If one of a package's sources changed, the new package is an effect and not a cause.
    sources = ("model", "compile options", "tuning records")
    is_explained = any(cause.what in sources for cause in causes)
    return tuple(cause for cause in causes if not (is_explained and cause.what == "package"))
