"""Conversions of the 16-bit floats. In a kernel, a bfloat16 is its bits, as a uint16."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    element_type,
    intrinsic,
    reinterpret,
)

HALF_DTYPES = ("float16", "bfloat16")
# The most times that a term of a sum is rounded to float16.
MAX_HALF_TERMS = 64


def widened(code: KernelBuilder, value: Expr) -> Expr:
    """A float16, a bfloat16 or a float32 as float32."""
    if element_type(value) == "uint16":
        bits = cast(value, "uint32")
        return reinterpret(tirx.LShift(bits, constant_like(bits, 16)), "float32")
    if element_type(value) == "float16" and not code.machine.converts_half:
        return _widened_by_bits(code, value)
    return cast(value, "float32")


def _widened_by_bits(code: KernelBuilder, value: Expr) -> Expr:
    """Widen float16 with integer vector code, where LLVM would call a function per element."""
    bits = code.let(cast(reinterpret(value, "uint16"), "int32"))

    def number(n: int) -> Expr:
        return constant_like(bits, n)

    size = code.let(tirx.BitwiseAnd(bits, number(0x7FFF)))
    bias = tirx.Select(size >= number(0x7C00), number(224 << 23), number(112 << 23))
    normal = tirx.LShift(size, number(13)) + bias
    small = cast(size, "float32")
    small = reinterpret(small * constant_like(small, 2.0**-24), "int32")
    sign = tirx.LShift(tirx.RShift(bits, number(15)), number(31))
    result = tirx.BitwiseOr(tirx.Select(size < number(0x400), small, normal), sign)
    return reinterpret(result, "float32")


def load_as(code: KernelBuilder, dtype: str, buffer: Buffer, index: Expr, lanes: int) -> Expr:
    """Weights for arithmetic in `dtype`. Those of a float32 kernel may be stored in 16 bits."""
    value = code.load(buffer, index, lanes)
    return code.let(widened(code, value) if dtype == "float32" else value)


def rounded(code: KernelBuilder, value: Expr, dtype: str) -> Expr:
    """The nearest number of a 16-bit type, with ties to even."""
    if dtype == "float16":
        return cast(value, dtype)
    value = code.let(cast(value, "float32"))
    bits = code.let(reinterpret(value, "uint32"))
    one, sixteen = constant_like(bits, 1), constant_like(bits, 16)
    is_odd = tirx.BitwiseAnd(tirx.RShift(bits, sixteen), one)
    nearest = tirx.RShift(bits + is_odd + constant_like(bits, 0x7FFF), sixteen)
    size = tirx.BitwiseAnd(bits, constant_like(bits, 0x7FFFFFFF))
    is_nan = size > constant_like(bits, 0x7F800000)
    return cast(tirx.Select(is_nan, constant_like(bits, 0x7FC0), nearest), "uint16")


def with_fused_halves(function: Any) -> Any:
    """Multiply-adds of float16 round once, as on ARM. Other CPUs would round the product too."""

    def fused(call: Any) -> Any:
        is_intrinsic = isinstance(call.op, ir.Op) and call.op.name.endswith("call_llvm_pure_intrin")
        if not is_intrinsic or element_type(call) != "float16":
            return call
        name, *operands = call.args
        if llvm_get_intrinsic_name(int(name)) != "llvm.fmuladd":
            return call
        return cast(intrinsic("fmuladd", *(cast(x, "float32") for x in operands)), "float16")

    return function.with_body(tvm_ffi.structural_map(function.body, (ir.Call, fused)))
