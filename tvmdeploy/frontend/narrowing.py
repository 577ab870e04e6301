"""Learns from a graph's checks which sizes its inputs can really have."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from tvmdeploy.frontend.dimension_roles import Role
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import (
    Check,
    Size,
    Symbol,
    evaluate,
    exact_quotient,
    lower,
    substitute,
    symbols_in,
    typical,
)

# A higher limit says nothing about the model, and would only make its package reserve memory.
_HIGHEST_LIMIT = 2**18
_MOST_TRIED_SIZES = 1024
# A length that the model divides by so much is of raw samples, which come in larger numbers.
_SAMPLE_STRIDES = range(16, 513)


def merged_symbols(symbols: Sequence[Symbol], checks: Iterable[Check]) -> dict[str, Size]:
    """One symbol for each set that the checks equate. It has the name of the earliest."""
    groups = {symbol: [symbol] for symbol in symbols}
    for check in map(_without_factors, checks):
        pair = symbols_in(check)
        if check.relation == "==" and len(pair) == 2 and pair <= groups.keys():
            a, b = pair
            if isinstance(exact_quotient(check.left, a.size - b.size), int):
                group = [each for each in symbols if each in groups[a] + groups[b]]
                groups.update(dict.fromkeys(group, group))
    merged = {}
    for symbol, (first, *others) in groups.items():
        low, high = max(s.low for s in groups[symbol]), min(s.high for s in groups[symbol])
        if others and low <= high:
            merged[symbol.name] = _size(first.name, int(low), high, first.typical)
    return merged


def narrowed_symbols(
    symbols: Collection[Symbol],
    checks: Iterable[Check],
    lengths: Mapping[str, Collection[Size]],
) -> dict[str, Size]:
    """Each symbol without the sizes at either end that fail, and with a typical one that passes.

    `lengths` has the graph's dimensions for each symbol that is a length.
    """
    own: dict[Symbol, set[Check]] = defaultdict(set)
    for check in (checks := list(checks)):
        if len(found := symbols_in(plain := _without_factors(check))) == 1:
            own[next(iter(found))].add(plain)
    sizes = {}
    for symbol in symbols:
        low, high = _range(symbol, own[symbol])
        usual = symbol.typical
        if symbol.name in lengths:
            usual = max(usual, 4 * low, _usual_length(symbol, lengths[symbol.name]))
        usual = _nearest_valid(symbol, own[symbol], int(min(max(usual, low), high)), low, high)
        sizes[symbol.name] = _size(symbol.name, low, high, usual)
    for check in substitute([each for each in checks if each.relation == "=="], sizes):
        if all(symbol.name in sizes for symbol in symbols_in(check)):
            sizes |= _typical_total(check)
    return sizes


def _typical_total(check: Check) -> dict[str, Size]:
    """A mask is as long as the cache and the new tokens together, also at the typical sizes."""
    excess = _without_factors(check).left
    for total in sorted(symbols_in(excess), key=str):
        # It would broadcast if it were 1.
        equated = exact_quotient(excess, total.size - 1) or excess
        for parts in (total.size - equated, total.size + equated):
            if len(others := symbols_in(parts)) > 1 and total not in others and lower(parts) >= 0:
                return {total.name: _size(total.name, int(total.low), total.high, typical(parts))}
    return {}


def _size(name: str, low: int, high: float, usual: int) -> Size:
    limit = int(high) if high < MAX_ELEMENTS else None
    return low if low == high else Symbol(name, low, limit, usual).size


def _without_factors(check: Check) -> Check:
    """As a comparison with 0, divided by the symbols that are positive factors of both sides."""
    excess = check.left - check.right
    for symbol in symbols_in(excess):
        while symbol.low > 0 and (rest := exact_quotient(excess, symbol.size)):
            excess = rest
    return Check(excess, check.relation, 0, "")


def _range(symbol: Symbol, checks: Collection[Check]) -> tuple[int, float]:
    def always_fails(low: int, high: float) -> bool:
        part = {symbol.name: _size(symbol.name, low, high, low)}
        return any(substitute(check, part).outcome is False for check in checks)

    first = int(symbol.low)
    sizes = range(first, int(min(symbol.high, _HIGHEST_LIMIT)) + 1)
    if not checks or not sizes:
        return first, symbol.high
    # Bisection only ever passes a size on a proof, so it does no harm that proofs may have gaps.
    low = first + bisect.bisect(sizes, False, key=lambda n: not always_fails(first, n))
    high = symbol.high
    if always_fails(sizes[-1], symbol.high):
        high = first + bisect.bisect(sizes, False, key=lambda n: always_fails(n, symbol.high)) - 1
    if low > high:  # every run will say what is wrong
        return first, symbol.high
    return _nearest_valid(symbol, checks, low, low, high), high


def _nearest_valid(
    symbol: Symbol, checks: Iterable[Check], size: int, low: int, high: float
) -> int:
    order = list(checks)
    for n in (size + sign * far for far in range(_MOST_TRIED_SIZES) for sign in (1, -1)):
        if low <= n <= high:
            failed = next((c for c in order if not substitute(c, {symbol.name: n}).outcome), None)
            if failed is None:
                return n
            order.sort(key=lambda check: check is not failed)  # it is likely to fail again
    return size


def _usual_length(symbol: Symbol, dimensions: Iterable[Size]) -> int:
    large = 2**20
    gains = (
        evaluate(n, {symbol.name: 2 * large}) - evaluate(n, {symbol.name: large})
        for n in dimensions
    )
    strides = [round(large / gain) for gain in gains if gain > 0]
    return Role.LENGTH.value * max((n for n in strides if n in _SAMPLE_STRIDES), default=0)
