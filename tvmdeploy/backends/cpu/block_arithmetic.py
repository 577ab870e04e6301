"""How a tile of rows meets block weights: as floats, or as bytes that are summed in integers.

Each turns a stretch of one vector of packed columns into `pieces`, and multiplies by those. The
pieces are either made where they are used, or made once and kept in the cache for many rows.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.cpu.block_dots import STEP, BlockDot, Run
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    multiply_add,
    quotient,
    reinterpret,
    spread,
)
from tvmdeploy.backends.tir.halves import widened
from tvmdeploy.graph.block_weights import PANEL, WORD_BITS, middle_level
from tvmdeploy.workloads.block_products import BlockGemm

# (vector of columns, number of the piece) to an int32 vector, which may hold the bits of floats.
Pieces = Callable[[int, int], Expr]
# With fewer sums than this, each multiply-add would wait for the one before.
_MIN_CHAINS = 8


@dataclass(frozen=True)
class Arithmetic(ABC):
    work: BlockGemm
    lanes: int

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
    def registers(self) -> int:
        """Those that one row and one vector of columns need all the time."""

    @property
    @abstractmethod
    def cycles(self) -> tuple[float, float]:
        """For a stretch of one vector: to make its pieces, and to multiply one row by them."""

    @abstractmethod
    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        """Gives what makes each piece. `stretch` counts from the start of the first panel."""

    @abstractmethod
    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Variable]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> None:
        """Add a stretch to the float32 `totals`, by row and vector. Each row has a start."""

    @property
    def stretches(self) -> int:
        return self.work.blocks.depth // self.stretch

    @property
    def level_words(self) -> int:
        """Those of one column in one stretch."""
        return self.stretch * self.work.blocks.bits // WORD_BITS

    def block_at(self, stretch: Expr) -> Expr:
        """Where the scales of a stretch start."""
        return quotient(stretch, self.work.blocks.length // self.stretch) * PANEL

    def _word(self, code: CpuBuilder, levels: Buffer, stretch: Expr, column: Expr, n: int) -> Expr:
        at = (stretch * self.level_words + n) * PANEL + column
        return code.let(code.load(levels, at, self.lanes))

    def _of_block(self, code: CpuBuilder, buffer: Buffer, stretch: Expr, column: Expr) -> Expr:
        stored = code.load(buffer, self.block_at(stretch) + column, self.lanes)
        return code.let(widened(code, stored))


class FloatArithmetic(Arithmetic):
    """The pieces are the dequantized weights."""

    stretch = left_words = pieces = STEP
    registers = 1
    cycles = (STEP * 1.0, STEP * 0.5)

    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        bits, (levels, *by_block) = self.work.blocks.bits, weights
        scale, *zeros = (self._of_block(code, each, stretch, column) for each in by_block)
        lowest = constant_like(scale, -middle_level(bits))
        offset = code.let((lowest - zeros[0] if zeros else lowest) * scale)

        def piece(k: int) -> Expr:
            number, shift = divmod(k * bits, WORD_BITS)
            word = reinterpret(self._word(code, levels, stretch, column, number), "uint32")
            shifted = tirx.RShift(word, constant_like(word, shift))
            level = tirx.BitwiseAnd(shifted, constant_like(word, (1 << bits) - 1))
            value = multiply_add(cast(reinterpret(level, "int32"), "float32"), scale, offset)
            return reinterpret(value, "int32")

        return piece

    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Variable]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> None:
        vectors = range(len(totals[0]))
        is_apart = len(totals) * len(vectors) < _MIN_CHAINS
        sums = [[None if is_apart else each.get() for each in row] for row in totals]
        for k in range(STEP):
            weights = [code.let(reinterpret(pieces(vector, k), "float32")) for vector in vectors]
            for start, row in zip(starts, sums, strict=True):
                x = code.let(code.load(left, start + k, self.lanes, 0))
                row[:] = [
                    code.opaque(x * each if total is None else multiply_add(x, each, total))
                    for total, each in zip(row, weights, strict=True)
                ]
        for variables, row in zip(totals, sums, strict=True):
            for variable, total in zip(variables, row, strict=True):
                variable.set(variable.get() + total if is_apart else total)


@dataclass(frozen=True)
class IntegerArithmetic(Arithmetic):
    """The pieces are the dot's unpacked levels, the scales, and any offsets of the zero points."""

    dot: BlockDot

    @property
    def stretch(self) -> int:
        return self.work.blocks.run

    @property
    def left_words(self) -> int:
        return self.work.blocks.record

    @property
    def _scale_piece(self) -> int:
        return self.stretch // STEP * self.dot.unpacked

    @property
    def pieces(self) -> int:
        return self._scale_piece + 1 + self.work.has_zeros

    @property
    def registers(self) -> int:
        return self.dot.registers

    @property
    def cycles(self) -> tuple[float, float]:
        return self.pieces * 0.4, self.stretch // STEP * self.dot.cycles + 1

    def unpack(
        self, code: CpuBuilder, weights: Sequence[Buffer], stretch: Expr, column: Expr
    ) -> Callable[[int], Expr]:
        count = STEP * self.work.blocks.bits // WORD_BITS

        @functools.cache
        def unpacked(step: int) -> list[Expr]:
            numbers = range(step * count, (step + 1) * count)
            words = [self._word(code, weights[0], stretch, column, n) for n in numbers]
            return self.dot.unpack(code, words)

        def piece(number: int) -> Expr:
            if number < self._scale_piece:
                step, which = divmod(number, self.dot.unpacked)
                return unpacked(step)[which]
            value = self._of_block(code, weights[1], stretch, column)
            if number > self._scale_piece:
                value *= self._of_block(code, weights[2], stretch, column) * constant_like(
                    value, -1
                )
            return reinterpret(value, "int32")

        return piece

    def accumulate(
        self,
        code: CpuBuilder,
        totals: list[list[Variable]],
        left: Buffer,
        starts: Sequence[Expr],
        pieces: Pieces,
    ) -> None:
        blocks, vectors = self.work.blocks, range(len(totals[0]))

        def words(row: int, first: int, count: int = 1) -> Expr:
            return code.load(left, starts[row] + first, count)

        def of_row(row: int, word: int) -> Expr:
            return code.let(spread(reinterpret(words(row, word), "float32"), self.lanes))

        def weights(vector: int, step: int, which: int) -> Expr:
            return code.let(pieces(vector, step * self.dot.unpacked + which))

        def correction(row: int) -> Expr:
            return words(row, blocks.correction_word)

        run = Run(len(totals), len(vectors), self.stretch // STEP, words, correction, weights)
        sums = self.dot.sums(code, run)
        scales, *offsets = (
            [code.let(reinterpret(pieces(vector, number), "float32")) for vector in vectors]
            for number in range(self._scale_piece, self.pieces)
        )
        for row, variables in enumerate(totals):
            scale = of_row(row, blocks.scale_word)
            for vector, total in enumerate(variables):
                value = cast(sums[row][vector], "float32")
                total.set(multiply_add(value, scale * scales[vector], total.get()))
                for each in offsets:
                    total.set(multiply_add(of_row(row, blocks.sum_word), each[vector], total.get()))
