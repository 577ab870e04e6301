"""Making a series' last measurement its baseline."""

from collections.abc import Sequence
from dataclasses import replace

from tvmdeploy.errors import UsageError
from tvmdeploy.regression import trend
from tvmdeploy.regression.baseline import Baseline, read_baseline, write_baseline
from tvmdeploy.regression.history import History, Point, Series
from tvmdeploy.regression.outcome import Status
from tvmdeploy.regression.patterns import select

_ACCEPTABLE = (
    Status.REGRESSION,
    Status.DRIFT,
    Status.WRONG,
    Status.DEVICE_SLOWER,
    Status.ERROR,  # measured, but the last good package is gone
)


def accept(
    history: History, cases: Sequence[str], devices: Sequence[str] = (), reason: str = ""
) -> list[tuple[Series, Point]]:
    """Accept those of the chosen series that have something to accept, and return them."""
    # `--all` must not let a build that nobody has judged slip in beside another's regression.
    acceptable = (*_ACCEPTABLE, Status.INCONCLUSIVE) if cases else _ACCEPTABLE
    accepted = []
    with history.transaction():
        chosen = select(history.series(), cases, lambda series: series.case, "case")
        for series in select(chosen, devices, lambda series: series.device, "device"):
            baseline = read_baseline(history, series)
            measured = [p for p in history.points(series, trend.NIGHTS_READ) if p.metrics]
            if not (measured and baseline.recent):
                continue
            if measured[-1].status in acceptable and measured[-1].accepted is None:
                write_baseline(history, series, _after(baseline, measured[-1].status))
                history.mark_accepted(measured[-1].id, reason)
                accepted.append((series, measured[-1]))
    if not accepted:
        raise UsageError(
            "there is nothing to accept: no chosen case has an open regression or changed "
            "outputs. A budget is changed in the suite."
        )
    return accepted


def _after(baseline: Baseline, status: Status) -> Baseline:
    last, good = baseline.recent[-1], baseline.good
    if status != Status.WRONG:
        return baseline.restarted_at(last)
    # Its speed has not been judged yet, and must not slip in with its outputs.
    good = good and replace(good, outputs=last.outputs, outputs_for=last.build.inputs)
    return replace(baseline, good=good)
