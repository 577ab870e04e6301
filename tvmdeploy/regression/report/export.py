"""A history as CSV or JSON, written one measurement at a time."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, BinaryIO

from tvmdeploy.regression.history import History, Point, Series
from tvmdeploy.regression.outcome import Metrics, Run
from tvmdeploy.regression.report.selection import Selection

SCHEMA = 1

_METRICS = [field.name for field in dataclasses.fields(Metrics)]
_COLUMNS = [
    *("schema", "case", "device", "run", "started", "label", "status"),
    *_METRICS,
    *("ratio", "changed", "accepted", "accept_reason", "package", "tokens_per_s"),
]
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(history: History, selection: Selection, file: BinaryIO) -> None:
    for number, (series, points) in enumerate(selection.read(history)):
        text = io.StringIO()
        writer = csv.writer(text)
        if number == 0:
            writer.writerow(_COLUMNS)
        shown = list(filter(selection.covers, points))
        rated = zip(shown, history.rates(shown), strict=True)
        writer.writerows([*_row(series, point), rate] for point, rate in rated)
        file.write(text.getvalue().encode())


def write_json(history: History, selection: Selection, file: BinaryIO) -> None:
    separator = f'{{"schema":{SCHEMA},"measurements":[\n'
    for measurement in _measurements(history, selection):
        text = json.dumps(measurement, default=_fields, separators=(",", ":"))
        file.write(f"{separator}{text}".encode())
        separator = ",\n"
    file.write(b"\n]}\n")


def _row(series: Series, point: Point) -> list[object]:
    return [
        SCHEMA,
        _cell(series.case),
        _cell(series.device),
        point.run.id,
        _timestamp(point.run),
        _cell(point.run.label),
        point.status.value,
        *(getattr(point.metrics, name, None) for name in _METRICS),
        point.ratio,
        _cell(", ".join(point.changed)),
        "false" if point.accepted is None else "true",
        _cell(point.accepted or ""),
        _cell(point.package),
    ]


def _cell(text: str) -> str:
    """An apostrophe stops a spreadsheet from running the text. Dropping one restores any text."""
    is_risky = text.startswith(("'", "\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_risky else text


def _measurements(history: History, selection: Selection) -> Iterator[dict[str, Any]]:
    for _, points in selection.read(history):
        for point in filter(selection.covers, points):
            evidence = history.evidence(point.id)
            yield {
                **_fields(history.outcome(point.id)),
                "run": point.run,
                "changed": point.changed,
                "accepted": point.accepted,
                "package": evidence.package,
                "context": evidence.context,
                "samples_ms": [list(map(_single, launch)) for launch in evidence.samples_ms],
                "kernels": [
                    _fields(kernel) | {"median_ms": _single(kernel.median_ms)}
                    for kernel in evidence.kernels
                ],
            }


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Run):
        return {"id": record.id, "started": _timestamp(record), "label": record.label}
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # JSON has no infinity, which a ratio may be.
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _single(value: float) -> float:
    """The history keeps these in single precision, so further digits are noise."""
    return float(f"{value:.7g}")


def _timestamp(run: Run) -> str:
    return datetime.fromtimestamp(int(run.started), UTC).isoformat().replace("+00:00", "Z")
