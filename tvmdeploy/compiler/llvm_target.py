"""A target as TVM and LLVM see it."""

from typing import Any

import tvm
from tvm.target import codegen

from tvmdeploy.errors import UsageError
from tvmdeploy.toolchain.target import CHECKED_FEATURES, Target


def tvm_target(target: Target) -> Any:
    if target.cpu and not codegen.llvm_is_valid_cpu(target.cpu, target.triple):
        raise UsageError(
            f"LLVM knows no CPU {target.cpu!r} for {target.triple}. Check -mcpu and -mtriple."
        )
    options: dict[str, Any] = {"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu}
    if target.attributes:
        options["mattr"] = list(target.attributes)
    if target.arch == "armv7":
        options["mfloat-abi"] = "hard" if target.triple.endswith("hf") else "soft"
    result = tvm.target.Target(options)
    return result.with_host(result)


def required_features(target: Target, resolved: Any) -> frozenset[str]:
    """The instruction set extensions that LLVM may use for the target."""
    enabled = {str(name) for name in codegen.llvm_get_cpu_features(resolved)}
    return CHECKED_FEATURES[target.arch] & enabled
