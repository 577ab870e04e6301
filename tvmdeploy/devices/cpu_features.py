"""From what the kernel reports to LLVM's names. The runner makes the same tests for itself."""

import struct
from collections.abc import Collection

_AT_HWCAP, _AT_HWCAP2 = 16, 26

# The kernel's name for a capability, as in /proc/cpuinfo, and its place in the auxiliary vector.
_HWCAP_BITS = {
    "aarch64": {
        "asimd": (_AT_HWCAP, 1),
        "atomics": (_AT_HWCAP, 8),
        "fphp": (_AT_HWCAP, 9),
        "asimdhp": (_AT_HWCAP, 10),
        "asimdrdm": (_AT_HWCAP, 12),
        "asimddp": (_AT_HWCAP, 20),
        "sve": (_AT_HWCAP, 22),
        "asimdfhm": (_AT_HWCAP, 23),
        "sve2": (_AT_HWCAP2, 1),
        "i8mm": (_AT_HWCAP2, 13),
        "bf16": (_AT_HWCAP2, 14),
    },
    "armv7": {
        "neon": (_AT_HWCAP, 12),
        "vfpv3": (_AT_HWCAP, 13),
        "vfpv4": (_AT_HWCAP, 16),
        "idiva": (_AT_HWCAP, 17),
        "vfpd32": (_AT_HWCAP, 19),
    },
}

_SPELLED_ALIKE_ON_X86 = (
    *("ssse3", "sse4a", "popcnt", "avx", "avx2", "fma", "fma4", "xop", "f16c", "bmi2", "movbe"),
    *("gfni", "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl", "avx512vbmi"),
    "avx512ifma",
)
_AVX512_WITH_UNDERSCORE = ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq")

# The kernel's capabilities that each of LLVM's features needs.
_NEEDS = {
    "aarch64": {
        "neon": "asimd",
        "lse": "atomics",
        "fullfp16": "fphp asimdhp",
        "rdm": "asimdrdm",
        "dotprod": "asimddp",
        "fp16fml": "asimdfhm",
        **{name: name for name in ("sve", "sve2", "i8mm", "bf16")},
    },
    "armv7": {
        "neon": "neon",
        "vfp3": "vfpv3 vfpd32",
        "vfp4": "vfpv4 vfpd32",
        "hwdiv-arm": "idiva",
    },
    "x86_64": {
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        **{name: name for name in _SPELLED_ALIKE_ON_X86},
        **{f"avx512{name}": f"avx512_{name}" for name in _AVX512_WITH_UNDERSCORE},
    },
}


def cpu_features(arch: str, auxv: bytes, cpuinfo_flags: Collection[str]) -> frozenset[str]:
    """On ARM from HWCAP in `auxv`, which is what a process may use. Otherwise from the flags."""
    present = set(cpuinfo_flags)
    entry = struct.Struct("<II" if arch == "armv7" else "<QQ")
    words = dict(entry.iter_unpack(auxv[: len(auxv) - len(auxv) % entry.size]))
    if arch in _HWCAP_BITS and _AT_HWCAP in words:
        bits = _HWCAP_BITS[arch].items()
        present = {name for name, (word, bit) in bits if words.get(word, 0) >> bit & 1}
    elif arch == "armv7" and "asimd" in present:
        # A 64-bit kernel lists its own capabilities, all of which include the 32-bit ones.
        present = set(_HWCAP_BITS[arch])
    if "neon" in present:
        # NEON needs all 32 registers, which a 64-bit kernel does not mention.
        present.add("vfpd32")
    return frozenset(name for name, needs in _NEEDS[arch].items() if present >= set(needs.split()))
