"""Chooses one configuration for all the sizes that an open workload may meet."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.template import Template
from tvmdeploy.sizes import Size, Symbol, is_open, substitute, symbols_in, typical

_T = TypeVar("_T")

# What is typically smaller, such as the rows of a batch of 1, has to be fast at this size too.
_AMPLE = 500


def at_typical_sizes(thing: _T) -> _T:
    """The same, with fixed sizes."""
    return substitute(thing, {each.name: max(each.typical, 1) for each in symbols_in(thing)})


def at_ample_sizes(thing: _T, sides: Sequence[Size] = ()) -> _T:
    """The same, with symbols whose typical values make each of `sides` large, if it can be.

    Without any, the sides are the symbols themselves.
    """
    larger: dict[str, Size] = {}
    for side in sides or [each.size for each in symbols_in(thing)]:
        for _ in range(_AMPLE.bit_length()):
            grown = substitute(side, larger)
            if not is_open(grown) or typical(grown) >= _AMPLE:
                break
            for each in symbols_in(grown):
                larger[each.name] = Symbol(
                    each.name, int(each.low), each.limit, 2 * each.typical + 1
                ).size
    return substitute(thing, larger) if larger else thing


def fastest_over_range(
    template: Template[Any, Any],
    processor: Processor,
    sides: Sequence[Size] = (),
    configs: Sequence[Any] = (),
) -> Any:
    """The configuration with the least geometric mean of its typical and its ample estimate."""
    ample = at_ample_sizes(template, sides)
    cases = [template] if ample is template else [template, ample]
    return min(
        configs or template.estimated_configs(processor),
        key=lambda config: math.prod(case.estimate(config, processor) for case in cases),
    )
