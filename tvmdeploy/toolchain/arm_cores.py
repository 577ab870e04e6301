"""The known ARM cores: how a device names them, and their caches."""

from collections.abc import Iterable
from typing import NamedTuple

_ARM, _HISILICON, _QUALCOMM, _SAMSUNG = (maker << 24 for maker in (0x41, 0x48, 0x51, 0x53))
_MAKER_BITS, _PART_BITS = 0xFF000000, 0xFFF0


class Core(NamedTuple):
    """Chip makers choose the caches, so these are the smaller of the usual sizes. Of a shared
    second level it is one core's part."""

    l1_kib: int
    l2_kib: int
    parts: tuple[int, ...]  # implementer | part number
    is_little: bool = False


# Under LLVM's names. Qualcomm's Kryo 2xx to 4xx are Arm's cores with other part numbers.
CORES = {
    "cortex-a7": Core(32, 128, (_ARM | 0xC07,), is_little=True),
    "cortex-a9": Core(32, 256, (_ARM | 0xC09,)),
    "cortex-a15": Core(32, 512, (_ARM | 0xC0F,)),
    "cortex-a17": Core(32, 256, (_ARM | 0xC0E, _ARM | 0xC0D)),
    "cortex-a35": Core(16, 128, (_ARM | 0xD04,), is_little=True),
    "cortex-a53": Core(32, 128, (_ARM | 0xD03, _QUALCOMM | 0x801), is_little=True),
    "cortex-a55": Core(
        32, 128, (_ARM | 0xD05, _QUALCOMM | 0x803, _QUALCOMM | 0x805), is_little=True
    ),
    "cortex-a510": Core(32, 128, (_ARM | 0xD46,), is_little=True),
    "cortex-a520": Core(32, 128, (_ARM | 0xD80,), is_little=True),
    "cortex-a57": Core(32, 512, (_ARM | 0xD07,)),
    "cortex-a72": Core(32, 256, (_ARM | 0xD08,)),
    "cortex-a73": Core(32, 256, (_ARM | 0xD09, _QUALCOMM | 0x800)),
    "cortex-a75": Core(64, 256, (_ARM | 0xD0A, _QUALCOMM | 0x802)),
    "cortex-a76": Core(64, 256, (_ARM | 0xD0B, _HISILICON | 0xD40, _QUALCOMM | 0x804)),
    "cortex-a77": Core(64, 256, (_ARM | 0xD0D,)),
    "cortex-a78": Core(32, 256, (_ARM | 0xD41,)),
    "cortex-a78c": Core(32, 256, (_ARM | 0xD4B,)),
    "cortex-a710": Core(32, 256, (_ARM | 0xD47,)),
    "cortex-a715": Core(32, 256, (_ARM | 0xD4D,)),
    "cortex-a720": Core(32, 256, (_ARM | 0xD81,)),
    "cortex-a725": Core(32, 256, (_ARM | 0xD87,)),
    "cortex-x1": Core(64, 512, (_ARM | 0xD44,)),
    "cortex-x2": Core(64, 512, (_ARM | 0xD48,)),
    "cortex-x3": Core(64, 512, (_ARM | 0xD4E,)),
    "cortex-x4": Core(64, 1024, (_ARM | 0xD82,)),
    "cortex-x925": Core(64, 2048, (_ARM | 0xD85,)),
    "neoverse-n1": Core(64, 1024, (_ARM | 0xD0C,)),
    "neoverse-n2": Core(64, 512, (_ARM | 0xD49,)),
    "neoverse-v1": Core(64, 1024, (_ARM | 0xD40,)),
    "neoverse-v2": Core(64, 1024, (_ARM | 0xD4F,)),
    "kryo": Core(24, 256, (_QUALCOMM | 0x201, _QUALCOMM | 0x205, _QUALCOMM | 0x211)),
    "oryon-1": Core(64, 2048, (_QUALCOMM | 0x001, _QUALCOMM | 0x002)),
    "exynos-m1": Core(32, 512, (_SAMSUNG | 0x001,)),
    "exynos-m3": Core(64, 512, (_SAMSUNG | 0x002,)),
    "exynos-m4": Core(64, 512, (_SAMSUNG | 0x003,)),
    "exynos-m5": Core(64, 512, (_SAMSUNG | 0x004,)),
}
# For any other core, and for a package that has to suit them all.
USUAL_CORE = Core(32, 256, ())

_NAMES = {part: name for name, core in CORES.items() for part in core.parts}


def core_to_plan_for(midrs: Iterable[int]) -> str:
    """Of a chip's big cores, which do most of the work, the one with the smallest caches. It is
    empty if some core is unknown."""
    names = {_NAMES.get(midr & _MAKER_BITS | (midr & _PART_BITS) >> 4, "") for midr in midrs}
    if "" in names:
        return ""
    return min(
        sorted(names),
        key=lambda name: (CORES[name].is_little, CORES[name].l2_kib, CORES[name].l1_kib),
        default="",
    )
