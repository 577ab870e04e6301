"""Polynomials over symbols, quotients and positive parts: their arithmetic and their bounds."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, overload

_Terms: TypeAlias = "dict[tuple[Atom, ...], int]"

# Proving a bound takes time that can double with each level of nesting, and with each atom.
_MAX_PROOF_ATOMS = 6
_MAX_PROOF_DEPTH = 10
_MAX_TERMS = 512
_MAX_DEGREE = 32
_MAX_TEXT = 200

# While a kernel is written: gives the expression by which its code reads a size.
kernel_reader: ContextVar[Callable[[OpenSize], Any]] = ContextVar("kernel_reader")


class OpenSizeError(ValueError):
    """Something needs a number where `size` is open."""

    def __init__(self, what: str, size: OpenSize) -> None:
        super().__init__(f"{what} has to be fixed, and is {size}")
        self.size = size


class Atom:
    """A factor of a polynomial's term. Its `key` sorts it after everything that it is made of."""

    key: str
    low: float
    high: float
    typical: int
    symbols: frozenset[Symbol]

    def _identify(self, label: object, *parts: Size) -> None:
        inner = [atom for part in parts if isinstance(part, OpenSize) for atom in part.atoms]
        self.depth: int = 1 + max((atom.depth for atom in inner), default=0)
        content = repr([label, *(p.key if isinstance(p, OpenSize) else p for p in parts)])
        self.key = f"{self.depth:04}{hashlib.blake2s(content.encode()).hexdigest()[:20]}"
        self.symbols = frozenset().union(*(atom.symbols for atom in inner))

    @property
    def size(self) -> OpenSize:
        return OpenSize({(self,): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Symbol(Atom):
    """A number that an input's shape or a step sets. Both limits are inclusive."""

    def __init__(
        self, name: str, low: int = 0, limit: Size | None = None, typical: int = 1
    ) -> None:
        self.name, self.limit = name, limit
        self.low, self.high = low, math.inf if limit is None else upper(limit)
        if self.high < low:
            raise ValueError(f"the range of {name!r} is empty")
        self.typical = int(min(max(typical, low), self.high))
        self._identify((name, low, limit is None, self.typical), 0 if limit is None else limit)
        self.symbols = frozenset([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.low, self.limit, self.typical)

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    """Rounded down. It is 0 if the divisor is."""

    def __init__(self, dividend: Size, divisor: Size) -> None:
        self.dividend, self.divisor = dividend, divisor
        self._identify("//", dividend, divisor)
        self.typical = _typical(dividend) // (_typical(divisor) or 1)
        low, high = lower(dividend), upper(dividend)
        if isinstance(divisor, int):
            self.low, self.high = (n if math.isinf(n) else n // divisor for n in (low, high))
        else:
            self.high = max(high, -low)
            self.low = 0 if min(low, lower(divisor)) >= 0 else -self.high

    def __reduce__(self) -> tuple[Any, ...]:
        return Quotient, (self.dividend, self.divisor)

    @functools.cached_property
    def text(self) -> str:
        texts = (str(n) for n in (self.dividend, self.divisor))
        return "//".join(f"({text})" if set(text) & set(" */") else text for text in texts)

    def __repr__(self) -> str:
        return self.text


class Positive(Atom):
    """max(value, 0). Every minimum and maximum is made of these, so that equal ones look equal."""

    def __init__(self, value: OpenSize) -> None:
        self.value = value
        self._identify("max", value)
        self.low, self.high, self.typical = 0, upper(value), max(_typical(value), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Positive, (self.value,)

    @functools.cached_property
    def text(self) -> str:
        return f"max({self.value}, 0)"

    def __repr__(self) -> str:
        return self.text


class OpenSize:
    """A sum of products of atoms, with whole coefficients. The leading term comes first."""

    __slots__ = ("key", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        if len(terms) > _MAX_TERMS or len(next(iter(self.terms))) > _MAX_DEGREE:
            raise ValueError("the formula for a size is too long")
        self.key = " ".join(f"{n}:{'*'.join(a.key for a in m)}" for m, n in self.terms.items())

    @property
    def atoms(self) -> set[Atom]:
        return {atom for product in self.terms for atom in product}

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if that is all there is to this size."""
        (product, factor), *others = self.terms.items()
        is_plain = not others and factor == len(product) == 1
        return product[0] if is_plain and isinstance(product[0], Symbol) else None

    def __add__(self, other: Size) -> Size:
        if (added := _terms(other)) is None:
            return _in_kernel(operator.add, self, other)
        terms = dict(self.terms)
        for product, factor in added.items():
            terms[product] = terms.get(product, 0) + factor
        return _size(terms)

    def __mul__(self, other: Size) -> Size:
        if (factors := _terms(other)) is None:
            return _in_kernel(operator.mul, self, other)
        terms: _Terms = {}
        for first, a in self.terms.items():
            for second, b in factors.items():
                product = tuple(sorted(first + second, key=lambda atom: atom.key, reverse=True))
                terms[product] = terms.get(product, 0) + a * b
        return _size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> OpenSize:
        return OpenSize({product: -factor for product, factor in self.terms.items()})

    def __sub__(self, other: Size) -> Size:
        return _in_kernel(operator.sub, self, other) if _terms(other) is None else self + -other

    def __rsub__(self, other: Size) -> Size:
        return _in_kernel(operator.sub, other, self) if _terms(other) is None else -self + other

    def __floordiv__(self, other: Size) -> Size:
        return NotImplemented if (terms := _terms(other)) is None else _divide(self, _size(terms))

    def __rfloordiv__(self, other: Size) -> Size:
        return NotImplemented if (terms := _terms(other)) is None else _divide(_size(terms), self)

    def __mod__(self, other: Size) -> Size:
        return NotImplemented if _terms(other) is None else self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return NotImplemented if _terms(other) is None else other - other // self * self

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = []
        for product, factor in sorted(self.terms.items(), key=lambda t: (not t[0], t[1] < 0)):
            is_alone = len(product) == abs(factor) == 1
            names = [str(a) if is_alone or type(a) is not Quotient else f"({a})" for a in product]
            number = [str(abs(factor))] if abs(factor) != 1 or not product else []
            parts += ["-" if factor < 0 else "+", "*".join(number + sorted(names))]
        text = " ".join(parts).removeprefix("+ ")
        return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."

    def __tvm_ffi_value__(self) -> Any:
        """Lets a template mix sizes with TIR's expressions, as it does numbers."""
        return kernel_reader.get()(self)


Size = int | OpenSize
Shape = tuple[Size, ...]


def fixed(size: Size, what: str = "a size") -> int:
    if isinstance(size, OpenSize):
        raise OpenSizeError(what, size)
    return size


def fixed_shape(shape: Iterable[Size], what: str = "a dimension") -> tuple[int, ...]:
    return tuple(fixed(n, what) for n in shape)


def typical(size: Size) -> int:
    """The value at the sizes that kernels are chosen for. That of an open size is never 0."""
    return (_typical(size) or 1) if isinstance(size, OpenSize) else size


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` always holds. False may only mean that this is not known."""
    return lower(large - small) >= 0


def lower(size: Size) -> float:
    """A number that the size is never below; perhaps -inf."""
    return _lower(size) if isinstance(size, OpenSize) else size


def upper(size: Size) -> float:
    return -lower(-size)


@overload
def product(sizes: Iterable[int]) -> int: ...
@overload
def product(sizes: Iterable[Size]) -> Size: ...
def product(sizes: Iterable[Any]) -> Size:
    return math.prod(sizes)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Size, b: Size) -> Size: ...
def maximum(a: Size, b: Size) -> Size:
    excess = a - b
    if lower(excess) >= 0:
        return a
    if not isinstance(excess, OpenSize) or upper(excess) <= 0:
        return b
    unit = math.gcd(*excess.terms.values())
    if next(iter(excess.terms.values())) < 0:
        b, unit = a, -unit
    return b + abs(unit) * Positive(OpenSize({p: n // unit for p, n in excess.terms.items()})).size


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Size, b: Size) -> Size: ...
def minimum(a: Size, b: Size) -> Size:
    return a + b - maximum(a, b)


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Size, divisor: Size) -> Size: ...
def ceil_div(dividend: Size, divisor: Size) -> Size:
    return -(-dividend // divisor)


@overload
def round_up(value: int, multiple: int) -> int: ...
@overload
def round_up(value: Size, multiple: Size) -> Size: ...
def round_up(value: Size, multiple: Size) -> Size:
    return ceil_div(value, multiple) * multiple


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the divisor is a factor of the dividend, whatever the symbols are."""
    if not isinstance(divisor, OpenSize):
        terms = _terms(dividend) or {}
        if not divisor or any(factor % divisor for factor in terms.values()):
            return None
        return _size({p: factor // divisor for p, factor in terms.items()})
    result: Size = 0
    leading, unit = next(iter(divisor.terms.items()))
    while isinstance(dividend, OpenSize):
        top, factor = next(iter(dividend.terms.items()))
        rest = list(top)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % unit:
            return None
        term = _size({tuple(rest): factor // unit})
        result, dividend = result + term, dividend - term * divisor
    return None if dividend else result


def _in_kernel(function: Callable[[Any, Any], Any], *operands: Any) -> Size:
    """Arithmetic between a size and one of TIR's expressions, which have a type in `ty`."""
    if not any(hasattr(each, "ty") for each in operands):
        return NotImplemented
    read = kernel_reader.get()
    return function(*(read(x) if isinstance(x, OpenSize) else x for x in operands))


def _rank(atoms: tuple[Atom, ...]) -> tuple[int, list[str]]:
    return len(atoms), [atom.key for atom in atoms]


def _terms(size: Any) -> _Terms | None:
    if isinstance(size, OpenSize):
        return size.terms
    # numpy's integers count too. TIR's constants are left to their own operators.
    is_whole = isinstance(size, int) or (hasattr(size, "denominator") and size.denominator == 1)
    return {(): int(size)} if is_whole else None


def _size(terms: _Terms) -> Size:
    terms = {product: factor for product, factor in terms.items() if factor}
    return OpenSize(terms) if any(terms) else terms.get((), 0)


def _typical(size: Size) -> int:
    terms = _terms(size) or {}
    return sum(factor * math.prod(atom.typical for atom in p) for p, factor in terms.items())


@functools.lru_cache(maxsize=1 << 14)
def _divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, OpenSize):
        exact = exact_quotient(dividend, divisor)
        return Quotient(dividend, divisor).size if exact is None else exact
    if divisor <= 0:
        return _divide(-dividend, -divisor) if divisor else 0
    if not isinstance(dividend, OpenSize):
        return dividend // divisor
    whole = _size(
        {p: -(-n // divisor) if p and n < 0 else n // divisor for p, n in dividend.terms.items()}
    )
    rest = dividend - whole * divisor
    if not isinstance(rest, OpenSize):
        return whole
    if next(iter(rest.terms.values())) < 0:
        return whole - _divide(divisor - 1 - rest, divisor)
    if (unit := math.gcd(divisor, *(n for p, n in rest.terms.items() if p))) > 1:
        return whole + _divide(
            _size({p: n // unit for p, n in rest.terms.items()}), divisor // unit
        )
    for (inner, *others), factor in ((p, n) for p, n in rest.terms.items() if p):
        is_nested = isinstance(inner, Quotient) and factor == 1 and not others
        if is_nested and isinstance(inner, Quotient) and isinstance(inner.divisor, int):
            outside = (rest - inner.size) * inner.divisor
            return whole + _divide(inner.dividend + outside, inner.divisor * divisor)
    quotient = Quotient(rest, divisor)
    return whole + (int(quotient.low) if quotient.low == quotient.high else quotient.size)


@functools.lru_cache(maxsize=1 << 14)
def _lower(size: OpenSize) -> float:
    """Removes the outermost atom, by putting in what bounds it on the side that lowers the sum."""
    atom = max(size.atoms, key=lambda each: each.key)
    powers: list[_Terms] = [{} for _ in range(1 + max(p.count(atom) for p in size.terms))]
    for term, factor in size.terms.items():
        powers[term.count(atom)][tuple(each for each in term if each != atom)] = factor
    rest, *factors = map(_size, powers)
    if len(factors) == 1 and (lower(factors[0]) >= 0 or upper(factors[0]) <= 0):
        branching = sum(not isinstance(each, Symbol) for each in size.atoms)
        is_simple = atom.depth <= _MAX_PROOF_DEPTH and branching <= _MAX_PROOF_ATOMS
        return _lower_of_line(rest, factors[0], atom, looks_inside=is_simple)
    if math.isfinite(atom.low):
        # As a polynomial in `atom - low`, which is not negative.
        low, given = int(atom.low), list(enumerate([rest, *factors]))
        shifted = [
            sum(math.comb(n, k) * low ** (n - k) * factor for n, factor in given[k:])
            for k in range(len(given))
        ]
        if all(lower(factor) >= 0 for factor in shifted[1:]):
            return lower(shifted[0])
    return sum(_lowest_product(term, factor) for term, factor in size.terms.items())


def _lower_of_line(rest: Size, slope: Size, atom: Atom, *, looks_inside: bool) -> float:
    rises = lower(slope) >= 0
    edge = atom.low if rises else atom.high
    best = lower(rest + slope * int(edge)) if math.isfinite(edge) else -math.inf
    if not looks_inside:
        return best
    if isinstance(atom, Positive):
        inside = lower(rest + slope * atom.value)
        return max(best, inside if rises else min(lower(rest), inside))
    if isinstance(atom, Quotient) and isinstance(atom.divisor, int):
        unit = atom.divisor
        scaled = lower(unit * rest + slope * (atom.dividend - rises * (unit - 1)))
        return max(best, -(-scaled // unit)) if math.isfinite(scaled) else best
    if isinstance(atom, Symbol) and not rises and isinstance(atom.limit, OpenSize):
        return max(best, lower(rest + slope * atom.limit))
    return best


def _lowest_product(atoms: tuple[Atom, ...], factor: float) -> float:
    ends = [factor]
    for atom in atoms:
        corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
        ends = [min(corners), max(corners)]
    return ends[0]
