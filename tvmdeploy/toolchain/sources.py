"""The runner's C++ sources, which the wheel carries."""

import functools
import re
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError


@functools.cache
def runner_sources() -> Path:
    """Inside the installed package, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "runner_cpp", package.parent / "runner_cpp"):
        if (folder / "tools" / "rtvm.cc").is_file():
            return folder
    raise MissingDependencyError(
        f"the runner's sources are not in {package}. Reinstall tvmdeploy with pip."
    )


@functools.cache
def kernel_imports() -> frozenset[str]:
    """The functions that mod.so may import: the list behind the static runner's table."""
    text = (runner_sources() / "src" / "runtime" / "kernel_imports.inc").read_text()
    entries = re.findall(r"^(FUNCTION|MATH)\((\w+)", text, re.MULTILINE)
    single_precision = {f"{name}f" for kind, name in entries if kind == "MATH"}
    return frozenset({name for _, name in entries} | single_precision)
