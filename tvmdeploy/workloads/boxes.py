"""Cuts a window's outputs into runs within which the same taps fall inside the input."""

from dataclasses import replace
from functools import lru_cache, reduce

from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Size, at_most, ceil_div, is_open, maximum, minimum, typical
from tvmdeploy.workloads.windows import Span, spans


def typical_spans(axis: WindowAxis) -> list[Span]:
    return spans(replace(axis, inputs=typical(axis.inputs), outputs=typical(axis.outputs)))


def run_count(axis: WindowAxis) -> int:
    return 1 + sum(map(len, _edges(axis))) if is_open(axis) else len(spans(axis))


@lru_cache(maxsize=256)
def cuts(axis: WindowAxis) -> tuple[Size, ...]:
    """Where each run starts, and where the last ends. Those of an open axis may be empty."""
    if not is_open(axis):
        return (*(outputs.start for outputs, _ in spans(axis)), axis.outputs)
    entries, exits = ([0, *edges] for edges in _edges(axis))

    def nth(n: int) -> Size:
        """Of both lists together, whose order depends on the length of the input."""
        pairs = ((a, b) for i, a in enumerate(entries) for j, b in enumerate(exits) if i + j == n)
        return minimum(reduce(minimum, (maximum(a, b) for a, b in pairs)), axis.outputs)

    return (0, *map(nth, range(1, run_count(axis))), axis.outputs)


def _edges(axis: WindowAxis) -> tuple[list[Size], list[Size]]:
    """The outputs at which a tap enters the input, and those at which one leaves it, in order."""

    def crossing(edge: Size) -> list[Size]:
        taps = reversed(range(axis.taps))
        outputs = dict.fromkeys(ceil_div(edge - axis.position(0, t), axis.stride) for t in taps)
        return [n for n in outputs if not (at_most(n, 0) or at_most(axis.outputs, n))]

    return crossing(0), crossing(axis.inputs)
