"""Long sums of float16 products, in parts whose error does not grow with the length.

No term is rounded to float16 more than `MAX_HALF_TERMS` times. A part's terms are added up in a
register. Some parts are then added up in float16 too, since widening one takes as long as a dozen
terms. Only those totals are collected in float32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvmdeploy.backends.tir.builder import KernelBuilder, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    lanes_of,
    piece_size,
    quotient,
)
from tvmdeploy.backends.tir.halves import MAX_HALF_TERMS
from tvmdeploy.sizes import OpenSize, Size, at_most, ceil_div, product, round_up

Dims = Sequence[tuple[Expr, Size]]  # (length, stride)
# Adds the terms of some axes, from an offset in the rows and a step of the depth.
Walk = Callable[[Dims, Expr, Expr], None]

# The innermost axis is cut at whole registers of factors.
_LANES = 8
# The terms of a part. Shorter parts cost more, but may spare a sum from being widened.
_PART_TERMS = (56, 48)


def steps_of(dims: Dims) -> Expr:
    return product(length for length, _ in dims)


def sums_dtype(dtype: str, dims: Dims) -> str:
    """The type of the products that `multiply_tile` gives."""
    return "float32" if dtype == "float16" and HalfSums.of(dims).is_widened else dtype


@dataclass(frozen=True)
class HalfSums:
    dims: Dims
    axis: int  # the one that is cut
    piece: int  # of that axis, in each part

    @staticmethod
    def of(dims: Dims) -> "HalfSums":
        plans = [HalfSums._cut(dims, terms) for terms in _PART_TERMS]
        return next((plan for plan in plans if not plan.is_widened), plans[0])

    @staticmethod
    def _cut(dims: Dims, terms: int) -> "HalfSums":
        inside = [steps_of(dims[axis + 1 :]) for axis in range(len(dims))]
        axis = next(at for at, size in enumerate(inside) if isinstance(size, int) and size <= terms)
        length, piece = dims[axis][0], terms // inside[axis]
        if isinstance(length, int):
            even = ceil_div(length, ceil_div(length, piece))
            piece = round_up(even, _LANES) if axis == len(dims) - 1 else even
        return HalfSums(dims, axis, piece)

    @property
    def is_short(self) -> bool:
        steps = steps_of(self.dims)
        return isinstance(steps, int | OpenSize) and at_most(steps, MAX_HALF_TERMS)

    @property
    def _parts_per_total(self) -> int:
        return MAX_HALF_TERMS - self.piece * int(steps_of(self.dims[self.axis + 1 :]))

    @property
    def is_widened(self) -> bool:
        *outer, length = lengths = [length for length, _ in self.dims[: self.axis + 1]]
        if self.is_short or not all(isinstance(each, int) for each in lengths):
            return not self.is_short
        return math.prod(outer) * ceil_div(length, self.piece) > self._parts_per_total

    def emit(self, code: KernelBuilder, sums: Sequence[Variable], walk: Walk) -> list[Expr]:
        """The totals of `sums`, to which `walk` adds."""
        lanes = lanes_of(sums[0].get())
        # Each finished part has a place of its own in memory. LLVM would keep running totals in
        # registers, which the parts need, and spill inside their loop.
        parts = code.stack_array("float16", self._parts_per_total * len(sums), lanes)
        wide = code.stack_array("float32", len(sums), lanes)
        count = code.variable(as_index(-1))  # of the parts in memory

        def hold() -> None:
            for at, each in enumerate(sums):
                code.store(parts, count.get() * len(sums) + at, each.get())

        def add_up() -> None:
            with code.loop(code.let(count.get())) as part:
                for at, each in enumerate(sums):
                    each.set(each.get() + code.load(parts, part * len(sums) + at))

        if self.is_widened:
            with code.loop(len(sums)) as at:
                code.store(wide, at, constant(0, "float32", lanes))
        for part in self._parts(code, self.dims[: self.axis + 1], 0, 0):
            if self.is_widened:
                with code.when(count.get() == self._parts_per_total - 1):
                    add_up()
                    count.set(as_index(0))
                    hold()
                    with code.loop(len(sums)) as at:
                        more = cast(code.load(parts, at), "float32")
                        code.store(wide, at, code.load(wide, at) + more)
                    count.set(as_index(-1))
            with code.when(count.get() >= 0):
                hold()
            count.set(count.get() + 1)
            for each in sums:
                each.set(constant(0, "float16", lanes))
            self._add_part(code, walk, *part)
        add_up()
        totals = [each.get() for each in sums]
        if not self.is_widened:
            return totals
        return [code.load(wide, at) + cast(each, "float32") for at, each in enumerate(totals)]

    def _parts(
        self, code: KernelBuilder, dims: Dims, offset: Expr, done: Expr
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the parts: the number of each on its axis, and that axis's offset and step."""
        (length, stride), *inner = dims
        if not inner:
            with code.loop(quotient(length + (self.piece - 1), self.piece)) as part:
                yield part, offset, done
            return
        size = steps_of([*inner, *self.dims[self.axis + 1 :]])
        with code.loop(length) as at:
            yield from self._parts(code, inner, offset + at * stride, done + at * size)

    def _add_part(
        self, code: KernelBuilder, walk: Walk, part: Expr, offset: Expr, done: Expr
    ) -> None:
        (length, stride), *inner = self.dims[self.axis :]

        def add(dims: Dims, start: Expr) -> None:
            walk(dims, offset + start * stride, done + start * steps_of(inner))

        start = code.let(part * self.piece)
        if isinstance(length, int) and length % self.piece == 0:
            add([(self.piece, stride), *inner], start)
        elif inner or not isinstance(length, int):
            add([(code.let(piece_size(part, length, self.piece)), stride), *inner], start)
        else:  # the shorter last part shares the others' code
            whole, rest = divmod(length, _LANES)
            count = code.let(piece_size(part, whole, self.piece // _LANES))
            add([(count, _LANES * stride), (_LANES, stride)], start)
            if rest:
                with code.when(as_index(start + self.piece) >= length):
                    add([(rest, stride)], length - rest)
