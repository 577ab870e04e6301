"""Writes the loops that multiply one block of rows by one panel of block weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tvm import tirx

from tvmdeploy.backends.cpu.block_arithmetic import Arithmetic, Pieces
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    intrinsic,
    narrow,
    piece_size,
    quotient,
    reinterpret,
    remainder,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.block_weights import PANEL, WORD_BYTES
from tvmdeploy.sizes import ceil_div, upper

STREAMED_ROWS = 4  # the most in a tile that unpacks its own weights
MIN_SHARING_ROWS = 16  # fewer do not repay storing the unpacked weights


@dataclass(frozen=True)
class BlockConfig:
    tile_rows: int  # of the tiles that share unpacked weights; with 0, none do
    block_rows: int  # those that meet one panel before the next
    lead: int  # the bytes that each stream of weights is prefetched ahead, if any


class Panel:
    """`one_row` is the arithmetic of a single row. `place` is the first row, and the panel."""

    def __init__(
        self,
        code: CpuBuilder,
        config: BlockConfig,
        one_row: Arithmetic,
        buffers: list[Buffer],
        store: Store,
        place: tuple[Expr, Expr],
    ) -> None:
        self._code, self._config, self._one_row, self._store = code, config, one_row, store
        self._left, *self._weights = buffers
        self._first_row, self._number = place
        self._lanes, self._width = one_row.lanes, PANEL // one_row.lanes
        # Vectors, by the row of the block and the vector of the panel.
        self._sums = code.stack_array("float32", config.block_rows * self._width, self._lanes)

    def multiply(self, rows: Expr) -> None:
        code, done = self._code, 0
        with code.loop(rows * self._width) as at:
            code.store(self._sums, at, constant(0, "float32", self._lanes))
        if length := self._config.tile_rows:
            tiles = quotient(rows, length)
            if not isinstance(tiles, int):
                tiles = code.let(tirx.Select(rows >= MIN_SHARING_ROWS, tiles, 0))
            with code.when(tiles > 0):
                self._multiply_unpacked(replace(self._one_row, rows=length), tiles)
            done = tiles * length
        longest = STREAMED_ROWS
        while longest > 1 and (
            longest > upper(self._one_row.work.rows)
            or not replace(self._one_row, rows=longest).vectors
        ):
            longest //= 2
        for start, count in code.chunks(rows - done, longest):
            self._multiply_streamed(replace(self._one_row, rows=count), code.let(done + start))

    def finish(self, rows: Expr) -> None:
        """The epilogue is written once, for tiles of every size."""
        code = self._code
        for columns in code.piece_length(self._number, self._one_row.work.columns, PANEL):
            with code.loop(rows) as row:
                for start, count in code.chunks(columns, self._lanes):
                    at = row * self._width + quotient(start, self._lanes)
                    sums = narrow(code.let(code.load(self._sums, at)), count)
                    self._store(sums, (self._first_row + row, self._number * PANEL + start))

    def _multiply_streamed(self, tile: Arithmetic, row: Expr) -> None:
        code, lead = self._code, self._config.lead * tile.streams

        def pieces_at(step: Expr, first: Expr) -> Pieces:
            stretch = code.let(self._number * tile.stretches + step)
            if lead:
                ahead = ceil_div(lead, tile.level_words * PANEL * WORD_BYTES)
                self._prefetch(tile, stretch + ahead, range(tile.level_words))
            columns = ((first + vector) * self._lanes for vector in range(tile.vectors))
            makers = [tile.unpack(code, self._weights, stretch, column) for column in columns]
            return lambda vector, number: makers[vector](number)

        self._add(tile, row, 0, tile.stretches, pieces_at)

    def _multiply_unpacked(self, tile: Arithmetic, tiles: Expr) -> None:
        code, width, stretches = self._code, self._width, tile.stretches
        parts = ceil_div(
            stretches, code.machine.l1_bytes // 2 // (tile.pieces * PANEL * WORD_BYTES)
        )
        length = ceil_div(stretches, parts)
        kept = code.stack_array("int32", length * tile.pieces * width, self._lanes)
        with code.loop(ceil_div(stretches, length)) as part:
            count = code.let(piece_size(part, stretches, length)) if stretches % length else length
            start = code.let(self._number * stretches + part * length)
            with code.loop(count) as step, code.loop(width) as vector:
                make = tile.unpack(code, self._weights, start + step, vector * self._lanes)
                for number in range(tile.pieces):
                    code.store(kept, (step * tile.pieces + number) * width + vector, make(number))
            with code.loop(tiles) as turn:
                self._prefetch_results(turn * tile.rows, tile.rows)
                word = code.let(remainder(turn, tile.level_words))

                def pieces_at(step: Expr, first: Expr) -> Pieces:
                    # The tiles each fetch a share of the next part.
                    self._prefetch(tile, start + count + step, [word])
                    self._prefetch_rows(tile, (turn + 1) * tile.rows, part * length + step)
                    at = code.let(step * (tile.pieces * width) + first)
                    return lambda vector, number: code.load(kept, at + (number * width + vector))

                self._add(tile, turn * tile.rows, part * length, count, pieces_at)

    def _add(
        self,
        tile: Arithmetic,
        row: Expr,
        start: Expr,
        count: Expr,
        pieces_at: Callable[[Expr, Expr], Pieces],
    ) -> None:
        """Add `count` stretches from `start` on to the sums of the tile's rows, in every column.

        `pieces_at` takes the step of that loop, and the first of the tile's vectors.
        """
        code, width, rows = self._code, self._width, range(tile.rows)
        origin = code.let((self._first_row + row) * tile.pitch + start * tile.left_words)
        # LLVM keeps sums at a fixed address in registers, even if it then spills far more.
        drift = 0 if tile.has_room_for_totals else self._unknown_zero()
        with code.loop(width // tile.vectors) as part, code.loop(count) as step:
            corner = code.let(row * width + part * tile.vectors + step * drift)
            places = [[corner + (r * width + v) for v in range(tile.vectors)] for r in rows]
            totals = [[code.load(self._sums, at) for at in each] for each in places]
            starts = [origin + step * tile.left_words + r * tile.pitch for r in rows]
            pieces = pieces_at(step, part * tile.vectors)
            for r, v, total in tile.accumulate(code, totals, self._left, starts, pieces):
                code.store(self._sums, places[r][v], total)

    def _unknown_zero(self) -> Expr:
        word = self._code.let(self._code.load(self._weights[0], 0))
        same = intrinsic("arithmetic.fence", reinterpret(word, "float32"))
        return self._code.let(tirx.BitwiseXor(reinterpret(same, "int32"), word))

    def _prefetch(self, tile: Arithmetic, stretch: Expr, words: Iterable[Expr]) -> None:
        """Some of a stretch's levels, and what its block has besides."""
        levels, *by_block = self._weights
        for word in words:
            self._code.prefetch(levels, tile.word_at(stretch, word))
        for each in by_block:
            self._code.prefetch(each, tile.block_at(stretch))

    def _prefetch_rows(self, tile: Arithmetic, row: Expr, stretch: Expr) -> None:
        """From the second-level cache to the first, unless the tile is busy with loads already."""
        if tile.vectors > 1 and tile.left_words * WORD_BYTES > CACHE_LINE_BYTES // 2:
            start = self._code.let((self._first_row + row) * tile.pitch + stretch * tile.left_words)
            for below in range(tile.rows):
                self._code.prefetch(self._left, start + below * tile.pitch, level=1)

    def _prefetch_results(self, row: Expr, rows: int) -> None:
        """A panel's results are one cache line of each row, which no CPU foresees."""
        with self._code.loop(rows) as below:
            index = (self._first_row + row + below, self._number * PANEL)
            for operand in (*self._store.loaded_operands, -1):
                self._store.prefetch_line(operand, index)
