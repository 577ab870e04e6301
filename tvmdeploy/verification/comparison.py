"""One tensor against its reference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from tvmdeploy.verification.pieces import PIECE, by_pieces, finite_pieces, pieces
from tvmdeploy.verification.tolerance import Tolerance

TOP_K = 5


@dataclass(frozen=True)
class Comparison:
    """The errors are over the finite elements. A figure that has no meaning here is None."""

    name: str
    actual: np.ndarray = field(repr=False)
    expected: np.ndarray = field(repr=False)
    differing: int  # elements beyond the tolerance; all of them if the shapes differ
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    cosine: float | None = None
    top_1: float | None = None
    top_k: float | None = None
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def matches(self) -> bool:
        return self.actual.shape == self.expected.shape and not self.differing

    def indices(self) -> np.ndarray:
        """A row for each differing element. There are none if the shapes differ."""
        if self.actual.shape != self.expected.shape:
            return np.zeros((0, self.actual.ndim), np.int64)
        return np.argwhere(self.beyond(self.actual))

    def beyond(self, values: np.ndarray) -> np.ndarray:
        """Where `values` are outside this tolerance."""
        return beyond(values, self.expected, self.rtol, self.atol)

    def __str__(self) -> str:
        if self.actual.shape != self.expected.shape:
            shapes = f"{list(self.actual.shape)} instead of {list(self.expected.shape)}"
            return f"{self.name!r} has shape {shapes}"
        text = f"{self.name!r} differs in {self.differing} of {self.actual.size} values"
        if special := int(special_values_differ(self.actual, self.expected).sum()):
            return f"{text}, {special} of them NaN or infinite"
        return f"{text}, by up to {self.max_abs_error:.3g}"


def compare(name: str, actual: np.ndarray, expected: np.ndarray, allowed: Tolerance) -> Comparison:
    if actual.shape != expected.shape:
        return Comparison(name, actual, expected, max(actual.size, expected.size))
    is_float = expected.dtype.kind == "f"
    rtol, atol = (allowed.rtol, allowed.absolute(expected)) if is_float else (0.0, 0.0)
    largest, relative, differing = 0.0, 0.0, 0
    for ours, theirs in finite_pieces(actual, expected):
        with np.errstate(over="ignore"):
            errors = np.abs(ours - theirs)
            # Next to zero, a relative error says nothing.
            sizes = np.maximum(np.abs(theirs), atol)
            relative = (errors[sizes > 0] / sizes[sizes > 0]).max(initial=relative)
        largest = errors.max(initial=largest)
    for ours, theirs in pieces(actual, expected):
        differing += int(beyond(ours, theirs, rtol, atol).sum())
    is_ranked = is_float and expected.size and expected.ndim and expected.shape[-1] > 1
    return Comparison(
        name,
        actual,
        expected,
        differing=differing,
        max_abs_error=float(largest),
        max_rel_error=float(relative),
        cosine=_cosine(actual, expected),
        top_1=_top_agreement(actual, expected, 1) if is_ranked else None,
        top_k=_top_agreement(actual, expected, TOP_K) if is_ranked else None,
        rtol=rtol,
        atol=atol,
    )


def squeezed_like(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Without the open axes of size 1 that a Squeeze drops. A package's ranks are fixed."""
    is_unsqueezed = (
        actual.ndim > expected.ndim and actual.squeeze().shape == expected.squeeze().shape
    )
    return actual.reshape(expected.shape) if is_unsqueezed else actual


def beyond(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """Where two tensors of one shape differ. Integers and booleans have to be equal."""
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)

    def differs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        return ~np.isclose(ours, theirs, rtol, atol, equal_nan=True)

    return by_pieces(differs, np.bool_, actual, expected)


def special_values_differ(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    def differs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return np.asarray(~(np.isfinite(ours) & np.isfinite(theirs)) & ~_same(ours, theirs))

    return by_pieces(differs, np.bool_, actual, expected)


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each element. It is infinite where only one of the two is NaN."""

    def gap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        sizes = np.abs(ours.astype(np.float64) - theirs)
        # Values that differ are never 0 apart, however little of that a float32 holds.
        sizes = np.maximum(sizes, np.finfo(np.float32).tiny)
        return np.where(_same(ours, theirs), 0, np.where(np.isnan(sizes), np.inf, sizes))

    return by_pieces(gap, np.float32, actual, expected)


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def rms(values: np.ndarray) -> float:
    return _rms(lambda: (piece for (piece,) in pieces(values)))


def finite_rms(values: np.ndarray) -> float:
    return _rms(lambda: (piece for (piece,) in finite_pieces(values)))


def rms_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Over the elements that are finite in both."""
    return _rms(lambda: (ours - theirs for ours, theirs in finite_pieces(actual, expected)))


def _rms(parts: Callable[[], Iterable[np.ndarray]]) -> float:
    largest = float(np.max([0, *(np.abs(each).max(initial=0) for each in parts())]))
    if not 0 < largest < np.inf:
        return largest
    sums = [(np.square(each / largest, dtype=np.float64).sum(), each.size) for each in parts()]
    squares, count = np.sum(sums, axis=0)
    return largest * float(np.sqrt(squares / count))


def _cosine(actual: np.ndarray, expected: np.ndarray) -> float | None:
    peaks, sums = np.zeros(2), np.zeros(3)
    for pair in finite_pieces(actual, expected):
        peaks = np.maximum(peaks, [np.abs(each).max(initial=0) for each in pair])
    if not peaks.all():
        return None
    for ours, theirs in finite_pieces(actual, expected):
        first, second = ours / peaks[0], theirs / peaks[1]
        sums += (first * second).sum(), (first * first).sum(), (second * second).sum()
    return float(np.clip(sums[0] / np.sqrt(sums[1] * sums[2]), -1, 1))


def _top_agreement(actual: np.ndarray, expected: np.ndarray, count: int) -> float:
    """The share of our `count` largest on the last axis that are the reference's too."""
    width = expected.shape[-1]
    count, height, agreeing = min(count, width), max(PIECE // width, 1), 0
    actual, expected = actual.reshape(-1, width), expected.reshape(-1, width)
    for start in range(0, len(expected), height):
        ours, theirs = actual[start : start + height], expected[start : start + height]
        # By value, so that any of several equal elements counts.
        least = _at_largest(theirs, theirs, count).min(axis=1, keepdims=True)
        agreeing += int((_at_largest(ours, theirs, count) >= least).sum())
    return agreeing / (len(expected) * count)


def _at_largest(keys: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The `values` at each row's `count` largest `keys`. NaN is the least of all."""
    best = [keys[:, :0], values[:, :0]]
    for start in range(0, keys.shape[1], PIECE):
        parts = (each[:, start : start + PIECE] for each in (keys, values))
        joined = [
            np.hstack([kept, np.where(np.isnan(part), -np.inf, part)])
            for kept, part in zip(best, parts, strict=True)
        ]
        picks = np.argpartition(joined[0], -count, axis=1)[:, -count:]
        best = [np.take_along_axis(each, picks, axis=1) for each in joined]
    return best[1]
