"""Finding the native runner, and asking it about this machine."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tvmdeploy.errors import InputError, MissingDependencyError
from tvmdeploy.package import PackageTarget

RUNNER_NAME = "rtvm"

_PROBE_TIMEOUT_S = 30
_REINSTALL = "Reinstall tvmdeploy with pip, which builds it."


@functools.cache
def host_runner() -> Path:
    """The rtvm for this machine. The one installed with this code wins over any on PATH."""
    for candidate in _candidates():
        if candidate.is_file() and os.access(candidate, os.X_OK):
            return candidate.resolve()
    raise MissingDependencyError(
        f"the native runner {RUNNER_NAME} is neither beside {sys.executable} nor on PATH. "
        + _REINSTALL
    )


def runner_for(target: PackageTarget) -> Path:
    """The runner to deploy with a package. Whether the CPU suits it is for that runner to say."""
    host_arch, _ = host_cpu_features()
    if target.arch != host_arch:
        raise InputError(
            f"the package is compiled for {target.arch}, and tvmdeploy has a runner only for "
            f"{host_arch}. Compile without --target, or build rtvm for the device and run it there."
        )
    return host_runner()


@functools.cache
def host_cpu_features() -> tuple[str, frozenset[str]]:
    """This machine's architecture and usable CPU features, under LLVM's names."""
    runner = host_runner()
    try:
        process = subprocess.run(
            [runner, "--probe"], capture_output=True, check=True, timeout=_PROBE_TIMEOUT_S
        )
        probe = json.loads(process.stdout)
        return probe["arch"], frozenset(probe["cpu_features"])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError) as error:
        raise MissingDependencyError(
            f"{runner} is not a working tvmdeploy runner ({error}). {_REINSTALL}"
        ) from error


def _candidates() -> Iterator[Path]:
    for distribution in importlib.metadata.distributions(name="tvmdeploy"):
        for file in distribution.files or []:
            if file.name == RUNNER_NAME:
                yield Path(file.locate())
    yield Path(sys.executable).parent / RUNNER_NAME
    yield Path(sysconfig.get_path("scripts")) / RUNNER_NAME
    if on_path := shutil.which(RUNNER_NAME):
        yield Path(on_path)
