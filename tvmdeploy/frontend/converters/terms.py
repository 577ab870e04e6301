"""Python's operators on the graph's values, for converters with long formulas."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, Span, at_most, maximum


def _binary(function: str, *, swapped: bool = False) -> Any:
    def method(self: "Term", other: "Operand") -> "Term":
        return self._apply(function, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """Numbers, sizes and arrays take the type of the term that they meet."""

    graph: GraphBuilder
    value: Value

    __array_ufunc__ = None  # makes numpy leave `array + term` to this class

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("multiply")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __truediv__ = _binary("divide")
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __and__ = _binary("and")
    equals = _binary("equal")

    def _apply(self, function: str, *operands: "Operand") -> Self:
        values: Any = (each.value if isinstance(each, Term) else each for each in operands)
        return type(self)(self.graph, self.graph.apply(function, *values))

    def map(self, function: str, *others: "Operand") -> Self:
        return self._apply(function, self, *others)

    def where(self, condition: "Operand", otherwise: "Operand") -> Self:
        """This term where `condition` holds."""
        return self._apply("select", condition, self, otherwise)

    def unless(self, condition: "Operand", instead: "Operand") -> Self:
        return self._apply("select", condition, instead, self)

    def clamp(self, low: "Operand", high: "Operand") -> Self:
        return self.map("max", low).map("min", high)

    def cast(self, dtype: str) -> Self:
        return type(self)(self.graph, self.graph.cast(self.value, dtype))

    def reshape(self, *shape: Size) -> Self:
        return type(self)(self.graph, self.graph.reshape(self.value, shape))

    def transpose(self, *order: int) -> Self:
        return type(self)(self.graph, self.graph.transpose(self.value, order))

    def part(self, axis: int, start: Size, stop: Size | None = None) -> Self:
        """The elements from `start` to `stop` on one axis; without `stop`, only the first."""
        length = self.value.shape[axis]
        if stop is None:
            if at_most(length, start):
                raise IndexError(start)
            self.graph.require(start + 1, "<=", length, f"axis {axis} has no element {start}")
        picks = Span(start, 1 if stop is None else maximum(stop - start, 0))
        return type(self)(self.graph, self.graph.slice(self.value, axis, picks))


Operand = Term | Value | np.ndarray | float | Size
