"""float32 transcendental functions as branch-free vector code; libm takes one element at a time.

The coefficients are minimax fits of the relative error, lowest power first. Every function keeps
NaN, and gives the limit for infinite and very large inputs.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    element_type,
    intrinsic,
    multiply_add,
    reinterpret,
)

# exp(r) for |r| <= ln(2) / 2.
_EXP = (1.0, 0.999999707, 0.499991493, 0.166676365, 0.0418979652, 0.00829030829)
_EXP2 = tuple(each * math.log(2) ** power for power, each in enumerate(_EXP))
# erf(x) / x as a ratio of polynomials in x * x. Past the limit, erf rounds to 1.
_ERF_LIMIT = 3.93
_ERF_NUMERATOR = (1.12837917, 0.190246081, 0.0527192147, 3.75629803e-3, 2.84240723e-4, 2.045692e-6)
_ERF_DENOMINATOR = (1.0, 0.501934128, 0.114035112, 0.0149511804, 1.159456e-3, 3.8012579e-5)
# The same for tanh(x) / x.
_TANH_LIMIT = 9.0
_TANH_NUMERATOR = (1.0, 0.133839808, 3.49899666e-3, 2.06612713e-5, 1.34198324e-8)
_TANH_DENOMINATOR = (1.0, 0.467173023, 0.0258902087, 3.29103929e-4, 7.80473401e-7)
# 2 * atanh(s) / s in s * s, for |s| <= 0.172.
_LOG = (2.0, 0.666667762, 0.399775594, 0.298713641)
# Taylor series: expm1(x) / x up to the limit, and sin(r) / r in r * r for |r| <= pi / 2.
_EXPM1_LIMIT = 0.7
_EXPM1 = tuple(1 / math.factorial(n + 1) for n in range(9))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))

# Up to this angle, the product of a count of half turns and the high part is exact in float64.
LARGEST_ANGLE = 2.0**21
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
# The high part has few bits, so its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def at_least(code: KernelBuilder, x: Expr, bound: Expr) -> Expr:
    """The larger of the two in one instruction; NaN if `x` is NaN."""
    if code.machine.max_keeps_nan(element_type(x)):
        return code.let(intrinsic("maximum", x, bound))
    return code.let(tirx.Max(bound, x))


def at_most(code: KernelBuilder, x: Expr, bound: Expr) -> Expr:
    if code.machine.max_keeps_nan(element_type(x)):
        return code.let(intrinsic("minimum", x, bound))
    return code.let(tirx.Min(bound, x))


def clamp(code: KernelBuilder, x: Expr, low: float, high: float) -> Expr:
    return at_most(code, at_least(code, x, constant_like(x, low)), constant_like(x, high))


def polynomial(code: KernelBuilder, x: Expr, coefficients: Sequence[float]) -> Expr:
    result = constant_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, constant_like(x, coefficient))
    return code.let(result)


def _exp_parts(code: KernelBuilder, x: Expr) -> tuple[Expr, Expr]:
    """The fraction f and the integer n in exp(x) = f * 2**n."""
    rounder = constant_like(x, _ROUNDER)
    shifted = code.let(multiply_add(x, constant_like(x, math.log2(math.e)), rounder))
    whole = code.let(shifted - rounder)
    rest = multiply_add(whole, constant_like(x, -_LN2_HIGH), x)
    rest = code.let(multiply_add(whole, constant_like(x, -_LN2_LOW), rest))
    exponent = reinterpret(shifted, "int32") - reinterpret(rounder, "int32")
    return polynomial(code, rest, _EXP), code.let(exponent)


def _power_of_two(exponent: Expr) -> Expr:
    bits = (exponent + _EXPONENT_BIAS) << constant_like(exponent, _MANTISSA_BITS)
    return reinterpret(bits, "float32")


def exp(code: KernelBuilder, x: Expr) -> Expr:
    fraction, exponent = _exp_parts(code, clamp(code, x, -104.0, 89.0))
    # In two steps, so that results overflow and underflow where they should.
    half = code.let(exponent >> constant_like(exponent, 1))
    return code.let(fraction * _power_of_two(half) * _power_of_two(exponent - half))


def expm1(code: KernelBuilder, x: Expr) -> Expr:
    is_small = intrinsic("fabs", x) < constant_like(x, _EXPM1_LIMIT)
    large = exp(code, x) - constant_like(x, 1)
    return code.let(tirx.Select(is_small, x * polynomial(code, x, _EXPM1), large))


def _shifted_sine(code: KernelBuilder, x: Expr, shift: float) -> Expr:
    """sin(x + shift * pi). The angle is reduced in float64, which keeps the zeros accurate."""
    wide = code.let(cast(x, "float64"))
    rounder, offset = constant_like(wide, 1.5 * 2**52), constant_like(wide, shift)
    shifted = code.let(multiply_add(wide, constant_like(wide, 1 / math.pi), offset) + rounder)
    turns = code.let(code.let(shifted - rounder) - offset)
    rest = multiply_add(turns, constant_like(wide, -_PI_HIGH), wide)
    rest = cast(multiply_add(turns, constant_like(wide, -_PI_LOW), rest), "float32")
    count = cast(reinterpret(shifted, "uint64"), "uint32")
    bits = reinterpret(rest, "uint32") ^ (count << constant_like(count, 31))
    rest = code.let(reinterpret(bits, "float32"))
    return clamp(code, code.let(rest * polynomial(code, code.let(rest * rest), _SIN)), -1.0, 1.0)


def sin(code: KernelBuilder, x: Expr) -> Expr:
    """Only for |x| <= LARGEST_ANGLE, like `cos`."""
    return _shifted_sine(code, x, 0)


def cos(code: KernelBuilder, x: Expr) -> Expr:
    return _shifted_sine(code, x, 0.5)


def exp_nonpositive(code: KernelBuilder, x: Expr) -> Expr:
    """A cheaper exp for x <= 0, which gives 0 for anything below 1e-38."""
    # At -88 the exponent is -127, whose bits make the scale exactly 0.
    fraction, exponent = _exp_parts(code, at_least(code, x, constant_like(x, -88.0)))
    return code.let(fraction * _power_of_two(exponent))


def softmax_weight(code: KernelBuilder, x: Expr) -> Expr:
    """`exp_nonpositive` of a score less the largest, in fewer operations. Its error grows with
    -x, but no faster than what the rounding of that difference does."""
    if not code.targets_llvm:
        return exp_nonpositive(code, x)
    x, factor = at_least(code, x, constant_like(x, -88.0)), constant_like(x, math.log2(math.e))
    rounder = constant_like(x, _ROUNDER + _EXPONENT_BIAS)
    shifted = code.let(multiply_add(x, factor, rounder))
    rest = code.let(multiply_add(x, factor, code.let(rounder - shifted)))
    bits = reinterpret(shifted, "uint32")
    scale = reinterpret(bits << constant_like(bits, _MANTISSA_BITS), "float32")
    return code.let(polynomial(code, rest, _EXP2) * scale)


def sigmoid(code: KernelBuilder, x: Expr) -> Expr:
    one = constant_like(x, 1)
    small = exp_nonpositive(code, code.let(intrinsic("copysign", x, constant_like(x, -1))))
    return code.let(tirx.Select(x < constant_like(x, 0), small, one) / (one + small))


def _odd_saturating(
    code: KernelBuilder,
    x: Expr,
    limit: float,
    numerator: Sequence[float],
    denominator: Sequence[float],
) -> Expr:
    # Exactly 1 past the limit matters: GELU multiplies 1 + erf(x) by a huge x.
    square = code.let(x * x)
    ratio = x * polynomial(code, square, numerator) / polynomial(code, square, denominator)
    saturated = intrinsic("copysign", constant_like(x, 1), x)
    value = tirx.Select(square > constant_like(x, limit * limit), saturated, ratio)
    return clamp(code, code.let(value), -1.0, 1.0)


def erf(code: KernelBuilder, x: Expr) -> Expr:
    return _odd_saturating(code, x, _ERF_LIMIT, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def tanh(code: KernelBuilder, x: Expr) -> Expr:
    return _odd_saturating(code, x, _TANH_LIMIT, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def log(code: KernelBuilder, x: Expr) -> Expr:
    zero, one, infinity = (constant_like(x, number) for number in (0, 1, math.inf))
    subnormal = code.let(x < constant_like(x, 2.0**-126))
    scaled = tirx.Select(subnormal, x * constant_like(x, 2.0**_MANTISSA_BITS), x)
    bits = code.let(reinterpret(intrinsic("fabs", scaled), "int32"))
    # x = mantissa * 2**exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    shift = constant_like(bits, _MANTISSA_BITS)
    exponent = code.let((bits - reinterpret(constant_like(x, math.sqrt(0.5)), "int32")) >> shift)
    mantissa = code.let(reinterpret(bits - (exponent << shift), "float32"))
    power = cast(exponent, "float32")
    power = code.let(power - tirx.Select(subnormal, constant_like(x, _MANTISSA_BITS), zero))
    s = code.let((mantissa - one) / (mantissa + one))
    result = s * polynomial(code, code.let(s * s), _LOG)
    result = multiply_add(power, constant_like(x, _LN2_LOW), result)
    result = multiply_add(power, constant_like(x, _LN2_HIGH), result)
    outside = tirx.Select(tirx.EQ(x, zero), constant_like(x, -math.inf), constant_like(x, math.nan))
    result = tirx.Select(x > zero, result, outside)
    return code.let(tirx.Select(tirx.EQ(x, infinity), x, result))


def log1p(code: KernelBuilder, x: Expr) -> Expr:
    # x / (u - 1) undoes the rounding of u, which would otherwise swamp a small x.
    one = constant_like(x, 1)
    u = code.let(one + x)
    lost = code.let(u - one)
    correction = tirx.Select(tirx.EQ(x, lost), one, x / lost)
    return code.let(tirx.Select(tirx.EQ(u, one), x, log(code, u) * correction))
