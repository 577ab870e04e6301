"""Element types, and the table through which mod.json spells open sizes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from tvmdeploy.sizes import Atom, OpenSize, Positive, Quotient, Size, Symbol, maximum, upper

# The bytes of one element, for each dtype that a package may use.
DTYPES = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8} | {
    f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
UNBOUNDED = -1  # in place of an axis's upper bound
INT64 = range(-(1 << 63), 1 << 63)

_OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "max": maximum,
}
_Spelling = int | str | tuple[int]


class SizeWriter:
    """Collects the formulas of one method, each once."""

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self._names = {symbol.name for symbol in symbols}
        self._formulas: dict[tuple[str, _Spelling, _Spelling], int] = {}
        self._known: dict[Atom | OpenSize, _Spelling] = {}

    @property
    def formulas(self) -> list[Any]:
        return [self.spell(list(formula)) for formula in self._formulas]

    def spell(self, value: Any) -> Any:
        """The JSON value with every open size in it spelled out."""
        if isinstance(value, dict):
            return {key: self.spell(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.spell(item) for item in value]
        return self.spell(self._size(value)) if isinstance(value, OpenSize) else value

    def _size(self, size: Size) -> _Spelling:
        if not isinstance(size, OpenSize):
            return size
        if size not in self._known:
            terms = [
                self._fold("*", [*map(self._atom, atoms), *[factor] * (factor != 1 or not atoms)])
                for atoms, factor in size.terms.items()
            ]
            self._known[size] = self._fold("+", terms)
        return self._known[size]

    def _atom(self, atom: Atom) -> _Spelling:
        if isinstance(atom, Quotient):
            return self._fold("//", [self._size(atom.dividend), self._size(atom.divisor)])
        if isinstance(atom, Positive):
            return self._fold("max", [self._size(atom.value), 0])
        if str(atom) not in self._names:
            raise ValueError(f"the symbol {str(atom)!r} is not declared")
        return str(atom)

    def _fold(self, name: str, operands: Sequence[_Spelling]) -> _Spelling:
        def formula(left: _Spelling, right: _Spelling) -> _Spelling:
            return (self._formulas.setdefault((name, left, right), len(self._formulas)),)

        return reduce(formula, operands)


class SizeReader:
    """Works out only the formulas that are asked for. Raises ValueError at a malformed one."""

    def __init__(self, symbols: Iterable[Symbol] = (), formulas: Sequence[Any] = ()) -> None:
        self._symbols = {symbol.name: symbol.size for symbol in symbols}
        self._formulas = formulas
        self._known: dict[int, Size] = {}

    def read(self, spelling: Any) -> Size:
        if type(spelling) is int and spelling in INT64:
            return spelling
        if isinstance(spelling, str):
            if spelling not in self._symbols:
                raise ValueError(f"the symbol {spelling!r} is not declared")
            return self._symbols[spelling]
        pending = [wanted := _position(spelling, len(self._formulas))]
        while pending:
            at = pending.pop()
            if at in self._known:
                continue
            match self._formulas[at]:
                case [str(name), left, right] if name in _OPERATORS:
                    used = {_position(x, at) for x in (left, right) if isinstance(x, list)}
                    if missing := used - self._known.keys():
                        pending += [at, *missing]
                    else:
                        self._known[at] = _in_range(
                            _OPERATORS[name](*map(self.read, (left, right)))
                        )
                case _:
                    raise ValueError(f"formula {at} is malformed")
        return self._known[wanted]


def encode_symbol(symbol: Symbol) -> dict[str, Any]:
    limit = {"max": int(symbol.high)} if symbol.high < INT64.stop else {}
    return {"name": symbol.name, "min": int(symbol.low), **limit, "typical": symbol.typical}


def bounds(shape: Iterable[Size]) -> tuple[int, ...]:
    """The upper bound of each axis, or UNBOUNDED."""
    return tuple(max(int(n), 0) if (n := upper(size)) < INT64.stop else UNBOUNDED for size in shape)


def _position(spelling: Any, count: int) -> int:
    match spelling:
        case [int(at)] if type(at) is int and 0 <= at < count:
            return at
    raise ValueError("a size is no number, symbol or earlier formula")


def _in_range(size: Size) -> Size:
    numbers = size.terms.values() if isinstance(size, OpenSize) else [size]
    if any(number not in INT64 for number in numbers):
        raise ValueError("a size is out of range")
    return size
