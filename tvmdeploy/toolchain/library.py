"""Finding this machine's libtvm_runner."""

import functools
import importlib.metadata
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError

LIBRARY_NAME = "libtvm_runner.so"


@functools.cache
def host_library() -> Path:
    """The shared library that was installed with this code."""
    for candidate in _candidates():
        if candidate.is_file():
            return candidate.resolve()
    raise MissingDependencyError(
        f"{LIBRARY_NAME} is not installed. Reinstall tvmdeploy with pip, which builds it."
    )


def _candidates() -> Iterator[Path]:
    yield Path(__file__).resolve().parents[1] / "lib" / LIBRARY_NAME
    # An editable install keeps what it built apart from the sources.
    yield Path(sysconfig.get_path("platlib"), "tvmdeploy", "lib", LIBRARY_NAME)
    for distribution in importlib.metadata.distributions(name="tvmdeploy"):
        for file in distribution.files or []:
            if file.name == LIBRARY_NAME:
                yield Path(str(file.locate()))
