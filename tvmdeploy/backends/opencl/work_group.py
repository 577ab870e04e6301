"""Work-items that share one reduction, and combine their parts in local memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvmdeploy.backends.opencl.builder import OpenClBuilder
from tvmdeploy.backends.tir.expressions import Expr, as_index, quotient
from tvmdeploy.backends.tir.reductions import across_lanes, combine, identity
from tvmdeploy.sizes import OpenSize, Size, product
from tvmdeploy.workloads.reductions import GROUP_TERMS


@dataclass(frozen=True)
class WorkGroup:
    code: OpenClBuilder
    size: int  # a power of two
    member: Expr

    @staticmethod
    @contextmanager
    def for_each(
        code: OpenClBuilder, shape: Sequence[Size], size: int
    ) -> Iterator[tuple["WorkGroup", list[Expr]]]:
        """A work-group of `size` for each index of `shape`."""
        size = min(size, code.gpu.max_work_group)
        if size == 1:
            with code.items(shape, code.gpu.group_size) as index:
                yield WorkGroup(code, 1, 0), index
        else:
            with code.launch((size, product(shape)), (size, 1)) as (member, unit):
                yield WorkGroup(code, size, member), code.unravel(unit, shape)

    @contextmanager
    def leader(self) -> Iterator[None]:
        with self.code.when(self.size == 1 or self.member < 1):
            yield

    @contextmanager
    def _share(self, count: Size | Expr, start: Expr = 0) -> Iterator[Expr]:
        """Loop over this member's part of `count` positions."""
        is_even = self.size == 1 or (isinstance(count, int | OpenSize) and count % self.size == 0)
        with self.code.loop(quotient(count + (self.size - 1), self.size)) as turn:
            position = self.code.let(turn * self.size + self.member)
            with self.code.when(is_even or as_index(position) < count):
                yield start + position

    def vectors(self, count: Size) -> Iterator[tuple[Expr, int]]:
        """Yield (start, lanes) for this member's part of a run of `count` elements."""
        lanes = self.code.gpu.lanes("float32")
        whole, rest = divmod(count, lanes)
        if whole:
            with self._share(whole) as vector:
                yield vector * lanes, lanes
        if isinstance(rest, OpenSize):
            with self._share(rest, count - rest) as position:
                yield position, 1
        elif rest:
            with self.leader():
                yield count - rest, rest

    def reduce(self, function: str, empty: Expr, count: Size, term: Callable[[Expr], Expr]) -> Expr:
        """Combine `count` terms. Every member gets the result."""
        code = self.code
        total = code.variable(empty)
        for group, length in code.pieces(count, self.size * GROUP_TERMS):
            partial = code.variable(empty)
            with self._share(length, group) as position:
                partial.set(combine(code, function, partial.get(), code.let(term(position))))
            total.set(combine(code, function, total.get(), partial.get()))
        if self.size == 1:
            return code.let(total.get())
        parts = code.shared_array(str(empty.ty.dtype), self.size)
        code.store(parts, self.member, total.get())
        code.barrier()
        # Two short serial rounds need fewer barriers than a tree, and barriers are dear on Mali.
        width = 1 << (self.size.bit_length() - 1) // 2
        if width > 1:
            with code.when(self.member < width):
                with code.loop(self.size // width, 1) as turn:
                    other = code.load(parts, turn * width + self.member)
                    total.set(combine(code, function, total.get(), other))
                code.store(parts, self.member, total.get())
            code.barrier()
        total.set(empty)
        with code.loop(width if width > 1 else self.size) as turn:
            total.set(combine(code, function, total.get(), code.load(parts, turn)))
        return code.let(total.get())

    def reduce_run(
        self, function: str, dtype: str, count: Size, term: Callable[[Expr, int], Expr]
    ) -> Expr:
        """Reduce `count` elements to a scalar. `term(start, lanes)` yields a vector of them."""
        code, lanes = self.code, self.code.gpu.lanes(dtype)
        total = identity(function, dtype, 1)
        whole, rest = divmod(count, lanes)
        if whole:
            empty = identity(function, dtype, lanes)
            vector = self.reduce(function, empty, whole, lambda at: term(at * lanes, lanes))
            total = across_lanes(code, function, vector)
        if isinstance(rest, OpenSize):
            running = code.variable(total)
            with code.loop(rest) as at:
                value = code.let(term(count - rest + at, 1))
                running.set(combine(code, function, running.get(), value))
            return code.let(running.get())
        if rest:
            tail = across_lanes(code, function, term(count - rest, rest))
            total = combine(code, function, total, tail)
        return total
