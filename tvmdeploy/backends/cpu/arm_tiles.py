"""Register tiles of 8-bit products on ARM, for smmla, sdot and plain NEON. Each is exact.

Weights lie in groups: for each column in turn, a few consecutive bytes of the depth. Each run of
the depth is padded to whole groups. Rows are never read past the end of a run.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.emulated_dots import emulated_dot
from tvmdeploy.backends.cpu.integer_dots import (
    DOTS,
    add_byte_matrices,
    as_type,
    byte_products,
    innermost_run,
)
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    constant_like,
    intrinsic,
    lanes_of,
    shuffle,
)
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import ceil_div, fixed
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES

LANES = 4

_Sums = list[list[Variable]]


class ArmTile(ABC):
    group = DOT_BYTES  # bytes of the depth that lie together
    step = LANES * DOT_BYTES  # bytes of each row that a turn of the loop takes
    rows_together = 1
    extensions: frozenset[str] = frozenset()

    @abstractmethod
    def registers(self, rows: int, vectors: int) -> int: ...

    @abstractmethod
    def cycles(self, rows: int, vectors: int) -> float:
        """For 16 bytes of the depth, on a core with two vector units."""

    def words(self, depth: Access) -> int:
        """The int32 words of packed weights in each column."""
        run, _ = innermost_run(depth)
        return fixed(depth.size) // run * ceil_div(run, self.group) * self.group // DOT_BYTES

    def multiply(self, code: CpuBuilder, operands: TileOperands, vectors: int) -> list[list[Expr]]:
        """The sums of some rows with one panel, as [row][vector]."""
        initial = operands.initial or [constant(0, "int32", LANES)] * vectors
        rows, words = len(operands.row_offsets), self.group // DOT_BYTES
        first = [code.let(each) for each in self._first_sums(code, initial)]
        sums = [list(map(code.variable, first)) for _ in range(0, rows, self.rows_together)]
        pitch = words * vectors * LANES
        for group, lefts in self._walk(code, operands):
            panel = operands.panel_offset + group * pitch
            weights = [
                [code.load(operands.packed, panel + at, LANES) for at in range(g, g + pitch, LANES)]
                for g in range(0, len(lefts) * pitch, pitch)
            ]
            self._add(code, sums, lefts, weights)
            if operands.prefetch:  # last, since LLVM moves no load past it
                operands.prefetch.emit(code, operands.packed, group * words, len(lefts) * words)
        totals = [[code.let(total.get()) for total in own] for own in sums]
        return [[code.let(vector) for vector in row] for row in self._by_row(code, totals)[:rows]]

    def _walk(
        self, code: CpuBuilder, operands: TileOperands
    ) -> Iterator[tuple[Expr, list[list[Expr]]]]:
        """Inside loops over the depth, yield a group's number, and the left factors from that
        group on, as [group][row]."""
        for group, offset, count in self._pieces(code, operands.depth):
            starts = [row + offset for row in operands.row_offsets]
            rows = [code.let(self._load(code, operands, at, count)) for at in starts]
            yield group, [self._factors(code, rows, g) for g in range(ceil_div(count, self.group))]

    def _pieces(self, code: CpuBuilder, depth: Access) -> Iterator[tuple[Expr, Expr, int]]:
        """The first group, the offset and the bytes of each load from a row, inside loops.

        Each size of load has a loop, even for one turn. LLVM spills the sums if it schedules
        several together, or if it loads a short panel once for all tiles.
        """
        (run, stride), outer, done = innermost_run(depth), depth.dims[:-1], 0
        for count in (self.step, 2 * DOT_BYTES, self.group, run % self.group):
            if not count or not (turns := (run - done) // count):
                continue
            with ExitStack() as loops:
                offset: Expr = 0
                runs: Expr = 0
                for length, outer_stride in outer:
                    counter = loops.enter_context(code.loop(code.rolled(length)))
                    offset, runs = offset + counter * outer_stride, runs * length + counter
                with code.loop(1 if outer and turns == 1 else code.rolled(turns)) as turn:
                    group = done // self.group + turn * ceil_div(count, self.group)
                    offset = offset + (done + turn * count) * stride
                    yield runs * ceil_div(run, self.group) + group, offset, count
            done += turns * count

    def _load(self, code: CpuBuilder, operands: TileOperands, at: Expr, count: int) -> Expr:
        """Some bytes of a row, with a group in each lane."""
        (run, stride), missing = innermost_run(operands.depth), -count % self.group
        dtype = f"uint{8 * self.group}"
        if missing and stride == 1 and run > self.group:
            # It starts early and is shifted, rather than put together from several loads.
            early = code.let(as_type(code.load(operands.left, at - missing, self.group), dtype))
            return early >> constant_like(early, 8 * missing)
        return as_type(widen(code.load(operands.left, at, count, stride), count + missing), dtype)

    def _factors(self, code: CpuBuilder, rows: list[Expr], group: int) -> list[Expr]:
        if lanes_of(rows[0]) == 1:  # a load that repeats it would keep a vector unit busy
            rows = [_fenced(widen(as_type(row, "float32"), LANES)) for row in rows]
        return [code.let(shuffle([code.let(as_type(x, "int32"))], [group] * LANES)) for x in rows]

    def _first_sums(self, code: CpuBuilder, initial: Sequence[Expr]) -> Sequence[Expr]:
        return initial

    def _add(
        self, code: CpuBuilder, sums: _Sums, lefts: list[list[Expr]], weights: list[list[Expr]]
    ) -> None:
        """`weights` holds the loads of [group][vector], which are made as late as possible."""
        for factors, loads in zip(lefts, weights, strict=True):
            for vector, load in enumerate(loads):
                right = code.let(load)
                for totals, left in zip(sums, factors, strict=True):
                    totals[vector].set(self._dot(code, totals[vector].get(), left, right))

    def _dot(self, code: CpuBuilder, total: Expr, left: Expr, right: Expr) -> Expr:
        return DOTS["sdot"].add(code, total, [left], [right])

    def _by_row(self, code: CpuBuilder, totals: list[list[Expr]]) -> list[list[Expr]]:
        return totals


class _Sdot(ArmTile):
    extensions = frozenset({"dotprod"})

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + 2

    def cycles(self, rows: int, vectors: int) -> float:
        products = 4 * rows * vectors
        return max(products / 2, (products + 3 * rows + 8 * vectors + 4) / 3)


class _Smmla(ArmTile):
    """Each register sums two rows by two columns."""

    group = 2 * DOT_BYTES
    rows_together = 2
    extensions = frozenset({"i8mm"})

    def registers(self, rows: int, vectors: int) -> int:
        return ceil_div(rows, 2) * (2 * vectors + 2) + 5

    def cycles(self, rows: int, vectors: int) -> float:
        operations = ceil_div(rows, 2) * (4 * vectors + 2)
        return max(operations / 2, (operations + rows + 4 * vectors + 6) / 3)

    def _factors(self, code: CpuBuilder, rows: list[Expr], group: int) -> list[Expr]:
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        return [_halves(code, pair, group) for pair in pairs]

    def _first_sums(self, code: CpuBuilder, initial: Sequence[Expr]) -> Sequence[Expr]:
        return [shuffle([each], [at, at + 1] * 2) for each in initial for at in (0, 2)]

    def _dot(self, code: CpuBuilder, total: Expr, left: Expr, right: Expr) -> Expr:
        return add_byte_matrices(code.machine, total, left, right)

    def _by_row(self, code: CpuBuilder, totals: list[list[Expr]]) -> list[list[Expr]]:
        return [
            [_halves(code, own[v : v + 2], row) for v in range(0, len(own), 2)]
            for own in totals
            for row in (0, 1)
        ]


class ZippedSmmla(_Smmla):
    """On rows that were zipped ahead, once for all panels: [group][pair of rows][row][byte]."""

    def __init__(self, rows: int) -> None:
        self._pitch = ceil_div(rows, 2) * LANES

    def registers(self, rows: int, vectors: int) -> int:
        return ceil_div(rows, 2) * (2 * vectors + 1) + 3

    def cycles(self, rows: int, vectors: int) -> float:
        pairs = ceil_div(rows, 2)
        return max(2 * pairs * vectors, (pairs * (4 * vectors + 2) + 4 * vectors + 8) / 3)

    def tile_words(self, depth: Access) -> int:
        return self.words(depth) // 2 * self._pitch

    def zip_rows(self, code: CpuBuilder, operands: TileOperands, to: Buffer, start: Expr) -> None:
        for group, lefts in super()._walk(code, operands):
            at = start + group * self._pitch
            for place, vector in enumerate(itertools.chain(*lefts)):
                code.store(to, at + place * LANES, as_type(vector, "float32"))

    def _walk(
        self, code: CpuBuilder, operands: TileOperands
    ) -> Iterator[tuple[Expr, list[list[Expr]]]]:
        """Each of the `row_offsets` is the tile's start in what `zip_rows` wrote."""
        pairs = range(ceil_div(len(operands.row_offsets), 2))
        in_line = Access.of([(self.words(operands.depth) * DOT_BYTES, 1)])
        for group, _, length in self._pieces(code, in_line):
            count = length // self.group
            at = operands.row_offsets[0] + group * self._pitch
            places = ([at + (g * self._pitch + p * LANES) for p in pairs] for g in range(count))
            loads = ([code.load(operands.left, p, LANES) for p in own] for own in places)
            yield group, [[code.let(as_type(x, "int32")) for x in own] for own in loads]


class _Widening(ArmTile):
    """Plain NEON, on the weights of sdot. Each register sums two columns, in two lanes each.

    The products of `together` groups are added in 16 bits, before sadalp widens them.
    """

    step = 2 * DOT_BYTES  # with more, LLVM spills

    def __init__(self, together: int) -> None:
        self._together = together

    def registers(self, rows: int, vectors: int) -> int:
        return 2 * rows * vectors + 2 * rows + 8

    def cycles(self, rows: int, vectors: int) -> float:
        return 8 * rows * vectors * (1 + 1 / self._together) + 6 * rows + 4 * vectors

    def _first_sums(self, code: CpuBuilder, initial: Sequence[Expr]) -> Sequence[Expr]:
        zeros = constant(0, "int32", LANES)
        return [shuffle([each, zeros], [at, 4, at + 1, 5]) for each in initial for at in (0, 2)]

    def _add(
        self, code: CpuBuilder, sums: _Sums, lefts: list[list[Expr]], weights: list[list[Expr]]
    ) -> None:
        for first in range(0, len(weights), self._together):
            groups = slice(first, first + self._together)
            for vector, loads in enumerate(zip(*weights[groups], strict=True)):
                rights = [code.let(load) for load in loads]
                for totals, *own in zip(sums, *lefts[groups], strict=True):
                    for half, total in enumerate(totals[2 * vector : 2 * vector + 2]):
                        words, *more = (
                            _wide_products(code, left, right, half)
                            for left, right in zip(own, rights, strict=True)
                        )
                        total.set(_add_neighbours(code, total.get(), code.let(sum(more, words))))

    def _by_row(self, code: CpuBuilder, totals: list[list[Expr]]) -> list[list[Expr]]:
        return [
            [
                shuffle(own[v : v + 2], range(0, 8, 2)) + shuffle(own[v : v + 2], range(1, 8, 2))
                for v in range(0, len(own), 2)
            ]
            for own in totals
        ]


def _fenced(floats: Expr) -> Expr:
    """The same value, which LLVM cannot see through."""
    return intrinsic("arithmetic.fence", floats)


def _halves(code: CpuBuilder, pair: Sequence[Expr], half: int) -> Expr:
    """The same 64 bits of each. Without the fences, LLVM takes two instructions for the first."""
    fenced = [code.let(_fenced(as_type(each, "float64"))) for each in pair]
    zipped = shuffle(fenced, [half, lanes_of(fenced[0]) + half])
    return code.let(as_type(_fenced(zipped), "int32"))


def _wide_products(code: CpuBuilder, left: Expr, right: Expr, half: int) -> Expr:
    """smull, on eight bytes of each."""
    picks = range(8 * half, 8 * half + 8)
    left, right = (shuffle([code.let(as_type(each, "int8"))], picks) for each in (left, right))
    return byte_products(code.machine, left, right)


def _add_neighbours(code: CpuBuilder, total: Expr, words: Expr) -> Expr:
    """sadalp: each int32 lane gains two int16 ones."""
    if code.machine.is_emulated:
        return total + emulated_dot(words, constant_like(words, 1), LANES)
    if code.machine.arch == "aarch64":
        return total + tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.saddlp", words)
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.arm.neon.vpadals", total, words)


ARM_TILES: dict[str, ArmTile] = {
    "smmla": _Smmla(),
    "sdot": _Sdot(),
    "paired": _Widening(2),
    "widening": _Widening(1),
}
