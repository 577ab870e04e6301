"""Rounds a matrix to a few bits, with a scale for each block of weights that one output reads.

Matrices are [input, output] here. Sums that BLAS computes are float64, so that its order of adding
decides no rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from tvmdeploy.sizes import ceil_div, round_up

BLOCK = 32
# The 4-bit levels that a block's largest weight is tried at. Those past 8 clip it.
_PEAK_LEVELS = np.arange(6.75, 9.6, 0.25, dtype=np.float32)
_MOST_OUTPUTS = 2048  # that are rounded together
_WIDEST_BAND = 4096  # inputs that pass errors to each other; time would grow with their cube
_PANEL = 32  # inputs that take the errors of all earlier ones in one product
_HALF_SCALES = (2.0**-14, 2.0**15)  # float16 has its full precision there, and room to spare


@dataclass(frozen=True)
class Blocks:
    """As MatMulNBits takes them, without zero points."""

    bits: int
    codes: np.ndarray  # uint8 [output, block, byte]
    scales: np.ndarray  # float32 [output, block]


@dataclass(frozen=True)
class Band:
    """How a run of inputs can make up for each other's rounding errors."""

    order: np.ndarray  # in which the inputs are rounded
    feedback: np.ndarray  # [i, j]: the share of the j-th one's error that the i-th takes on
    costs: np.ndarray  # of each one's squared error, after the later ones have made up for it


def plan_feedback(rows: np.ndarray) -> list[Band] | None:
    """From typical inputs [row, input], as in GPTQ. None if they tell nothing."""
    count, inputs = rows.shape
    if not np.isfinite(rows).all() or not rows.any():
        return None
    width = ceil_div(inputs, ceil_div(inputs, _WIDEST_BAND))
    energies = np.einsum("ri,ri->i", rows, rows, dtype=np.float64)
    # The median, because a few inputs of a transformer are thousands of times the others.
    usual = np.median(energies[energies > 0])
    bands = []
    for start in range(0, inputs, width):
        order = start + np.argsort(-energies[start : start + width], kind="stable")
        backwards = rows[:, order[::-1]].astype(np.float64)
        products = backwards.T @ backwards
        # The damping is heavy: other text has other correlations, and with few rows many are
        # chance. It also keeps the weights themselves close, which a tied table needs.
        own = energies[order[::-1]]
        chance = np.minimum(own, 4 * usual) * 1.5 * len(order) / count
        products[np.diag_indices_from(products)] += usual + chance + own / 1000
        factor = scipy.linalg.cholesky(products, lower=True, overwrite_a=True)[::-1, ::-1]
        pivots = factor.diagonal()
        bands.append(Band(order, np.ascontiguousarray((factor / pivots).T), pivots**2 / usual))
    return bands


def round_blocks(weights: np.ndarray, bits: int, bands: Sequence[Band] | None = None) -> Blocks:
    """With `bands`, it minimises the error of the products, and otherwise that of the weights."""
    inputs, outputs = weights.shape
    padded, middle = round_up(inputs, BLOCK), 1 << (bits - 1)
    costs = np.ones(padded, np.float32)
    for band in bands or ():
        costs[band.order] = band.costs
    largest_scale = max(float(weights.max()), -float(weights.min())) / middle
    fits_half = _HALF_SCALES[0] <= largest_scale <= _HALF_SCALES[1]
    codes = np.empty((outputs, padded * bits // 8), np.uint8)
    scales = np.empty((outputs, padded // BLOCK), np.float32)
    for start in range(0, outputs, _MOST_OUTPUTS):
        some = slice(start, start + _MOST_OUTPUTS)
        part = np.zeros((padded, weights[:, some].shape[1]), np.float32)
        part[:inputs] = weights[:, some]
        blocks = zip(np.split(part, padded // BLOCK), costs.reshape(-1, BLOCK), strict=True)
        steps = np.stack([_best_scales(block, cost, bits) for block, cost in blocks])
        if fits_half:  # then the package stores them in 16 bits
            steps = steps.astype(np.float16).astype(np.float32)
        levels = _levels(part, steps, middle, bands)
        unsigned = (levels + middle).astype(np.uint8)
        codes[some] = (unsigned if bits == 8 else unsigned[::2] | unsigned[1::2] << 4).T
        scales[some] = steps.T
    return Blocks(bits, codes.reshape(*scales.shape, -1), scales)


def _best_scales(block: np.ndarray, costs: np.ndarray, bits: int) -> np.ndarray:
    """A scale has the sign that puts the largest weight on the side with one more level."""
    highest, lowest = block.max(0), block.min(0)
    peaks = np.where(highest > -lowest, -highest, -lowest)
    if bits == 8:
        return np.abs(peaks) / 127
    unit = block * _reciprocal(peaks)
    # Large weights count for more, so that an outlier is not clipped for the sake of the rest.
    squares = np.square(unit)
    importance = costs[:, None] * np.sqrt(squares + squares.mean(0))
    weighted, levels, terms = unit * importance, np.empty_like(unit), np.empty_like(unit)
    matches, norms = np.empty((2, len(_PEAK_LEVELS), len(peaks)), np.float32)
    for at, level in enumerate(_PEAK_LEVELS):
        np.rint(np.multiply(unit, level, out=levels), out=levels).clip(-8, 7, out=levels)
        # Not einsum, whose products are fused on some CPUs and so round differently.
        np.multiply(levels, weighted, out=terms).sum(0, out=matches[at])
        np.multiply(np.square(levels, out=levels), importance, out=terms).sum(0, out=norms[at])
    fitted = matches * _reciprocal(norms)  # by least squares, for those levels
    return peaks * fitted[np.argmax(fitted * matches, 0), np.arange(len(peaks))]


def _levels(
    weights: np.ndarray, scales: np.ndarray, middle: int, bands: Sequence[Band] | None
) -> np.ndarray:
    inverses = _reciprocal(scales)
    if not bands:
        scaled = weights.reshape(len(scales), BLOCK, -1) * inverses[:, None]
        return np.rint(scaled).clip(-middle, middle - 1).reshape(weights.shape)
    levels = np.zeros_like(weights)
    for band in bands:
        errors = weights[band.order].astype(np.float64)  # each row, once it has been rounded
        for start in range(0, len(errors), _PANEL):
            panel = slice(start, start + _PANEL)
            targets = errors[panel] + band.feedback[panel, :start] @ errors[:start]
            for at, target in enumerate(targets, start):
                row = band.order[at]
                target += band.feedback[at, start:at] @ errors[start:at]
                np.rint(np.multiply(target, inverses[row // BLOCK], out=target), out=target)
                levels[row] = np.minimum(np.maximum(target, -middle), middle - 1)
                errors[at] -= levels[row] * scales[row // BLOCK]
    return levels


def _reciprocal(x: np.ndarray) -> np.ndarray:
    """0 for what has none."""
    usable = np.abs(x) >= np.finfo(np.float32).smallest_normal
    return np.divide(1, x, out=np.zeros_like(x), where=usable)
