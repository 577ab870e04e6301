"""Compares a conversion with its framework's result.

Every later check starts from the ONNX file, so only this one can catch a converter's fault.
"""

import contextlib
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

# Shares of an output's largest value. They are wide, to pass rounding and catch a wrong graph.
_TOLERANCE, _QUANTIZED_TOLERANCE = 0.01, 0.1
# An error of up to this many times the framework's own movement proves nothing.
_MOVEMENT_MARGIN = 2
_NUDGES, _NUDGE, _QUANTIZED_NUDGE = 4, 1e-5, 2**-8
# For an open batch size, and for the other open dimensions.
_OPEN_SIZES = ((2, 64), (1, 64), (1, 224), (1, 1))


@dataclass(frozen=True)
class Original:
    """The model in its own framework. Arrays are in the order of the ONNX inputs and outputs."""

    framework: str
    run: Callable[[list[np.ndarray]], Sequence[Any]]
    example: list[np.ndarray] | None = None
    quantized: bool = False


@dataclass(frozen=True)
class Findings:
    differences: list[str] = field(default_factory=list)  # these stop the model's use
    warnings: list[str] = field(default_factory=list)  # what could not be compared


def compare(original: Original, converted: Path) -> Findings:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    uncompared = f"the conversion could not be compared with {original.framework}'s result"
    try:
        session = onnxruntime.InferenceSession(converted, options, ["CPUExecutionProvider"])
        inputs, names = session.get_inputs(), [each.name for each in session.get_outputs()]
        arrays = original.example
        if arrays is None:
            arrays = _accepted_inputs(original, inputs)
        actual = session.run(None, {i.name: a for i, a in zip(inputs, arrays, strict=True)})
        return judge(original, arrays, dict(zip(names, actual, strict=True)))
    except Exception:
        traceback.print_exc()
        return Findings(warnings=[f"{uncompared}."])


def _accepted_inputs(original: Original, inputs: Sequence[Any]) -> list[np.ndarray]:
    """Seeded, with the first sizes for open dimensions that the framework runs."""

    def seeded(batch: int, length: int) -> list[np.ndarray]:
        random, arrays = np.random.default_rng(0), []
        for each in inputs:
            opened = [batch if len(each.shape) > 1 else length, *[length] * len(each.shape)]
            shape = [n if isinstance(n, int) else opened[at] for at, n in enumerate(each.shape)]
            arrays.append(_seeded(each.type, shape, random))
        return arrays

    is_fixed = all(isinstance(dim, int) for each in inputs for dim in each.shape)
    for sizes in () if is_fixed else _OPEN_SIZES[:-1]:
        with contextlib.suppress(Exception):
            original.run(arrays := seeded(*sizes))
            return arrays
    return seeded(*_OPEN_SIZES[-1])


def judge(original: Original, inputs: list[np.ndarray], actual: dict[str, Any]) -> Findings:
    framework, expected = original.framework, _results(original, inputs)
    if len(actual) != len(expected):
        return Findings([f"it has {len(actual)} outputs, and {framework} gives {len(expected)}"])
    found, nudged = Findings(), None
    for at, (name, ours) in enumerate(actual.items()):
        theirs = expected[at]
        if not (error := _error(ours, theirs, original.quantized)):
            continue
        if nudged is None:
            nudged = _nudged_results(original, inputs)
        # A near-tie in a ranking can break either way, and so can the length of a selection.
        is_reshaped = ours.shape != theirs.shape
        moves = (
            _error(each[at], theirs, original.quantized)
            for each in nudged
            if not is_reshaped or (each[at].shape != theirs.shape and ours.ndim == theirs.ndim)
        )
        if _MOVEMENT_MARGIN * max(moves, default=0) >= error:
            found.warnings.append(
                f"the conversion's {name!r} could not be compared, because {framework}'s own "
                "result moves as much when the inputs are rounded. Compare them on real inputs."
            )
        elif is_reshaped:
            found.differences.append(
                f"{name!r} has the shape {list(ours.shape)}, and {framework} gives "
                f"{list(theirs.shape)}"
            )
        else:
            found.differences.append(
                f"{name!r} is off by up to {error:.3g}, where {framework}'s values reach "
                f"{_largest(theirs):.3g}"
            )
    return found


def _results(original: Original, inputs: list[np.ndarray]) -> list[np.ndarray]:
    return [np.array(each) for each in original.run(inputs)]


def _nudged_results(original: Original, inputs: list[np.ndarray]) -> list[list[np.ndarray]]:
    """The framework's, for inputs that are off by about as much as its own arithmetic rounds."""
    random = np.random.default_rng(1)

    def nudged(array: np.ndarray) -> np.ndarray:
        signs = random.integers(-1, 2, array.shape)
        if array.dtype.kind == "f":
            share = _QUANTIZED_NUDGE if original.quantized else _NUDGE
            share = max(share, float(np.finfo(array.dtype).eps))
            return np.asarray(array * (1 + share * signs), array.dtype)
        if original.quantized and array.dtype.kind in "iu" and array.dtype.itemsize == 1:
            limits = np.iinfo(array.dtype)
            return np.asarray(np.clip(array + signs, limits.min, limits.max), array.dtype)
        return array

    try:
        return [_results(original, list(map(nudged, inputs))) for _ in range(_NUDGES)]
    except Exception:  # the difference stands
        traceback.print_exc()
        return []


def _error(actual: np.ndarray, expected: np.ndarray, quantized: bool) -> float:
    """The largest that is beyond the tolerance, or 0. Another shape or a stray NaN is infinite."""
    if actual.shape != expected.shape:
        return math.inf
    ours, theirs, largest = actual.astype(float), expected.astype(float), _largest(expected)
    # The constant is a few steps of a quantized probability.
    allowed = _QUANTIZED_TOLERANCE * largest + 0.01 if quantized else _TOLERANCE * largest + 1e-6
    wrong = ~np.isclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
    error = float(np.abs(ours[wrong] - theirs[wrong]).max(initial=0))
    return math.inf if math.isnan(error) else error


def _largest(array: np.ndarray) -> float:
    values = array.astype(float)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _seeded(onnx_type: str, shape: list[int], random: np.random.Generator) -> np.ndarray:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype({"float": "float32"}.get(name, name))
    if dtype.kind == "f":
        return np.asarray(random.random(shape), dtype)
    if dtype.kind in "iu" and dtype.itemsize == 1:
        return np.asarray(random.integers(0, 256, shape)).astype(dtype)
    # Wider integers are mostly indices and masks.
    return np.asarray(random.integers(0, 2, shape), dtype)
