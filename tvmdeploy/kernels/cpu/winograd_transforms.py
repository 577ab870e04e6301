"""The matrices of Winograd's F(m, 3), by the Cook-Toom construction, and their application."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tvmdeploy.kernels.builder import KernelBuilder
from tvmdeploy.kernels.expressions import Expr, constant_like, multiply_add

# Points come in opposite pairs, so that pairs of rows share their sums. Infinity is implied.
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)


@dataclass(frozen=True)
class Transforms:
    """output @ ((weight @ g) * (input @ d)) correlates the inputs d with the three taps g."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray

    @staticmethod
    @cache
    def of(step: int) -> "Transforms":
        points = np.array(_POINTS[: step + 1])

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        others = [np.delete(points, i) for i in range(len(points))]
        scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
        basis = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
        return Transforms(np.array(basis), powers(3) / np.c_[[*scales, 1]], powers(step).T)


def transform(code: KernelBuilder, matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """matrix @ values, using the symmetry of the points to save additions."""
    values = [code.let(value) for value in values]
    if matrix.shape[0] < matrix.shape[1]:
        # Opposite points are columns: even rows need their sum, and odd rows their difference.
        pairs = range(1, len(values) - 1, 2)
        folded = [list(values), list(values)]
        for j in pairs:
            folded[0][j] = code.let(values[j] + values[j + 1])
            folded[1][j] = code.let(values[j] - values[j + 1])
        halved = matrix.copy()
        halved[:, [j + 1 for j in pairs]] = 0
        return [_combine(code, row, folded[i % 2]) for i, row in enumerate(halved)]
    # Opposite points are rows, which are the sum and the difference of the same two halves.
    results = [_combine(code, matrix[0], values)]
    for i in range(1, len(matrix) - 1, 2):
        same = _combine(code, (matrix[i] + matrix[i + 1]) / 2, values)
        opposite = _combine(code, (matrix[i] - matrix[i + 1]) / 2, values)
        results += [code.let(same + opposite), code.let(same - opposite)]
    return [*results, _combine(code, matrix[-1], values)]


def _combine(code: KernelBuilder, factors: np.ndarray, values: Sequence[Expr]) -> Expr:
    terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
    terms.sort(key=lambda term: term[0] != 1)  # a first factor of 1 needs no multiplication
    total = terms[0][1] * constant_like(values[0], terms[0][0])
    for factor, value in terms[1:]:
        total = multiply_add(value, constant_like(value, factor), total)
    return code.let(total)
