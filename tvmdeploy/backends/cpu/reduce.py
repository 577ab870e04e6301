"""Reductions over any axes, moments and scans."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, offset_at
from tvmdeploy.backends.tir.halves import load_as, widened
from tvmdeploy.backends.tir.moments import emit_moments
from tvmdeploy.backends.tir.reductions import combine, finish_reduction, identity, reduce_run
from tvmdeploy.backends.tir.scan import emit_scan
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, ceil_div, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.reductions import GROUP_TERMS, Moments, Reduce, Scan

_VECTORS_PER_UNIT = 4
_PIECES = 8
_MIN_PIECE_TERMS = 16
_MIN_SPLIT_SIZE = 1 << 16


class Run(NamedTuple):
    """`length` of the `terms`, from the `first` on."""

    source: Buffer
    base: Expr
    terms: Access
    first: Expr
    length: Size | Expr


class CpuReduce(Reduce, CpuTemplate):
    @property
    def _pieces(self) -> int:
        """With few rows of results, threads split the terms, as the kernel that wrote them did."""
        terms, rows = typical(self.reduced.size), typical(self.kept.size // self.columns)
        is_long = terms >= _PIECES * _MIN_PIECE_TERMS and typical(self.flops) >= _MIN_SPLIT_SIZE
        has_few_rows = self.columns != 1 and rows < _PIECES
        # Pieces are rounded up. With `_MIN_PIECE_TERMS`, only an open count leaves some empty.
        return _PIECES if is_long and has_few_rows else 1

    def scratch(self, config: Any) -> list[Argument]:
        return [(self.dtype, self._pieces * self.kept.size)] if self._pieces > 1 else []

    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        if self.columns != 1:
            self._emit_side_by_side(code, buffers, store)
        else:
            self._emit_one_by_one(code, buffers[0], store)

    def lanes(self, code: CpuBuilder) -> int:
        """The results that a vector holds side by side."""
        return code.machine.lanes(self.dtype)

    def terms(self, code: CpuBuilder, source: Buffer, at: Expr, lanes: int, stride: Size) -> Expr:
        """A vector of the terms of one result."""
        value = code.load(source, at, lanes, stride)
        return widened(code, value) if self.dtype == "float32" else value

    def _emit_side_by_side(self, code: CpuBuilder, buffers: list[Buffer], store: Store) -> None:
        """Each lane reduces to a result of its own."""
        source, terms, rows = buffers[0], self.reduced, self.kept.size // self.columns
        starts, lanes = self.kept, self.lanes(code)
        units = ceil_div(self.columns, lanes * _VECTORS_PER_UNIT)
        if self._pieces > 1:
            length = ceil_div(terms.size, self._pieces)
            grid = (rows, self._pieces, units)
            with code.parallel(grid, 2 * typical(self.flops) / lanes, self.flops) as at:
                row, piece, unit = at
                base = code.let(offset_at(starts, row * self.columns))
                place = code.let((piece * rows + row) * self.columns)
                for count in code.piece_length(piece, terms.size, length):
                    run = Run(source, base, terms, piece * length, count)
                    for column, total in self._totals(code, run, unit):
                        code.store(buffers[1], place + column, total)
            source, terms = buffers[1], Access.of([(self._pieces, self.kept.size)])
            starts = Access.of([(self.kept.size, 1)])
        size = self.kept.size * terms.size
        with code.parallel((rows, units), 2 * typical(size) / lanes, size) as (row, unit):
            run = Run(source, code.let(offset_at(starts, row * self.columns)), terms, 0, terms.size)
            for column, total in self._totals(code, run, unit):
                store(finish_reduction(self, total), (row, column))

    def _totals(self, code: CpuBuilder, run: Run, unit: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Yield the first column and the total of each vector in the numbered unit of columns."""
        lanes = self.lanes(code)
        first = code.let(unit * (lanes * _VECTORS_PER_UNIT))
        for columns in code.piece_length(unit, self.columns, lanes * _VECTORS_PER_UNIT):
            for vectors in code.vector_groups(columns, lanes, _VECTORS_PER_UNIT):
                totals = self.walk(code, run, first, vectors)
                yield from ((first + at, t) for (at, _), t in zip(vectors, totals, strict=True))

    def walk(
        self, code: CpuBuilder, run: Run, first: Expr, vectors: list[tuple[Expr, int]]
    ) -> list[Expr]:
        """The total of each (start, lanes), counted from the column `first`."""
        empty = [identity(self.function, self.dtype, width) for _, width in vectors]
        totals = [code.variable(value) for value in empty]
        for group, length in code.pieces(run.length, GROUP_TERMS):
            partials = [code.variable(value) for value in empty]
            with code.loop(length) as term:
                start = code.let(run.base + first + offset_at(run.terms, run.first + group + term))
                for partial, (at, width) in zip(partials, vectors, strict=True):
                    value = load_as(code, self.dtype, run.source, start + at, width)
                    partial.set(combine(code, self.function, partial.get(), value))
            for total, partial in zip(totals, partials, strict=True):
                total.set(combine(code, self.function, total.get(), partial.get()))
        return [total.get() for total in totals]

    def _emit_one_by_one(self, code: CpuBuilder, source: Buffer, store: Store) -> None:
        """All lanes work on one result."""
        *outer_dims, (length, stride) = self.reduced.dims or ((1, 1),)
        outer = Access(tuple(outer_dims))
        lanes = code.machine.lanes(self.dtype)
        work = self.kept.size * 10 * lanes + self.flops
        with code.parallel((self.kept.size,), typical(work) / lanes, work) as (row,):
            total = code.variable(identity(self.function, self.dtype, 1))
            with code.loop(outer.size) as run:
                start = code.let(offset_at(self.kept, row) + offset_at(outer, run))
                partial = reduce_run(
                    code,
                    self.function,
                    self.dtype,
                    length,
                    lambda at, lanes: self.terms(code, source, start + at * stride, lanes, stride),
                )
                total.set(combine(code, self.function, total.get(), partial))
            store(finish_reduction(self, total.get()), (row, 0))


class CpuMoments(Moments, CpuTemplate):
    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        emit_moments(self, code, buffers[0], store)


class CpuScan(Scan, CpuTemplate):
    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        emit_scan(self, code, buffers[0], store)
