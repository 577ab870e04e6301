"""One tensor against its reference."""

from dataclasses import dataclass, field

import numpy as np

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
        return np.argwhere(beyond(self.actual, self.expected, self.rtol, self.atol))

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
    finite = np.isfinite(actual) & np.isfinite(expected)
    ours, theirs = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    with np.errstate(over="ignore"):
        errors = np.abs(ours - theirs)
        # Next to zero, a relative error says nothing.
        sizes = np.maximum(np.abs(theirs), atol)
        relative = errors[sizes > 0] / sizes[sizes > 0]
    is_ranked = is_float and expected.size and expected.ndim and expected.shape[-1] > 1
    return Comparison(
        name,
        actual,
        expected,
        differing=int(beyond(actual, expected, rtol, atol).sum()),
        max_abs_error=float(errors.max(initial=0)),
        max_rel_error=float(relative.max(initial=0)),
        cosine=_cosine(ours, theirs),
        top_1=_top_agreement(actual, expected, 1) if is_ranked else None,
        top_k=_top_agreement(actual, expected, TOP_K) if is_ranked else None,
        rtol=rtol,
        atol=atol,
    )


def beyond(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """Where two tensors of one shape differ. Integers and booleans have to be equal."""
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(~np.isclose(ours, theirs, rtol, atol, equal_nan=True))


def special_values_differ(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    is_special = ~(np.isfinite(actual) & np.isfinite(expected))
    return np.asarray(is_special & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected)))


def rms(values: np.ndarray) -> float:
    largest = float(np.abs(values).max(initial=0))
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.mean(np.square(values / largest, dtype=np.float64))))


def _cosine(first: np.ndarray, second: np.ndarray) -> float | None:
    if not (first.any() and second.any()):
        return None
    first, second = first / np.abs(first).max(), second / np.abs(second).max()
    cosine = (first * second).sum() / np.sqrt((first * first).sum() * (second * second).sum())
    return float(np.clip(cosine, -1, 1))


def _top_agreement(actual: np.ndarray, expected: np.ndarray, count: int) -> float:
    """The share of our `count` largest on the last axis that are the reference's too."""
    count = min(count, expected.shape[-1])
    ours, theirs = (np.where(np.isnan(each), -np.inf, each) for each in (actual, expected))
    picks = np.argpartition(ours, -count, axis=-1)[..., -count:]
    # By value, so that any of several equal elements counts.
    least = np.partition(theirs, -count, axis=-1)[..., [-count]]
    return float((np.take_along_axis(theirs, picks, axis=-1) >= least).mean())
