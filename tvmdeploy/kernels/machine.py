"""What the templates need to know about a CPU."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Machine:
    arch: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int

    device: ClassVar[str] = "cpu"

    @staticmethod
    def of(arch: str, features: frozenset[str]) -> "Machine":
        """Cache sizes are those of the smaller common cores with each instruction set."""
        if arch == "aarch64":
            return Machine(arch, 16, 32, 32 << 10, 256 << 10)
        if arch == "armv7":
            return Machine(arch, 16, 16, 32 << 10, 256 << 10)
        if "avx512f" in features:
            return Machine(arch, 64, 32, 32 << 10, 1024 << 10)
        return Machine(arch, 32 if "avx" in features else 16, 16, 32 << 10, 512 << 10)

    @property
    def is_arm(self) -> bool:
        return self.arch in ("aarch64", "armv7")

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether one lane of a register is a cheaper factor than a value in memory."""
        return self.is_arm

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize
