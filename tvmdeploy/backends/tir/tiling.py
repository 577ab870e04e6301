"""How a matrix product's rows and columns are cut into register tiles, and what those cost."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import tirx

from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    quotient,
)
from tvmdeploy.sizes import (
    OpenSize,
    Size,
    ceil_div,
    exact_quotient,
    fixed,
    lower,
    round_up,
    typical,
    upper,
)
from tvmdeploy.workloads.products import TileShape

# Rows a power of two apart share a cache set, and x86 has few registers for row addresses.
MAX_ROWS = 8
_MAX_VECTORS = 8
_NARROWEST = 8


def tile_shapes(machine: Processor, dtype: str, rows: Size, columns: Size) -> Iterator[TileShape]:
    """The tiles that fit in the registers, and in the largest matrix."""
    widest = capped(columns, _MAX_VECTORS * machine.lanes(dtype))
    lanes = min(machine.lanes(dtype), 1 << (widest - 1).bit_length())
    heights = range(1, capped(rows, MAX_ROWS) + 1)
    for vectors in range(1, ceil_div(widest, lanes) + 1):
        for height in heights:
            spare = height + vectors if machine.multiplies_by_lane else vectors + 1
            if height * vectors + spare <= machine.registers:
                yield TileShape(height, vectors, lanes)


def capped(size: Size, limit: int) -> int:
    """The most that a size can be, up to `limit`."""
    return int(min(upper(size), limit))


@dataclass(frozen=True)
class Cover:
    """Code for `most` rows that serves a tile of `height`, which is at least `least`."""

    height: Expr
    least: int
    most: int

    def rows(self, code: KernelBuilder, offsets: Sequence[Expr]) -> list[Expr]:
        """The rows that the tile lacks repeat its first. Their results are to be ignored."""
        return [
            offset
            if row < self.least
            else code.let(tirx.Select(self.height > row, as_index(offset), as_index(offsets[0])))
            for row, offset in enumerate(offsets[: self.most])
        ]


@dataclass(frozen=True)
class RowTiles:
    """Rows cut into tiles, none of which is nearly empty.

    The heights of fixed rows differ by at most one. Rows that only a run knows, as a size or an
    expression, fill whole tiles, except that the last takes rows from the one before if need be.
    """

    rows: Size | Expr
    limit: int

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.rows, int)

    @cached_property
    def count(self) -> Size | Expr:
        return quotient(self.rows + (self.limit - 1), self.limit)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Of fixed rows: (number of tiles, height), the taller tiles first."""
        count = fixed(self.count)
        height, taller = divmod(fixed(self.rows), count)
        return [run for run in [(taller, height + 1), (count - taller, height)] if run[0]]

    @property
    def at_typical(self) -> "RowTiles":
        """For estimates."""
        return RowTiles(typical(self.rows), self.limit)

    @property
    def _short(self) -> int:
        """The last tile of several has at least this height."""
        return ceil_div(2 * self.limit, 3)

    @cached_property
    def possible_heights(self) -> list[int]:
        """The tallest first."""
        if self.is_fixed:
            return [height for _, height in self.runs]
        if not isinstance(self.rows, OpenSize):
            return list(range(self.limit, 0, -1))
        if exact_quotient(self.rows, self.limit) is not None:
            return [self.limit]
        shortest = int(max(min(lower(self.rows), self.limit + 1 - self._short, self._short), 1))
        return list(range(capped(self.rows, self.limit), shortest - 1, -1))

    def first_row(self, tile: Expr) -> Expr:
        """After the last tile, the number of rows."""
        if self.is_fixed:
            height, taller = divmod(fixed(self.rows), fixed(self.count))
            return tile * height + tirx.min(as_index(tile), taller) if taller else tile * height
        if self.possible_heights == [self.limit]:
            return tile * self.limit
        tile, rows, count = (as_index(each) for each in (tile, self.rows, self.count))
        last = tirx.max(rows - self._short, 0)
        return tirx.Select(tile < count, tirx.min(tile * self.limit, last), rows)

    def height(self, tile: Expr) -> Expr:
        tallest, *others = self.possible_heights
        return self.first_row(tile + 1) - self.first_row(tile) if others else tallest

    def heights(self, code: KernelBuilder, tile: Expr) -> Iterator[int]:
        """Branch on the tile's height, and yield each that it may have."""
        if self.is_fixed:
            return code.cases(tile, self.runs)
        return each_value(code, code.let(self.height(tile)), self.possible_heights)

    def covers(self, code: KernelBuilder, tile: Expr, *, single: bool = False) -> Iterator[Cover]:
        """Like `heights`, in less code: of open rows, a few cases serve the shorter tiles too.

        With `single`, one row has a case of its own.
        """
        if self.is_fixed:
            yield from (Cover(height, height, height) for height in self.heights(code, tile))
            return
        tallest, *others = possible = self.possible_heights
        cases = [tallest, *(n for n in others if n == self._short or (single and n == 1))]
        height = code.let(self.height(tile))
        for most, below in itertools.pairwise([*cases, possible[-1] - 1]):
            with code.when(not others or tirx.all(height > below, height <= most)):
                yield Cover(height, below + 1, most)


def each_value(code: KernelBuilder, value: Expr, values: Sequence[int]) -> Iterator[int]:
    """Branch on which of `values` it is."""
    for each in values:
        with code.when(len(values) == 1 or as_index(value) == each):
            yield each


@dataclass(frozen=True)
class Panels:
    """Columns cut into panels one tile wide.

    The last is padded to whole vectors, or to a whole panel if the columns are open.
    """

    columns: Size
    shape: TileShape

    @property
    def count(self) -> Size:
        return ceil_div(self.columns, self.shape.columns)

    @property
    def padded_columns(self) -> Size:
        is_fixed = isinstance(self.columns, int)
        return round_up(self.columns, self.shape.lanes if is_fixed else self.shape.columns)

    @property
    def runs(self) -> list[tuple[Size, int]]:
        """(number of panels, columns in each). Open columns count with their padding."""
        if not isinstance(self.columns, int):
            return [(self.count, self.shape.columns)]
        whole, rest = divmod(self.columns, self.shape.columns)
        return [run for run in [(whole, self.shape.columns), (1, rest)] if run[0] and run[1]]

    def filled(self, panel: Expr) -> Expr:
        """The panel's columns that are not padding."""
        return tirx.min(as_index(self.columns - panel * self.shape.columns), self.shape.columns)

    def widths(self, columns: int) -> list[int]:
        """The lanes in use in each vector of a panel of `columns`."""
        lanes = self.shape.lanes
        return [min(lanes, columns - start) for start in range(0, columns, lanes)]

    def last_lanes(self, columns: int) -> int:
        """The narrowest register for a panel's last vector. Cores that run a wide operation as
        two halves then skip one."""
        needed = 1 << (self.widths(columns)[-1] - 1).bit_length()
        return min(max(needed, _NARROWEST), self.shape.lanes)

    def layout(self, batch: int, depth: int) -> Layout:
        return Layout((batch, depth, fixed(self.columns)), self.shape.columns, self.shape.lanes)

    def packed(self, matrices: np.ndarray) -> Packed:
        """[batch, depth, columns] to [batch, panel, depth, columns of the panel], flattened."""
        return Packed.of(matrices, self.layout(*matrices.shape[:2]))


def cycles_per_depth(tiles: RowTiles, panels: Panels, machine: Processor | None = None) -> float:
    """Cycles for one step of the depth, on a core with two FMA units and two load ports."""
    total = 0.0
    for tile_count, height in tiles.at_typical.runs:
        for panel_count, columns in panels.runs:
            vectors = len(panels.widths(columns))
            # Eight independent accumulators hide the FMA latency. Panels stream from the
            # second-level cache, so their loads cost more than those of the rows.
            busiest = max(height * vectors / 2, vectors * 1.5, 4)
            if machine and machine.multiplies_by_lane:
                # One load serves a row for several steps, but these cores issue few instructions
                # at a time, and the in-order ones wait for each load of the panel.
                issued = (height + 1.5) * vectors + (2 * height + 7) / panels.shape.lanes
                cycles = max(busiest, issued / 2.9) + 0.05 * vectors
            else:
                cycles = max(busiest, (height + vectors) / 2) + 0.06 * height + 0.1 * vectors
            total += tile_count * typical(panel_count) * cycles
    return total
