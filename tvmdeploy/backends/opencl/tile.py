"""The register tile of a matrix product on a GPU, which loads a vector of each row at once.

A half has 11 bits, so a long sum stops growing. In half arithmetic, short runs of products are
added up in half, and each run's sum is then added to a float.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvmdeploy.backends.opencl.builder import OpenClBuilder
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    multiply_add,
    offset_at,
    shuffle,
    spread,
)
from tvmdeploy.sizes import Size, fixed, product
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import TileShape

_MAX_HALF_TERMS = 32
STEPS_PER_LOAD = 4

_Dims = Sequence[tuple[Expr, Size]]  # (length, stride)


@dataclass(frozen=True)
class Stretch:
    """Where a part of the depth starts, in each row of the left matrix and in the panel."""

    rows: Sequence[Expr]
    panel: Expr


@dataclass(frozen=True)
class GpuTile:
    code: OpenClBuilder
    shape: TileShape
    dtype: str  # of the arithmetic
    left: Buffer
    right: Buffer
    pitch: Expr  # between the rows of the panel

    def multiply(self, stretches: Iterable[Stretch], depth: Access) -> list[list[Expr]]:
        """The sums as [row][vector], with `depth` walked in each stretch. Halves give float32."""
        in_half, dims = self.dtype == "float16", depth.dims or ((1, 1),)
        if in_half:
            self.code.computes_in_half = True
        totals = self._zeros("float32" if in_half else self.dtype)
        for stretch in stretches:
            if in_half:
                self._add_in_half(totals, stretch, dims)
            else:
                self._add(totals, stretch, dims, 0, 0)
        return [[self.code.let(total.get()) for total in row] for row in totals]

    def _zeros(self, dtype: str) -> list[list[Variable]]:
        zero, vectors = constant(0, dtype, self.shape.lanes), range(self.shape.vectors)
        return [[self.code.variable(zero) for _ in vectors] for _ in range(self.shape.rows)]

    def _add_in_half(self, totals: list[list[Variable]], stretch: Stretch, dims: _Dims) -> None:
        for run, offset, done in _short_runs(self.code, dims):
            partials = self._zeros("float16")
            self._add(partials, stretch, run, offset, done)
            for row_totals, row_partials in zip(totals, partials, strict=True):
                for total, partial in zip(row_totals, row_partials, strict=True):
                    total.set(total.get() + cast(partial.get(), "float32"))

    def _add(
        self,
        sums: list[list[Variable]],
        stretch: Stretch,
        dims: _Dims,
        offset: Expr,
        done: Expr,
    ) -> None:
        """Walk `dims`, from `offset` in the rows and `done` terms down the panel."""
        code, lanes, ((length, stride), *inner) = self.code, self.shape.lanes, dims
        if inner:
            terms = product(n for n, _ in inner)
            with code.loop(length) as turn:
                self._add(sums, stretch, inner, offset + turn * stride, done + turn * terms)
            return
        load = code.load_stored if self.dtype == "float16" else code.load
        for start, steps in code.chunks(length, STEPS_PER_LOAD):
            along = code.let(offset + start * stride)
            lefts = [code.let(load(self.left, row + along, steps, stride)) for row in stretch.rows]
            panel = code.let(stretch.panel + (done + start) * self.pitch)
            for step in range(steps):
                for v, column in enumerate(zip(*sums, strict=True)):
                    place = panel + (step * self.pitch + v * lanes)
                    right = code.let(load(self.right, place, lanes))
                    for left, total in zip(lefts, column, strict=True):
                        factor = spread(shuffle([left], [step]), lanes)
                        total.set(multiply_add(factor, right, total.get()))


def _short_runs(code: OpenClBuilder, dims: _Dims) -> Iterator[tuple[_Dims, Expr, Expr]]:
    """Yield (dimensions, offset in the row, terms before) inside loops over the short runs."""
    inside = [product(length for length, _ in dims[at + 1 :]) for at in range(len(dims))]
    cut = next(at for at, n in enumerate(inside) if isinstance(n, int) and n <= _MAX_HALF_TERMS)
    outer, (length, stride), inner = Access(tuple(dims[:cut])), dims[cut], dims[cut + 1 :]
    terms = fixed(inside[cut])
    with code.loop(outer.size) as turn:
        for start, count in code.pieces(length, _MAX_HALF_TERMS // terms):
            offset = code.let(offset_at(outer, turn) + start * stride)
            yield [(count, stride), *inner], offset, code.let((turn * length + start) * terms)
