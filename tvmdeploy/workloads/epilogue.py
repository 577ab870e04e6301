"""Element-wise work that a kernel does on each result before it stores it."""

from dataclasses import dataclass

from tvmdeploy.sizes import Size
from tvmdeploy.workloads.access import Access


@dataclass(frozen=True)
class Lookup:
    """An axis of an operand that is indexed by a computed value."""

    length: Size
    stride: Size
    checked: bool  # the index may be negative or out of range


@dataclass(frozen=True)
class Instruction:
    """One value of an epilogue. `arguments` are the positions of earlier instructions.

    Besides the element-wise functions there are "result", the workload's own value; "constant",
    whose bytes are `literal`; "load", an element of `operand`; "take", a load whose `lookups` are
    indexed by the arguments; and "table", the entry for a uint8 among the 256 bytes of `operand`.
    """

    function: str
    dtype: str
    arguments: tuple[int, ...] = ()
    operand: int | None = None
    literal: bytes = b""
    lookups: tuple[Lookup, ...] = ()


@dataclass(frozen=True)
class Operand:
    """A kernel argument, and where in it each index of the workload's domain falls."""

    dtype: str
    count: Size
    access: Access
    origin: Size = 0  # not 0 if some stride is negative


@dataclass(frozen=True)
class Epilogue:
    instructions: tuple[Instruction, ...]  # the last one is stored
    operands: tuple[Operand, ...]
    output: Operand

    @property
    def accesses(self) -> list[Access]:
        return [operand.access for operand in (*self.operands, self.output)]
