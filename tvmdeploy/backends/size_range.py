"""Chooses one configuration for all the sizes that an open workload may meet."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.template import Template
from tvmdeploy.sizes import Symbol, substitute, symbols_in

_T = TypeVar("_T")

# A size that is typically smaller, such as a batch, has to be fast at this one too. It is a prime,
# so that no tile is favoured for dividing it.
_AMPLE = 61


def at_typical_sizes(thing: _T) -> _T:
    """The same, with fixed sizes."""
    return substitute(thing, {each.name: max(each.typical, 1) for each in symbols_in(thing)})


def at_ample_sizes(thing: _T) -> _T:
    """The same, with symbols that are typically large."""
    ample = {
        each.name: Symbol(each.name, int(each.low), each.limit, _AMPLE).size
        for each in symbols_in(thing)
        if each.typical < min(_AMPLE, each.high)
    }
    return substitute(thing, ample) if ample else thing


def fastest_over_range(
    template: Template[Any, Any], processor: Processor, configs: Sequence[Any] = ()
) -> Any:
    """The configuration with the least geometric mean of its typical and its ample estimate."""
    ample = at_ample_sizes(template)
    cases = [template] if ample is template else [template, ample]
    return min(
        configs or template.estimated_configs(processor),
        key=lambda config: math.prod(case.estimate(config, processor) for case in cases),
    )
