"""The register tile of a matrix product, shared by GEMM, Winograd convolution and attention."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES, Processor
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    element_type,
    lanes_of,
    multiply_add,
    narrow,
    quotient,
    shuffle,
)
from tvmdeploy.backends.tir.halves import MAX_HALF_TERMS, load_as
from tvmdeploy.sizes import (
    OpenSize,
    Size,
    at_most,
    ceil_div,
    exact_quotient,
    fixed,
    lower,
    product,
    round_up,
    typical,
    upper,
)
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import TileShape

_DEPTH_UNROLL = 4
# Rows a power of two apart share a cache set, and x86 has few registers for row addresses.
MAX_ROWS = 8
_MAX_VECTORS = 8
_NARROWEST = 8

_Dims = Sequence[tuple[Expr, Size]]  # (length, stride)
_Size = TypeVar("_Size", int, Size)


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

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """[batch, depth, columns] to [batch, panel, depth, columns of the panel], flattened."""
        batch, depth, columns = matrices.shape
        packed = np.zeros((batch, depth * fixed(self.padded_columns)), matrices.dtype)
        for start in range(0, columns, self.shape.columns):
            part = matrices[:, :, start : start + self.shape.columns]
            stop = start + round_up(part.shape[2], self.shape.lanes)
            panel = packed[:, start * depth : stop * depth].reshape(batch, depth, -1)
            panel[:, :, : part.shape[2]] = part
        return packed.reshape(-1)


def cycles_per_depth(tiles: RowTiles, panels: Panels) -> float:
    """Cycles for one step of the depth, on a core with two FMA units and two load ports."""
    total = 0.0
    for tile_count, height in tiles.at_typical.runs:
        for panel_count, columns in panels.runs:
            vectors = len(panels.widths(columns))
            loads = height + vectors
            # Eight independent accumulators hide the FMA latency. Panels stream from the
            # second-level cache, so their loads cost more than those of the rows.
            busiest = max(height * vectors / 2, loads / 2, vectors * 1.5, 4)
            total += tile_count * typical(panel_count) * (busiest + 0.06 * height + 0.1 * vectors)
    return total


@dataclass(frozen=True)
class Prefetch:
    """Read ahead in a matrix: from `start`, `step` elements for each step of the depth."""

    start: Expr
    step: Expr
    longest: int = 0  # the most that `step` is, if only a run knows it

    def emit(self, code: KernelBuilder, buffer: Buffer, depth: Expr, steps: int) -> None:
        line = CACHE_LINE_BYTES // np.dtype(element_type(code.load(buffer, 0))).itemsize
        for extra in range(0, (self.longest or self.step) * steps, line):
            code.prefetch(buffer, self.start + depth * self.step + extra)


@dataclass(frozen=True)
class TileOperands:
    dtype: str
    left: Buffer
    row_offsets: Sequence[Expr]
    depth: Access  # within a row of `left`
    packed: Buffer
    panel_offset: Expr
    prefetch: Prefetch | None = None  # in `packed`
    pitch: Expr = None  # between the rows of the panel, if it is wider than the tile
    last_lanes: int | None = None  # if the last vector can be narrower than the others
    addend_offset: Expr = None  # of a second panel, which is added to the first as it is loaded
    # If given, `depth` is walked once for each: (offset in the rows, offset in the panel).
    parts: Iterable[tuple[Expr, Expr]] | None = None
    left_origin: Expr = 0  # added to every row offset by `CpuGemm.emit_tile`
    input_prefetch: tuple[Buffer, Prefetch] | None = None


def sums_dtype(dtype: str, depth: Size | Expr) -> str:
    """The type of the products that `multiply_tile` gives."""
    is_short = isinstance(depth, int | OpenSize) and at_most(depth, MAX_HALF_TERMS)
    return "float32" if dtype == "float16" and not is_short else dtype


def multiply_tile(
    code: KernelBuilder,
    operands: TileOperands,
    vectors: int,
    lanes: int,
    unroll: int = _DEPTH_UNROLL,
) -> list[list[Expr]]:
    """The products of some rows with one packed panel, as [row][vector].

    A float16 product that may be long comes back as float32.
    """
    is_half = operands.dtype == "float16"
    widths = [*[lanes] * (vectors - 1), operands.last_lanes or lanes]
    zeros = [constant(0, operands.dtype, width) for width in widths]
    sums = [[code.variable(zero) for zero in zeros] for _ in operands.row_offsets]
    *outer, (length, stride) = operands.depth.dims or ((1, 1),)
    streams = [(operands.packed, operands.prefetch), *filter(None, [operands.input_prefetch])]
    pitch = vectors * lanes if operands.pitch is None else operands.pitch
    # Shorter runs are unrolled whole. A float16 register holds the factors of eight steps.
    short, unroll = 2 * unroll, max(unroll, lanes) if is_half else unroll

    part_offset: Expr = 0

    def load_right(depth: Expr, place: Expr, width: int) -> Expr:
        panels = (operands.panel_offset + part_offset, operands.addend_offset)
        first, *other = (
            load_as(code, operands.dtype, operands.packed, panel + depth * pitch + place, width)
            for panel in panels
            if panel is not None
        )
        return code.let(first + other[0]) if other else first

    def add_run(offset: Expr, done: Expr, count: Expr) -> None:
        """`count` steps along the innermost axis of the depth, after `done` earlier ones."""
        is_short = isinstance(count, int) and count < short
        for start, steps in code.chunks(count, count if is_short else unroll):
            depth = code.let(done + start)
            for buffer, ahead in streams:
                if ahead:
                    ahead.emit(code, buffer, depth, steps)
            starts = [code.let(row + offset + start * stride) for row in operands.row_offsets]
            by_lane = code.machine.multiplies_by_lane and stride == 1 and steps == lanes
            held = [code.let(code.load(operands.left, s, steps)) for s in starts if by_lane]
            for step in range(steps):
                right = [
                    load_right(depth, step * pitch + v * lanes, width)
                    for v, width in enumerate(widths)
                ]
                for row, row_sums in enumerate(sums):
                    left = code.let(
                        shuffle([held[row]], [step] * lanes)
                        if by_lane
                        else code.load(operands.left, starts[row] + step * stride, lanes, stride=0)
                    )
                    for total, column, width in zip(row_sums, right, widths, strict=True):
                        total.set(multiply_add(narrow(left, width), column, total.get()))

    def walk(dims: _Dims, offset: Expr, done: Expr) -> None:
        if len(dims) == 1:
            add_run(offset, done, dims[0][0])
            return
        with code.loop(dims[0][0]) as counter:
            walk(dims[1:], offset + counter * dims[0][1], done + counter * _size(dims[1:]))

    dims = [*outer, (length, stride)]
    if sums_dtype(operands.dtype, _size(dims)) == operands.dtype:
        for offset, part_offset in operands.parts or [(0, 0)]:  # noqa: B007
            walk(dims, offset, 0)
        return [[code.let(total.get()) for total in row_sums] for row_sums in sums]

    # The float32 totals are kept in memory, since the float16 sums fill the registers.
    totals = [total for row_sums in sums for total in row_sums]
    wide = code.stack_array("float32", len(totals), lanes)
    with code.loop(len(totals)) as position:
        code.store(wide, position, constant(0, "float32", lanes))
    for part, offset, done in _short_parts(code, dims, 0, 0):
        walk(part, offset, done)
        for position, total in enumerate(totals):
            code.store(wide, position, code.load(wide, position) + cast(total.get(), "float32"))
            total.set(zeros[0])
    return [
        [code.load(wide, row * vectors + v) for v in range(vectors)] for row in range(len(sums))
    ]


def hold_tile(
    code: KernelBuilder, buffer: Buffer, corner: Expr, pitch: int, sums: list[list[Expr]]
) -> None:
    corner = code.let(corner)
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            code.store(buffer, corner + (row * pitch + v * lanes_of(vectors[0])), vector)


def odd_lines(floats: _Size) -> _Size:
    """A pitch of at least so many floats, at which rows use all of a cache's sets."""
    line = CACHE_LINE_BYTES // 4
    return round_up(floats, 2 * line) + line


def _size(dims: _Dims) -> Expr:
    return product(length for length, _ in dims)


def _short_parts(
    code: KernelBuilder, dims: _Dims, offset: Expr, done: Expr
) -> Iterator[tuple[_Dims, Expr, Expr]]:
    """Loop over parts of the depth that float16 can sum: their axes, offset and first step."""
    (length, stride), *inner = dims
    size = _size(inner)
    if not isinstance(size, int) or size > MAX_HALF_TERMS:
        with code.loop(length) as at:
            yield from _short_parts(code, inner, offset + at * stride, done + at * size)
        return
    most = MAX_HALF_TERMS // size
    if isinstance(length, int):
        for start, count in code.chunks(length, most):
            yield [(count, stride), *inner], offset + start * stride, done + start * size
        return
    with code.loop(quotient(length + (most - 1), most)) as part:
        start = code.let(part * most)
        rest = code.let(tirx.min(as_index(length - start), most))
        yield [(rest, stride), *inner], offset + start * stride, done + start * size
