"""A target as TVM and LLVM see it."""

import functools
from dataclasses import replace
from typing import Any

import tvm
from tvm.target import codegen

from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.errors import UsageError
from tvmdeploy.toolchain.target import BASELINE, CHECKED_FEATURES, Target

# Extensions that LLVM picks by itself for a named CPU, and that the runner cannot test for. The
# kernels gain nothing from them, so they are turned off and a package's feature list is complete.
_UNCHECKED = {
    "x86_64": (
        "avxifma avxneconvert avxvnniint8 avxvnniint16 avx10.1 avx10.2 tbm pclmul vpclmulqdq "
        "egpr ndd nf ccmp cf zu ppx push2pop2"
    ),
    "aarch64": (
        "aes sha3 complxnum fptoint fprcvt cssc mops hbc cmpbr cpa faminmax lut sme sve2p1 "
        "sve-aes sve-b16b16 sve-bitperm sve-sha3 f32mm f64mm"
    ),
    "armv7": "v8 fp-armv8d16sp dotprod bf16 i8mm aes sha2 crc hwdiv",
}
_ESSENTIAL = {"x86_64": "sse2", "aarch64": "neon", "armv7": "neon"}


def tvm_target(target: Target) -> Any:
    if not codegen.llvm_is_valid_cpu(target.cpu, _llvm_triple(target)):
        raise UsageError(
            f"LLVM knows no CPU {target.cpu!r} for {target.triple}. Check -mcpu and -mtriple."
        )
    enabled = _enabled_features(_llvm_target(target, []))
    _check_attributes(target, enabled)
    unwanted = _UNCHECKED[target.arch].split()
    # Many Armv9 phones disable SVE, so only -mattr turns it on.
    if not any(attribute.startswith("+sve") for attribute in target.attributes):
        unwanted.append("sve")
    # On ARMv7, only VFPv4 vouches for the half-float conversions.
    if target.arch == "armv7" and "vfp4" not in enabled:
        unwanted.append("fp16")
    result = _llvm_target(target, [f"-{name}" for name in unwanted if name in enabled])
    return result.with_host(result)


def required_features(target: Target, resolved: Any) -> frozenset[str]:
    """The instruction set extensions that LLVM may use for the target."""
    return CHECKED_FEATURES[target.arch] & _enabled_features(resolved)


@functools.cache
def features_of(target: Target) -> frozenset[str]:
    return required_features(target, tvm_target(target))


def level_for(target: Target, cpu: Target) -> Target:
    """The best of the target's levels that `cpu` can run, or else the baseline."""
    levels = target.levels()
    fitting = (each for each in levels.values() if features_of(each) <= features_of(cpu))
    return next(fitting, levels[BASELINE])


def kernel_target(target: Target, machine: Machine) -> Any:
    """The lowest of the target's levels that has the machine's extensions, without any others."""
    if machine.is_emulated:
        return tvm_target(target)
    levels = reversed(target.levels().values())
    level = next(each for each in levels if machine.features <= features_of(each))
    changes = [f"-{each}" for each in sorted(features_of(level) - machine.features)]
    return tvm_target(replace(level, attributes=(*level.attributes, *changes)))


def _llvm_triple(target: Target) -> str:
    """LLVM takes the parts by position. Without a vendor it sees neither Linux nor Android, and
    would use x18, which Android reserves."""
    return target.triple.replace("-linux", "-unknown-linux")


def _llvm_target(target: Target, more_attributes: list[str]) -> Any:
    options: dict[str, Any] = {"kind": "llvm", "mtriple": _llvm_triple(target), "mcpu": target.cpu}
    if attributes := [*target.attributes, *more_attributes]:
        options["mattr"] = attributes
    if target.arch == "armv7":
        options["mfloat-abi"] = target.float_abi
    if target.opt_level is not None:
        options["opt-level"] = target.opt_level
    return tvm.target.Target(options)


def _enabled_features(resolved: Any) -> frozenset[str]:
    return frozenset(str(name) for name in codegen.llvm_get_cpu_features(resolved))


def _check_attributes(target: Target, enabled: frozenset[str]) -> None:
    # A feature may also be off because a later attribute removed one that it builds on.
    for attribute in reversed(target.attributes):
        if attribute.startswith("-"):
            break
        if attribute[1:] not in enabled:
            raise UsageError(
                f"LLVM knows no feature {attribute[1:]!r} for {target.arch}. Check -mattr."
            )
    essential = _ESSENTIAL[target.arch]
    if essential not in enabled or "soft-float" in enabled:
        raise UsageError(
            f"the kernels need {essential} and hardware floats, which the target {str(target)!r} "
            "turns off. Check -mattr."
        )
