"""Records that hold sizes, and finding or replacing the symbols in any such record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from tvmdeploy.sizes.algebra import (
    Atom,
    OpenSize,
    Positive,
    Quotient,
    Size,
    Symbol,
    fixed,
    lower,
    maximum,
    product,
    upper,
)

_T = TypeVar("_T")


class Span(NamedTuple):
    """Like a `range`, but it may start at an open position and have an open length."""

    start: Size
    length: Size
    step: int = 1

    @staticmethod
    def of(picks: range | Span) -> Span:
        if isinstance(picks, Span):
            return picks if picks.length != 1 else Span(picks.start, 1)
        return Span(picks.start, len(picks), picks.step if len(picks) > 1 else 1)

    @property
    def last(self) -> Size:
        return self.start + (self.length - 1) * self.step

    def as_range(self) -> range | None:
        """None if it is open."""
        start, length, step = self
        if isinstance(start, int) and isinstance(length, int):
            return range(start, start + length * step, step)
        return None


@dataclass(frozen=True)
class Check:
    """What a run has to confirm before any step relies on it."""

    left: Size
    relation: str  # "==" or "<="
    right: Size
    message: str
    sources: tuple[str, ...] = ()

    @property
    def outcome(self) -> bool | None:
        """None if it depends on the sizes."""
        excess = self.left - self.right
        low, high = lower(excess), upper(excess)
        if low > 0 or (self.relation == "==" and high < 0):
            return False
        return True if high <= 0 and (self.relation == "<=" or low == 0) else None


def is_open(thing: object) -> bool:
    """Whether a size, or anything that `symbols_in` looks into, is open."""
    return bool(symbols_in(thing))


def symbols_in(thing: object) -> frozenset[Symbol]:
    """The symbols of a size, or of all the sizes in tuples, lists and frozen dataclasses."""
    parts: Iterable[object] = ()
    if isinstance(thing, OpenSize):
        return frozenset().union(*(atom.symbols for atom in thing.atoms))
    if isinstance(thing, tuple | list):
        parts = (part for part in thing if type(part) is not int)
    elif _is_record(thing):
        parts = (getattr(thing, each.name) for each in fields(thing))  # type: ignore[arg-type]
    return frozenset().union(*map(symbols_in, parts))


def substitute(thing: _T, values: Mapping[Any, Size]) -> _T:
    """The same with `values` in place of those atoms, or of the symbols of those names."""
    done = {atom: size for atom, size in values.items() if isinstance(atom, Atom)}

    def of_atom(atom: Atom) -> Size:
        if atom in done:
            return done[atom]
        if isinstance(atom, Quotient):
            done[atom] = visit(atom.dividend) // divisor if (divisor := visit(atom.divisor)) else 0
        elif isinstance(atom, Positive):
            done[atom] = maximum(visit(atom.value), 0)
        else:
            done[atom] = values.get(str(atom), atom.size)
        return done[atom]

    def visit(each: Any) -> Any:
        if isinstance(each, OpenSize):
            return sum(factor * product(map(of_atom, p)) for p, factor in each.terms.items())
        if isinstance(each, tuple | list):
            return getattr(type(each), "_make", type(each))(map(visit, each))
        if _is_record(each):
            return type(each)(
                **{f.name: visit(getattr(each, f.name)) for f in fields(each) if f.init}
            )
        return each

    return visit(thing)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    return fixed(substitute(size, values))


def _is_record(thing: object) -> bool:
    return is_dataclass(thing) and thing.__dataclass_params__.frozen  # type: ignore[union-attr]
