"""Conversions of the 16-bit floats. In a kernel, a bfloat16 is its bits, as a uint16."""

from tvm import tirx

from tvmdeploy.kernels.builder import KernelBuilder
from tvmdeploy.kernels.expressions import Expr, cast, constant_like, element_type, reinterpret

HALF_DTYPES = ("float16", "bfloat16")


def widened(code: KernelBuilder, value: Expr) -> Expr:
    """A float16, a bfloat16 or a float32 as float32."""
    if element_type(value) == "uint16":
        bits = cast(value, "uint32")
        return reinterpret(tirx.LShift(bits, constant_like(bits, 16)), "float32")
    return cast(value, "float32")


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
