"""The part of a history that a report or an export covers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from tvmdeploy.errors import InputError
from tvmdeploy.regression.history import History, Point, Series


@dataclass(frozen=True)
class Selection:
    """`cases` are names or glob patterns. Runs from `start` and before `end` are covered."""

    cases: tuple[str, ...] = ()
    start: float = -math.inf
    end: float = math.inf

    def covers(self, point: Point) -> bool:
        return self.start <= point.run.started < self.end

    def read(self, history: History) -> Iterator[tuple[Series, list[Point]]]:
        """Each series with a covered run. Its earlier runs come too, as they explain its state."""
        is_empty = True
        for series in self._series(history):
            points = [point for point in history.points(series) if point.run.started < self.end]
            if any(map(self.covers, points)):
                is_empty = False
                yield series, points
        if is_empty:
            raise InputError(
                f"{history.path} has no measurements in that period. Widen --since and --until."
            )

    def _series(self, history: History) -> list[Series]:
        everything = history.series()
        if not everything:
            raise InputError(
                f"{history.path} has no measurements yet. `tvmdeploy bench` adds them."
            )
        names = {series.case for series in everything}
        chosen = set() if self.cases else names
        for pattern in self.cases:
            # A name may hold brackets, which a pattern would read as a set of characters.
            found = {pattern} & names or {name for name in names if fnmatchcase(name, pattern)}
            if not found:
                nearest = get_close_matches(pattern, names, n=1, cutoff=0)[0]
                raise InputError(
                    f"{history.path} has no case {pattern!r}. The nearest is {nearest!r}; "
                    "--case also takes patterns such as 'resnet*'."
                )
            chosen |= found
        return [series for series in everything if series.case in chosen]
