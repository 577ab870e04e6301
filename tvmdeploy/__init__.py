"""Compile a trained model with TVM, then run and measure it on a phone or board.

package = tvmdeploy.compile("net.onnx", "net.tar", input_shapes={"x": (1, 3, 224, 224)})
outputs = tvmdeploy.run(package, {"x": x}, on="adb").outputs
outputs = tvmdeploy.Session(package).run({"x": x})  # in this process
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tvmdeploy.errors import (
    CheckError,
    DeviceError,
    Error,
    InputError,
    InterruptedRunError,
    MissingDependencyError,
    UsageError,
)
from tvmdeploy.version import __version__

# ONNX Runtime reports to Microsoft unless this is set when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from tvmdeploy.api.compile import compile_model as compile
    from tvmdeploy.api.generate import Generated
    from tvmdeploy.api.generate import generate_text as generate
    from tvmdeploy.api.run import run_package as run
    from tvmdeploy.api.tune import tune_model as tune
    from tvmdeploy.api.verify import verify_package as verify
    from tvmdeploy.embedding.generator import Generator
    from tvmdeploy.embedding.session import Session
    from tvmdeploy.execution.report import Result
    from tvmdeploy.package import Package
    from tvmdeploy.toolchain.aar import write_aar

__all__ = [
    "CheckError",
    "DeviceError",
    "Error",
    "Generated",
    "Generator",
    "InputError",
    "InterruptedRunError",
    "MissingDependencyError",
    "Package",
    "Result",
    "Session",
    "UsageError",
    "__version__",
    "compile",
    "generate",
    "run",
    "tune",
    "verify",
    "write_aar",
]

# Imported on first use, so that `--help` loads no numpy and running a package loads no TVM.
# No submodule may take one of these names: importing it would replace the attribute.
_LAZY = {
    "compile": ("tvmdeploy.api.compile", "compile_model"),
    "generate": ("tvmdeploy.api.generate", "generate_text"),
    "run": ("tvmdeploy.api.run", "run_package"),
    "tune": ("tvmdeploy.api.tune", "tune_model"),
    "verify": ("tvmdeploy.api.verify", "verify_package"),
    "write_aar": ("tvmdeploy.toolchain.aar", "write_aar"),
    "Generated": ("tvmdeploy.api.generate", "Generated"),
    "Generator": ("tvmdeploy.embedding.generator", "Generator"),
    "Package": ("tvmdeploy.package", "Package"),
    "Result": ("tvmdeploy.execution.report", "Result"),
    "Session": ("tvmdeploy.embedding.session", "Session"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tvmdeploy' has no attribute {name!r}")
    module, attribute = _LAZY[name]
    return getattr(importlib.import_module(module), attribute)


def __dir__() -> list[str]:
    return __all__
