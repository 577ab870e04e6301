"""The code that rounds a formula over integers back to a quantized tensor."""

import numpy as np

from tvmdeploy.compiler.passes.affine import Affine, Term, constant
from tvmdeploy.compiler.passes.integer_digits import summed_in_digits
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value

# Up to this many quantization steps, float32 rounds by at most 1/256 of a step.
_MAX_FOLDED_STEPS = 2**17
# What choosing a bias may lose, in steps: in the worst channel, and on average. The latter is what
# float32 loses at 256.
_MAX_BIAS_ERROR, _MEAN_BIAS_ERROR = 2.0**-8, 2.0**-16
# Between these, float32 holds just the integers, and its bits count them.
_WHOLE_FLOATS = (2**23, 2**24)


def requantized(
    graph: GraphBuilder, formula: Affine, scale: float, zero: Value, *, has_fma: bool
) -> Value:
    """With one multiply-add for each term, so a near tie may round the other way."""
    steps = formula.times(np.array(1 / scale))
    low, high = formula.low / scale, formula.high / scale
    if zero.dtype in ("int8", "uint8") and not formula.may_round:
        result = summed_in_digits(graph, formula, scale, zero)
        if result is None and (total := _on_rounder(graph, steps, zero, has_fma)):
            result = graph.add(ops.Map("saturate"), [total], total.shape, zero.dtype)
        if result is not None:
            return clamped(graph, result, *(np.round([low, high]) + zero.scalar))
    if formula.may_round or not _can_fold(steps):
        return quantized(graph, formula.as_float(graph), constant(np.array(scale)), zero)
    limits = np.iinfo(zero.dtype)
    low, high = np.clip([low, high], limits.min - zero.scalar, limits.max - zero.scalar)
    total = graph.apply("min", graph.apply("max", _folded(graph, steps), low), high)
    return _rounded(graph, total, zero)


def clamped(graph: GraphBuilder, x: Value, low: float, high: float) -> Value:
    """The integers `x` between bounds that may lie outside of their type."""
    limits = np.iinfo(x.dtype)
    for function, bound, limit in (("max", low, limits.min), ("min", high, limits.max)):
        bound = int(np.clip(bound, limits.min, limits.max))
        x = x if bound == limit else graph.apply(function, x, bound)
    return x


def quantized(graph: GraphBuilder, x: Value, scale: Value, zero: Value) -> Value:
    """round(x / scale) + zero, with ties to even, saturated to the type of `zero`."""
    limits, wide = np.iinfo(zero.dtype), graph.cast(zero, "float32")
    if wide.data is None:
        bounds = [graph.apply("subtract", limit, wide) for limit in (limits.min, limits.max)]
    else:
        bounds = [constant(limit - wide.data) for limit in (limits.min, limits.max)]
    return _rounded(graph, graph.apply("steps", x, scale, *bounds), zero)


def _rounded(graph: GraphBuilder, steps: Value, zero: Value) -> Value:
    """round(steps) + zero, which has to fit the type of `zero`."""
    offset = zero.scalar
    # An even zero point changes no tie, so it can be added as part of the rounding constant.
    is_carried = offset is not None and offset % 2 == 0
    bits = graph.bit_cast(
        graph.apply("add", steps, ops.ROUNDER + (offset if is_carried else 0)), "int32"
    )
    result = graph.cast(bits, zero.dtype)
    return result if is_carried else graph.apply("add", result, zero)


def _can_fold(steps: Affine) -> bool:
    sizes = (abs(term.scale) * np.maximum(abs(term.zero), 1) for term in steps.terms)
    return all(each.max() <= _MAX_FOLDED_STEPS for each in sizes)


def _folded(graph: GraphBuilder, steps: Affine) -> Value:
    total = constant(steps.shift - sum(term.zero * term.scale for term in steps.terms))
    for term in steps.terms:
        values = graph.cast(term.values, "float32")
        total = graph.apply("multiply_add", values, constant(term.scale), total)
    return total


def _on_rounder(graph: GraphBuilder, steps: Affine, zero: Value, has_fma: bool) -> Value | None:
    """ROUNDER + round(steps) + zero, if that is sure to stay within an int16 of ROUNDER."""
    steps = steps.without_settled_channels(zero.scalar, zero.dtype)
    if not np.abs(steps.bounds()).max() < 2**15 - 2**9:
        return None
    # An odd zero point would send ties the other way. They take a scale of few digits.
    has_ties = any((term.scale[term.scale != 0] * 2**16 % 1 == 0).any() for term in steps.terms)
    odd = zero.scalar % 2 if has_ties else 0
    base, (term, *others) = ops.ROUNDER + zero.scalar - odd, steps.terms
    total = None
    if has_fma and not others and term.values.dtype == "int32":
        total = _without_conversion(graph, term, steps.shift, base)
    if total is None and _can_fold(steps):
        total = graph.apply("add", _folded(graph, steps), base)
    return graph.apply("add", total, 1) if total and odd else total


def _without_conversion(
    graph: GraphBuilder, term: Term, shift: np.ndarray, base: float
) -> Value | None:
    """base + round(term + shift), in one addition to the sums and one multiply-add.

    Adding the bits of a large whole float to an int32 gives the bits of their sum as a float. The
    multiply-add has to take that bias off again with an addend that is whole, so each channel gets
    the bias for which this comes out closest to `shift`.
    """
    low, high = term.bounds()
    first, last = _WHOLE_FLOATS[0] - low, _WHOLE_FLOATS[1] - high
    if (first > last).any():
        return None
    scale = term.scale.astype(np.float32).astype(np.float64)
    room = (last - first) // 2
    bias = first + room + _nearest_multiple(scale, shift - (first + room) * scale, room)
    wanted = shift - bias * scale
    addend = (base + np.round(wanted)).astype(np.float32)
    errors = np.abs(addend.astype(np.float64) - base - wanted)
    if errors.max() > _MAX_BIAS_ERROR or errors.mean() > _MEAN_BIAS_ERROR:
        return None
    start = constant(bias.astype(np.float32).view(np.int32) - term.zero, "int32")
    biased = graph.bit_cast(graph.apply("add", term.values, start), "float32")
    return graph.apply("fused_multiply_add", biased, constant(scale), constant(addend))


def _nearest_multiple(step: np.ndarray, target: np.ndarray, room: np.ndarray) -> np.ndarray:
    """A whole n, within `room` of 0, for which n * step - target is nearly whole.

    Euclid's algorithm gives ever larger counts of steps that miss a whole number by ever less.
    Each takes away what it can of the distance that is left.
    """
    total, left = np.zeros(()), target - np.round(target)
    counts, misses = (np.zeros(()), np.ones(())), (np.ones(()), step - np.round(step))
    while (is_open := (misses[1] != 0) & (abs(counts[1]) <= 2 * room)).any():
        count, miss = counts[1], np.where(is_open, misses[1], np.inf)
        most = (room - abs(total)) // abs(count)
        times = np.clip(np.round(left / miss), -most, most)
        total, left = total + times * count, left - times * misses[1]
        ratio = np.round(misses[0] / miss)
        counts = count, np.where(is_open, counts[0] - ratio * count, count)
        misses = misses[1], np.where(is_open, misses[0] - ratio * misses[1], 0)
    return total
