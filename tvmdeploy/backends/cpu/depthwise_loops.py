"""The loops of an integer depthwise convolution over cells, for one panel of channels."""

import itertools
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.depthwise_dots import BLOCK, CellSum
from tvmdeploy.backends.cpu.depthwise_rings import CellRings, Filtering, Lines, Range, aligned
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.byte_groups import cut
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    element_type,
    narrow,
    quotient,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import widen


class CellLoops(CellRings):
    def __init__(self, code: CpuBuilder, plan: Filtering, first_channel: Expr) -> None:
        """Allocates what lasts from step to step, for the panel that starts at `first_channel`."""
        super().__init__(code, plan)
        self._first, cells, dots = first_channel, plan.cells, self._dots
        self._weight_cells = cells.phases * cells.rows * cells.columns
        self._weights = aligned(code, dots.dtype, self._weight_cells * plan.panel)
        self._starts = aligned(code, "int32", plan.panel)  # of the sums
        self._picks: Buffer = None  # from a table
        self._ahead: tuple[Buffer, Variable] | None = None

    def prepare(self, taps: Buffer, store: Store) -> None:
        """Interleave the panel's weights, which all CPUs can then share as [tap, channel]."""
        code, cells, dots, lanes = self._code, self._cells, self._dots, self._dots.lanes
        self._pad_rows()
        if code.machine.arch == "aarch64" and store.around_table():
            pixels = self._plan.band * cells.phases * cells.x.outputs
            self._picks = aligned(code, "uint8", pixels * BLOCK)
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

    def _filter(
        self, store: Store, place: Sequence[Expr], origins: Sequence[Expr], count: int
    ) -> None:
        """The lines of a band, for `count` channels."""
        code, cells, width = self._code, self._cells, self._cells.x.outputs
        (image, step, stop, channel), (ring, block, within) = place, origins
        # NEON's table takes half the registers, so it gets a loop of its own.
        halves = store.around_table() if self._picks is not None else None
        for is_look_up in (False, True) if halves else (False,):
            for phase, turn in self._lines(step, stop):
                weights = block * self._weight_cells + phase * (cells.rows * cells.columns * BLOCK)
                rows = ring + turn * (cells.new_rows * self._length * BLOCK)
                starts = [code.let(each + within) for each in (rows, weights, block)]
                own = code.let(turn * cells.phases + phase)
                for first, outputs in self._tiles():
                    line, pixels = step * cells.phases + own, range(outputs)
                    indices = [(image, line, first + at, channel) for at in pixels]
                    held = code.let((own * width + first) * count)
                    if halves and is_look_up:
                        picks = code.let(code.load(self._picks, held, outputs * count))
                        halves[1].tile([[cut([picks], n * count, count)] for n in pixels], indices)
                        continue
                    self._prefetch(outputs * count)
                    sums = self._tile(starts, step, first, outputs, count)
                    if not halves:
                        store.tile(sums, indices, started=True)
                        continue
                    for at, row in enumerate(halves[0].evaluate_tile(sums, indices, started=True)):
                        code.store(self._picks, held + at * count, cut(row, 0, count))

    def _lines(self, step: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The phase, and the step within the band. The weights of a phase serve all its lines."""
        code, cells = self._code, self._cells
        phases, left = self._turns(cells.phases), as_index(cells.y.outputs - step * cells.phases)
        if cells.y.outputs % cells.phases:
            phases = tirx.min(left, phases)
        with code.loop(phases) as phase:
            turns = tirx.min(quotient(left - phase + (cells.phases - 1), cells.phases), stop - step)
            with code.loop(turns if self._plan.band > 1 else 1) as turn:
                yield phase, turn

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
