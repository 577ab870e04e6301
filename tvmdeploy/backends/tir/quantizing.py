"""The element-wise functions that the `integers` pass rounds and narrows with."""

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    element_type,
    intrinsic,
    lanes_of,
    reinterpret,
    spread,
)
from tvmdeploy.backends.tir.vector_math import at_least, at_most
from tvmdeploy.graph.ops import ROUNDER

# For scales in this range, nothing in a division by the reciprocal overflows or underflows.
_USUAL_SCALES = (1e-20, 1e20)


def steps(code: KernelBuilder, x: Expr, scale: Expr, low: Expr, high: Expr) -> Expr:
    """x / scale, or a number that rounds to the whole `low` or `high` if it lies beyond.

    Dividers are slow. With a correctly rounded reciprocal, one correction by the exact remainder
    gives the same quotient: see Brisebarre, Muller and Raina, "Accelerating correctly rounded
    floating-point division when the divisor is known in advance".
    """
    lanes = max(map(lanes_of, (x, scale, low, high)))
    x = code.let(spread(x, lanes))

    def clamped(value: Expr, least: Expr, most: Expr) -> Expr:
        return at_most(code, at_least(code, value, spread(least, lanes)), spread(most, lanes))

    is_usual = code.machine.has_fma and lanes_of(scale) == lanes_of(low) == 1 < lanes
    if is_usual and isinstance(scale, tirx.FloatImm):
        is_usual = _USUAL_SCALES[0] < scale.value < _USUAL_SCALES[1]
    elif is_usual:
        least, most = (constant_like(scale, end) for end in _USUAL_SCALES)
        is_usual = tirx.all(scale > least, scale < most)
    result = code.variable(x)
    for by_reciprocal in code.either(is_usual):
        if not by_reciprocal:
            result.set(clamped(tirx.Div(x, spread(scale, lanes)), low, high))
            continue
        divisor = code.opaque(scale)  # TVM would fold these in float64
        reciprocal = code.let(spread(tirx.Div(constant_like(scale, 1), divisor), lanes))
        negated = spread(constant_like(scale, 0) - divisor, lanes)
        inside = clamped(x, low * divisor, high * divisor)
        guess = code.let(inside * reciprocal)
        result.set(intrinsic("fma", intrinsic("fma", guess, negated, inside), reciprocal, guess))
    return result.get()


def saturate(code: KernelBuilder, x: Expr, dtype: str) -> Expr:
    """The nearest byte to an int16, or to the int16 that a float32 holds on top of `ROUNDER`."""
    if element_type(x) == "float32":
        bits = code.let(reinterpret(x, "int32"))
        base = constant_like(bits, int(np.float32(ROUNDER).view(np.int32)))
        x = code.let(cast(bits, "int16") if code.machine.truncates_cheaply else bits - base)
    return code.saturated(x, dtype)


def widening_multiply(code: KernelBuilder, factors: list[Expr], dtype: str) -> Expr:
    lanes = lanes_of(factors[0])
    if element_type(factors[0]) == "int8" and lanes % 8 == 0 and code.targets_llvm:
        # Keeps LLVM from widening bytes early and from multiplying by shifts, which cost more.
        floats = (tirx.reinterpret(f"float32x{lanes // 4}", each) for each in factors)
        fenced = (intrinsic("arithmetic.fence", each) for each in floats)
        factors = [tirx.reinterpret(f"int8x{lanes}", each) for each in fenced]
    return tirx.Mul(*(cast(each, dtype) for each in factors))


def fused_multiply_add(code: KernelBuilder, arguments: list[Expr]) -> Expr:
    """Of float32, whose product is not rounded."""
    if code.machine.has_fma:
        return intrinsic("fma", *arguments)
    left, right, addend = (cast(each, "float64") for each in arguments)
    return cast(left * right + addend, "float32")
