"""Requantizes the sum of one or two int8 tensors in 16-bit lanes, for NEON.

Widening bytes to float32 takes ARM cores twice as long. Each scale is written in three digits that
fit a byte, and the products are summed from the lowest digit up, as in long multiplication.
"""

import numpy as np

from tvmdeploy.compiler.passes.affine import Affine
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value

_DIGIT_BITS = 7
_MOST_FRACTION_BITS = 8  # in the last sum
# The share of all inputs that may be one step off, because they are next to a tie.
_MAX_MISSES = 2.0**-14


def summed_in_digits(
    graph: GraphBuilder, formula: Affine, scale: float, zero: Value
) -> Value | None:
    """The formula quantized, without its clamp, if a trial on every input agrees with ONNX."""
    terms = formula.terms
    numbers = [formula.shift, *(each for term in terms for each in (term.zero, term.scale))]
    dtypes = {zero.dtype, *(term.values.dtype for term in terms)}
    if len(terms) > 2 or dtypes != {"int8"} or any(each.size > 1 for each in numbers):
        return None
    factors = [term.scale.item() / scale for term in terms]
    shift = formula.shift.item() / scale + zero.scalar + 0.5
    shift -= sum(term.zero.item() * factor for term, factor in zip(terms, factors, strict=True))
    reach = 128 * sum(map(abs, factors)) + abs(shift)
    fitting = (
        bits
        for bits in range(_MOST_FRACTION_BITS, 0, -1)
        if max(map(abs, factors)) * 2**bits < 127 and reach * 2**bits < 2**15 - 2**9
    )
    if (bits := next(fitting, None)) is None:
        return None
    unit = 2 ** (bits + 2 * _DIGIT_BITS)
    multipliers, addend = [round(factor * unit) for factor in factors], round(shift * unit)
    inputs = np.ix_(*[np.arange(-128, 128)] * len(terms))
    got = (sum(x * m for x, m in zip(inputs, multipliers, strict=True)) + addend) // unit
    if (np.clip(got, -128, 127) != _expected(formula, inputs, scale, zero)).mean() > _MAX_MISSES:
        return None
    return _long_multiplication(graph, [term.values for term in terms], multipliers, addend, bits)


def _expected(
    formula: Affine, inputs: tuple[np.ndarray, ...], scale: float, zero: Value
) -> np.ndarray:
    parts = (
        (x - term.zero.item()).astype(np.float32) * np.float32(term.scale.item())
        for x, term in zip(inputs, formula.terms, strict=True)
    )
    total = sum(parts) + np.float32(formula.shift.item())
    return np.asarray(np.clip(np.round(total / np.float32(scale)) + zero.scalar, -128, 127))


def _split(number: int, bits: int) -> tuple[int, int]:
    """(high, low), where the low part is as near to 0 as it can be."""
    high = (number + (1 << bits - 1)) >> bits
    return high, number - (high << bits)


def _long_multiplication(
    graph: GraphBuilder, tensors: list[Value], multipliers: list[int], addend: int, bits: int
) -> Value:
    last_addend, first_addend = _split(addend, 2 * _DIGIT_BITS)
    total = Value.constant(first_addend, "int16")
    for place in range(3):
        for at, x in enumerate(tensors):
            digit = multipliers[at]
            if place < 2:
                multipliers[at], digit = _split(digit, _DIGIT_BITS)
            factors, shape = graph.aligned([x, Value.constant(digit, "int8")])
            product = graph.add(ops.Map("widening_multiply"), factors, shape, "int16")
            total = graph.apply("add", total, product)
        if place == 2:
            total = graph.apply("add", total, last_addend)
        total = graph.apply("shift_right", total, _DIGIT_BITS if place < 2 else bits)
    return graph.add(ops.Map("saturate"), [total], total.shape, "int8")
