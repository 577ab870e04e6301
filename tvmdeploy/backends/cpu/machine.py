"""What the templates need to know about a CPU."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tvmdeploy.backends.processor import Processor
from tvmdeploy.toolchain.arm_cores import CORES, USUAL_CORE

# The AArch64 extensions that a kernel is compiled with only if it asks for them.
ON_REQUEST = frozenset({"fullfp16", "fp16fml", "dotprod", "i8mm", "bf16", "rdm"})


@dataclass(frozen=True)
class Machine(Processor):
    arch: str
    l1_bytes: int
    l2_bytes: int
    features: frozenset[str] = field(default=frozenset(), kw_only=True, repr=False)
    # The best of `integer_dots.DOTS`, and its int32 lanes.
    integer_dot: str = field(default="", kw_only=True)
    integer_lanes: int = field(default=4, kw_only=True)
    has_byte_matrices: bool = field(default=False, kw_only=True)  # ARM's i8mm
    # AMD's cores add beside their multipliers. Intel's do both in the same units.
    has_spare_adders: bool = field(default=False, kw_only=True)
    # Its kernels are compiled for another CPU, to be checked there, so they use no intrinsics.
    is_emulated: bool = field(default=False, kw_only=True, repr=False)

    @staticmethod
    def of(
        arch: str, features: frozenset[str], *, is_amd: bool = False, core: str = ""
    ) -> "Machine":
        if arch == "x86_64":
            is_vnni = features & {"avx512vnni", "avxvnni"}
            dot = "vnni" if is_vnni else "byte_pairs" if "ssse3" in features else "words"
            wide = "avx512vnni" in features or ("avx512bw" in features and not is_vnni)
            lanes = 16 if wide else 8 if "avx2" in features else 4
        else:
            dot, lanes = "sdot" if "dotprod" in features else "widening", 4
        return replace(
            Machine._sized(arch, features, core),
            features=features,
            integer_dot=dot,
            integer_lanes=lanes,
            has_byte_matrices="i8mm" in features,
            has_half_arithmetic="fullfp16" in features,
            has_spare_adders=is_amd or "sse4a" in features,
            converts_half=arch == "aarch64" or bool(features & {"f16c", "vfp4"}),
        )

    @staticmethod
    def _sized(arch: str, features: frozenset[str], core: str) -> "Machine":
        """On x86, cache sizes are those of the smaller common cores with each instruction set."""
        if arch != "x86_64":
            known, registers = CORES.get(core, USUAL_CORE), 32 if arch == "aarch64" else 16
            return Machine(16, registers, arch, known.l1_kib << 10, known.l2_kib << 10)
        if "avx512f" in features:
            return Machine(64, 32, arch, 32 << 10, 1024 << 10)
        return Machine(32 if "avx" in features else 16, 16, arch, 32 << 10, 512 << 10)

    def limited_to(self, extensions: frozenset[str]) -> "Machine":
        """What a kernel that asks for these is compiled for. Others then serve every core."""
        if self.arch != "aarch64" or "sve" in self.features:  # SVE builds on the others
            return self
        needed = extensions | ({"fullfp16"} if "fp16fml" in extensions else set())
        plain = Machine.of(self.arch, self.features - (ON_REQUEST - needed))
        return replace(
            self,
            features=plain.features,
            integer_dot=plain.integer_dot,
            has_byte_matrices=plain.has_byte_matrices,
            has_half_arithmetic=plain.has_half_arithmetic,
        )

    @property
    def for_any_core(self) -> Self:
        if not self.is_arm:
            return self
        return replace(self, l1_bytes=USUAL_CORE.l1_kib << 10, l2_bytes=USUAL_CORE.l2_kib << 10)

    @property
    def is_arm(self) -> bool:
        return self.arch in ("aarch64", "armv7")

    @property
    def prefetches_outputs(self) -> bool:
        return not self.is_arm

    @property
    def interleaved_chains(self) -> int:
        """x86 then also loads each constant once for all of them."""
        return 1 if self.is_arm else 4

    @property
    def starts_from_bias(self) -> bool:
        return True

    @property
    def multiplies_by_lane(self) -> bool:
        return self.is_arm

    @property
    def byte_lanes(self) -> int:
        return 4 * self.integer_lanes

    @property
    def has_fma(self) -> bool:
        return not self.is_emulated and (self.arch == "aarch64" or "fma" in self.features)

    @property
    def truncates_cheaply(self) -> bool:
        return self.is_arm

    def max_keeps_nan(self, dtype: str) -> bool:
        """ARMv7 has none for float64, and LLVM aborts when it is asked for one."""
        return self.arch == "aarch64" or (self.is_arm and dtype != "float64")

    @property
    def byte_dtype(self) -> str:
        """The type of the tensors that its integer products multiply by int8 weights."""
        return "int8" if self.is_arm else "uint8"

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize
