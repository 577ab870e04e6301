"""Comparisons of sizes that also use what the graph's checks confirm, for shorter formulas."""

import functools

from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.sizes import OpenSize, Size, at_most, maximum, symbols_in

# Kernels hold sizes in 32 bits, so none is this large. Exporters write such numbers for "no limit".
_UNLIMITED = 2**31 - 1


def is_at_most(graph: GraphBuilder, small: Size, large: Size) -> bool:
    """Whether `small <= large` in every run that gets this far. False may mean "not known"."""
    gap = large - small
    if not isinstance(gap, OpenSize):
        return gap >= 0
    if isinstance(large, int) and large >= _UNLIMITED:
        return True
    if (isinstance(small, int) and small <= -_UNLIMITED) or at_most(0, gap):
        return True
    for left, relation, right in graph.checks:
        slack = _difference(right, left)
        if not isinstance(slack, OpenSize):
            continue
        # The multiple of the check that cancels its leading term in the gap.
        term, own = next(iter(slack.terms.items()))
        shared = gap.terms.get(term, 0)
        is_usable = shared * own > 0 or (shared and relation == "==")
        # A check on another symbol is dropped if that turns out to be unused.
        if not is_usable or not symbols_in(slack) <= symbols_in(gap):
            continue
        if at_most(slack * shared * own, gap * own * own):
            return True
    return False


def larger(graph: GraphBuilder, a: Size, b: Size) -> Size:
    if is_at_most(graph, b, a):
        return a
    return b if is_at_most(graph, a, b) else maximum(a, b)


def smaller(graph: GraphBuilder, a: Size, b: Size) -> Size:
    return a + b - larger(graph, a, b)


def is_less(graph: GraphBuilder, a: Size, b: Size) -> Size:
    """1 where `a < b`, and otherwise 0."""
    if is_at_most(graph, b, a):
        return 0
    if is_at_most(graph, a + 1, b) or is_at_most(graph, a, b - 1):
        return 1
    return larger(graph, b - a, 0) - larger(graph, b - a - 1, 0)


@functools.lru_cache(maxsize=1 << 12)
def _difference(a: Size, b: Size) -> Size:
    return a - b
