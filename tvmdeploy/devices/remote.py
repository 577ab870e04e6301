"""What every device behind a link shares: a store of files by content, and a folder per run.

    ROOT/store/SHA256     runners and package files, kept so that they are sent only once
    ROOT/runs/RANDOM/     links into the store, inputs, outputs and unfinished pushes

The scripts keep to what both toybox and GNU coreutils accept.
"""

import abc
import logging
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tvmdeploy.devices.base import Completed, Device
from tvmdeploy.errors import DeviceError
from tvmdeploy.files import FileSpan
from tvmdeploy.package import Package

# The longest silence of a device that is not running a model.
TIMEOUT_S = 30.0
_CLEANUP_TIMEOUT_S = 5.0
_SLOWEST_HASH_BYTES_PER_S = 5e6

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StoredFile:
    name: str
    content: FileSpan
    sha256: str


class RemoteDevice(Device):
    """Subclasses supply the link: `download`, `_shell` and `_push`."""

    def __init__(self, name: str, root: str) -> None:
        self.name = name
        self._store = f"{root}/store"
        self._runs = f"{root}/runs"

    @abc.abstractmethod
    def _shell(self, script: str, timeout_s: float) -> Completed:
        """Run a script. Raises TimeoutError after `timeout_s` of silence."""

    @abc.abstractmethod
    def _push(self, content: FileSpan, destination: str) -> None:
        """Copy bytes to the device. A failure may leave part of them there."""

    def __enter__(self) -> Self:
        self.folder = f"{self._runs}/{secrets.token_hex(8)}"
        # A run that lost its link could not clean up, so later runs do it after a day.
        abandoned = ["find", self._runs, "-mindepth", "1", "-maxdepth", "1", "-mtime", "+0"]
        try:
            self._require(
                f"create {self.folder}",
                f"umask 077; {shlex.join([*abandoned, '-exec', 'rm', '-rf', '{}', '+'])} "
                f"2>/dev/null; {shlex.join(['mkdir', '-p', self._store, self.folder])}",
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._shell(shlex.join(["rm", "-rf", self.folder]), _CLEANUP_TIMEOUT_S)
        except (DeviceError, TimeoutError):
            _log.info("could not remove %s from %s", self.folder, self.name)

    def install(self, runner: Path, package: Package) -> tuple[str, str]:
        program = FileSpan.whole(runner)
        files = [_StoredFile(runner.name, program, program.sha256())]
        files += [
            _StoredFile(name, content, package.sha256(name))
            for name, content in package.members.items()
        ]
        sizes = self._stored_sizes(files)
        for file in files:
            if sizes.get(self._stored(file)) == file.content.size:
                _log.info("%s is already on %s", file.name, self.name)
                continue
            if file.name in package.members:
                package.verify(file.name)
            self._add_to_store(file)
        links = [["ln", "-s", self._stored(file), f"{self.folder}/{file.name}"] for file in files]
        self._require("link the package", " && ".join(map(shlex.join, links)))
        return f"{self.folder}/{runner.name}", self.folder

    def upload(self, source: Path) -> str:
        content, destination = FileSpan.whole(source), f"{self.folder}/{source.name}"
        self._push_verified(_StoredFile(source.name, content, content.sha256()), destination)
        return destination

    def execute(self, command: Sequence[str], timeout_s: float) -> Completed:
        # Closing a shell ends only its top process, so the program has to be that process.
        return self._shell(f"exec {shlex.join(command)} </dev/null", timeout_s)

    def _stored(self, file: _StoredFile) -> str:
        return f"{self._store}/{file.sha256}"

    def _stored_sizes(self, files: Sequence[_StoredFile]) -> dict[str, int]:
        stat = shlex.join(["stat", "-c", "%s %n", *map(self._stored, files)])
        listing = self._require("list stored files", f"{stat} 2>/dev/null; true")
        rows = (line.partition(" ") for line in listing.splitlines())
        return {path: int(size) for size, _, path in rows if size.isdecimal()}

    def _add_to_store(self, file: _StoredFile) -> None:
        temporary = f"{self.folder}/{file.name}.part"
        self._push_verified(file, temporary)
        # adbd widens the mode of whatever it receives.
        steps = [["chmod", "700", temporary], ["mv", "-f", temporary, self._stored(file)]]
        self._require(f"store {file.name}", " && ".join(map(shlex.join, steps)))

    def _push_verified(self, file: _StoredFile, destination: str) -> None:
        _log.info("sending %s (%d bytes) to %s", file.name, file.content.size, self.name)
        self._push(file.content, destination)
        digest = self._require(
            f"checksum {file.name}",
            f"sha256sum <{shlex.quote(destination)}",
            file.content.size / _SLOWEST_HASH_BYTES_PER_S,
        )
        if not digest.startswith(file.sha256):
            raise DeviceError(
                f"{file.name} arrived damaged on {self.name}. "
                "Check the cable and the device's free space, then run again."
            )

    def _require(self, purpose: str, script: str, extra_time_s: float = 0) -> str:
        """Run a housekeeping script that has to succeed, and return its output."""
        timeout_s = TIMEOUT_S + extra_time_s
        try:
            completed = self._shell(script, timeout_s)
        except TimeoutError as error:
            raise DeviceError(
                f"{self.name} did not answer within {timeout_s:.0f} s when asked to {purpose}. "
                "Reconnect or restart the device."
            ) from error
        if completed.status != 0:
            raise DeviceError(
                f"cannot {purpose} on {self.name}: {completed.stderr.strip()}. "
                "Check that the device's storage is writable and not full."
            )
        return completed.stdout
