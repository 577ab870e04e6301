"""The interface of a device."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tvmdeploy.package import Package


@dataclass(frozen=True)
class Completed:
    """A finished command. As in a shell, `status` is 128 + N after signal N."""

    status: int
    stdout: str
    stderr: str


class Device(abc.ABC):
    """A machine that runs commands. Paths on it are `str`; paths on the host are `Path`.

    Entering it makes `folder`, which is private to this run, and leaving it removes that folder.
    Trouble with the machine or the link to it raises DeviceError.
    """

    name: str
    folder: str

    @abc.abstractmethod
    def __enter__(self) -> Self: ...

    @abc.abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abc.abstractmethod
    def install(self, runner: Path, package: Package) -> tuple[str, str]:
        """Make both available on the device, and return their paths there."""

    @abc.abstractmethod
    def upload(self, source: Path) -> str:
        """Make a file available for this run only, and return its path on the device."""

    @abc.abstractmethod
    def download(self, source: str, destination: Path) -> None: ...

    @abc.abstractmethod
    def execute(self, command: Sequence[str], timeout_s: float) -> Completed:
        """Run a program with literal arguments. At `timeout_s`, end it and raise TimeoutError."""
