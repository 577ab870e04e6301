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
from tvmdeploy.backends.cpu.depthwise_dots import BLOCK, CellDots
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


@dataclass(frozen=True)
class Filtering:
    cells: Cells
    channels: int
    zero: int
    panel: int  # channels, in whole blocks
    outputs: int  # of a tile, which are neighbours in a line
    tile_channels: int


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
        self._dots = dots = CellDots(code, cells.size)
        self._length = ceil_div(maximum(x.reach, x.pad_before + x.inputs), cells.width)
        # A ring that keeps nothing for the next step serves every block.
        self._is_kept = cells.new_rows < cells.rows
        channels = plan.panel if self._is_kept else BLOCK
        self._ring = _aligned(code, dots.dtype, cells.rows * self._length * channels)
        self._weight_cells = cells.phases * cells.rows * cells.columns
        self._weights = _aligned(code, dots.dtype, self._weight_cells * plan.panel)
        self._starts = _aligned(code, "int32", plan.panel)  # of the sums
        self._ahead: tuple[Buffer, Variable] | None = None

    def prepare(self, taps: Buffer, store: Store) -> None:
        """Interleave the panel's weights, which all CPUs can then share as [tap, channel]."""
        code, cells, dots, lanes = self._code, self._cells, self._dots, self._dots.lanes
        for block in self._blocks():
            origin, channel = code.let(block * self._weight_cells), code.let(self._first + block)
            for count in self._widths(block):
                self._interleave_weights(taps, channel, count, origin)
            zeros, vectors = dots.filled(self._plan.zero, lanes), range(0, BLOCK, lanes)
            shares = [code.variable(constant(0, "int32", lanes)) for _ in vectors]
            with code.loop(self._turns(cells.rows * cells.columns)) as cell:
                for at, share in zip(vectors, shares, strict=True):
                    weights = code.load(self._weights, origin + cell * BLOCK + at, lanes)
                    share.set(dots.add(share.get(), zeros, code.let(weights)))
            for count in self._widths(block):
                for at, share in zip(range(0, count, lanes), shares, strict=False):
                    start = code.let(store.start((0, 0, 0, channel + at), min(lanes, count - at)))
                    code.store(self._starts, block + at, widen(start, lanes) - share.get())

    def _interleave_weights(self, taps: Buffer, channel: Expr, count: int, origin: Expr) -> None:
        code, cells = self._code, self._cells
        nothing = constant(0, element_type(code.load(taps, 0)), BLOCK)

        def weight(tap: int, column: Expr) -> Expr:
            at = (tap * cells.x.taps + column) * self._plan.channels + channel
            return widen(code.let(code.load(taps, at, count)), BLOCK)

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

    def step(self, source: Lines, store: Store, image: Expr, step: Expr, first_step: Expr) -> None:
        """Compute and store the output lines of a step. Steps come in order from the first on."""
        code, cells, plan = self._code, self._cells, self._plan
        if source.is_distant:
            unread = cells.y.position((step + 1) * cells.phases, 0) + cells.shared_lines
            self._ahead = source.buffer, code.variable(as_index(source.offset(unread)))
        for block in self._blocks():
            ring = code.let(block * (cells.rows * self._length)) if self._is_kept else 0
            self._fill(source, (step, first_step), block, ring)
            channels = code.let(tirx.min(as_index(plan.channels - self._first - block), BLOCK))
            pieces, rest = BLOCK // plan.tile_channels, plan.channels % plan.tile_channels
            if plan.channels % BLOCK:
                pieces = quotient(channels, plan.tile_channels)
            if plan.channels >= plan.tile_channels:
                with code.loop(self._turns(pieces)) as piece:
                    within = code.let(piece * plan.tile_channels)
                    self._filter(store, (image, step, block, within), ring, plan.tile_channels)
            if rest:
                with code.when(channels < BLOCK):
                    self._filter(
                        store, (image, step, block, plan.channels % BLOCK - rest), ring, rest
                    )

    def _fill(self, source: Lines, steps: tuple[Expr, Expr], block: Expr, ring: Expr) -> None:
        """Add the rows of cells that a step needs and the one before it did not."""
        code, cells, y, (step, first_step) = self._code, self._cells, self._cells.y, steps
        kept, last = cells.rows - cells.new_rows, as_index(y.inputs - 1)
        with code.loop(
            self._turns(cells.rows), kept and tirx.Select(step > first_step, kept, 0)
        ) as row:
            top = code.let(as_index(y.position(step * cells.phases, row * cells.pitch)))
            lines = [top + line * y.dilation for line in range(cells.height)]
            starts = [source.offset(tirx.max(tirx.min(line, last), 0)) for line in lines]
            starts = [code.let(start + self._first + block) for start in starts]
            origin = code.let(ring + self._slot(step, row) * (self._length * BLOCK))
            self._pad_row(origin)
            for is_inside in code.either(tirx.all(top >= 0, lines[-1] <= last)):
                tests = [None if is_inside else tirx.all(at >= 0, at <= last) for at in lines]
                for count in self._widths(block):
                    self._fill_row(source, origin, list(zip(starts, tests, strict=True)), count)

    def _pad_row(self, origin: Expr) -> None:
        code, x, width = self._code, self._cells.x, self._cells.width
        padding, end = self._dots.filled(self._plan.zero, BLOCK), x.pad_before + x.inputs
        for start, stop in ((0, x.pad_before // width), (ceil_div(end, width), self._length)):
            if start != stop:
                with code.loop(stop, start) as cell:
                    code.store(self._ring, origin + cell * BLOCK, padding)

    def _fill_row(
        self, source: Lines, origin: Expr, lines: Sequence[tuple[Expr, Expr]], count: int
    ) -> None:
        """Each line has its offset and, if it may be padding, whether it is not."""
        code, cells, x, width = self._code, self._cells, self._cells.x, self._cells.width
        dtype = element_type(code.load(source.buffer, 0))
        zero = constant(self._plan.zero, dtype, BLOCK)

        def member(line: int, position: Expr) -> Expr:
            offset, is_inside = lines[line]
            value = code.load(source.buffer, offset + position * source.pixel_stride, count)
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

    def _filter(self, store: Store, place: Sequence[Expr], ring: Expr, count: int) -> None:
        """The lines of a step, for `count` channels that start somewhere within a block."""
        code, cells, (image, step, block, within) = self._code, self._cells, place
        top, channel = code.let(step * cells.phases), code.let(self._first + block + within)
        lines = self._turns(cells.phases)
        if cells.y.outputs % cells.phases:
            lines = tirx.min(as_index(cells.y.outputs - top), lines)
        with code.loop(lines) as phase:
            weights = block * self._weight_cells + phase * (cells.rows * cells.columns * BLOCK)
            origins = [code.let(each + within) for each in (ring, weights, block)]
            for first, outputs in code.chunks(cells.x.outputs, self._plan.outputs):
                self._prefetch(outputs * count)
                sums = self._tile(origins, step, first, outputs, count)
                indices = [(image, top + phase, first + at, channel) for at in range(outputs)]
                store.tile(sums, indices, started=True)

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
        sums = [[code.variable(start) for start in starts] for _ in range(outputs)]
        uses = sorted(
            (output * stride + column * x.dilation, output, column)
            for output, column in itertools.product(range(outputs), range(cells.columns))
        )
        for row in self._rows(len(vectors)):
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
                        total = sums[output][vector]
                        total.set(self._dots.add(total.get(), value, factors[column]))
        return [
            [
                narrow(code.let(total.get()), min(lanes, count - at))
                for total, at in zip(totals, vectors, strict=True)
            ]
            for totals in sums
        ]

    def _rows(self, vectors: int) -> Iterator[Expr]:
        """A loop, unless all the weights can stay in registers from tile to tile."""
        code, rows = self._code, self._cells.rows
        if rows == 1 or rows * self._cells.columns * vectors <= code.machine.registers * 3 // 10:
            yield from range(rows)
        else:
            with code.loop(self._turns(rows)) as row:
                yield row

    def _slot(self, step: Expr, row: Expr) -> Expr:
        code, rows = self._code, self._cells.rows
        if not self._is_kept:
            return row
        slot = code.let(remainder(step * self._cells.new_rows, rows) + row)
        return code.let(tirx.Select(slot < rows, slot, slot - rows))

    def _blocks(self) -> Iterator[Expr]:
        """Loop over the panel's blocks, by their first channel within it."""
        code, plan = self._code, self._plan
        left = quotient(as_index(plan.channels - self._first) + (BLOCK - 1), BLOCK)
        with code.loop(tirx.min(left, self._turns(plan.panel // BLOCK))) as block:
            yield code.let(block * BLOCK)

    def _turns(self, count: Size | Expr) -> Expr:
        """LLVM would write out every turn of a short loop, to no gain."""
        return self._code.rolled(count) if isinstance(count, int) and count > 1 else count

    def _widths(self, block: Expr) -> Iterator[int]:
        """Branch on a block's number of channels."""
        number = quotient(self._first + block, BLOCK)
        return self._code.piece_length(number, self._plan.channels, BLOCK)


def _aligned(code: CpuBuilder, dtype: str, count: Size) -> Buffer:
    """A workspace that starts a cache line. TVM would put a small one anywhere on the stack."""
    return code.workspace(dtype, maximum(count, _MOST_ON_STACK // np.dtype(dtype).itemsize))
