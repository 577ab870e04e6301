"""float32 activations of the form x * gate(x), in as few vector instructions as possible.

The gate is right to a few 1e-7 absolutely, which takes far less than the relative accuracy of
`vector_math`. It reaches exactly 0 and 1, so huge inputs give 0 or x, and -inf gives NaN, as the
spelled-out forms do.
"""

import math

from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant_like,
    intrinsic,
    multiply_add,
    reinterpret,
)
from tvmdeploy.backends.tir.vector_math import at_most, clamp, polynomial

_LOG2_E = math.log2(math.e)
# 2**r = (r*r + a*r + b) / (r*r - a*r + b) for |r| <= 1/2, within 4.4e-7.
_RATIO_A, _RATIO_B = 8.67777623, 25.03892467
# Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
_ROUNDER = 1.5 * 2**23 + 127
# The range of p in the gate 1 / (1 + 2**p), which is exactly 0 at the highest and 1 at the lowest.
_HIGHEST_POWER, _LOWEST_POWER = 128, -64
# The normal distribution's tail beyond x is this polynomial to the 16th power. Past the limit it
# is lost in the rounding of 1/2.
_TAIL_ROOT = (
    *(0.957603342, -0.0477563695, -0.0178400591, -1.29769824e-3),
    *(6.28120777e-4, -2.59119063e-5, -2.24759043e-6),
)
_TAIL_LIMIT = 6.0
# tanh's GELU is x * sigmoid(a*x + b*x**3). At the lowest x, the power of 2 rounds to the highest.
_CUBIC_A = 2 * math.sqrt(2 / math.pi)
_CUBIC_B = 0.044715 * _CUBIC_A
_CUBIC_LOWEST, _CUBIC_HIGHEST = -10.06, 7.0


def _power_of_two(code: KernelBuilder, x: Expr, factor: Expr) -> tuple[Expr, Expr, Expr]:
    """2**(x * factor) = scale * above / below. The gate's own division does this one too."""
    rounder, a, b = (constant_like(x, number) for number in (_ROUNDER, _RATIO_A, _RATIO_B))
    shifted = code.let(multiply_add(x, factor, rounder))
    rest = code.let(multiply_add(x, factor, code.let(rounder - shifted)))
    bits = reinterpret(shifted, "uint32")
    scale = code.let(reinterpret(bits << constant_like(bits, 23), "float32"))
    above, below = (code.let(multiply_add(term, rest, b)) for term in (rest + a, rest - a))
    return scale, above, below


def _gated(code: KernelBuilder, x: Expr, bounded: Expr, factor: Expr) -> Expr:
    """x / (1 + 2**(bounded * factor))"""
    scale, above, below = _power_of_two(code, bounded, factor)
    return code.let(x * code.let(below / multiply_add(scale, above, below)))


def _swish(code: KernelBuilder, x: Expr, slope: float) -> Expr:
    factor = -slope * _LOG2_E
    bounded = clamp(code, x, _HIGHEST_POWER / factor, _LOWEST_POWER / factor)
    return _gated(code, x, bounded, constant_like(x, factor))


def silu(code: KernelBuilder, x: Expr) -> Expr:
    return _swish(code, x, 1)


def quick_gelu(code: KernelBuilder, x: Expr) -> Expr:
    return _swish(code, x, 1.702)


def tanh_gelu(code: KernelBuilder, x: Expr) -> Expr:
    bounded = clamp(code, x, _CUBIC_LOWEST, _CUBIC_HIGHEST)
    coefficients = (-_CUBIC_A * _LOG2_E, -_CUBIC_B * _LOG2_E)
    return _gated(code, x, bounded, polynomial(code, code.let(bounded * bounded), coefficients))


def gelu(code: KernelBuilder, x: Expr) -> Expr:
    half = constant_like(x, 0.5)
    size = at_most(code, code.let(intrinsic("fabs", x)), constant_like(x, _TAIL_LIMIT))
    root = polynomial(code, size, _TAIL_ROOT)
    for _ in range(3):
        root = code.let(root * root)
    if code.targets_llvm:  # x / 2 + |x| * (1/2 - tail), which needs no sign
        middle = code.let(multiply_add(root * constant_like(x, -1), root, half))
        return code.let(multiply_add(intrinsic("fabs", x), middle, code.let(x * half)))
    # `middle` takes the sign of x below, so it need not be negated.
    middle = code.let(multiply_add(root, root, constant_like(x, -0.5)))
    return code.let(x * code.let(half + intrinsic("copysign", middle, x)))


def mish(code: KernelBuilder, x: Expr) -> Expr:
    """With w = exp(-x), the gate is (1 + 2w) / (1 + 2w + 2w*w), whose last term may overflow."""
    bounded = clamp(code, x, -50, 20)
    scale, above, below = _power_of_two(code, bounded, constant_like(x, -_LOG2_E))
    once = code.let(scale * above)
    twice = code.let(once + once)
    shared = code.let(below * code.let(below + twice))
    return code.let(x * code.let(shared / multiply_add(once, twice, shared)))
