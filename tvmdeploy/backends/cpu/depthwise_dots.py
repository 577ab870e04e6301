"""The instructions that interleave cells of pixels, and that multiply them by cells of weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.integer_dots import (
    DOTS,
    add_widened,
    add_word_pairs,
    as_type,
    byte_products,
)
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    shuffle,
)

BLOCK = 16  # the channels that are interleaved together


def as_bytes_if_exact(machine: Machine, weight: np.ndarray) -> np.ndarray:
    """Weights of [channel, taps...]. Plain NEON adds two products in 16 bits, which overflows only
    if all four factors are -128."""
    narrow, lowest = weight.astype(np.int8), weight.reshape(len(weight), -1) == -128
    overflows = machine.integer_dot == "widening" and lowest.sum(1).max() > 1
    return narrow if np.array_equal(narrow, weight) and not overflows else weight


class CellType(NamedTuple):
    """Four bytes for sdot or vpdpbusd, two words for pmaddwd, or one of either for smlal."""

    size: int
    has_bytes: bool

    @staticmethod
    def of(machine: Machine, *, has_bytes: bool = True) -> "CellType":
        if has_bytes and machine.integer_dot in ("sdot", "vnni"):
            return CellType(4, has_bytes)
        return CellType(1, has_bytes) if machine.is_arm else CellType(2, has_bytes=False)


class CellDots:
    def __init__(self, code: CpuBuilder, cell: CellType) -> None:
        self._code, self._cell = code, cell
        self.lanes = code.machine.integer_lanes * (2 if cell.size == 1 else 1)
        self.dtype = f"int{cell.size * (8 if cell.has_bytes else 16)}"  # of a whole cell

    def filled(self, number: int, lanes: int) -> Expr:
        """Cells whose pixels all have this value."""
        dtype = self._code.machine.byte_dtype if self._cell.has_bytes else "int16"
        return self._code.let(as_type(constant(number, dtype, self._cell.size * lanes), self.dtype))

    def interleave(self, buffer: Buffer, at: Expr, members: Sequence[Expr]) -> None:
        """Store a block of cells. Four bytes are one store, which is NEON's st4."""
        code, size = self._code, self._cell.size
        members, count = [code.let(each) for each in members], self.lanes if size == 2 else BLOCK
        for start in range(0, BLOCK, count):
            order = [start + n % size * BLOCK + n // size for n in range(size * count)]
            mixed = code.let(shuffle(members, order))
            mixed = mixed if self._cell.has_bytes else cast(mixed, "int16")
            code.store(buffer, at + start, as_type(mixed, self.dtype))

    def sum_from(self, start: Expr) -> "CellSum":
        return CellSum(self._code, self._cell, start)


class CellSum:
    """A vector of int32 sums. It has to be settled before a loop around `add` ends."""

    def __init__(self, code: CpuBuilder, cell: CellType, start: Expr) -> None:
        self._code, self._cell, self._total = code, cell, code.variable(start)
        self._unpaired: Expr = None

    def add(self, values: Expr, weights: Expr) -> None:
        code, machine, total = self._code, self._code.machine, self._total
        if self._cell.size == 4:
            total.set(DOTS[machine.integer_dot].add(code, total.get(), [values], [weights]))
        elif self._cell.size == 2:
            total.set(add_word_pairs(machine, total.get(), values, weights))
        elif not self._cell.has_bytes:
            halves = [
                add_widened(machine, *(shuffle([v], half) for v in (total.get(), values, weights)))
                for half in (range(4), range(4, 8))
            ]
            total.set(shuffle([code.let(half) for half in halves], range(8)))
        elif self._unpaired is None:
            self._unpaired = code.let(byte_products(machine, values, weights))
        else:
            self._unpaired = code.let(self._unpaired + byte_products(machine, values, weights))
            self.settle()

    def settle(self) -> None:
        if self._unpaired is not None:
            self._total.set(self._total.get() + cast(self._unpaired, "int32"))
        self._unpaired = None

    def get(self) -> Expr:
        self.settle()
        return self._code.let(self._total.get())
