"""A binary heap of positions, in a thread's workspace."""

from collections.abc import Callable

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.expressions import Expr, as_index, bit_length
from tvmdeploy.sizes import Size


def outranks(first: Expr, a: Expr, second: Expr, b: Expr) -> Expr:
    """Whether `a` is the larger. NaN is above every number, and ties go to the lower position."""
    above, below = (
        tirx.any(x > y, tirx.all(tirx.Not(tirx.EQ(x, x)), tirx.EQ(y, y)))
        for x, y in ((a, b), (b, a))
    )
    return tirx.any(above, tirx.all(tirx.Not(below), as_index(first) < second))


class Heap:
    """`sinks_below(a, b)` says whether position `a` belongs further from the top than `b`."""

    def __init__(
        self, code: CpuBuilder, capacity: Size, sinks_below: Callable[[Expr, Expr], Expr]
    ) -> None:
        self._code = code
        self._capacity = capacity
        self._slots = code.workspace("int32", capacity)
        self._sinks_below = sinks_below

    def __getitem__(self, slot: Expr) -> Expr:
        return self._code.let(self._code.load(self._slots, slot))

    def __setitem__(self, slot: Expr, position: Expr) -> None:
        self._code.store(self._slots, slot, as_index(position))

    def _levels(self, size: Expr) -> Expr:
        if isinstance(self._capacity, int):
            return self._capacity.bit_length()
        return self._code.let(bit_length(as_index(size)))

    def sink(self, position: Expr, top: Expr, size: Expr) -> None:
        """Put `position` into the heap below `top`, whose own entry it replaces."""
        code = self._code
        slot = code.variable(as_index(top))
        with code.loop(self._levels(size) - 1):
            left = code.let(slot.get() * 2 + 1)
            with code.when(left < size):
                right = code.let(tirx.min(left + 1, as_index(size - 1)))
                upper = code.let(
                    tirx.Select(self._sinks_below(self[left], self[right]), right, left)
                )
                with code.when(self._sinks_below(position, self[upper])):
                    self[slot.get()] = self[upper]
                    slot.set(upper)
        self[slot.get()] = position
