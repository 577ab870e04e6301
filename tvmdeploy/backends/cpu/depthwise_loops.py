"""The loops of an integer depthwise convolution over cells, for one panel of channels.

Each block of channels has a ring of rows of cells, which are read right after they are written.
Their padding holds the zero point, so one kind of tile serves the whole image.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.depthwise_cells import Cells
from tvmdeploy.backends.cpu.depthwise_dots import BLOCK, CellDots, CellSum, CellType
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    element_type,
    narrow,
    quotient,
    remainder,
    spread,
    when_true,
)
from tvmdeploy.backends.tir.store import Store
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


class CellLoops:
    def __init__(self, code: CpuBuilder, plan: Filtering, first_channel: Expr) -> None:
        """Allocates what lasts from step to step, for the panel that starts at `first_channel`."""
        self._code, self._plan, self._cells, self._first = code, plan, plan.cells, first_channel
        cells, x = plan.cells, plan.cells.x
        self._dots = dots = CellDots(code, plan.cell_type)
        self._length = ceil_div(maximum(x.reach, x.pad_before + x.inputs), cells.width)
        self._count = min(plan.channels, BLOCK)
        self._ring_rows = cells.rows_of(plan.band)
        # A ring that keeps nothing for the next step serves every block.
        self._is_kept = cells.new_rows < cells.rows and plan.band == 1
        self._rings = plan.panel // BLOCK if self._is_kept else 1
        rows = self._rings * self._ring_rows
        self._ring = _aligned(code, dots.dtype, rows * self._length * BLOCK)
        self._weight_cells = cells.phases * cells.rows * cells.columns
        self._weights = _aligned(code, dots.dtype, self._weight_cells * plan.panel)
        self._starts = _aligned(code, "int32", plan.panel)  # of the sums
        self._ahead: tuple[Buffer, Variable] | None = None

    def prepare(self, taps: Buffer, store: Store) -> None:
        """Interleave the panel's weights, which all CPUs can then share as [tap, channel]."""
        code, cells, dots, lanes = self._code, self._cells, self._dots, self._dots.lanes
        self._pad_rows()
        for block, channel in self._blocks():
            origin = code.let(block * self._weight_cells)
            self._interleave_weights(taps, channel, origin)
            zeros, vectors = dots.filled(self._plan.zero, lanes), range(0, self._count, lanes)
            shares = [dots.sum_from(constant(0, "int32", lanes)) for _ in vectors]
            with code.loop(self._turns(cells.rows * cells.columns)) as cell:
                for at, share in zip(vectors, shares, strict=True):
                    weights = code.load(self._weights, origin + cell * BLOCK + at, lanes)
                    share.add(zeros, code.let(weights))
                    share.settle()
            for at, share in zip(vectors, shares, strict=True):
                start = store.start((0, 0, 0, channel + at), min(lanes, self._count - at))
                code.store(self._starts, block + at, widen(code.let(start), lanes) - share.get())

    def _pad_rows(self) -> None:
        code, x, width = self._code, self._cells.x, self._cells.width
        padding, end = self._dots.filled(self._plan.zero, BLOCK), x.pad_before + x.inputs
        with code.loop(self._turns(self._rings * self._ring_rows)) as row:
            for start, stop in ((0, x.pad_before // width), (ceil_div(end, width), self._length)):
                if start != stop:
                    with code.loop(stop, start) as cell:
                        code.store(self._ring, (row * self._length + cell) * BLOCK, padding)

    def _interleave_weights(self, taps: Buffer, channel: Expr, origin: Expr) -> None:
        code, cells = self._code, self._cells
        nothing = constant(0, element_type(code.load(taps, 0)), BLOCK)

        def weight(tap: int, column: Expr) -> Expr:
            at = (tap * cells.x.taps + column) * self._plan.channels + channel
            return widen(code.let(code.load(taps, at, self._count)), BLOCK)

        def put(column: Expr, pixels: int) -> None:
            for phase, row in itertools.product(range(cells.phases), range(cells.rows)):
                members = [
                    nothing
                    if (tap := cells.tap(phase, row, line)) is None or pixel >= pixels
                    else weight(tap, column * cells.width + pixel)
                    for line, pixel in cells.members()
                ]
                cell = (phase * cells.rows + row) * cells.columns + column
                self._dots.interleave(self._weights, code.let(origin + cell * BLOCK), members)

        whole, rest = divmod(cells.x.taps, cells.width)
        with code.loop(self._turns(whole)) as column:
            put(column, cells.width)
        if rest:
            put(whole, rest)

    def step(self, source: Lines, store: Store, image: Expr, step: Expr, strip: Range) -> None:
        """Compute and store the output lines of a band. A strip's bands have to come in order."""
        code, cells = self._code, self._cells
        if source.is_distant:
            unread = cells.y.position((step + 1) * cells.phases, 0) + cells.shared_lines
            self._ahead = source.buffer, code.variable(as_index(source.offset(unread)))
        for block, channel in self._blocks():
            ring = code.let(block * (cells.rows * self._length)) if self._is_kept else 0
            self._fill(source, step, strip, channel, ring)
            for within, count in self._pieces(block, channel):
                place = (image, step, strip[1], channel + within)
                self._filter(store, place, (ring, block, within), count)

    def _pieces(self, block: Expr, channel: Expr) -> Iterator[tuple[Expr, int]]:
        """The start and the channels of each tile, for those of a block that no other has."""
        code, channels, size = self._code, self._plan.channels, self._plan.tile_channels
        whole, rest = self._count // size, channels % size
        repeated = code.let(self._first + block - channel) if channels % BLOCK else 0
        if whole:
            with code.loop(self._turns(whole - quotient(repeated + (size - 1), size))) as piece:
                yield code.let(self._count - (piece + 1) * size), size
        if rest:
            with code.when(channels < BLOCK or repeated > 0):
                yield -channels % BLOCK if channels > BLOCK else 0, rest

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

    def _filter(
        self, store: Store, place: Sequence[Expr], origins: Sequence[Expr], count: int
    ) -> None:
        """The lines of a band, for `count` channels. The weights of a phase serve all its lines."""
        code, cells, plan = self._code, self._cells, self._plan
        (image, step, stop, channel), (ring, block, within) = place, origins
        top, phases = code.let(step * cells.phases), self._turns(cells.phases)
        left = as_index(cells.y.outputs - top)
        if cells.y.outputs % cells.phases:
            phases = tirx.min(left, phases)
        with code.loop(phases) as phase:
            weights = block * self._weight_cells + phase * (cells.rows * cells.columns * BLOCK)
            turns = tirx.min(quotient(left - phase + (cells.phases - 1), cells.phases), stop - step)
            with code.loop(turns if plan.band > 1 else 1) as turn:
                rows = ring + turn * (cells.new_rows * self._length * BLOCK)
                starts = [code.let(each + within) for each in (rows, weights, block)]
                line = code.let(top + turn * cells.phases + phase)
                for first, outputs in self._tiles():
                    self._prefetch(outputs * count)
                    sums = self._tile(starts, step, first, outputs, count)
                    indices = [(image, line, first + at, channel) for at in range(outputs)]
                    store.tile(sums, indices, started=True)

    def _tiles(self) -> Iterator[tuple[Expr, int]]:
        """The first output and the length of each tile of a line."""
        code, count, length = self._code, self._cells.x.outputs, self._plan.outputs
        whole, rest = count // length, count % length
        if whole != 0:
            with code.loop(self._turns(whole)) as tile:
                yield tile * length, length
        # An open rest is taken in pairs and singly, in less code than all its lengths would need.
        for first, outputs in code.chunks(rest, length if isinstance(rest, int) else 2):
            yield count - rest + first, outputs

    def _prefetch(self, results: int) -> None:
        """Each tile fetches its share of the next step's input, which `_fill` would wait for."""
        if self._ahead:
            (buffer, place), cells = self._ahead, self._cells
            share = results * cells.y.stride * cells.x.stride
            for at in range(0, share, CACHE_LINE_BYTES):
                self._code.prefetch(buffer, place.get() + at)
            place.set(place.get() + share)

    def _tile(
        self, origins: Sequence[Expr], step: Expr, first: Expr, outputs: int, count: int
    ) -> list[list[Expr]]:
        """The sums of neighbouring outputs, as [output][vector]."""
        code, cells, x, lanes = self._code, self._cells, self._cells.x, self._dots.lanes
        ring, weights, own = origins
        vectors, stride = range(0, count, lanes), x.stride // cells.width
        starts = [code.let(code.load(self._starts, own + at, lanes)) for at in vectors]
        sums = [[self._dots.sum_from(start) for start in starts] for _ in range(outputs)]
        uses = sorted(
            (output * stride + column * x.dilation, output, column)
            for output, column in itertools.product(range(outputs), range(cells.columns))
        )
        for row in self._rows(sums):
            left = code.let(ring + (self._slot(step, row) * self._length + first * stride) * BLOCK)
            right = code.let(weights + row * (cells.columns * BLOCK))
            for vector, at in enumerate(vectors):
                factors = [
                    code.let(code.load(self._weights, right + (column * BLOCK + at), lanes))
                    for column in range(cells.columns)
                ]
                for cell, group in itertools.groupby(uses, key=lambda use: use[0]):
                    value = code.let(code.load(self._ring, left + (cell * BLOCK + at), lanes))
                    for _, output, column in group:
                        sums[output][vector].add(value, factors[column])
        return [
            [
                narrow(total.get(), min(lanes, count - at))
                for total, at in zip(totals, vectors, strict=True)
            ]
            for totals in sums
        ]

    def _rows(self, sums: list[list[CellSum]]) -> Iterator[Expr]:
        """A loop, unless all the weights can stay in registers from tile to tile."""
        code, rows = self._code, self._cells.rows
        if rows == 1 or self._cells.stay_in_registers(len(sums[0]), code.machine.registers):
            yield from range(rows)
        else:
            with code.loop(self._turns(rows)) as row:
                yield row
                for total in itertools.chain(*sums):
                    total.settle()

    def _slot(self, step: Expr, row: Expr) -> Expr:
        code, rows = self._code, self._cells.rows
        if not self._is_kept:
            return row
        slot = code.let(remainder(step * self._cells.new_rows, rows) + row)
        return code.let(tirx.Select(slot < rows, slot, slot - rows))

    def _blocks(self) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the panel's blocks: their place in it, and their first channel.

        A short last block starts earlier instead, so that its loads are whole too.
        """
        code, plan = self._code, self._plan
        left = quotient(as_index(plan.channels - self._first) + (BLOCK - 1), BLOCK)
        with code.loop(tirx.min(left, self._turns(plan.panel // BLOCK))) as number:
            channel = self._first + number * BLOCK
            if plan.channels % BLOCK:
                channel = tirx.min(channel, plan.channels - self._count)
            yield code.let(number * BLOCK), code.let(channel)

    def _turns(self, count: Size | Expr) -> Expr:
        """LLVM would write out every turn of a short loop, to no gain."""
        return self._code.rolled(count) if isinstance(count, int) and count > 1 else count


def _aligned(code: CpuBuilder, dtype: str, count: Size) -> Buffer:
    """A workspace that starts a cache line, where TVM would put a small one anywhere on the stack.

    The vectors of a short last block may reach past its end.
    """
    return code.workspace(dtype, maximum(count + BLOCK, _MOST_ON_STACK // np.dtype(dtype).itemsize))
