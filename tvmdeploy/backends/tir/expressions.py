"""Helpers for TIR expressions that may be scalars, vectors or plain Python numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tvm import tirx

from tvmdeploy.sizes import OpenSize, Size, ceil_div, kernel_reader, product
from tvmdeploy.workloads.access import Access

Expr = Any

# While a kernel is written: how its code divides an index by an open size.
kernel_divider: ContextVar[Callable[[Expr, OpenSize], Expr]] = ContextVar("kernel_divider")


def quotient(index: Expr, divisor: Size) -> Expr:
    """Division of an index that is not negative, which needs no rounding fix-up."""
    if isinstance(index, int | OpenSize):
        return index // divisor
    if isinstance(divisor, OpenSize):
        return kernel_divider.get()(index, divisor)
    return tirx.truncdiv(index, divisor)


def remainder(index: Expr, divisor: Size) -> Expr:
    if isinstance(index, int | OpenSize) or isinstance(divisor, OpenSize):
        return index - quotient(index, divisor) * divisor
    return tirx.truncmod(index, divisor)


def as_index(index: Expr) -> Expr:
    """A number or a size as an expression. TIR's operators take both as they are."""
    if isinstance(index, OpenSize):
        return kernel_reader.get()(index)
    return tirx.IntImm("int32", index) if isinstance(index, int) else index


def piece_size(piece: Expr, count: Size | Expr, size: Size) -> Expr:
    """The length of the numbered piece, where `count` is cut into pieces of `size`."""
    return tirx.min(as_index(count - piece * size), as_index(size))


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def spread(value: Expr, lanes: int) -> Expr:
    """Repeat a scalar across `lanes`; a vector stays as it is."""
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def constant(number: float | Size, dtype: str, lanes: int = 1) -> Expr:
    if isinstance(number, OpenSize) and dtype == "int64":
        return spread(size_as(number, dtype), lanes)
    if isinstance(number, OpenSize):
        return spread(cast(as_index(number), dtype), lanes)
    return spread(tirx.const(number, dtype), lanes)


def size_as(size: OpenSize, dtype: str) -> Expr:
    """Worked out in `dtype`, for a size that may pass 32 bits although its atoms do not."""
    terms = (
        math.prod((cast(as_index(a.size), dtype) for a in atoms), start=tirx.const(factor, dtype))
        for atoms, factor in size.terms.items()
    )
    return functools.reduce(operator.add, terms)


def constant_like(value: Expr, number: float | Size) -> Expr:
    return constant(number, element_type(value), lanes_of(value))


def cast(value: Expr, dtype: str) -> Expr:
    if element_type(value) == dtype:
        return value
    return tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    if isinstance(value, tirx.IntImm) and value.value == 0:  # TVM takes 0 for a null pointer
        return constant(0, dtype)
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def when_true(condition: Expr) -> Expr:
    """A mask for `masked`."""
    return 0 - cast(condition, "int32")


def masked(value: Expr, mask: Expr | None) -> Expr:
    """The float `value` or zeros, by a scalar of all ones or none. Without one, the value."""
    if mask is None:
        return value
    dtype = element_type(value)
    bits = dtype.replace("float", "int")
    return reinterpret(reinterpret(value, bits) & spread(cast(mask, bits), lanes_of(value)), dtype)


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Pick `lanes` from the vectors laid end to end."""
    if len(vectors) == 1 and list(lanes) == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    # TVM wants at least as many lanes in as out.
    repeats = ceil_div(len(lanes), sum(map(lanes_of, vectors)))
    return tirx.Shuffle(list(vectors) * repeats, [as_index(lane) for lane in lanes])


def narrow(vector: Expr, lanes: int) -> Expr:
    return shuffle([vector], range(lanes))


def intrinsic(name: str, *arguments: Expr) -> Expr:
    """An LLVM intrinsic whose result has the type of its first argument."""
    return tirx.call_llvm_pure_intrin(str(arguments[0].ty.dtype), f"llvm.{name}", *arguments)


def bit_length(number: Expr) -> Expr:
    """As in Python, of an int32 that is not negative."""
    return 32 - tirx.call_llvm_pure_intrin("int32", "llvm.ctlz", number, False)


def multiply_add(left: Expr, right: Expr, addend: Expr) -> Expr:
    if element_type(addend).startswith("float"):
        return intrinsic("fmuladd", left, right, addend)
    return left * right + addend


def offset_at(access: Access, index: Expr) -> Expr:
    """The element offset to which `access` maps `index`."""
    total: Any = 0
    for position, (length, stride) in enumerate(access.dims):
        if stride:
            coordinate = quotient(index, product(n for n, _ in access.dims[position + 1 :]))
            total += (remainder(coordinate, length) if position else coordinate) * stride
    return total
