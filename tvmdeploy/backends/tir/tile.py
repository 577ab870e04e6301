"""The register tile of a matrix product, shared by GEMM, Winograd convolution and attention."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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
    shuffle,
)
from tvmdeploy.backends.tir.halves import MAX_HALF_TERMS, load_as
from tvmdeploy.sizes import ceil_div, round_up
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import TileShape

_DEPTH_UNROLL = 4
# Rows a power of two apart share a cache set, and x86 has few registers for row addresses.
MAX_ROWS = 8
_MAX_VECTORS = 8
_NARROWEST = 8


def tile_shapes(machine: Processor, dtype: str, rows: int, columns: int) -> Iterator[TileShape]:
    """The tiles that fit in the registers."""
    lanes = min(machine.lanes(dtype), 1 << (columns - 1).bit_length())
    for vectors in range(1, min(_MAX_VECTORS, ceil_div(columns, lanes)) + 1):
        for height in range(1, min(MAX_ROWS, rows) + 1):
            spare = height + vectors if machine.multiplies_by_lane else vectors + 1
            if height * vectors + spare <= machine.registers:
                yield TileShape(height, vectors, lanes)


@dataclass(frozen=True)
class RowTiles:
    """Rows cut into tiles whose heights differ by at most one, so that none is nearly empty."""

    rows: int
    limit: int

    @property
    def count(self) -> int:
        return ceil_div(self.rows, self.limit)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """(number of tiles, height), the taller tiles first."""
        height, taller = divmod(self.rows, self.count)
        return [run for run in [(taller, height + 1), (self.count - taller, height)] if run[0]]

    def first_row(self, tile: Expr) -> Expr:
        height, taller = divmod(self.rows, self.count)
        return tile * height + tirx.min(as_index(tile), taller) if taller else tile * height


@dataclass(frozen=True)
class Panels:
    """Columns cut into panels one tile wide. The last is padded to whole vectors."""

    columns: int
    shape: TileShape

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.shape.columns)

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, self.shape.lanes)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """(number of panels, columns in each)."""
        whole, rest = divmod(self.columns, self.shape.columns)
        return [run for run in [(whole, self.shape.columns), (1, rest)] if run[0] and run[1]]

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
        batch, depth, _ = matrices.shape
        packed = np.zeros((batch, depth * self.padded_columns), matrices.dtype)
        for start in range(0, self.columns, self.shape.columns):
            part = matrices[:, :, start : start + self.shape.columns]
            stop = start + round_up(part.shape[2], self.shape.lanes)
            panel = packed[:, start * depth : stop * depth].reshape(batch, depth, -1)
            panel[:, :, : part.shape[2]] = part
        return packed.reshape(-1)


def cycles_per_depth(tiles: RowTiles, panels: Panels) -> float:
    """Cycles for one step of the depth, on a core with two FMA units and two load ports."""
    total = 0.0
    for tile_count, height in tiles.runs:
        for panel_count, columns in panels.runs:
            vectors = len(panels.widths(columns))
            loads = height + vectors
            # Eight independent accumulators hide the FMA latency. Panels stream from the
            # second-level cache, so their loads cost more than those of the rows.
            busiest = max(height * vectors / 2, loads / 2, vectors * 1.5, 4)
            total += tile_count * panel_count * (busiest + 0.06 * height + 0.1 * vectors)
    return total


@dataclass(frozen=True)
class Prefetch:
    """Read ahead in a matrix: from `start`, `step` elements for each step of the depth."""

    start: Expr
    step: int

    def emit(self, code: KernelBuilder, buffer: Buffer, depth: Expr, steps: int) -> None:
        line = CACHE_LINE_BYTES // np.dtype(element_type(code.load(buffer, 0))).itemsize
        for extra in range(0, self.step * steps, line):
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


def multiply_tile(
    code: KernelBuilder,
    operands: TileOperands,
    vectors: int,
    lanes: int,
    unroll: int = _DEPTH_UNROLL,
) -> list[list[Expr]]:
    """The products of some rows with one packed panel, as [row][vector].

    A long float16 product comes back as float32.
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

    def add_run(offset: Expr, done: Expr, count: int) -> None:
        """`count` steps along the innermost axis of the depth, after `done` earlier ones."""
        for start, steps in code.chunks(count, count if count < short else unroll):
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

    def walk(dims: Sequence[tuple[int, int]], offset: Expr, done: Expr) -> None:
        if len(dims) == 1:
            add_run(offset, done, dims[0][0])
            return
        with code.loop(dims[0][0]) as counter:
            walk(dims[1:], offset + counter * dims[0][1], done + counter * _size(dims[1:]))

    dims = [*outer, (length, stride)]
    if not is_half or _size(dims) <= MAX_HALF_TERMS:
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


def odd_lines(floats: int) -> int:
    """A pitch of at least so many floats, at which rows use all of a cache's sets."""
    line = CACHE_LINE_BYTES // 4
    return round_up(floats, 2 * line) + line


def _size(dims: Sequence[tuple[int, int]]) -> int:
    return math.prod(length for length, _ in dims)


def _short_parts(
    code: KernelBuilder, dims: Sequence[tuple[int, int]], offset: Expr, done: Expr
) -> Iterator[tuple[list[tuple[int, int]], Expr, Expr]]:
    """Loop over parts of the depth that float16 can sum: their axes, offset and first step."""
    (length, stride), *inner = dims
    size = _size(inner)
    if size > MAX_HALF_TERMS:
        with code.loop(length) as at:
            yield from _short_parts(code, inner, offset + at * stride, done + at * size)
        return
    for start, count in code.chunks(length, MAX_HALF_TERMS // size):
        yield [(count, stride), *inner], offset + start * stride, done + start * size
