"""Compares a conversion with its framework's result.

Every later check starts from the ONNX file, so only this one can catch a converter's fault.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# Shares of an output's largest value. They are wide, to pass rounding and catch a wrong graph.
_TOLERANCE, _QUANTIZED_TOLERANCE = 0.01, 0.1


@dataclass(frozen=True)
class Original:
    """The model in its own framework. Arrays are in the order of the ONNX inputs and outputs."""

    framework: str
    run: Callable[[list[np.ndarray]], Sequence[Any]]
    example: list[np.ndarray] | None = None
    quantized: bool = False


def compare(original: Original, converted: Path) -> list[str]:
    """Warnings, not errors: on made-up inputs, a tie in a ranking can break either way."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(converted, options, ["CPUExecutionProvider"])
        inputs = session.get_inputs()
        arrays = original.example
        if arrays is None:
            if not all(isinstance(dim, int) for each in inputs for dim in each.shape):
                return []  # It cannot be compiled until it is converted again, with shapes.
            random = np.random.default_rng(0)
            arrays = [_seeded(each.type, each.shape, random) for each in inputs]
        actual = session.run(None, {i.name: a for i, a in zip(inputs, arrays, strict=True)})
        results = zip(session.get_outputs(), actual, original.run(arrays), strict=True)
        faults = [
            f"{output.name!r} {fault}"
            for output, ours, theirs in results
            if (fault := difference(ours, np.asarray(theirs), original.quantized))
        ]
    except Exception:
        traceback.print_exc()
        return [f"the conversion could not be compared with {original.framework}'s result."]
    if not faults:
        return []
    return [
        f"the conversion to ONNX does not give {original.framework}'s result: {'; '.join(faults)}. "
        f"Compare the package with {original.framework} on real inputs before you rely on it."
    ]


def difference(actual: np.ndarray, expected: np.ndarray, quantized: bool) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    # The constant is a few steps of a quantized probability.
    allowed = _QUANTIZED_TOLERANCE * largest + 0.01 if quantized else _TOLERANCE * largest + 1e-6
    wrong = ~np.isclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    error = np.abs(ours[wrong] - theirs[wrong]).max()
    return f"is off by up to {error:.3g}, where values reach {largest:.3g}"


def _seeded(onnx_type: str, shape: list[int], random: np.random.Generator) -> np.ndarray:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype({"float": "float32"}.get(name, name))
    if dtype.kind == "f":
        return np.asarray(random.random(shape), dtype)
    if dtype.kind in "iu" and dtype.itemsize == 1:
        return np.asarray(random.integers(0, 256, shape)).astype(dtype)
    # Wider integers are mostly indices and masks.
    return np.asarray(random.integers(0, 2, shape), dtype)
