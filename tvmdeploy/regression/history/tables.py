"""Reading and writing a history's rows.

Samples and kernel times have a table of their own, so that a trend reads only small rows.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import sqlite3
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin

from tvmdeploy.files import StrPath
from tvmdeploy.regression.history import database
from tvmdeploy.regression.history.baseline import Baseline
from tvmdeploy.regression.outcome import Evidence, Metrics, Outcome, RecordedKernel, Run, Status

_METRICS = [field.name for field in dataclasses.fields(Metrics)]
_POINTS = f"""SELECT m.id, run, started, label, status, package, changed, ratio, reason,
{", ".join(_METRICS)} FROM measurements m JOIN runs ON runs.id = run
LEFT JOIN acceptances ON measurement = m.id WHERE series = ? ORDER BY m.id DESC LIMIT ?"""
# Earlier histories lack these fields of a MeasuredBuild or an Outcome. Any other gap is damage.
_OPTIONAL_FIELDS = ("outputs_for", "is_unmatched", "tokens_per_s")


@dataclass(frozen=True, slots=True)
class Series:
    id: int
    case: str
    device: str


@dataclass(frozen=True, slots=True)
class Point:
    """A night of a series. `changed` names the Causes that differ from the night before.

    `ratio` is the latency over the baseline's. `accepted` is the reason given to `accept`, which
    may be empty, or None if this measurement was not accepted.
    """

    id: int
    run: Run
    status: Status
    package: str
    changed: tuple[str, ...]
    ratio: float | None
    accepted: str | None
    metrics: Metrics | None


class History:
    """An open history, which threads may share. InputError if the file cannot be used.

    `create` is for writers: it makes a missing file, and checks the whole of an existing one.
    """

    def __init__(self, path: StrPath, *, create: bool = False, check: bool = False) -> None:
        self.path = Path(path)
        self._connection = database.open_database(self.path, create=create, check=create or check)
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block's writes happen, or none. Other writers wait meanwhile."""
        with self._lock, database.explained(self.path), database.transaction(self._connection):
            yield

    def series(self) -> list[Series]:
        rows = self._all("SELECT id, name, device FROM series ORDER BY name, device")
        return [Series(*row) for row in rows]

    def find(self, case: str, device: str) -> Series | None:
        query = "SELECT id, name, device FROM series WHERE name = ? AND device = ?"
        return next((Series(*row) for row in self._all(query, case, device)), None)

    def points(self, series: Series, last: int | None = None) -> list[Point]:
        """Oldest first. Read one series at a time, and memory stays small."""
        rows = self._all(_POINTS, series.id, -1 if last is None else last)
        with self._decoding():
            return [_point(row) for row in reversed(rows)]

    def outcome(self, point_id: int) -> Outcome:
        rows = self._all("SELECT outcome FROM details WHERE measurement = ?", point_id)
        with self._decoding():
            return _from_json(Outcome, json.loads(rows[0][0]))

    def rates(self, points: Sequence[Point]) -> list[float | None]:
        """The tokens per second of each point of one series. Only a series with any is read."""
        last = next((point for point in reversed(points) if point.metrics), None)
        if last is None or self.outcome(last.id).tokens_per_s is None:
            return [None] * len(points)
        return [self.outcome(point.id).tokens_per_s for point in points]

    def evidence(self, point_id: int) -> Evidence:
        query = """SELECT package, c.json, k.json, kernel_ms, launches, samples_ms FROM details
            JOIN measurements m ON m.id = measurement JOIN descriptions c ON c.id = context
            JOIN descriptions k ON k.id = kernels WHERE measurement = ?"""
        rows = self._all(query, point_id)
        with self._decoding():
            package, context, described, kernel_ms, launches, samples_ms = rows[0]
            samples = iter(_unpack(samples_ms))
            pairs = zip(json.loads(described), _unpack(kernel_ms), strict=True)
            return Evidence(
                package,
                json.loads(context),
                tuple(tuple(itertools.islice(samples, n)) for n in json.loads(launches)),
                tuple(RecordedKernel(k[0], k[1], k[2], tuple(k[3]), ms) for k, ms in pairs),
            )

    def start_run(self, label: str, started: float | None = None) -> Run:
        # An argument that is not valid UTF-8 arrives with surrogates, which SQLite refuses.
        label = label.encode(errors="backslashreplace").decode()
        started = time.time() if started is None else started
        return Run(self._insert("runs", started=started, label=label), started, label)

    def record(
        self, run: Run, outcome: Outcome, evidence: Evidence, changed: Sequence[str] = ()
    ) -> int:
        """Add a measurement to its series, and return its point's id."""
        kernels = [(k.name, k.template, k.device, k.sources) for k in evidence.kernels]
        with self.transaction():
            if series := self.find(outcome.case, outcome.device):
                series_id = series.id
            else:
                series_id = self._insert("series", name=outcome.case, device=outcome.device)
            point_id = self._insert(
                "measurements",
                series=series_id,
                run=run.id,
                status=outcome.status.value,
                package=evidence.package,
                changed=",".join(changed),
                ratio=outcome.change.ratio if outcome.change else None,
                **{name: getattr(outcome.metrics, name, None) for name in _METRICS},
            )
            self._insert(
                "details",
                measurement=point_id,
                outcome=json.dumps(dataclasses.asdict(outcome), separators=(",", ":")),
                context=self._describe(evidence.context),
                kernels=self._describe(kernels),
                kernel_ms=_pack([kernel.median_ms for kernel in evidence.kernels]),
                launches=json.dumps([len(launch) for launch in evidence.samples_ms]),
                samples_ms=_pack(list(itertools.chain(*evidence.samples_ms))),
            )
        return point_id

    def mark_accepted(self, point_id: int, reason: str) -> None:
        reason = reason.encode(errors="backslashreplace").decode()
        self._all("REPLACE INTO acceptances VALUES (?, ?, ?)", point_id, time.time(), reason)

    def has_accepted(self, series: Series, status: Status) -> bool:
        query = """SELECT 1 FROM acceptances JOIN measurements m ON m.id = measurement
            WHERE series = ? AND status = ? LIMIT 1"""
        return bool(self._all(query, series.id, status.value))

    def baseline(self, case: str, device: str) -> Baseline:
        """An empty one if the series has not been measured yet."""
        rows = self._all("SELECT baseline FROM series WHERE name = ? AND device = ?", case, device)
        if not (rows and rows[0][0]):
            return Baseline()
        with self._decoding():
            return _from_json(Baseline, json.loads(rows[0][0]))

    def set_baseline(self, case: str, device: str, baseline: Baseline) -> None:
        query = "UPDATE series SET baseline = ? WHERE name = ? AND device = ?"
        self._all(query, json.dumps(dataclasses.asdict(baseline)), case, device)

    def _describe(self, value: object) -> int:
        """Equal descriptions are stored once."""
        text = json.dumps(value, separators=(",", ":"))
        digest = hashlib.sha256(text.encode()).digest()
        rows = self._all("SELECT id FROM descriptions WHERE sha256 = ?", digest)
        return rows[0][0] if rows else self._insert("descriptions", sha256=digest, json=text)

    def _insert(self, table: str, **values: object) -> int:
        placeholders = ", ".join("?" * len(values))
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({placeholders})"
        with self._lock, database.explained(self.path):
            return self._connection.execute(query, tuple(values.values())).lastrowid or 0

    def _all(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, database.explained(self.path):
            return self._connection.execute(query, parameters).fetchall()

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, struct.error, sqlite3.DataError) as error:
            raise database.damaged(self.path, repr(error)) from error


def _pack(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def _unpack(data: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(data) // 4}f", data)


def _point(row: Any) -> Point:
    changed = tuple(row[6].split(",")) if row[6] else ()
    metrics = None if row[9] is None else Metrics(*row[9:])
    return Point(row[0], Run(*row[1:4]), Status(row[4]), row[5], changed, row[7], row[8], metrics)


def _from_json(kind: Any, stored: Any) -> Any:
    """The inverse of `dataclasses.asdict`, for a value whose annotation is `kind`."""
    if isinstance(kind, UnionType):  # always a type or None
        return None if stored is None else _from_json(get_args(kind)[0], stored)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        fields = dataclasses.fields(kind)
        present = (f for f in fields if f.name in stored or f.name not in _OPTIONAL_FIELDS)
        return kind(**{f.name: _from_json(f.type, stored[f.name]) for f in present})
    if get_origin(kind) is tuple:
        return tuple(_from_json(get_args(kind)[0], item) for item in stored)
    return Status(stored) if kind is Status else stored
