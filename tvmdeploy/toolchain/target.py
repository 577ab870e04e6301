"""What a package is compiled for."""

import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from tvmdeploy.errors import UsageError
from tvmdeploy.toolchain.arm_cores import CORES
from tvmdeploy.toolchain.runner import host_cpu_features
from tvmdeploy.toolchain.target_options import (
    FAST_MATH,
    OPENCL_LIMITS,
    OPENCL_TYPES,
    PORTABLE,
    Options,
)
from tvmdeploy.toolchain.target_syntax import TagFinder, TargetLike, read_kinds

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
# What a portable package holds above its baseline, best first: each level's CPU and extensions.
_LEVELS = {
    "aarch64": {
        "i8mm": ("generic", ("+neon", "+dotprod", "+fullfp16", "+i8mm")),
        "dotprod": ("generic", ("+neon", "+dotprod", "+fullfp16")),
    },
    "x86_64": {"avx512": ("x86-64-v4", ("+avx512vnni",)), "avx2": ("x86-64-v3", ())},
}
_BASELINES = (("generic", ("+neon",)), ("x86-64", ()), ("x86-64-v2", ()))
BASELINE = ""  # the name of the lowest level
# The levels that most devices have. Weights are stored as their kernels read them.
_COMMONEST = ("dotprod", "avx2", BASELINE)

_ARCH_NAMES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_ARCH_NAMES |= dict.fromkeys(("arm", "armv7", "armv7a", "armv7l", "armv8a", "armv8l"), "armv7")
# The ways to spell the last part of a triple, and the one that a package records.
_ENVIRONMENTS_64 = {"": "gnu", "gnu": "gnu", "musl": "musl", "android": "android"}
_ENVIRONMENTS_32 = {"eabi": "gnueabi", "eabihf": "gnueabihf", "android": "androideabi"}
_ENVIRONMENTS_32 |= {
    name: name for name in ("gnueabi", "gnueabihf", "musleabi", "musleabihf", "androideabi")
}
_TRIPLE = re.compile(r"(?P<arch>\w+)(?:-\w+)?-linux(?:-(?P<environment>[a-z]+?)(?:(?<=[di])\d+)?)?")

_IGNORED = dict.fromkeys(FAST_MATH, "the kernels keep NaN, infinity and their accuracy")
_IGNORED["cl-opt"] = "LLVM's global options cannot be set while kernels compile in parallel"
_IGNORED["libs"] = "the kernels call no other library"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenClTarget:
    """A GPU's family, such as "adreno" or "mali", and its limits, with TVM's names and defaults."""

    device: str = ""
    model: str = ""
    max_threads_per_block: int = 256
    max_num_threads: int = 256
    max_shared_memory_per_block: int = 16384
    thread_warp_size: int = 1
    max_function_args: int = 128
    texture_spatial_limit: int = 16384
    texture_depth_limit: int = 2048
    image_base_address_alignment: int = 64
    supports_float16: bool | None = None  # None leaves it to the device or its family
    supports_int64: bool = True

    def __str__(self) -> str:
        values = ((each, getattr(self, each.name)) for each in fields(self))
        changed = [f"-{f.name}={shlex.quote(str(v))}" for f, v in values if v != f.default]
        return " ".join(["opencl", *changed])


@dataclass(frozen=True)
class Target:
    """The CPU, which also runs the host's side of OpenCL kernels, and the GPU if there is one."""

    triple: str  # always ARCH-linux-ENVIRONMENT
    cpu: str
    attributes: tuple[str, ...] = ()
    opt_level: int | None = None
    opencl: OpenClTarget | None = None
    # Written `-keys=amd`. It guides the choice of kernels, and asks nothing of the CPU.
    is_amd: bool = False
    # Likewise written `-keys=cortex-a76`: the ARM core whose caches to plan for, if not `cpu`'s.
    core: str = ""
    # Written `-keys=portable`. Its package ships to many devices, so it is small and has `levels`.
    is_portable: bool = False

    @property
    def arch(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_android(self) -> bool:
        return "android" in self.triple

    @property
    def float_abi(self) -> str:
        """Whether floats are passed in floating-point registers. The FPU computes either way."""
        return "soft" if self.triple.endswith("eabi") else "hard"

    def levels(self) -> dict[str, "Target"]:
        """The single CPUs that its package has kernels for, by name, the best first."""
        own = replace(self, is_portable=False)
        has_levels = self.is_portable and (self.cpu, self.attributes) in _BASELINES
        above = _LEVELS.get(self.arch, {}) if has_levels else {}
        levels = {name: replace(own, cpu=c, attributes=a) for name, (c, a) in above.items()}
        return levels | {BASELINE: own}

    @property
    def commonest_level(self) -> str:
        return next(name for name in _COMMONEST if name in self.levels())

    def __str__(self) -> str:
        text = f"llvm -mtriple={self.triple} -mcpu={self.cpu}"
        if self.attributes:
            text += f" -mattr={','.join(self.attributes)}"
        if self.opt_level is not None:
            text += f" -opt-level={self.opt_level}"
        keys = ["amd"] * self.is_amd + [self.core] * bool(self.core)
        if keys := keys + [PORTABLE] * self.is_portable:
            text += f" -keys={','.join(keys)}"
        return f"{self.opencl}, {text}" if self.opencl else text


def variant_name(device: str, level: str) -> str:
    return device if level == BASELINE else f"{device}-{level}"


def variant_device(name: str) -> str:
    return name.partition("-")[0]


def target_for_device(
    system: str, arch: str, libc: str, features: frozenset[str], core: str = ""
) -> Target:
    """Goes by the reported features, not by a CPU's name: a kernel may hide some of a model's."""
    if arch not in CHECKED_FEATURES:
        raise UsageError(
            f"there is no target for the architecture {arch!r}. Use an x86-64, AArch64 or ARMv7 "
            "device."
        )
    environment = "android" if system == "android" else "musl" if libc == "musl" else "gnu"
    if arch == "armv7":
        environment += "eabi" if system == "android" else "eabihf"
    triple = f"{arch}-linux-{environment}"
    if arch == "x86_64":
        levels = (name for name, needed in _X86_LEVELS.items() if needed <= features)
        level = next(levels, "x86-64")
        dot = {"x86-64-v4": "avx512vnni", "x86-64-v3": "avxvnni"}.get(level)
        attributes = (f"+{dot}",) if dot in features else ()
        return Target(triple, level, attributes, is_amd="sse4a" in features)
    # The kernels are written for NEON's 128 bits, so SVE would only narrow where they run.
    extras = (features & CHECKED_FEATURES[arch]) - {"neon", "sve", "sve2"}
    return Target(triple, "generic", ("+neon", *(f"+{name}" for name in sorted(extras))), core=core)


def host_target() -> Target:
    arch, features = host_cpu_features()
    return target_for_device("linux", arch, "glibc", features)


def parse_target(
    target: TargetLike | None,
    host: TargetLike | None = None,
    *,
    default: Callable[[], Target] = host_target,
    find_tag: TagFinder | None = None,
) -> Target:
    """Without a triple the system is that of `default`, and without a CPU, so is the CPU."""
    kinds = read_kinds(target, host, find_tag)
    for options in kinds.values():
        for name in sorted(_IGNORED.keys() & options.keys()):
            if options[name]:
                _log.warning("the target's -%s is ignored: %s", name, _IGNORED[name])
    opencl = _opencl_target(kinds["opencl"]) if "opencl" in kinds else None
    return replace(_cpu_target(kinds["llvm"], default), opencl=opencl)


def _cpu_target(options: Options, default: Callable[[], Target]) -> Target:
    cpu = options.get("mcpu")
    if options.get("mtriple"):
        target = _baseline(_canonical_triple(options["mtriple"]))
    else:
        target = _baseline(default().triple) if cpu and cpu != "native" else default()
    if cpu == "native":
        target = replace(host_target(), triple=target.triple)
        if target.arch != host_target().arch:
            raise UsageError(
                f"-mcpu=native means this machine, which is not {target.arch}. Name the CPU, or "
                "leave out -mtriple and -mcpu and use --on to ask the device."
            )
    elif cpu and (cpu, target.arch) != ("generic", "x86_64"):
        target = replace(target, cpu=cpu)
    _check_abi(options, target)
    opt_level = options.get("opt-level")
    if opt_level not in (None, 0, 1, 2, 3):
        raise UsageError(f"the target has -opt-level={opt_level}. Use 0 to 3.")
    added = tuple(map(_attribute, options.get("mattr", ())))
    kept = tuple(attribute for attribute in target.attributes if attribute not in added)
    is_amd = target.is_amd or "amd" in options.get("keys", ())
    core = next((key for key in options.get("keys", ()) if key in CORES), target.core)
    target = replace(target, is_amd=is_amd, core=core)
    is_portable = PORTABLE in options.get("keys", ())
    return replace(target, attributes=kept + added, opt_level=opt_level, is_portable=is_portable)


def _baseline(triple: str) -> Target:
    bare = target_for_device("linux", triple.partition("-")[0], "glibc", frozenset())
    return replace(bare, triple=triple)


def _canonical_triple(triple: str) -> str:
    if parts := _TRIPLE.fullmatch(triple):
        arch = _ARCH_NAMES.get(parts["arch"])
        environments = _ENVIRONMENTS_32 if arch == "armv7" else _ENVIRONMENTS_64
        if arch and (environment := environments.get(parts["environment"] or "")):
            return f"{arch}-linux-{environment}"
    raise UsageError(
        f"the triple {triple!r} is not supported. Use an x86_64, aarch64 or armv7 triple for "
        "Linux or Android, such as aarch64-linux-android or armv7-linux-gnueabihf."
    )


def _attribute(text: str) -> str:
    if not re.fullmatch(r"[+-]?\w[\w.-]*", text):
        raise UsageError(f"cannot read {text!r} in -mattr. Write it like -mattr=+neon,-sve.")
    return text if text[0] in "+-" else f"+{text}"


def _check_abi(options: Options, target: Target) -> None:
    """Code for another calling convention than the runner's would compute garbage."""
    float_abi = options.get("mfloat-abi", target.float_abi)
    if float_abi.removesuffix("fp") != target.float_abi:
        raise UsageError(
            f"-mfloat-abi={float_abi} does not suit {target.triple}, whose float ABI is "
            f"{target.float_abi}. Leave the option out: the triple decides."
        )
    if options.get("mabi", "") not in ("", "aapcs", "aapcs-linux"):
        raise UsageError(
            f"-mabi={options['mabi']} is not the runner's calling convention. Leave the option out."
        )


def _opencl_target(options: Options) -> OpenClTarget:
    limits = {name: options[name] for name in OPENCL_LIMITS if name in options}
    for name, value in limits.items():
        if value < 1:
            raise UsageError(f"the target has -{name}={value}. Give it at least 1.")
    families = (key for key in options.get("keys", ()) if key in ("adreno", "mali"))
    device = options.get("device") or next(families, "")
    supported = {name: options[name] for name in OPENCL_TYPES if name in options}
    return OpenClTarget(device, options.get("model", ""), **limits, **supported)
