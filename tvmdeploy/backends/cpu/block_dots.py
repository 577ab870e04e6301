"""The ways in which instruction sets sum a run of unsigned levels times signed bytes, exactly.

A step is eight of the depth: one word of each column for 4 bits, and two for 8 bits. `unpack`
turns those into the vectors that `sums` multiplies, and can be done ahead for many rows.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.integer_dots import (
    DOTS,
    add_byte_matrices,
    add_word_pairs,
    as_type,
    byte_pair_products,
)
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    constant_like,
    intrinsic,
    lanes_of,
    shuffle,
    spread,
)

STEP = 8
_NEON_WORDS = 4


@dataclass(frozen=True)
class Run:
    """The operands of a tile, for one run of the depth."""

    rows: int
    vectors: int
    steps: int
    words: Callable[[int, int, int], Expr]  # (row, first, count) of the row's bytes
    correction: Callable[[int], Expr]  # of a row: what makes up for the levels being unsigned
    weights: Callable[[int, int, int], Expr]  # (vector, step, which of the unpacked vectors)


@dataclass(frozen=True)
class BlockDot(ABC):
    bits: int
    lanes: int

    @property
    def unpacked(self) -> int:
        """The vectors that `unpack` gives."""
        return 2

    @property
    def registers(self) -> int:
        """Those that hold the sums of one row and one vector of columns."""
        return 1

    @property
    @abstractmethod
    def cycles(self) -> float:
        """For one step of one row and one vector of columns."""

    @abstractmethod
    def sums(self, code: CpuBuilder, run: Run) -> list[list[Expr]]:
        """int32 vectors, by row and by vector of columns."""

    def unpack(self, code: CpuBuilder, words: Sequence[Expr]) -> list[Expr]:
        return _nibbles(code, words) if self.bits == 4 else list(words)

    def _group(self, code: CpuBuilder, run: Run, row: int, group: int) -> Expr:
        """Four bytes of the row, in every lane."""
        if not code.machine.multiplies_by_lane:
            return code.let(spread(run.words(row, group, 1), self.lanes))
        held = code.let(run.words(row, group - group % _NEON_WORDS, _NEON_WORDS))
        return code.let(shuffle([held], [group % _NEON_WORDS] * self.lanes))


def _nibbles(code: CpuBuilder, words: Sequence[Expr]) -> list[Expr]:
    """The low and then the high nibbles of each vector, as bytes."""
    found = []
    for each in words:
        octets = code.let(as_type(each, "uint8"))
        found += [tirx.BitwiseAnd(octets, constant_like(octets, 15))]
        found += [tirx.RShift(octets, constant_like(octets, 4))]
    return [as_type(each, "int32") for each in found]


class _Vnni(BlockDot):
    cycles = 1.0

    def sums(self, code: CpuBuilder, run: Run) -> list[list[Expr]]:
        sums = [[self._start(run, row)] * run.vectors for row in range(run.rows)]
        for step, half in itertools.product(range(run.steps), range(2)):
            weights = [run.weights(vector, step, half) for vector in range(run.vectors)]
            for row, totals in enumerate(sums):
                group = self._group(code, run, row, 2 * step + half)
                pairs = zip(totals, weights, strict=True)
                totals[:] = [code.let(self._add(code, t, group, each)) for t, each in pairs]
        return sums

    def _start(self, run: Run, row: int) -> Expr:
        return spread(run.correction(row), self.lanes)

    def _add(self, code: CpuBuilder, total: Expr, group: Expr, weights: Expr) -> Expr:
        return DOTS["vnni"].add(code, total, [weights], [group])  # the unsigned side is first


class _Sdot(_Vnni):
    """Both sides are signed. A nibble is so already, and a byte is moved to its middle."""

    def unpack(self, code: CpuBuilder, words: Sequence[Expr]) -> list[Expr]:
        if self.bits == 4:
            return _nibbles(code, words)
        return [tirx.BitwiseXor(each, constant_like(each, 0x80808080 - 2**32)) for each in words]

    def _start(self, run: Run, row: int) -> Expr:
        return super()._start(run, row) if self.bits == 4 else constant(0, "int32", self.lanes)

    def _add(self, code: CpuBuilder, total: Expr, group: Expr, weights: Expr) -> Expr:
        return DOTS["sdot"].add(code, total, [group], [weights])


class _Smmla(_Sdot):
    """A register holds two rows by two columns, and gains a whole step at once."""

    cycles = 0.6

    def unpack(self, code: CpuBuilder, words: Sequence[Expr]) -> list[Expr]:
        halves = [code.let(each) for each in super().unpack(code, words)]
        return [shuffle(halves, [at, at + 4, at + 1, at + 5]) for at in (0, 2)]

    def sums(self, code: CpuBuilder, run: Run) -> list[list[Expr]]:
        sums = []
        for row in range(0, run.rows, 2):
            starts = [code.let(self._start(run, row + below)) for below in range(2)]
            sums.append([code.let(shuffle(starts, [0, 1, 4, 5]))] * (2 * run.vectors))
        for step in range(run.steps):
            pieces = itertools.product(range(run.vectors), range(2))
            weights = [run.weights(vector, step, half) for vector, half in pieces]
            first, at = step // 2 * _NEON_WORDS, step % 2 * 2
            for pair, totals in enumerate(sums):
                held = [code.let(run.words(2 * pair + n, first, _NEON_WORDS)) for n in range(2)]
                rows = code.let(shuffle(held, [at, at + 1, at + 4, at + 5]))
                totals[:] = [
                    code.let(add_byte_matrices(code.machine, total, rows, each))
                    for total, each in zip(totals, weights, strict=True)
                ]
        return [
            [shuffle(totals[at : at + 2], lanes) for at in range(0, len(totals), 2)]
            for totals in sums
            for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]


class _InWords(BlockDot):
    """Sums in int16 until the run ends. To fit, an 8-bit level counts as two nibbles."""

    @property
    def unpacked(self) -> int:
        return self.bits // 2

    def unpack(self, code: CpuBuilder, words: Sequence[Expr]) -> list[Expr]:
        return _nibbles(code, words)

    def sums(self, code: CpuBuilder, run: Run) -> list[list[Expr]]:
        nibbles = self.bits // 4
        parts = list(itertools.product(range(run.vectors), range(nibbles)))
        partial: dict[tuple[int, int, int], Expr] = {}
        for step, half in itertools.product(range(run.steps), range(2)):
            weights = [run.weights(vector, step, half * nibbles + n) for vector, n in parts]
            for row in range(run.rows):
                group = self._group(code, run, row, 2 * step + half)
                for part, each in zip(parts, weights, strict=True):
                    products, key = self._products(code, each, group), (row, *part)
                    total = partial[key] + products if key in partial else products
                    partial[key] = _in_order(code, total)
        sums = [[spread(run.correction(row), self.lanes)] * run.vectors for row in range(run.rows)]
        for (row, vector, nibble), words in partial.items():
            sums[row][vector] = self._add_widened(code, sums[row][vector], words, 16**nibble)
        return sums

    @abstractmethod
    def _products(self, code: CpuBuilder, weights: Expr, group: Expr) -> Expr:
        """int16, with neighbouring lanes for each column."""

    @abstractmethod
    def _add_widened(self, code: CpuBuilder, total: Expr, words: Expr, factor: int) -> Expr: ...


class _BytePairs(_InWords):
    """x86's pmaddubsw."""

    @property
    def registers(self) -> int:
        return self.bits // 4

    @property
    def cycles(self) -> float:
        return self.bits / 4

    def _products(self, code: CpuBuilder, weights: Expr, group: Expr) -> Expr:
        return byte_pair_products(code, weights, group)

    def _add_widened(self, code: CpuBuilder, total: Expr, words: Expr, factor: int) -> Expr:
        return add_word_pairs(code.machine, total, words, constant_like(words, factor))


class _Widening(_InWords):
    """Plain vector code, which is NEON's smlal."""

    @property
    def registers(self) -> int:
        return self.bits // 2

    @property
    def cycles(self) -> float:
        return self.bits / 2

    def _products(self, code: CpuBuilder, weights: Expr, group: Expr) -> Expr:
        left, right = (cast(as_type(each, "int8"), "int16") for each in (weights, group))
        return left * right

    def _add_widened(self, code: CpuBuilder, total: Expr, words: Expr, factor: int) -> Expr:
        sums = _neighbours_added(code, cast(_neighbours_added(code, words), "int32"))
        return total + sums * constant_like(sums, factor)


def _in_order(code: CpuBuilder, words: Expr) -> Expr:
    """LLVM would regroup a tile's sums one after another, and so spill all that they share."""
    return code.let(as_type(intrinsic("arithmetic.fence", as_type(words, "float32")), "int16"))


def _neighbours_added(code: CpuBuilder, vector: Expr) -> Expr:
    vector = code.let(vector)
    even, odd = (shuffle([vector], range(at, lanes_of(vector), 2)) for at in range(2))
    return even + odd


def block_dot(machine: Machine, bits: int, rows: int) -> BlockDot:
    """The fastest for a tile of so many rows."""
    if machine.has_byte_matrices and rows % 2 == 0:
        return _Smmla(bits, machine.integer_lanes)
    kinds: dict[str, type[BlockDot]] = {"vnni": _Vnni, "sdot": _Sdot, "byte_pairs": _BytePairs}
    return kinds.get(machine.integer_dot, _Widening)(bits, machine.integer_lanes)
