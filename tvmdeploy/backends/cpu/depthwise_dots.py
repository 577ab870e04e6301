"""The instructions that interleave cells of pixels, and that multiply them by cells of weights."""

from collections.abc import Sequence

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.integer_dots import DOTS, add_widened, add_word_pairs, as_type
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, cast, constant, shuffle

BLOCK = 16  # the channels that are interleaved together


def cell_size(machine: Machine, *, has_bytes: bool) -> int:
    """Four bytes for sdot or vpdpbusd, two words for pmaddwd, or one word for smlal."""
    if has_bytes and machine.integer_dot in ("sdot", "vnni"):
        return 4
    return 1 if machine.is_arm else 2


def cell_lanes(machine: Machine, size: int) -> int:
    """The cells in a vector."""
    return machine.integer_lanes * (2 if size == 1 else 1)


class CellDots:
    def __init__(self, code: CpuBuilder, size: int) -> None:
        self._code, self._size = code, size
        self.lanes = cell_lanes(code.machine, size)
        self.dtype = "int16" if size == 1 else "int32"  # of a whole cell

    def filled(self, number: int, lanes: int) -> Expr:
        """Cells whose pixels all have this value."""
        dtype = self._code.machine.byte_dtype if self._size == 4 else "int16"
        return self._code.let(as_type(constant(number, dtype, self._size * lanes), self.dtype))

    def interleave(self, buffer: Buffer, at: Expr, members: Sequence[Expr]) -> None:
        """Store a block of cells. Bytes are one store, which is NEON's st4."""
        code, size = self._code, self._size
        members, count = [code.let(each) for each in members], self.lanes if size == 2 else BLOCK
        for start in range(0, BLOCK, count):
            order = [start + n % size * BLOCK + n // size for n in range(size * count)]
            mixed = code.let(shuffle(members, order))
            mixed = mixed if size == 4 else cast(mixed, "int16")
            code.store(buffer, at + start, as_type(mixed, self.dtype))

    def add(self, total: Expr, values: Expr, weights: Expr) -> Expr:
        code, machine = self._code, self._code.machine
        if self._size == 4:
            return DOTS[machine.integer_dot].add(code, total, [values], [weights])
        if self._size == 2:
            return add_word_pairs(machine, total, values, weights)
        halves = [
            add_widened(machine, *(shuffle([each], half) for each in (total, values, weights)))
            for half in (range(4), range(4, 8))
        ]
        return shuffle([code.let(half) for half in halves], range(8))
