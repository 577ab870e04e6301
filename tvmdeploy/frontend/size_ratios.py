"""Exporters compute some sizes in floats. Where no rounding can matter, a formula does as well."""

import math
from dataclasses import dataclass, replace

from tvmdeploy.frontend.size_facts import larger
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.sizes import OpenSize, Size, Symbol, exact_quotient, substitute, symbols_in, upper

_EXACT_UP_TO = 2**24
# A formula is used if float32 is exact for all sizes up to this one. A check covers larger ones.
_LARGE_SIZE = 2**20


@dataclass(frozen=True)
class Ratio:
    """A float32 that equals this fraction, or is so near that it rounds up and down alike."""

    numerator: Size
    denominator: int = 1
    roundings: int = 0
    # This holds as long as float32 has enough digits for each of these whole numbers.
    provided: tuple[Size, ...] = ()

    @staticmethod
    def of(number: float) -> "Ratio | None":
        return Ratio(*number.as_integer_ratio()) if math.isfinite(number) else None

    def __neg__(self) -> "Ratio":
        return replace(self, numerator=-self.numerator)


def ratio(numerator: Size, denominator: int, roundings: int, *operands: Ratio) -> Ratio | None:
    """The result of an operation, unless it has too many digits."""
    common = math.gcd(denominator, _content(numerator))
    numerator, denominator = numerator // common, denominator // common
    digits = numerator * 2**roundings
    if denominator.bit_count() > 1 and not roundings:
        roundings, digits = 1, numerator
    elif not roundings and digits:  # factors of two cost no digits
        digits = digits // (_content(digits) & -_content(digits))
    large = {
        s.name: Symbol(s.name, int(s.low), max(int(s.low), _LARGE_SIZE)).size
        for s in symbols_in(digits)
        if s.high > _LARGE_SIZE
    }
    if max(upper(each) for each in substitute((digits, -digits), large)) > _EXACT_UP_TO:
        return None
    provided = dict.fromkeys([*(n for each in operands for n in each.provided), digits])
    return Ratio(numerator, denominator, roundings, tuple(provided))


def add(a: Ratio, b: Ratio) -> Ratio | None:
    roundings = a.roundings + b.roundings
    if roundings and min(a.denominator, b.denominator) > 1:
        return None
    total = a.numerator * b.denominator + b.numerator * a.denominator
    return ratio(total, a.denominator * b.denominator, roundings and roundings + 1, a, b)


def multiply(a: Ratio, b: Ratio) -> Ratio | None:
    if a.roundings or b.roundings:
        return None
    return ratio(a.numerator * b.numerator, a.denominator * b.denominator, 0, a, b)


def divide(a: Ratio, b: Ratio) -> Ratio | None:
    if a.roundings or b.roundings or not isinstance(b.numerator, int) or not b.numerator:
        return None
    sign = -1 if b.numerator < 0 else 1
    return ratio(a.numerator * b.denominator * sign, a.denominator * abs(b.numerator), 0, a, b)


def floor(a: Ratio) -> Ratio:
    return Ratio(a.numerator // a.denominator, provided=a.provided)


def rely_on(graph: GraphBuilder, *ratios: Ratio) -> None:
    message = f"it computes a size in float32, which is not exact beyond {_EXACT_UP_TO:,}"
    for digits in (n for each in ratios for n in each.provided):
        graph.require(digits, "<=", _EXACT_UP_TO, message)
        graph.require(-digits, "<=", _EXACT_UP_TO, message)


def truncated(graph: GraphBuilder, a: Ratio) -> Size:
    rely_on(graph, a)
    return truncated_quotient(graph, a.numerator, a.denominator)


def truncated_quotient(graph: GraphBuilder, dividend: Size, divisor: Size) -> Size:
    """Rounded towards zero. The divisor is not negative."""
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    above = larger(graph, dividend, 0)
    return above // divisor - (above - dividend) // divisor


def _content(size: Size) -> int:
    return math.gcd(*size.terms.values()) if isinstance(size, OpenSize) else abs(size)
