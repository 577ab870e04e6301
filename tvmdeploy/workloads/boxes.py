"""Cuts a window's outputs into runs within which the same taps fall inside the input."""

import math
from dataclasses import replace
from functools import lru_cache

from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Size, at_most, ceil_div, is_open, maximum, minimum, typical
from tvmdeploy.workloads.windows import Span, spans

_MAX_OPEN_EDGES = 2


def typical_spans(axis: WindowAxis) -> list[Span]:
    return spans(replace(axis, inputs=typical(axis.inputs), outputs=typical(axis.outputs)))


def run_count(axis: WindowAxis) -> float:
    """Infinite for an open axis whose runs may come in too many orders."""
    if not is_open(axis):
        return len(spans(axis))
    count = len(_edges(axis))
    return count + 1 if count <= _MAX_OPEN_EDGES else math.inf


@lru_cache(maxsize=256)
def cuts(axis: WindowAxis) -> tuple[Size, ...]:
    """Where each run starts, and where the last ends. Those of an open axis may be empty."""
    if not is_open(axis):
        return (*(outputs.start for outputs, _ in spans(axis)), axis.outputs)
    edges = _edges(axis)
    if len(edges) == _MAX_OPEN_EDGES:
        edges = [minimum(*edges), maximum(*edges)]
    return (0, *(minimum(maximum(edge, 0), axis.outputs) for edge in edges), axis.outputs)


def _edges(axis: WindowAxis) -> list[Size]:
    """The outputs at which a tap enters or leaves the input."""
    outputs = dict.fromkeys(
        ceil_div(end - axis.position(0, tap), axis.stride)
        for end in (0, axis.inputs)
        for tap in range(axis.taps)
    )
    return [n for n in outputs if not (at_most(n, 0) or at_most(axis.outputs, n))]
