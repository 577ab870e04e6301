"""Tables of positions and weights: constants where sizes are fixed, and computed where not."""

from typing import Any, Self

import numpy as np

from tvmdeploy.frontend.converters.terms import Operand, Term
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_size
from tvmdeploy.sizes import OpenSize, Size


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


_NUMPY: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "fmod", "abs")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "equal", "less", "less_equal")},
    "divide": _divide,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "select": np.where,
}


class Table(Term):
    """A term that is worked out while compiling, for as long as its operands are constants."""

    @classmethod
    def of(cls, graph: GraphBuilder, number: Size | float, dtype: str) -> Self:
        value = graph.sizes(number) if isinstance(number, OpenSize) else Value.constant(number)
        return cls(graph, graph.cast(value, dtype))

    @classmethod
    def positions(cls, graph: GraphBuilder, count: Size, dtype: str) -> Self:
        return cls(graph, graph.positions(count, dtype))

    def along(self, axis: int, rank: int) -> Self:
        """All the elements on one axis, ready to broadcast."""
        return self.reshape(*(self.value.size if a == axis else 1 for a in range(rank)))

    def total(self, axis: int) -> Self:
        """The sums along an axis, which stays."""
        if self.value.data is None:
            return type(self)(self.graph, self.graph.reduce(self.value, [axis], "sum"))
        return type(self)(self.graph, Value.constant(self.value.data.sum(axis, keepdims=True)))

    def index(self, length: Size) -> Value:
        """The nearest positions inside an axis that is not empty, for look-ups with no check."""
        whole = self
        if self.value.dtype.startswith("float"):  # converting NaN or a huge number is undefined
            whole = self.where(self >= 0, 0).map("min", 2**31 - 2**24).cast("int32")
        dtype = "int64" if whole.value.data is not None and isinstance(length, int) else "uint32"
        return whole.clamp(0, length - 1).cast(dtype).value

    def _apply(self, function: str, *operands: Operand) -> Self:
        values: Any = [each.value if isinstance(each, Term) else each for each in operands]
        arrays = [each.data if isinstance(each, Value) else each for each in values]
        if any(each is None or isinstance(each, OpenSize) for each in arrays):
            return super()._apply(function, *operands)
        dtype = self.value.dtype
        typed: list[Any] = [
            own if isinstance(value, Value) else np.asarray(own, dtype)
            for own, value in zip(arrays, values, strict=True)
        ]
        check_size(np.broadcast_shapes(*map(np.shape, typed)))
        with np.errstate(all="ignore"):
            return type(self)(self.graph, Value.constant(_NUMPY[function](*typed)))
