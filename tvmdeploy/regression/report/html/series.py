"""What the page knows of one series: its row in the overview, and the rest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tvmdeploy.regression.history import History, Point, Series
from tvmdeploy.regression.outcome import Metrics
from tvmdeploy.regression.report.html import kernels
from tvmdeploy.regression.report.html.events import find_events
from tvmdeploy.regression.report.html.states import KINDS, SLOWER, UNJUDGED, is_resolved_by, onsets
from tvmdeploy.regression.report.selection import Selection
from tvmdeploy.regression.report.wording import shortened

Data = dict[str, Any]

_SPARK_RUNS = 60
_COMPARED_REGRESSIONS = 5
_LONGEST_NOTE = 2000
_MIB = 1 << 20


def describe(
    history: History, series: Series, points: Sequence[Point], selection: Selection
) -> tuple[Data, Data]:
    # Jobs that overlap may record in another order than they started in.
    shown = sorted(filter(selection.covers, points), key=lambda point: point.run.started)
    place = {point.id: index for index, point in enumerate(shown)}
    failures = dict(zip((point.id for point in points), onsets(points), strict=True))
    columns = {each.name: _column(shown, each.name) for each in fields(Metrics)}
    if any(rates := history.rates(shown)):
        columns["tokens_per_s"] = _rounded(np.array(rates, float))
    events = [
        (place[point.id], kind, text)
        for point, kind, text in find_events(history, points)
        if point.id in place
    ]
    state, causes = _state(history, points, failures[points[-1].id])
    summary = {
        "case": series.case,
        "device": series.device,
        "last": int(shown[-1].run.started),
        "median": next((ms for ms in reversed(columns["median_ms"]) if ms is not None), None),
        "spark": columns["median_ms"][-_SPARK_RUNS:],
        **state,
    }
    regressions = [p for p in shown if failures[p.id] is p and p.status in SLOWER]
    latest = [point for point in shown if point.metrics and point.status not in UNJUDGED][-1:]
    compared = dict.fromkeys([*latest, *reversed(regressions[-_COMPARED_REGRESSIONS:])])
    detail = {
        "runs": [point.run.id for point in shown],
        "columns": columns,
        "events": sorted(events, key=lambda event: event[0]),
        "red": _spans([failures[point.id] is not None for point in shown]),
        "causes": causes,
        "kernels": [
            {"latest": point in latest, **found}
            for point in compared
            for found in kernels.compare(history, points, point)
        ],
    }
    return summary, detail


def _state(
    history: History, points: Sequence[Point], onset: Point | None
) -> tuple[Data, list[tuple[str, str, str]]]:
    """A failure stands through the nights that could not be judged."""
    latest = points[-1]
    judged = next(p for p in reversed(points) if p.status.is_failure) if onset else latest
    outcome = history.outcome(judged.id)
    kind, note = KINDS[judged.status], outcome.message
    since = outcome.since or (onset.run if onset else None)
    if is_resolved_by(onset or latest, latest):
        kind, note, since = "accepted", latest.accepted or note, latest.run
    elif judged is not latest:
        note += f"\nThe latest run was not judged: {history.outcome(latest.id).message}"
    elif since is None and judged.status.is_error:
        since = [*itertools.takewhile(lambda p: p.status is judged.status, points[::-1])][-1].run
    change = math.nan if judged.ratio is None else judged.ratio - 1
    state = {
        "state": kind,
        "note": shortened(note.strip(), _LONGEST_NOTE),
        "change": round(change, 4) if math.isfinite(change) else None,
        "worse": [change.metric for change in outcome.regressions],
        "overrun": [overrun.metric for overrun in outcome.overruns],
        "since": int(since.started) if since else None,
        "sinceLabel": since.label if since else "",
    }
    return state, [(cause.what, cause.before, cause.after) for cause in outcome.causes]


def _column(points: Sequence[Point], name: str) -> list[float | None]:
    values = np.array([getattr(point.metrics, name, None) for point in points], float)
    return _rounded(values / (_MIB if name.endswith("_bytes") else 1))


def _rounded(values: np.ndarray) -> list[float | None]:
    """Four significant digits, which keeps the page small."""
    scale = 10 ** np.maximum(0, 3 - np.floor(np.log10(np.fmax(values, 1e-9))))
    return np.where(np.isfinite(values), np.round(values * scale) / scale, np.array(None)).tolist()


def _spans(flags: Sequence[bool]) -> list[tuple[int, int]]:
    """The first and last index of each stretch of true flags."""
    groups = itertools.groupby(range(len(flags)), flags.__getitem__)
    stretches = [list(indices) for flag, indices in groups if flag]
    return [(stretch[0], stretch[-1]) for stretch in stretches]
