"""Float values that are still a formula over integers."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.compiler.analysis.constants import MAX_PLAIN_SHIFT, largest
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


@dataclass(frozen=True, eq=False)
class Term:
    """(values - zero) * scale"""

    values: Value
    zero: np.ndarray
    scale: np.ndarray
    reach: tuple[np.ndarray, np.ndarray] | None = None  # of values - zero, if their type has more

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that values - zero can be."""
        limits = np.iinfo(self.values.dtype)
        return self.reach or (np.array(limits.min - self.zero), np.array(limits.max - self.zero))


@dataclass(frozen=True, eq=False)
class Affine:
    """The sum of the terms and the shift, clamped. `sources` names the nodes that it replaces."""

    terms: tuple[Term, ...]
    sources: tuple[str, ...]
    shift: np.ndarray = field(default_factory=lambda: np.zeros(()))
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def may_round(self) -> bool:
        """Whether the shift is so much larger than the terms that float32 drops their digits."""
        reach = sum(
            largest(term.scale) * (2**7 if term.values.dtype in ("int8", "uint8") else 2**15)
            for term in self.terms
        )
        return largest(self.shift) > MAX_PLAIN_SHIFT * reach

    @property
    def narrow_term(self) -> Term | None:
        """The only term, if the formula is just an 8- or 16-bit tensor with one scale and zero."""
        (term, *others) = self.terms
        is_plain = not (others or self.is_clamped or self.shift.any())
        is_narrow = term.values.dtype != "int32" and term.zero.size == term.scale.size == 1
        return term if is_plain and is_narrow else None

    @property
    def byte_term(self) -> Term | None:
        term = self.narrow_term
        return term if term and term.values.dtype in ("int8", "uint8") else None

    def bounds(self) -> np.ndarray:
        """Its least and its greatest values before the clamp, stacked."""
        low = high = self.shift
        for term in self.terms:
            first, last = (end * term.scale for end in term.bounds())
            low, high = low + np.minimum(first, last), high + np.maximum(first, last)
        return np.stack([low, high])

    def without_settled_channels(self, zero: int, dtype: str) -> "Affine":
        """Where no input changes round(self) + zero in `dtype`, as in a pruned filter, the formula
        becomes that number, which spares later steps its extreme scale or shift."""
        limits = np.iinfo(dtype)
        low, high = np.clip(np.round(self.bounds()), limits.min - zero, limits.max - zero)
        if not (is_settled := low == high).any():
            return self
        terms = tuple(replace(t, scale=np.where(is_settled, 0, t.scale)) for t in self.terms)
        return replace(self, terms=terms, shift=np.where(is_settled, low, self.shift))

    def times(self, factor: np.ndarray) -> "Affine":
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        return replace(self, terms=terms, shift=self.shift * factor)

    def as_float(self, graph: GraphBuilder) -> Value:
        total = None
        for term in self.terms:
            # int32 sums have more digits than a float32, so subtract their zero before the cast.
            x = term.values if term.values.dtype == "int32" else graph.cast(term.values, "float32")
            if term.zero.any():
                x = graph.apply("subtract", x, constant(term.zero, x.dtype))
            x = graph.apply("multiply", graph.cast(x, "float32"), constant(term.scale))
            total = x if total is None else graph.apply("add", total, x)
        assert total is not None
        if self.shift.any():
            total = graph.apply("add", total, constant(self.shift))
        for function, bound in (("max", self.low), ("min", self.high)):
            total = graph.apply(function, total, bound) if math.isfinite(bound) else total
        return total


def constant(array: np.ndarray, dtype: str = "float32") -> Value:
    with np.errstate(over="ignore"):
        return Value.constant(np.asarray(array).astype(dtype))
