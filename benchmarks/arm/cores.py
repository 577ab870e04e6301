"""The modelled cores."""

from collections.abc import Iterable
from dataclasses import dataclass

_V8 = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
_V82 = f"{_V8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@dataclass(frozen=True)
class Core:
    """`emulated` is qemu's CPU and `model` is llvm-mca's. Peers read the rest in /proc/cpuinfo."""

    name: str
    emulated: str
    model: str
    part: int
    features: str

    @property
    def has_float16(self) -> bool:
        return "asimdhp" in self.features

    def cpuinfo(self, count: int) -> str:
        fields = f"Features\t: {self.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        fields += f"CPU variant\t: 0x1\nCPU part\t: {self.part:#x}\nCPU revision\t: 0\n"
        return "".join(f"processor\t: {index}\n{fields}\n" for index in range(count))


# qemu has no A55, whose extensions are the A76's. llvm-mca takes an A76 for an A57, so its twin for
# servers stands in. Many Armv9 phones disable SVE.
CORES = {
    core.name: core
    for core in (
        Core("a53", "cortex-a53", "cortex-a53", 0xD03, _V8),
        Core("a55", "cortex-a76", "cortex-a55", 0xD05, _V82),
        Core("a76", "cortex-a76", "neoverse-n1", 0xD0B, _V82),
        Core(
            "x2", "max,sve=off,sme=off,pauth=off", "cortex-x2", 0xD48, f"{_V82} asimdfhm i8mm bf16"
        ),
    )
}


def by_extensions(cores: Iterable[Core]) -> list[list[Core]]:
    """Cores with the same extensions run the same code of a package, so one run serves them."""
    groups: dict[str, list[Core]] = {}
    for core in cores:
        groups.setdefault(core.emulated, []).append(core)
    return list(groups.values())
