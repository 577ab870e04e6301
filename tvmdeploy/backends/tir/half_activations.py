"""Activations of the form x / (1 + 2**p(x)) in float16. Widening would cost more than they do.

The gate is right to about 1e-3 absolutely, and reaches exactly 0 and 1, as in `activations`.
"""

import math
from typing import NamedTuple

from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import Expr, constant_like, multiply_add, reinterpret
from tvmdeploy.backends.tir.vector_math import clamp, polynomial

# 2**r for |r| <= 1/2, within 1.8e-4.
_POWER_OF_TWO = (1.0, 0.69332, 0.24194, 0.05459)
# Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
_ROUNDER = 1.5 * 2**10 + 15
_MANTISSA_BITS = 10
_LOG2_E = math.log2(math.e)


class _Gate(NamedTuple):
    power: tuple[float, ...]  # p(x) / x, in x * x
    # Where p is 16, whose power of two is infinite, and -13, where that vanishes beside 1.
    lowest: float
    highest: float


def _swish(slope: float) -> _Gate:
    return _Gate((-slope * _LOG2_E,), -16 / (slope * _LOG2_E), 13 / (slope * _LOG2_E))


HALF_GATES = {
    "silu": _swish(1),
    "quick_gelu": _swish(1.702),
    "tanh_gelu": _Gate((-2.30221, -0.102943), -4.03, 3.59),
    "gelu": _Gate((-2.30112, -0.106776, 1.01427e-3), -4.16, 3.66),  # a fit, within 2.6e-5
}


def gated(code: KernelBuilder, function: str, x: Expr) -> Expr:
    gate, rounder = HALF_GATES[function], constant_like(x, _ROUNDER)
    bounded = clamp(code, x, gate.lowest, gate.highest)
    factor = polynomial(code, code.let(bounded * bounded), gate.power)
    shifted = code.let(multiply_add(bounded, factor, rounder))
    rest = code.let(multiply_add(bounded, factor, code.let(rounder - shifted)))
    bits = reinterpret(shifted, "uint16")
    scale = code.let(reinterpret(bits << constant_like(bits, _MANTISSA_BITS), "float16"))
    power = polynomial(code, rest, _POWER_OF_TWO)
    return code.let(x / code.let(multiply_add(scale, power, constant_like(x, 1))))
