"""The code of one register tile, shared by GEMM, Winograd convolution and attention."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES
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
    product,
    round_up,
)
from tvmdeploy.workloads.access import Access

_DEPTH_UNROLL = 4

_Dims = Sequence[tuple[Expr, Size]]  # (length, stride)
_Size = TypeVar("_Size", int, Size)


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
    initial: Sequence[Expr] = ()  # of integer sums, for each vector; none means zeros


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
