"""What an input's name and shape suggest of the values that it takes."""

import math
import re
from collections.abc import Sequence

from tvmdeploy.package.manifest import TensorSpec
from tvmdeploy.sizes import OpenSize, typical

# For a speed or a scale. Near 0 it could ask for an output that no memory holds.
FACTORS = (0.9, 1.0)

_LENGTHS_NAME = re.compile(r"length|(^|[_.]|seq)lens?($|[_.])", re.IGNORECASE)
_MOST_FACTORS = 8


def is_named_lengths(spec: TensorSpec) -> bool:
    return bool(_LENGTHS_NAME.search(spec.name))


def is_few_floats(spec: TensorSpec) -> bool:
    return "float" in spec.dtype and math.prod(map(typical, spec.sizes)) <= _MOST_FACTORS


def counted_axis(lengths: TensorSpec, inputs: Sequence[TensorSpec]) -> OpenSize | None:
    """The open axis of another input that these would be the lengths on. `x_lens` goes with `x`."""
    if "int" not in lengths.dtype or any(size != 1 for size in lengths.sizes[1:]):
        return None
    axes = {
        spec.name: size
        for spec in inputs
        for size in spec.sizes
        if isinstance(size, OpenSize) and size not in lengths.sizes and typical(size) > 1
    }
    partner = max(axes, key=lambda name: _common_start(name, lengths.name), default=None)
    return None if partner is None else axes[partner]


def _common_start(first: str, second: str) -> int:
    return max(count for count in range(len(first) + 1) if second.startswith(first[:count]))
