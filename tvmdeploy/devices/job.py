"""Exclusive use of a device: a folder, files in and out of it, and programs run in it."""

import contextlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tvmdeploy.devices import link as links
from tvmdeploy.devices.keeper import Keeper
from tvmdeploy.devices.link import Completed, Link, Silence, Stream
from tvmdeploy.devices.local import LocalLink
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.files import FileSpan
from tvmdeploy.options import DEFAULT_LOCK_TIMEOUT_S
from tvmdeploy.progress import Progress, Step

_CHUNK_BYTES = 1 << 18
_SLOWEST_STORAGE_BYTES_PER_S = 2e6
_STORAGE_REMEDY = "Check that its storage is writable and not full; `tvmdeploy clean` frees ours."

_log = logging.getLogger(__name__)


class Job:
    """Entering takes the device's lock and makes `folder`. Leaving, however it happens, ends the
    job's processes, removes the folder and frees the lock.

    Paths on the device are `str`, and paths on the host are `Path`. Trouble raises DeviceError.
    """

    folder: str

    def __init__(
        self,
        link: Link,
        *,
        lock_timeout_s: float = DEFAULT_LOCK_TIMEOUT_S,
        progress: Progress | None = None,
    ) -> None:
        if not (isinstance(lock_timeout_s, int | float) and lock_timeout_s >= 0):
            raise UsageError(f"lock_timeout is {lock_timeout_s!r}. Give seconds, from 0.")
        self.link = link
        self.name = link.name
        self.is_local = isinstance(link, LocalLink)
        self._lock_timeout_s = lock_timeout_s
        self._progress = progress or (lambda step: None)

    def __enter__(self) -> Self:
        self._keeper = Keeper(self.link)
        try:
            self.folder = self._keeper.lock(self._lock_timeout_s)
        except BaseException:
            self._keeper.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._keeper.close()

    def execute(self, command: Sequence[str], timeout_s: float, secret: bytes = b"") -> Completed:
        """Run a program with literal arguments. At `timeout_s`, end it and raise TimeoutError.

        `secret` is its standard input, which shows in no log, process list or file.
        """
        with self.launch(command, has_input=bool(secret)) as stream:
            if secret:
                # If the program has ended already, its last words explain more.
                with contextlib.suppress(links.LinkLost):
                    stream.send(secret)
                    stream.end_input()
            try:
                return self._wait(stream, timeout_s)
            except TimeoutError:
                self.stop_processes()
                raise

    def launch(self, command: Sequence[str], *, has_input: bool) -> Stream:
        """Start a program whose status matters, even after a signal. Call `check` while it runs."""
        source = "" if has_input else "</dev/null "
        # The shell stays, to turn a signal into a status, but its remark on it is not wanted.
        return self._start(f"exec 3>&2 2>/dev/null; (exec {shlex.join(command)} {source}2>&3 3>&-)")

    def start(self, command: Sequence[str]) -> Stream:
        """Start a program that runs until the job ends. Call `check` while it does."""
        return self._start(f"exec {shlex.join(command)}")

    def check(self) -> None:
        """Raise DeviceError if the device has gone, or has been silent for too long."""
        self._keeper.check()

    def confirm(self) -> None:
        """Ask the device, and raise DeviceError unless the job still has it."""
        self._keeper.confirm()

    def stop_processes(self) -> None:
        self._keeper.stop_processes()

    def require(self, purpose: str, script: str, size: int = 0) -> str:
        """Run a script that reads up to `size` bytes, and return its output. It has to succeed."""
        with self._start(script) as stream:
            return self._finish(stream, purpose, size).stdout

    def upload(self, source: Path) -> str:
        """Make a file available for this job only, and return its path on the device."""
        if self.is_local:
            return str(source.absolute())
        content, destination = FileSpan.whole(source), f"{self.folder}/{source.name}"
        self.push(source.name, content, content.sha256(), destination)
        return destination

    def push(self, label: str, content: FileSpan, sha256: str, destination: str) -> None:
        """Copy bytes to the device. `destination` appears only if they have this digest there."""
        _log.info("sending %s (%d bytes) to %s", label, content.size, self.name)
        keep = f"chmod 700 .part && mv -f .part {shlex.quote(destination)}"
        # After a failure the rest is still read, so that the cause is not lost in a broken pipe.
        # Android 7 has no sha256sum.
        script = f"""cat >.part || {{ echo refused; rm -f .part; cat >/dev/null; exit 1; }}
command -v sha256sum >/dev/null || {{ echo sha1; sha1sum <.part; exit; }}
digest=$(sha256sum <.part) || exit
if [ "${{digest%% *}}" = {shlex.quote(sha256)} ]; then {keep}; else echo damaged; fi"""
        sent = 0
        with self._start(script) as stream, content.open() as reader:
            while not stream.stdout and (chunk := reader.read(_CHUNK_BYTES)):
                stream.send(chunk)
                sent += len(chunk)
                self._progress(Step(f"Sending {label} to {self.name}", sent, content.size))
                stream.poll(0)
            stream.end_input()
            answer = self._finish(stream, f"write {label}", content.size).stdout.split()
        if not answer:
            return
        if answer[:2] != ["sha1", content.sha1()] or content.sha256() != sha256:
            raise DeviceError(f"{label} arrived damaged on {self.name}. {self.link.remedy}")
        self.require(f"write {label}", keep)

    def download(self, source: str, destination: Path) -> None:
        with self._start(f"cat <{shlex.quote(source)}") as stream, destination.open("wb") as file:
            silence = Silence(self.link)
            while stream.status is None:
                stream.poll(links.POLL_S)
                if stream.stdout:
                    file.write(stream.stdout)
                    stream.stdout.clear()
                    silence.end()
                silence.check()
            self._finish(stream, f"read {source}")

    def _start(self, script: str) -> Stream:
        # The mark lets the keeper end this process group. adbd sends SIGHUP to the shell alone,
        # which has to outlast it for the mark to stay valid.
        enter = f"trap : HUP; umask 077; cd {shlex.quote(self.folder)} && : >.pid.$$ || exit"
        return self.link.start(f"{enter}\n{script}\nexit $?")

    def _wait(self, stream: Stream, timeout_s: float) -> Completed:
        completed = stream.wait(timeout_s, self._keeper.check)
        if completed.status != 0:
            # The cause may be that the keeper has ended the job.
            self.confirm()
        return completed

    def _finish(self, stream: Stream, purpose: str, size: int = 0) -> Completed:
        # Longer than a silence, which the keeper reports as such.
        timeout_s = 3 * links.SILENCE_S + size / _SLOWEST_STORAGE_BYTES_PER_S
        with contextlib.suppress(TimeoutError):
            completed = self._wait(stream, timeout_s)
            if completed.status == 0:
                return completed
            problem = " ".join(completed.stderr.split()) or f"status {completed.status}"
            raise DeviceError(f"cannot {purpose} on {self.name}: {problem}. {_STORAGE_REMEDY}")
        raise DeviceError(
            f"{self.name} did not {purpose} within {timeout_s:.0f} s. {_STORAGE_REMEDY}"
        )
