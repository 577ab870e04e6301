"""Open sizes as facts: a name or a formula where the inputs decide, and else a bound."""

import math
from collections.abc import Iterable

from tvmdeploy.inspection.facts import Dimension, Tensor
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.dimensions import open_dimensions
from tvmdeploy.package.sizes import UNBOUNDED
from tvmdeploy.sizes import OpenSize, symbols_in

# The compiler numbers the symbols that steps set, and such a name tells a user nothing.
_COMPUTED = "#"
_LONGEST_FORMULA = 80


def tensor_of(spec: TensorSpec) -> Tensor:
    shape: list[int | str] = []
    for axis, (size, bound) in enumerate(zip(spec.sizes, spec.shape, strict=True)):
        if not spec.is_bounded(axis):
            shape.append(bound)
        elif isinstance(size, OpenSize) and _is_readable(size):
            shape.append(str(size))
        else:
            shape.append("?" if bound == UNBOUNDED else f"<={bound}")
    return Tensor(spec.name, spec.dtype, shape)


def dimensions_of(inputs: Iterable[TensorSpec]) -> list[Dimension]:
    return [
        Dimension(
            name, int(each.low), None if math.isinf(each.high) else int(each.high), each.typical
        )
        for name, each in open_dimensions(inputs).items()
    ]


def _is_readable(size: OpenSize) -> bool:
    is_from_inputs = not any(symbol.name.startswith(_COMPUTED) for symbol in symbols_in(size))
    return is_from_inputs and (size.symbol is not None or len(str(size)) <= _LONGEST_FORMULA)
