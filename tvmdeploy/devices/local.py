"""This machine as a device."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess

from tvmdeploy.devices.link import READ_BYTES, Link, Socket, Stream

LINUX_LOCK = 'lock=$TVMDEPLOY_LOCK; [ "$lock" ] || { own_folder /tmp .lock; lock=$own; }'


class LocalLink(Link):
    name = "local"
    remedy = "Check that nothing else ends or stops tvmdeploy's processes, then run again."
    locate = LINUX_LOCK

    def _start(self, script: str) -> Stream:
        return LocalProcess(self, script)

    def open_socket(self, address: str) -> Socket:
        host, _, port = address.partition(":")
        try:
            connection = socket.create_connection((host, int(port)))
        except OSError as error:
            raise self.lost(error.strerror) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def reconnect(self) -> None:
        """There is no connection."""

    def close(self) -> None:
        """There is no connection."""


class LocalProcess(Stream):
    def __init__(self, link: Link, script: str) -> None:
        super().__init__()
        self._link = link
        # Debian's sh has no `read -t`. bash reads ~/.bashrc if its input is a socket.
        shell = ["bash", "--norc"] if shutil.which("bash") else ["sh"]
        # Unlike a pipe, a socket ends its input even if a forked child has a copy of it.
        self._input, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*shell, "-c", script],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdout and self._process.stderr
        self._pipes = (self._process.stdout, self._process.stderr)
        self._buffers = {self._pipes[0].fileno(): self.stdout, self._pipes[1].fileno(): self.stderr}
        self._poller = select.poll()
        for descriptor in self._buffers:
            self._poller.register(descriptor, select.POLLIN)

    def send(self, data: bytes) -> None:
        try:
            self._input.sendall(data)
        except OSError as error:
            raise self._link.lost(error.strerror) from error

    def end_input(self) -> None:
        with contextlib.suppress(OSError):
            self._input.shutdown(socket.SHUT_WR)

    def poll(self, timeout_s: float) -> None:
        for descriptor, _ in self._poller.poll(timeout_s * 1000 if self._buffers else 0):
            if data := os.read(descriptor, READ_BYTES):
                self._buffers[descriptor] += data
            else:
                self._poller.unregister(descriptor)
                del self._buffers[descriptor]
        if not self._buffers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._process.wait(timeout_s)
                self.status = status if status >= 0 else 128 - status

    def close(self) -> None:
        self._input.close()
        for pipe in self._pipes:
            pipe.close()
        self._process.poll()

    def kill(self) -> None:
        """End the script and all that it started. For one that no job looks after."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
