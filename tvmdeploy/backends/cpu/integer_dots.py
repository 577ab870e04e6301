"""The ways in which instruction sets add products of bytes to each 32-bit lane.

Each is exact. `prepare_row` and `prepare_weights` do what the tile's rows and vectors can share.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.emulated_dots import emulated_dot, emulated_matrices
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    element_type,
    lanes_of,
    narrow,
    shuffle,
    spread,
    vector_type,
)
from tvmdeploy.sizes import Size, fixed
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES


def innermost_run(depth: Access) -> tuple[int, Size]:
    run, stride = depth.dims[-1] if depth.dims else (1, 1)
    return fixed(run), stride


def as_type(value: Expr, dtype: str) -> Expr:
    """The same bits, in as many lanes of `dtype` as they fill."""
    size = int(value.ty.dtype.bits) * lanes_of(value)
    return tirx.reinterpret(vector_type(dtype, size // (8 * np.dtype(dtype).itemsize)), value)


def _call(dtype: str, lanes: int, name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *arguments)


def add_word_pairs(machine: Machine, total: Expr, left: Expr, right: Expr) -> Expr:
    """x86's pmaddwd: each lane gains the products of its two int16 halves."""
    lanes = lanes_of(total)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    words = [as_type(each, "int16") for each in (left, right)]
    if machine.is_emulated:
        return total + emulated_dot(words[0], words[1], lanes)
    if machine.integer_dot == "vnni":
        return _call("int32", lanes, f"x86.avx512.vpdpwssd.{32 * lanes}", total, *words)
    return total + _call("int32", lanes, f"x86.{name}", *words)


def add_widened(machine: Machine, total: Expr, left: Expr, right: Expr) -> Expr:
    """NEON's smlal, on four int16 lanes."""
    if machine.is_emulated:
        return total + cast(left, "int32") * cast(right, "int32")
    name = "aarch64.neon.smull" if machine.arch == "aarch64" else "arm.neon.vmulls"
    return total + _call("int32", 4, name, left, right)


def byte_products(machine: Machine, left: Expr, right: Expr) -> Expr:
    """NEON's smull, on eight bytes."""
    if machine.is_emulated:
        return cast(left, "int16") * cast(right, "int16")
    name = "aarch64.neon.smull" if machine.arch == "aarch64" else "arm.neon.vmulls"
    return _call("int16", 8, name, left, right)


def byte_pair_products(code: CpuBuilder, unsigned: Expr, signed: Expr) -> Expr:
    """x86's pmaddubsw: the products of neighbouring bytes are added in int16, which saturates."""
    left, right = as_type(unsigned, "int8"), as_type(signed, "int8")
    lanes = lanes_of(left) // 2
    if code.machine.is_emulated:
        products = cast(as_type(unsigned, "uint8"), "int32") * cast(right, "int32")
        even, odd = (shuffle([products], range(at, 2 * lanes, 2)) for at in range(2))
        low, high = (constant(end, "int32", lanes) for end in (-(2**15), 2**15 - 1))
        return code.let(cast(tirx.Min(tirx.Max(even + odd, low), high), "int16"))
    name = {8: "ssse3.pmadd.ub.sw.128", 16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}[lanes]
    return _call("int16", lanes, f"x86.{name}", left, right)


def shuffle_bytes(code: CpuBuilder, value: Expr, order: Expr) -> Expr:
    """x86's pshufb, as int32: each 16 bytes are picked from by the same 16 of `order`."""
    value, lanes = as_type(value, "uint8"), lanes_of(order)
    if not code.machine.is_emulated:
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b"}[lanes]
        return code.let(as_type(_call("uint8", lanes, f"x86.{name}", value, order), "int32"))
    given, picks = (code.stack_array("uint8", lanes) for _ in range(2))
    code.store(given, 0, value)
    code.store(picks, 0, order)
    with code.loop(lanes) as lane:
        code.store(
            picks, lane, code.load(given, (lane & 16) + cast(code.load(picks, lane), "int32"))
        )
    return code.let(as_type(code.load(picks, 0, lanes), "int32"))


def add_byte_matrices(machine: Machine, total: Expr, rows: Expr, columns: Expr) -> Expr:
    """ARM's smmla: `total` is two rows by two columns, and each of those is eight signed bytes."""
    if not machine.is_emulated:
        factors = (as_type(each, "int8") for each in (rows, columns))
        return _call("int32", 4, "aarch64.neon.smmla", total, *factors)
    return total + emulated_matrices(as_type(rows, "int32"), as_type(columns, "int32"))


class Dot(ABC):
    cost = 1.0  # relative to a float multiply-add of the same width
    group = DOT_BYTES  # bytes of the depth that one `add` takes

    @abstractmethod
    def spare_registers(self, rows: int, vectors: int) -> int: ...

    @abstractmethod
    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr: ...

    def prepare_row(self, code: CpuBuilder, groups: Expr, which: int, lanes: int) -> list[Expr]:
        """`groups` holds a group of bytes in each lane, and `which` is the one to use."""
        if lanes_of(groups) == 1:
            return [code.let(spread(groups, lanes))]
        return [code.let(shuffle([groups], [which] * lanes))]

    def prepare_weights(self, code: CpuBuilder, weights: Expr) -> list[Expr]:
        return [weights]

    def arrange(self, packed: np.ndarray, lanes: int) -> np.ndarray:
        """The packed int32 weights, in the order that `add` wants within each vector."""
        return packed


class _Vnni(Dot):
    def spare_registers(self, rows: int, vectors: int) -> int:
        return vectors + 1

    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr:
        lanes = lanes_of(total)
        if code.machine.is_emulated:
            unsigned = as_type(narrow(row[0], lanes), "uint8")
            return total + emulated_dot(unsigned, as_type(narrow(weights[0], lanes), "int8"), lanes)
        factors = (as_type(narrow(each[0], lanes), "int8") for each in (row, weights))
        return _call("int32", lanes, f"x86.avx512.vpdpbusd.{32 * lanes}", total, *factors)


class _BytePairs(Dot):
    """pmaddubsw, whose 16-bit sums saturate unless `pairs_cannot_saturate`."""

    cost = 1.8

    def spare_registers(self, rows: int, vectors: int) -> int:
        return vectors + 3

    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr:
        pairs = byte_pair_products(code, row[0], weights[0])
        return add_word_pairs(code.machine, total, pairs, constant(1, "int16", lanes_of(pairs)))


class _Words(Dot):
    """pmaddwd, on two bytes that are widened to words."""

    cost = 2.25
    group = 2

    def spare_registers(self, rows: int, vectors: int) -> int:
        return vectors + 2

    def prepare_row(self, code: CpuBuilder, groups: Expr, which: int, lanes: int) -> list[Expr]:
        (row,) = super().prepare_row(code, groups, which, lanes)
        if element_type(row) == "int32":  # the rows were widened ahead
            return [row]
        return [code.let(cast(as_type(row, "uint8"), "int16"))]

    def prepare_weights(self, code: CpuBuilder, weights: Expr) -> list[Expr]:
        return [code.let(cast(as_type(weights, "int8"), "int16"))]

    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr:
        return add_word_pairs(code.machine, total, row[0], weights[0])


class _Sdot(Dot):
    def spare_registers(self, rows: int, vectors: int) -> int:
        return rows + vectors

    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr:
        factors = [as_type(each[0], "int8") for each in (weights, row)]
        if code.machine.is_emulated:
            return total + emulated_dot(factors[0], factors[1], 4)
        return _call("int32", 4, "aarch64.neon.sdot", total, *factors)


class _Widening(Dot):
    """Plain NEON: both sides become int16, and each byte of a row multiplies four columns."""

    cost = 4.0

    def spare_registers(self, rows: int, vectors: int) -> int:
        return 2 * vectors + rows + 1

    def prepare_row(self, code: CpuBuilder, groups: Expr, which: int, lanes: int) -> list[Expr]:
        words = code.let(cast(as_type(groups, "int8"), "int16"))
        return [shuffle([words], [which * DOT_BYTES + byte] * lanes) for byte in range(DOT_BYTES)]

    def prepare_weights(self, code: CpuBuilder, weights: Expr) -> list[Expr]:
        octets = code.let(as_type(weights, "int8"))
        halves = [code.let(cast(shuffle([octets], range(at, at + 8)), "int16")) for at in (0, 8)]
        return [shuffle([half], range(at, at + 4)) for half in halves for at in (0, 4)]

    def add(
        self, code: CpuBuilder, total: Expr, row: Sequence[Expr], weights: Sequence[Expr]
    ) -> Expr:
        for left, right in zip(row, weights, strict=True):
            total = code.let(add_widened(code.machine, total, right, left))
        return total

    def arrange(self, packed: np.ndarray, lanes: int) -> np.ndarray:
        by_byte = packed.view(np.int8).reshape(-1, lanes, DOT_BYTES).swapaxes(1, 2)
        return np.ascontiguousarray(by_byte).reshape(-1).view(np.int32)


DOTS: dict[str, Dot] = {
    "vnni": _Vnni(),
    "byte_pairs": _BytePairs(),
    "words": _Words(),
    "sdot": _Sdot(),
    "widening": _Widening(),
}


def pairs_cannot_saturate(groups: np.ndarray) -> bool:
    """Whether any two neighbouring weights, each times 0 to 255, add up within int16."""
    pairs = groups.reshape(-1, 2).astype(np.int16)
    high, low = (side(pairs, 0) for side in (np.maximum, np.minimum))
    largest = max(int((high[:, 0] + high[:, 1]).max()), -int((low[:, 0] + low[:, 1]).min()))
    return 255 * largest <= np.iinfo(np.int16).max
