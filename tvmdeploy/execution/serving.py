"""A running `rtvm --generate`: its lines of JSON in both directions, and the ways it can end."""

import contextlib
import json
import logging
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tvmdeploy.devices import Completed, LinkLost
from tvmdeploy.devices.link import POLL_S, Stream
from tvmdeploy.devices.local import LocalLink, LocalProcess
from tvmdeploy.errors import DeviceError, Error, UsageError
from tvmdeploy.execution.report import SCHEMA
from tvmdeploy.execution.rtvm import Runner, RunnerCrashError, crash, explained_failure
from tvmdeploy.package.sealing import Seal
from tvmdeploy.toolchain.runner import host_runner

Message = dict[str, Any]

_CHUNK_BYTES = 1 << 18
_FAREWELL_S = 2.0

_log = logging.getLogger(__name__)


class Server(ABC):
    """Entering waits until the package is loaded. `timeout_s` is the longest wait for one line."""

    name: str

    def __init__(self, flags: Sequence[str], seal: Seal | None, timeout_s: float) -> None:
        self._flags = ["--generate", *flags, *["--key-file=-"] * bool(seal)]
        self._seal, self._timeout_s = seal, timeout_s
        self._is_usable = False

    def __enter__(self) -> "Server":
        while True:
            self._stream = self._launch()
            self._is_usable = True
            try:
                self._await_ready()
                return self
            except BaseException:
                ended = self._stream.status is not None
                self.__exit__()
                if not (ended and self._repair(self._completed())):
                    raise

    def __exit__(self, *exception: object) -> None:
        stream = self._stream
        try:
            with contextlib.suppress(DeviceError, TimeoutError):
                if self._is_usable and stream.status is None:
                    self.send({"op": "cancel"})
                    stream.end_input()
                    stream.wait(_FAREWELL_S)
        finally:
            self._is_usable = False
            stream.close()

    def send(self, request: Message, payload: bytes = b"") -> None:
        self._write(json.dumps(request, separators=(",", ":")).encode() + b"\n" + payload)

    def receive(self, on_poll: Callable[[], None] = lambda: None) -> Message:
        self._check_usable()
        stream, deadline = self._stream, time.monotonic() + self._timeout_s
        on_poll()
        while (message := self._next_message()) is None:
            # Until this wait ends well. Ctrl-C may take bytes that were read but not yet kept.
            self._is_usable = False
            if stream.status is not None:
                raise self._failure(self._completed())
            if time.monotonic() > deadline:
                self._stop()
                raise RunnerCrashError(
                    f"the runner on {self.name} gave no answer within {self._timeout_s:g} s. "
                    "Raise --timeout.",
                    f"gave no answer within {self._timeout_s:g} s",
                )
            stream.poll(POLL_S)
            self._check_device()
            self._is_usable = True
            on_poll()
        return message

    def unreadable(self, problem: object) -> DeviceError:
        self._is_usable = False
        return DeviceError(
            f"cannot read the runner's answer on {self.name} ({problem}). "
            "Reinstall tvmdeploy, so that its rtvm is of the same version."
        )

    def _await_ready(self) -> None:
        if self._seal:
            self._write(self._seal.key.hex().encode() + b"\n")
        if (schema := self.receive().get("schema")) != SCHEMA:
            raise self.unreadable(f"schema {schema} instead of {SCHEMA}")
        for line in self._stream.stderr.decode(errors="replace").splitlines():
            _log.warning("%s: %s", self.name, line.removeprefix("Warning: "))
        self._stream.stderr.clear()

    def _write(self, data: bytes) -> None:
        self._check_usable()
        self._is_usable = False
        # If the runner has ended, its last words explain more than the failed write does.
        with contextlib.suppress(LinkLost):
            for start in range(0, len(data), _CHUNK_BYTES):
                self._stream.send(data[start : start + _CHUNK_BYTES])
        self._is_usable = True

    def _next_message(self) -> Message | None:
        received = self._stream.stdout
        while (end := received.find(b"\n")) >= 0:
            line = received[:end]
            del received[: end + 1]
            # A driver may print lines of its own.
            if line.startswith(b"{"):
                try:
                    return json.loads(line.decode(errors="replace"))
                except ValueError as error:
                    raise self.unreadable(error) from error
        return None

    def _completed(self) -> Completed:
        assert self._stream.status is not None
        return Completed(self._stream.status, "", self._stream.stderr.decode(errors="replace"))

    def _check_usable(self) -> None:
        if not self._is_usable:
            raise UsageError("this generator was closed, failed or was interrupted. Open another.")

    @abstractmethod
    def _launch(self) -> Stream: ...

    @abstractmethod
    def _check_device(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    @abstractmethod
    def _failure(self, completed: Completed) -> Error: ...

    @abstractmethod
    def _repair(self, completed: Completed) -> bool:
        """After a failure to load: whether another attempt will find a better copy."""


class DeviceServer(Server):
    """Part of a job, whose end ends it too."""

    def __init__(
        self, runner: Runner, flags: Sequence[str], seal: Seal | None, timeout_s: float
    ) -> None:
        super().__init__(flags, seal, timeout_s)
        self.name, self._runner = runner.job.name, runner

    def _launch(self) -> Stream:
        command = [self._runner.path, *self._flags]
        _log.info("running on %s: %s", self.name, shlex.join(command))
        return self._runner.job.launch(command, has_input=True)

    def _check_device(self) -> None:
        self._runner.job.check()

    def _stop(self) -> None:
        self._runner.job.stop_processes()

    def _failure(self, completed: Completed) -> Error:
        # The cause may be that the device has ended the job.
        self._runner.job.confirm()
        return self._runner.failure(completed)

    def _repair(self, completed: Completed) -> bool:
        return self._runner.repair(completed)


class HostServer(Server):
    """On this machine, outside any job and so without its lock."""

    name = "local"

    def __exit__(self, *exception: object) -> None:
        try:
            super().__exit__()
        finally:
            self._stop()

    def _launch(self) -> Stream:
        command = shlex.join([str(host_runner()), *self._flags])
        self._process = LocalProcess(LocalLink(), f"exec {command}")
        return self._process

    def _check_device(self) -> None:
        """There is no connection to lose."""

    def _stop(self) -> None:
        self._process.kill()

    def _failure(self, completed: Completed) -> Error:
        return explained_failure(self.name, completed) or crash(self.name, completed)

    def _repair(self, completed: Completed) -> bool:
        return False
