"""Looks up each byte of a vector in a table of 256, with the CPU's byte shuffles."""

from collections.abc import Callable

from tvm import tirx

from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.byte_groups import cut
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    element_type,
    intrinsic,
    lanes_of,
    reinterpret,
    shuffle,
)
from tvmdeploy.backends.tir.transpose import widen

_ROW = 16  # the entries that one 128-bit register holds
_PSHUFB = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def look_up(code: KernelBuilder, machine: Machine, table: Buffer, picks: Expr) -> Expr:
    """`picks` are uint8."""
    lanes, method = lanes_of(picks), _method(machine)
    with code.partial(None):  # every byte is inside the table
        if method is None:
            return _one_by_one(code, table, picks)
        width = min(machine.byte_lanes, max(_ROW, 1 << (lanes - 1).bit_length()))
        parts = (cut([picks], at, min(width, lanes - at)) for at in range(0, lanes, width))
        found = [code.let(method(code, table, code.let(widen(part, width)))) for part in parts]
        return cut(found, 0, lanes)


def _method(machine: Machine) -> Callable[[KernelBuilder, Buffer, Expr], Expr] | None:
    if machine.is_emulated:
        return None
    if machine.arch == "aarch64":
        return _with_tbl
    return _with_pshufb if "ssse3" in machine.features else None


def _one_by_one(code: KernelBuilder, table: Buffer, picks: Expr) -> Expr:
    lanes = lanes_of(picks)
    held = code.stack_array("uint8", lanes)
    found = code.stack_array(element_type(code.load(table, 0)), lanes)
    code.store(held, 0, picks)
    with code.loop(lanes) as lane:
        code.store(found, lane, code.load(table, cast(code.load(held, lane), "int32")))
    return code.load(found, 0, lanes)


def _with_tbl(code: KernelBuilder, table: Buffer, picks: Expr) -> Expr:
    """An instruction reads 64 entries. For other picks, tbl gives 0 and tbx keeps what it had."""

    def quarter(first: int) -> list[Expr]:
        rows = [code.load(table, first + at, _ROW) for at in range(0, 64, _ROW)]
        return [*rows, picks ^ constant_like(picks, first)]

    low, high = (
        intrinsic(
            "aarch64.neon.tbx4", intrinsic("aarch64.neon.tbl4", *quarter(at)), *quarter(at + 64)
        )
        for at in (0, 128)
    )
    return low | high


def _with_pshufb(code: KernelBuilder, table: Buffer, picks: Expr) -> Expr:
    """pshufb reads 16 entries, or gives 0 if a pick's top bit is set. Blends settle bits 4 to 6."""
    lanes = lanes_of(picks)
    flipped = code.let(picks ^ constant_like(picks, 128))
    shifted = [picks]
    for _ in range(3):
        shifted.append(code.let(shifted[-1] + shifted[-1]))

    def row(first: int, indices: Expr) -> Expr:
        entries = shuffle([code.load(table, first, _ROW)], [*range(_ROW)] * (lanes // _ROW))
        return intrinsic(f"x86.{_PSHUFB[lanes]}", entries, indices)

    def chosen(first: int, level: int) -> Expr:
        if level == len(shifted):
            return code.let(row(first, picks) | row(first + 128, flipped))
        low, high = (chosen(first + at, level + 1) for at in (0, 128 >> level))
        signs = reinterpret(shifted[level], "int8")
        return code.let(tirx.Select(signs < constant_like(signs, 0), high, low))

    return chosen(0, 1)
