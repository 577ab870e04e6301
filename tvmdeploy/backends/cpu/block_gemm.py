"""Products with packed block weights, for any number of rows.

A thread takes one panel of columns for one block of rows. A few rows unpack the weights in
registers as they stream by. Many rows share a part of the panel that is unpacked into the cache.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from tvmdeploy.backends.cpu.block_arithmetic import (
    Arithmetic,
    FloatArithmetic,
    IntegerArithmetic,
    Pieces,
)
from tvmdeploy.backends.cpu.block_dots import block_dot
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    narrow,
    piece_size,
    quotient,
    remainder,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.block_weights import PANEL
from tvmdeploy.sizes import at_most, ceil_div, typical, upper
from tvmdeploy.workloads.block_products import BlockGemm, IntegerBlockGemm

_WORD_BYTES = 4
_TILE_ROWS = (2, 4, 6, 8, 12)
_STREAMED_ROWS = 4
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 256
_LEADS = (2048, 1024, 4096, 0)
# Reading the weights from memory takes as long as multiplying so many rows by them.
_ROWS_PER_READ = 3


@dataclass(frozen=True)
class BlockConfig:
    tile_rows: int  # of the tiles that share unpacked weights; with 0, none are kept
    block_rows: int  # those that meet one panel before the next
    lead: int  # the bytes that streamed weights are prefetched ahead, if any


class CpuBlockGemm(BlockGemm, CpuTemplate):
    def arithmetic(self, machine: Machine, rows: int) -> Arithmetic:
        """For a tile of so many rows."""
        return FloatArithmetic(self, machine.lanes("float32"))

    def vectors(self, machine: Machine, rows: int) -> int:
        """The most vectors of a panel whose sums leave registers for the operands; maybe 0."""
        arithmetic = self.arithmetic(machine, rows)
        fitting = machine.registers * 3 // 4 // (rows * arithmetic.registers)
        return min(1 << fitting.bit_length() >> 1, PANEL // arithmetic.lanes)

    def configs(self, machine: Machine) -> list[BlockConfig]:
        configs = []
        for config in self.estimated_configs(machine):
            configs += [replace(config, lead=lead) for lead in _LEADS]
            lengths = (self._block_rows(machine, config.tile_rows, n) for n in (1, 0.5, 2))
            configs += [replace(config, block_rows=length) for length in lengths]
        return list(dict.fromkeys(configs))

    def estimated_configs(self, machine: Machine) -> list[BlockConfig]:
        tiles = [n for n in _TILE_ROWS if self.vectors(machine, n) and 2 * n <= upper(self.rows)]
        return [BlockConfig(n, self._block_rows(machine, n), _LEADS[0]) for n in (*tiles, 0)]

    def default_config(self, machine: Machine) -> BlockConfig:
        """Few rows take the same code in every configuration, so the most rows decide."""
        most = replace(self, rows=int(min(upper(self.rows), _MAX_BLOCK_ROWS)))
        return min(self.estimated_configs(machine), key=lambda each: most.estimate(each, machine))

    def _block_rows(self, machine: Machine, tile_rows: int, share: float = 1) -> int:
        """So many that they stay in the second-level cache, in whole tiles."""
        arithmetic = self.arithmetic(machine, 1)
        fitting = (
            machine.l2_bytes // 2 // (arithmetic.stretches * arithmetic.left_words * _WORD_BYTES)
        )
        rows = min(share * min(max(fitting, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS), upper(self.rows))
        return ceil_div(max(int(rows), 1), tile_rows or 1) * (tile_rows or 1)

    def estimate(self, config: BlockConfig, machine: Machine) -> float:
        rows = max(typical(self.rows), 1)
        tile = config.tile_rows or min(_STREAMED_ROWS, rows)
        arithmetic, vectors = self.arithmetic(machine, tile), max(self.vectors(machine, tile), 1)
        unpacking, multiplying = arithmetic.cycles
        # Each operand that is loaded serves a row or a column of the tile.
        multiplying *= 1 + (1 / tile + 1 / vectors) / 8
        # Rows that fill no tile unpack the weights again.
        passes = ceil_div(rows, config.block_rows) * 2 + bool(rows % tile)
        passes = passes if config.tile_rows else ceil_div(rows, tile)
        cycles = (rows + _ROWS_PER_READ) * multiplying + passes * unpacking
        return cycles * arithmetic.stretches * self.columns / arithmetic.lanes

    def emit(
        self, code: CpuBuilder, config: BlockConfig, buffers: list[Buffer], store: Store
    ) -> None:
        length, lanes = config.block_rows, self.arithmetic(code.machine, 1).lanes
        blocks = 1 if at_most(self.rows, length) else ceil_div(self.rows, length)
        grid, cycles = (blocks, ceil_div(self.columns, PANEL)), self.estimate(config, code.machine)
        with code.parallel(grid, cycles, self.rows + _ROWS_PER_READ) as (block, panel):
            rows = self.rows if blocks == 1 else code.let(piece_size(block, self.rows, length))
            sums = code.stack_array("float32", length * PANEL // lanes, lanes)
            unit = _Unit(self, code, config, buffers, store, sums, block * length, panel)
            unit.multiply(rows if isinstance(rows, int) else code.count(rows))
            for width in code.piece_length(panel, self.columns, PANEL):
                with code.loop(rows) as row:
                    unit.finish(row, width)


class CpuIntegerBlockGemm(IntegerBlockGemm, CpuBlockGemm):
    def arithmetic(self, machine: Machine, rows: int) -> Arithmetic:
        dot = block_dot(machine, self.blocks.bits, rows)
        return IntegerArithmetic(self, dot.lanes, dot)


@dataclass(frozen=True)
class _Unit:
    """Writes the work on one panel, for the block of rows from `first_row` on."""

    work: CpuBlockGemm
    code: CpuBuilder
    config: BlockConfig
    buffers: list[Buffer]
    store: Store
    sums: Buffer  # vectors, [row of the block, vector of the panel]
    first_row: Expr
    panel: Expr

    @functools.cached_property
    def _lanes(self) -> int:
        return self.work.arithmetic(self.code.machine, 1).lanes

    @property
    def _width(self) -> int:
        """The vectors in a panel."""
        return PANEL // self._lanes

    def multiply(self, rows: Expr) -> None:
        code, tile, done = self.code, self.config.tile_rows, 0
        with code.loop(rows * self._width) as at:
            code.store(self.sums, at, constant(0, "float32", self._lanes))
        if tile:
            tiles = quotient(rows, tile)
            tiles = (
                tiles * (tiles > 1) if isinstance(rows, int) else tirx.Select(tiles > 1, tiles, 0)
            )
            tiles = code.let(tiles)
            with code.when(tiles > 0):
                self._multiply_unpacked(tiles)
            done = tiles * tile
        size = _STREAMED_ROWS if self.work.vectors(code.machine, _STREAMED_ROWS) else 2
        size = min(size, 1 << int(min(upper(self.work.rows), size)).bit_length() >> 1)
        for start, count in code.chunks(rows - done, size):
            self._multiply_streamed(code.let(done + start), count)

    def finish(self, row: Expr, columns: int) -> None:
        code, lanes = self.code, self._lanes
        for start, count in code.chunks(columns, lanes):
            vector = code.let(code.load(self.sums, row * self._width + quotient(start, lanes)))
            self.store(narrow(vector, count), (self.first_row + row, self.panel * PANEL + start))

    def _multiply_streamed(self, row: Expr, rows: int) -> None:
        code, weights = self.code, self.buffers[1:]
        arithmetic = self.work.arithmetic(code.machine, rows)
        for first, vectors, step, add in self._tiles(
            arithmetic, row, rows, 0, arithmetic.stretches
        ):
            stretch = code.let(self.panel * arithmetic.stretches + step)
            if self.config.lead:
                ahead = ceil_div(self.config.lead, arithmetic.level_words * PANEL * _WORD_BYTES)
                self._prefetch(arithmetic, stretch + ahead, range(arithmetic.level_words))
            columns = ((first + vector) * self._lanes for vector in range(vectors))
            makers = [arithmetic.unpack(code, weights, stretch, column) for column in columns]
            add(lambda vector, number, makers=makers: makers[vector](number))

    def _multiply_unpacked(self, tiles: Expr) -> None:
        code, rows, width = self.code, self.config.tile_rows, self._width
        arithmetic = self.work.arithmetic(code.machine, rows)
        pieces, stretches = arithmetic.pieces, arithmetic.stretches
        fitting = code.machine.l1_bytes // 2 // (pieces * PANEL * _WORD_BYTES)
        parts = ceil_div(stretches, fitting)
        length = ceil_div(stretches, parts)
        kept = code.stack_array("int32", length * pieces * width, self._lanes)
        with code.loop(parts) as part:
            count = (
                length if stretches % length == 0 else code.let(piece_size(part, stretches, length))
            )
            start = code.let(self.panel * stretches + part * length)
            with code.loop(count) as step, code.loop(width) as vector:
                make = arithmetic.unpack(code, self.buffers[1:], start + step, vector * self._lanes)
                for number in range(pieces):
                    code.store(kept, (step * pieces + number) * width + vector, make(number))
            with code.loop(tiles) as tile:
                self._prefetch_results(tile * rows, rows)
                line = code.let(remainder(tile, arithmetic.level_words))
                for first, _, step, add in self._tiles(
                    arithmetic, tile * rows, rows, part * length, count
                ):
                    # The tiles each fetch a share of the next part.
                    self._prefetch(arithmetic, start + count + step, [line])
                    at = code.let(step * (pieces * width) + first)
                    add(lambda vector, n, at=at: code.load(kept, at + (n * width + vector)))

    def _tiles(
        self, arithmetic: Arithmetic, row: Expr, rows: int, start: Expr, count: Expr
    ) -> Iterator[tuple[Expr, int, Expr, Callable[[Pieces], None]]]:
        """Inside the loops over `count` stretches from `start` on, yield the tile's first vector,
        its number of vectors, the step of the loop, and what adds that stretch to the sums."""
        code, vectors = self.code, self.work.vectors(self.code.machine, rows)
        pitch = arithmetic.stretches * arithmetic.left_words
        origin = code.let((self.first_row + row) * pitch + start * arithmetic.left_words)
        with code.loop(self._width // vectors) as part:
            corner = code.let(row * self._width + part * vectors)
            places = [[corner + (r * self._width + v) for v in range(vectors)] for r in range(rows)]
            totals = [[code.variable(code.load(self.sums, at)) for at in each] for each in places]
            with code.loop(count) as step:
                starts = [origin + step * arithmetic.left_words + r * pitch for r in range(rows)]
                add = functools.partial(
                    arithmetic.accumulate, code, totals, self.buffers[0], starts
                )
                yield part * vectors, vectors, step, add
            for at, total in zip(
                *map(itertools.chain.from_iterable, (places, totals)), strict=True
            ):
                code.store(self.sums, at, total.get())

    def _prefetch(self, arithmetic: Arithmetic, stretch: Expr, lines: Iterable[Expr]) -> None:
        """Some cache lines of a stretch's levels, and its scales."""
        _, levels, scales, *_ = self.buffers
        for line in lines:
            self.code.prefetch(levels, (stretch * arithmetic.level_words + line) * PANEL)
        self.code.prefetch(scales, arithmetic.block_at(stretch))

    def _prefetch_results(self, row: Expr, rows: int) -> None:
        """A panel's results are one cache line of each row, which no CPU foresees."""
        with self.code.loop(rows) as below:
            for operand in (*self.store.loaded_operands, -1):
                self.store.prefetch_line(
                    operand, (self.first_row + row + below, self.panel * PANEL)
                )
