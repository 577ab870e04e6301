"""How a tile of rows meets block weights: as floats, or as bytes that are summed in integers.

Each turns a stretch of one vector of packed columns into `pieces`, and multiplies by those. The
pieces are either made where they are used, or made once and kept in the cache for many rows.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.cpu.block_dots import STEP, BlockDot, Run, block_dot
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    multiply_add,
    quotient,
    reinterpret,
    remainder,
    spread,
)
from tvmdeploy.backends.tir.halves import widened
from tvmdeploy.graph.block_weights import PANEL, WORD_BITS, middle_level, stream_count
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.block_products import BlockGemm

# (vector of columns, number of the piece) to an int32 vector, which may hold the bits of floats.
Pieces = Callable[[int, int], Expr]
# With fewer sums than this, each multiply-add would wait for the one before.
_MIN_CHAINS = 8


@dataclass(frozen=True)
class Arithmetic(ABC):
    """That of a tile of `rows`."""

    work: BlockGemm
    machine: Machine
    rows: int

    @property
    @abstractmethod
    def lanes(self) -> int: ...

    @property
    @abstractmethod
    def stretch(self) -> int:
        """The depth that one `accumulate` takes. It lies within a block."""

    @property
    @abstractmethod
    def left_words(self) -> int:
        """The 32-bit elements of a row in one stretch."""

    @property
    @abstractmethod
    def pieces(self) -> int: ...

    @property
    @abstractmethod
    def sum_registers(self) -> int:
        """Those that one row and one vector of columns fill throughout a stretch."""

    @property
    @abstractmethod
    def has_room_for_totals(self) -> bool:
        """Whether the float32 sums can stay in registers from one stretch to the next."""

    @property
    @abstractmethod
    def cycles(self) -> tuple[float, float]:
        """For a stretch of one vector: to make its pieces, and to multiply one row by them."""

    @abstractmethod
    def _operand_registers(self, vectors: int) -> int: ...

    @abstractmethod
    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        """Gives what makes each piece. `stretch` counts from the start of the first panel."""

    @abstractmethod
    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Expr]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> Iterator[tuple[int, int, Expr]]:
        """Yield each row and vector, and its total with a stretch added. Each row has a start."""

    def _registers(self, vectors: int) -> int:
        return self.rows * vectors * self.sum_registers + self._operand_registers(vectors)

    @property
    def vectors(self) -> int:
        """The most of a panel's that fit the registers together. With too many rows, 0."""
        vectors = PANEL // self.lanes
        while vectors and self._registers(vectors) > self.machine.registers:
            vectors //= 2
        return vectors

    @property
    def stretches(self) -> int:
        return self.work.blocks.depth // self.stretch

    @property
    def pitch(self) -> int:
        """The 32-bit elements of a row."""
        return self.stretches * self.left_words

    @property
    def level_words(self) -> int:
        """Those of one column in one stretch."""
        return self.stretch * self.work.blocks.bits // WORD_BITS

    @property
    def streams(self) -> int:
        return stream_count(self.work.blocks.length, self.work.blocks.bits)

    def block_at(self, stretch: Expr) -> Expr:
        """Where the scales of a stretch start."""
        return quotient(stretch, self.work.blocks.length // self.stretch) * PANEL

    def word_at(self, stretch: Expr, word: Expr) -> Expr:
        """Where the numbered word of a stretch's first column is."""
        streams, words = self.streams, self.level_words
        length = ceil_div(self.work.columns, PANEL) * self.stretches * words // streams
        if words % streams:
            stretch, word = 0, stretch * words + word
        line = stretch * (words // streams) + quotient(word, streams)
        return (line + remainder(word, streams) * length) * PANEL

    def _word(self, code: CpuBuilder, levels: Buffer, stretch: Expr, column: Expr, n: int) -> Expr:
        return code.let(code.load(levels, self.word_at(stretch, n) + column, self.lanes))

    def _of_block(self, code: CpuBuilder, buffer: Buffer, stretch: Expr, column: Expr) -> Expr:
        stored = code.load(buffer, self.block_at(stretch) + column, self.lanes)
        return code.let(widened(code, stored))


class FloatArithmetic(Arithmetic):
    """The pieces are the dequantized weights."""

    stretch = left_words = pieces = STEP
    sum_registers = 1
    has_room_for_totals = True
    cycles = (STEP * 1.0, STEP * 0.5)

    @property
    def lanes(self) -> int:
        return self.machine.lanes("float32")

    def _operand_registers(self, vectors: int) -> int:
        return vectors + 1

    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        bits, (levels, *by_block) = self.work.blocks.bits, weights
        scale, *zeros = (self._of_block(code, each, stretch, column) for each in by_block)
        lowest = constant_like(scale, -middle_level(bits))
        offset = code.let((lowest - zeros[0] if zeros else lowest) * scale)
        words = [self._word(code, levels, stretch, column, n) for n in range(self.level_words)]

        def piece(k: int) -> Expr:
            number, shift = divmod(k * bits, WORD_BITS)
            word = reinterpret(words[number], "uint32")
            shifted = tirx.RShift(word, constant_like(word, shift))
            level = tirx.BitwiseAnd(shifted, constant_like(word, (1 << bits) - 1))
            value = multiply_add(cast(reinterpret(level, "int32"), "float32"), scale, offset)
            return reinterpret(value, "int32")

        return piece

    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Expr]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> Iterator[tuple[int, int, Expr]]:
        vectors = range(self.vectors)
        is_apart = self.rows * self.vectors < _MIN_CHAINS
        sums = [[None if is_apart else total for total in row] for row in totals]
        for k in range(STEP):
            weights = [code.let(reinterpret(pieces(vector, k), "float32")) for vector in vectors]
            for start, row in zip(starts, sums, strict=True):
                x = code.let(code.load(left, start + k, self.lanes, 0))
                row[:] = [
                    code.opaque(x * each if total is None else multiply_add(x, each, total))
                    for total, each in zip(row, weights, strict=True)
                ]
        for r, row in enumerate(sums):
            for vector, total in enumerate(row):
                yield r, vector, totals[r][vector] + total if is_apart else total


class IntegerArithmetic(Arithmetic):
    """The pieces are the dot's unpacked levels, the scales, and any offsets of the zero points."""

    @functools.cached_property
    def _dot(self) -> BlockDot:
        return block_dot(self.machine, self.work.blocks.bits, self.rows)

    @property
    def lanes(self) -> int:
        return self._dot.lanes

    @property
    def stretch(self) -> int:
        return self.work.blocks.run

    @property
    def left_words(self) -> int:
        return self.work.blocks.record

    @property
    def _scale_piece(self) -> int:
        return self.stretch // STEP * self._dot.unpacked

    @property
    def pieces(self) -> int:
        return self._scale_piece + 1 + self.work.has_zeros

    @property
    def sum_registers(self) -> int:
        return self._dot.registers

    @property
    def has_room_for_totals(self) -> bool:
        return self._registers(self.vectors) + self.rows * self.vectors <= self.machine.registers

    @property
    def cycles(self) -> tuple[float, float]:
        return self.pieces * 0.4, self.stretch // STEP * self._dot.cycles + 1

    def _operand_registers(self, vectors: int) -> int:
        held_rows = self.rows if self.machine.multiplies_by_lane else 0
        return 2 * vectors + held_rows + self.sum_registers + 2

    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        count, (levels, scales, *zeros) = STEP * self.work.blocks.bits // WORD_BITS, weights

        @functools.cache
        def unpacked(step: int) -> list[Expr]:
            numbers = range(step * count, (step + 1) * count)
            words = [self._word(code, levels, stretch, column, n) for n in numbers]
            return self._dot.unpack(code, words)

        def piece(number: int) -> Expr:
            if number < self._scale_piece:
                step, which = divmod(number, self._dot.unpacked)
                return unpacked(step)[which]
            value = self._of_block(code, scales, stretch, column)
            if number > self._scale_piece:
                value *= self._of_block(code, zeros[0], stretch, column) * constant_like(value, -1)
            return reinterpret(value, "int32")

        return piece

    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Expr]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> Iterator[tuple[int, int, Expr]]:
        blocks, vectors = self.work.blocks, range(self.vectors)

        def words(row: int, first: int, count: int = 1) -> Expr:
            return code.load(left, starts[row] + first, count)

        def of_row(row: int, word: int) -> Expr:
            return code.let(spread(reinterpret(words(row, word), "float32"), self.lanes))

        def weights(vector: int, step: int, which: int) -> Expr:
            return code.let(pieces(vector, step * self._dot.unpacked + which))

        def correction(row: int) -> Expr:
            return words(row, blocks.correction_word)

        run = Run(self.rows, self.vectors, self.stretch // STEP, words, correction, weights)
        sums = self._dot.sums(code, run)
        scales, *offsets = (
            [code.let(reinterpret(pieces(vector, number), "float32")) for vector in vectors]
            for number in range(self._scale_piece, self.pieces)
        )
        for row in range(self.rows):
            scale = of_row(row, blocks.scale_word)
            for vector, total in enumerate(totals[row]):
                for each in offsets:
                    total = multiply_add(of_row(row, blocks.sum_word), each[vector], total)
                value = cast(sums[row][vector], "float32")
                yield row, vector, multiply_add(value, scale * scales[vector], total)
