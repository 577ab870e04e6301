"""Interleaves the input of an integer depthwise convolution into rings of rows of cells.

Their padding holds the zero point, so one kind of tile serves the whole image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.depthwise_cells import Cells
from tvmdeploy.backends.cpu.depthwise_dots import BLOCK, CellDots, CellType
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    element_type,
    remainder,
    spread,
    when_true,
)
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import Size, ceil_div, maximum

_MOST_ON_STACK = 1024  # bytes

Range = tuple[Expr, Expr]


@dataclass(frozen=True)
class Filtering:
    cell_type: CellType
    cells: Cells
    channels: int
    zero: int
    panel: int  # channels, in whole blocks
    outputs: int  # of a tile, which are neighbours in a line
    tile_channels: int
    band: int = 1  # the most steps that a block takes at once: one, or all of a small image


@dataclass(frozen=True)
class Lines:
    """The input. Its channels are contiguous, and `offset` finds channel 0 of a line."""

    buffer: Buffer
    offset: Callable[[Expr], Expr]
    pixel_stride: Size
    is_distant: bool = False  # it lies in one run beyond the near caches, and is prefetched


class CellRings:
    """Each block of channels has a ring, whose rows are read as soon as they are made."""

    def __init__(self, code: CpuBuilder, plan: Filtering) -> None:
        self._code, self._plan, self._cells = code, plan, plan.cells
        cells, x = plan.cells, plan.cells.x
        self._dots = dots = CellDots(code, plan.cell_type)
        self._length = ceil_div(maximum(x.reach, x.pad_before + x.inputs), cells.width)
        self._count = min(plan.channels, BLOCK)
        self._ring_rows = cells.rows_of(plan.band)
        # A ring that keeps nothing for the next step serves every block.
        self._is_kept = cells.new_rows < cells.rows and plan.band == 1
        self._rings = plan.panel // BLOCK if self._is_kept else 1
        rows = self._rings * self._ring_rows
        self._ring = aligned(code, dots.dtype, rows * self._length * BLOCK)

    def _pad_rows(self) -> None:
        code, x, width = self._code, self._cells.x, self._cells.width
        padding, end = self._dots.filled(self._plan.zero, BLOCK), x.pad_before + x.inputs
        with code.loop(self._turns(self._rings * self._ring_rows)) as row:
            for start, stop in ((0, x.pad_before // width), (ceil_div(end, width), self._length)):
                if start != stop:
                    with code.loop(stop, start) as cell:
                        code.store(self._ring, (row * self._length + cell) * BLOCK, padding)

    def _fill(self, source: Lines, step: Expr, strip: Range, channel: Expr, ring: Expr) -> None:
        """Add the rows of cells that a step needs and the one before it did not."""
        code, cells, y = self._code, self._cells, self._cells.y
        kept = tirx.Select(step > strip[0], cells.rows - cells.new_rows, 0) if self._is_kept else 0
        rows = self._turns(cells.rows) if self._plan.band == 1 else cells.rows_of(strip[1] - step)
        last = as_index(y.inputs - 1)
        with code.loop(rows, kept) as row:
            top = code.let(as_index(y.position(step * cells.phases, row * cells.pitch)))
            lines = [top + line * y.dilation for line in range(cells.height)]
            origin = code.let(ring + self._slot(step, row) * (self._length * BLOCK))
            for is_inside in code.either(tirx.all(top >= 0, lines[-1] <= last)):
                read = lines if is_inside else [tirx.max(tirx.min(at, last), 0) for at in lines]
                starts = [code.let(source.offset(at) + channel) for at in read]
                tests = [None if is_inside else tirx.all(at >= 0, at <= last) for at in lines]
                self._fill_row(source, origin, list(zip(starts, tests, strict=True)))

    def _fill_row(self, source: Lines, origin: Expr, lines: Sequence[tuple[Expr, Expr]]) -> None:
        """Each line has its offset and, if it may be padding, whether it is not."""
        code, cells, x, width = self._code, self._cells, self._cells.x, self._cells.width
        dtype = element_type(code.load(source.buffer, 0))
        zero = constant(self._plan.zero, dtype, BLOCK)

        def member(line: int, position: Expr) -> Expr:
            offset, is_inside = lines[line]
            value = code.load(source.buffer, offset + position * source.pixel_stride, self._count)
            value = widen(code.let(value), BLOCK)
            if is_inside is None:
                return value
            return ((value ^ zero) & spread(cast(when_true(is_inside), dtype), BLOCK)) ^ zero

        def put(cell: Expr, inside: range) -> None:
            members = [
                member(line, cell * width + (pixel - x.pad_before)) if pixel in inside else zero
                for line, pixel in cells.members()
            ]
            self._dots.interleave(self._ring, code.let(origin + cell * BLOCK), members)

        first, end = ceil_div(x.pad_before, width), x.pad_before + x.inputs
        if x.pad_before % width:
            put(first - 1, range(1, 2))
        with code.loop(self._turns(end // width - first)) as cell:
            put(cell + first, range(width))
        if odd := end % width:
            with code.when(isinstance(odd, int) or as_index(odd) > 0):
                put(end // width, range(1))

    def _slot(self, step: Expr, row: Expr) -> Expr:
        code, rows = self._code, self._cells.rows
        if not self._is_kept:
            return row
        slot = code.let(remainder(step * self._cells.new_rows, rows) + row)
        return code.let(tirx.Select(slot < rows, slot, slot - rows))

    def _turns(self, count: Size | Expr) -> Expr:
        """LLVM would write out every turn of a short loop, to no gain."""
        return self._code.rolled(count) if isinstance(count, int) and count > 1 else count


def aligned(code: CpuBuilder, dtype: str, count: Size) -> Buffer:
    """A workspace that starts a cache line, where TVM would put a small one anywhere on the stack.

    The vectors of a short last block may reach past its end.
    """
    return code.workspace(dtype, maximum(count + BLOCK, _MOST_ON_STACK // np.dtype(dtype).itemsize))
