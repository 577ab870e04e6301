"""The code of one register tile, shared by GEMM, Winograd convolution and attention."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    element_type,
    lanes_of,
    multiply_add,
    narrow,
    shuffle,
)
from tvmdeploy.backends.tir.half_sums import Dims, HalfSums, steps_of
from tvmdeploy.backends.tir.halves import load_as
from tvmdeploy.sizes import Size, round_up
from tvmdeploy.workloads.access import Access

_DEPTH_UNROLL = 4
_TALL_ROWS = 4

_Size = TypeVar("_Size", int, Size)


@dataclass(frozen=True)
class Prefetch:
    """Read ahead in a matrix: from `start`, `step` elements for each step of the depth."""

    start: Expr
    step: Expr
    longest: int = 0  # the most that `step` is, if only a run knows it

    def emit(
        self, code: KernelBuilder, buffer: Buffer, depth: Expr, steps: int, *, sparing: bool = False
    ) -> None:
        """If `sparing`, a step that only a run knows is taken to need a single line."""
        line = CACHE_LINE_BYTES // np.dtype(element_type(code.load(buffer, 0))).itemsize
        span = line if sparing and self.longest else (self.longest or self.step) * steps
        for extra in range(0, span, line):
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
    initial: Sequence[Expr] = ()  # of the sums, for each vector; none means zeros
    row_pitch: int | None = None  # between all of `row_offsets`, if it is known

    def widths(self, vectors: int, lanes: int) -> list[int]:
        return [*[lanes] * (vectors - 1), self.last_lanes or lanes]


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
    widths = operands.widths(vectors, lanes)
    initial = operands.initial or [constant(0, operands.dtype, width) for width in widths]
    sums = [[code.variable(each) for each in initial] for _ in operands.row_offsets]
    *outer, (length, stride) = operands.depth.dims or ((1, 1),)
    streams = [(operands.packed, operands.prefetch), *filter(None, [operands.input_prefetch])]
    pitch = vectors * lanes if operands.pitch is None else operands.pitch
    # Shorter runs are unrolled whole. A float16 register holds the factors of eight steps.
    short, unroll = 2 * unroll, max(unroll, lanes) if is_half else unroll

    # A tall tile on ARM has no issue slots to spare, and there are usually many to share the work.
    is_crowded = code.machine.multiplies_by_lane and len(sums) >= _TALL_ROWS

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
                    ahead.emit(code, buffer, depth, steps, sparing=is_crowded)
            starts = _row_starts(code, operands, offset + start * stride)
            factor = _factors(code, operands, starts, (steps, stride), lanes)
            for step in range(steps):
                right = [
                    load_right(depth, step * pitch + v * lanes, width)
                    for v, width in enumerate(widths)
                ]
                for row, row_sums in enumerate(sums):
                    left = code.let(factor(row, step))
                    for total, column, width in zip(row_sums, right, widths, strict=True):
                        total.set(multiply_add(narrow(left, width), column, total.get()))

    def walk(dims: Dims, offset: Expr, done: Expr) -> None:
        if len(dims) == 1:
            add_run(offset, done, dims[0][0])
            return
        with code.loop(dims[0][0]) as counter:
            walk(dims[1:], offset + counter * dims[0][1], done + counter * steps_of(dims[1:]))

    dims = [*outer, (length, stride)]
    if is_half and not (halves := HalfSums.of(dims)).is_short:
        totals = iter(halves.emit(code, [total for each in sums for total in each], walk))
        return [[code.let(next(totals)) for _ in row_sums] for row_sums in sums]
    for offset, part_offset in operands.parts or [(0, 0)]:  # noqa: B007
        walk(dims, offset, 0)
    return [[code.let(total.get()) for total in row_sums] for row_sums in sums]


def _row_starts(code: KernelBuilder, operands: TileOperands, offset: Expr) -> list[Expr]:
    rows, pitch = operands.row_offsets, operands.row_pitch
    if pitch is None or not code.machine.multiplies_by_lane:
        return [code.let(row + offset) for row in rows]
    first = code.let(rows[0] + offset)  # the others are displacements from it
    return [first + row * pitch for row in range(len(rows))]


def _factors(
    code: KernelBuilder,
    operands: TileOperands,
    starts: Sequence[Expr],
    run: tuple[int, Size],
    lanes: int,
) -> Callable[[int, int], Expr]:
    """Gives a row's element at a step of the run, which is a (length, stride), in every lane."""
    (steps, stride), pitch = run, operands.row_pitch or 0
    by_lane = code.machine.multiplies_by_lane and stride == 1
    if by_lane and steps == lanes:
        held = [code.let(code.load(operands.left, start, lanes)) for start in starts]
        return lambda row, step: shuffle([held[row]], [step] * lanes)
    span = (len(starts) - 1) * pitch + steps
    if by_lane and 0 < pitch <= lanes <= span <= len(starts) * lanes:
        # The rows overlap or nearly so, as in a first layer, and a few vectors hold them all.
        places = [min(at, span - lanes) for at in range(0, span, lanes)]
        held = [code.let(code.load(operands.left, starts[0] + at, lanes)) for at in places]

        def pick(row: int, step: int) -> Expr:
            at = row * pitch + step
            return shuffle([held[at // lanes]], [at - places[at // lanes]] * lanes)

        return pick
    return lambda row, step: code.load(operands.left, starts[row] + step * stride, lanes, stride=0)


def hold_tile(
    code: KernelBuilder, buffer: Buffer, corner: Expr, pitch: int, sums: list[list[Expr]]
) -> None:
    corner, dtype = code.let(corner), element_type(code.load(buffer, 0))
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            place = corner + (row * pitch + v * lanes_of(vectors[0]))
            code.store(buffer, place, cast(vector, dtype))


def odd_lines(floats: _Size) -> _Size:
    """A pitch of at least so many floats, at which rows use all of a cache's sets."""
    line = CACHE_LINE_BYTES // 4
    return round_up(floats, 2 * line) + line
