"""What a package is compiled for, and the `--target` text that says so."""

import shlex
from dataclasses import dataclass

from tvmdeploy.errors import UsageError
from tvmdeploy.toolchain.runner import host_cpu_features

# The extensions that the runner can test for, under LLVM's names.
CHECKED_FEATURES = {
    "x86_64": frozenset(
        {"sse3", "ssse3", "sse4.1", "sse4.2", "sse4a", "popcnt", "avx", "avx2", "fma", "fma4"}
        | {"xop", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "gfni", "avxvnni", "avx512f"}
        | {"avx512dq", "avx512cd", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16"}
        | {"avx512fp16", "avx512vbmi", "avx512vbmi2", "avx512ifma", "avx512bitalg"}
        | {"avx512vpopcntdq"}
    ),
    "aarch64": frozenset(
        {"neon", "fullfp16", "fp16fml", "dotprod", "i8mm", "bf16", "rdm", "sve", "sve2"}
    ),
    "armv7": frozenset({"neon", "vfp3", "vfp4", "hwdiv-arm"}),
}

_X86_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_X86_V3 = _X86_V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_X86_V4 = _X86_V3 | {"avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl"}
_X86_LEVELS = {"x86-64-v4": _X86_V4, "x86-64-v3": _X86_V3, "x86-64-v2": _X86_V2}

_LINUX_TRIPLES = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "armv7": "armv7-linux-gnueabihf",
}
_ARCH_NAMES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_ARCH_NAMES |= dict.fromkeys(("arm", "armv7", "armv7a", "armv7l"), "armv7")
_EXAMPLE = '"llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"'


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    attributes: tuple[str, ...] = ()

    @property
    def arch(self) -> str:
        return _ARCH_NAMES[self.triple.partition("-")[0]]

    @property
    def is_android(self) -> bool:
        return "android" in self.triple

    def __str__(self) -> str:
        text = f"llvm -mtriple={self.triple} -mcpu={self.cpu}"
        return f"{text} -mattr={','.join(self.attributes)}" if self.attributes else text


def target_for_cpu(arch: str, features: frozenset[str]) -> Target:
    """Goes by features, not by the CPU's name: a virtual machine may hide some of a model's."""
    triple = _LINUX_TRIPLES[arch]
    if arch == "x86_64":
        levels = (name for name, needed in _X86_LEVELS.items() if needed <= features)
        return Target(triple, next(levels, "x86-64"))
    return Target(triple, "generic", ("+neon",))


def parse_target(text: str | None) -> Target:
    """Without a triple the target is this machine's system, and without a CPU, its CPU too."""
    try:
        kind, *words = shlex.split(text or "llvm")
    except ValueError as error:
        raise UsageError(f"cannot read the target {text!r}. Write it like {_EXAMPLE}.") from error
    if kind != "llvm":
        raise UsageError(f"the target kind {kind!r} is not supported. Write it like {_EXAMPLE}.")
    options = {}
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or name not in ("mtriple", "mcpu", "mattr") or not value:
            raise UsageError(
                f"the target has an unknown option {word!r}. Use -mtriple=, -mcpu= or -mattr=."
            )
        options[name] = value
    attributes = tuple(options["mattr"].split(",")) if "mattr" in options else ()
    if "mtriple" not in options:
        host = target_for_cpu(*host_cpu_features())
        return Target(host.triple, options.get("mcpu", host.cpu), host.attributes + attributes)
    arch = _ARCH_NAMES.get(options["mtriple"].partition("-")[0])
    if arch is None or "linux" not in options["mtriple"]:
        raise UsageError(
            f"the triple {options['mtriple']!r} is not supported. "
            "Use an x86_64, aarch64 or armv7 triple for Linux or Android."
        )
    baseline = target_for_cpu(arch, frozenset())
    cpu = options.get("mcpu", baseline.cpu)
    return Target(options["mtriple"], cpu, baseline.attributes + attributes)
