"""A Linux board behind sshd."""

import contextlib
import logging
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import paramiko

from tvmdeploy.devices import link
from tvmdeploy.devices.link import READ_BYTES, Link, Socket, Stream, in_capable_shell
from tvmdeploy.devices.local import LINUX_LOCK
from tvmdeploy.devices.ssh_config import SshHost, resolve_route
from tvmdeploy.devices.ssh_keys import KnownKeys, log_in
from tvmdeploy.errors import DeviceError
from tvmdeploy.files import StrPath

# Otherwise Python prints the tracebacks that paramiko logs, beside our own message.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
# Whatever the login shell's start-up files print comes before this line.
_START = "tvmdeploy-output-starts-here"

_T = TypeVar("_T")


class SshLink(Link):
    remedy = "Check that it is on, reachable and running sshd, then run again."
    locate = f"root=${{XDG_CACHE_HOME:-$HOME/.cache}}/tvmdeploy/device; {LINUX_LOCK}"

    def __init__(self, address: str, config: StrPath | None) -> None:
        self.name = address
        self._route = resolve_route(address, config)
        self._transports: list[paramiko.Transport] = []
        self._proxy: subprocess.Popen[bytes] | None = None
        self.reconnect()

    def reconnect(self) -> None:
        self.close()
        self._timed_out = False
        try:
            for host in self._route:
                with self._explained():
                    self._connect(host)
        except BaseException:
            self.close()
            raise

    def _connect(self, host: SshHost) -> None:
        known = KnownKeys(host)
        transport = paramiko.Transport(self._reach(host))
        self._transports.append(transport)
        # `_call` has to be the one that ends a silence, so that it is reported as such.
        patience_s = 2 * link.SILENCE_S
        transport.banner_timeout = transport.handshake_timeout = patience_s
        transport.auth_timeout = patience_s
        known.prefer(transport)
        try:
            self._call(transport.start_client)
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise DeviceError(
                f"cannot agree on ssh algorithms with {host.alias} ({error}). Upgrade its sshd."
            ) from error
        known.check(transport.get_remote_server_key())
        self._call(log_in, transport, host)

    def _reach(self, host: SshHost) -> socket.socket | paramiko.Channel:
        address = (host.hostname, host.port)
        try:
            if self._transports:
                return self._forward(address)
            if host.proxy_command:
                ours, theirs = socket.socketpair()
                with theirs:
                    command = ["sh", "-c", f"exec {host.proxy_command}"]
                    # In its own session it outlives Ctrl-C, and can carry the cleaning up.
                    self._proxy = subprocess.Popen(
                        command,
                        stdin=theirs.fileno(),
                        stdout=theirs.fileno(),
                        start_new_session=True,
                    )
                return ours
            connection = socket.create_connection(address, link.SILENCE_S)
        except (OSError, UnicodeError, paramiko.ChannelException) as error:
            raise DeviceError(
                f"cannot reach {host.alias} at {host.hostname}:{host.port} ({error}). {self.remedy}"
            ) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _forward(self, address: tuple[str, int]) -> paramiko.Channel:
        last_hop = self._transports[-1]
        return self._call(last_hop.open_channel, "direct-tcpip", address, ("127.0.0.1", 0))

    def _start(self, script: str) -> Stream:
        marked = f"echo {_START}; echo {_START} >&2; {script}"
        with self._explained():
            channel = self._call(self._transports[-1].open_session)
            self._call(channel.exec_command, in_capable_shell(marked))
        return _Session(self, channel)

    def open_socket(self, address: str) -> Socket:
        host, _, port = address.partition(":")
        with self._explained():
            try:
                return _Forwarded(self, self._forward((host, int(port))))
            except paramiko.ChannelException as error:
                raise DeviceError(
                    f"{self.name} refuses a tunnel to its port {port} ({error.text}). "
                    "Set `AllowTcpForwarding local` in its sshd_config."
                ) from error

    def close(self) -> None:
        self._disconnect()
        self._transports = []
        if self._proxy:
            self._proxy.kill()
            self._proxy.wait()

    def _disconnect(self) -> None:
        # The first hop goes first: closing a later one writes to it, which could block.
        for transport in self._transports:
            _Call(transport.close).result()

    def _call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Several of paramiko's waits have no timeout, and end only when the connection closes."""
        call = _Call(function, *arguments)
        if not call.ends_within(link.SILENCE_S):
            self._timed_out = True
            self._disconnect()
        return call.result()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, paramiko.SSHException) as error:
            raise self._failure(error) from error
        except DeviceError as error:
            if self._timed_out:
                raise self.silent() from error
            raise

    def _failure(self, cause: object) -> DeviceError:
        return self.silent() if self._timed_out else self.lost(cause)


class _Call:
    """A call of paramiko on a thread of its own, where no signal's exception can land.

    paramiko takes each lock before its `try`. Ctrl-C between the two would leave the lock held,
    and closing the channel would wait for it for ever.
    """

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._value: Any = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[function, *arguments], daemon=True)
        self._thread.start()

    def ends_within(self, timeout_s: float) -> bool:
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def result(self) -> Any:
        self._thread.join()
        if self._error:
            raise self._error
        return self._value

    def _run(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            self._value = function(*arguments)
        except BaseException as error:
            self._error = error


class _Forwarded:
    """A tunnel's own threads carry the data, but any thread may close it."""

    def __init__(self, ssh: SshLink, channel: paramiko.Channel) -> None:
        self.recv, self.sendall, self.shutdown = channel.recv, channel.sendall, channel.shutdown
        self._ssh, self._channel = ssh, channel

    def close(self) -> None:
        with contextlib.suppress(DeviceError), self._ssh._explained():
            self._ssh._call(self._channel.close)


class _Session(Stream):
    def __init__(self, ssh: SshLink, channel: paramiko.Channel) -> None:
        super().__init__()
        self._ssh = ssh
        self._channel = channel
        self._poller = select.poll()
        self._poller.register(ssh._call(channel.fileno), select.POLLIN)
        self._stdout = _AfterStart(self.stdout)
        self._stderr = _AfterStart(self.stderr)

    def send(self, data: bytes) -> None:
        self._call(self._channel.sendall, data)

    def end_input(self) -> None:
        self._call(self._channel.shutdown_write)

    def poll(self, timeout_s: float) -> None:
        channel = self._channel
        self._poller.poll(timeout_s * 1000)
        # Read before the buffers are, because output can arrive between the two.
        ended = channel.eof_received or channel.closed
        stdout, stderr = self._call(self._read)
        if stdout or stderr:
            self._stdout.add(stdout)
            self._stderr.add(stderr)
        elif ended and _Call(channel.status_event.wait, timeout_s).result():
            if channel.exit_status < 0 or not channel.eof_received:
                raise self._ssh._failure("sshd closed it")
            if not self._stdout.started:
                said = (self._stdout.before + self._stderr.before).decode(errors="replace")
                raise DeviceError(
                    f"{self._ssh.name} did not start a shell ({' '.join(said.split())}). "
                    "Use an account whose login shell is a POSIX shell, with no forced command."
                )
            self.status = channel.exit_status

    def close(self) -> None:
        with contextlib.suppress(DeviceError):
            self._call(self._channel.close)

    def _read(self) -> tuple[bytes, bytes]:
        """Reading also writes, to widen the window, so it can block."""
        channel = self._channel
        return (
            channel.recv(READ_BYTES) if channel.recv_ready() else b"",
            channel.recv_stderr(READ_BYTES) if channel.recv_stderr_ready() else b"",
        )

    def _call(self, function: Callable[..., _T], *arguments: object) -> _T:
        with self._ssh._explained():
            return self._ssh._call(function, *arguments)


class _AfterStart:
    """Passes on the output that follows the line _START."""

    def __init__(self, output: bytearray) -> None:
        self.started = False
        self.before = b""
        self._output = output

    def add(self, data: bytes) -> None:
        if not self.started:
            self.before, line, data = (self.before + data).partition(f"{_START}\n".encode())
            self.started = bool(line)
        self._output += data
