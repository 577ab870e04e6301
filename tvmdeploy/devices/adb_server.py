"""Requests to the user's adb server, which is started if need be and never stopped.

adbutils only finds the adb program: importing it takes a fifth of a whole run's overhead, and its
shell cannot take input. Every failure here is an OSError.
"""

import contextlib
import os
import socket
import subprocess

from tvmdeploy.devices import link
from tvmdeploy.errors import UsageError

# A request starts with its length in four hex digits.
_LONGEST_REQUEST_BYTES = 0xFFFF


def address() -> tuple[str, int]:
    port = os.environ.get("ANDROID_ADB_SERVER_PORT", "5037")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(
            f"ANDROID_ADB_SERVER_PORT is {port!r}, which is not a port. Correct or unset it."
        )
    return os.environ.get("ANDROID_ADB_SERVER_HOST") or "127.0.0.1", int(port)


def open_service(*requests: str) -> socket.socket:
    """Make the requests in turn. The connection then belongs to the last one's service."""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(_connect())
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in map(os.fsencode, requests):
            if len(request) > _LONGEST_REQUEST_BYTES:
                raise UsageError("a command is too long for adb. Shorten its options.")
            connection.sendall(b"%04x%b" % (len(request), request))
            if _read(connection, 4) != b"OKAY":
                raise ConnectionError(_read_text(connection))
        on_failure.pop_all()
    return connection


def query(request: str) -> str:
    with open_service(request) as connection:
        return _read_text(connection)


def _connect() -> socket.socket:
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(address(), link.SILENCE_S)
    import adbutils

    try:
        command = [adbutils.adb_path(), "start-server"]
        subprocess.run(command, stdin=subprocess.DEVNULL, timeout=link.SILENCE_S)
    except (adbutils.AdbError, subprocess.SubprocessError) as error:
        raise ConnectionError(f"it is not running, and starting it failed: {error}") from error
    return socket.create_connection(address(), link.SILENCE_S)


def _read_text(connection: socket.socket) -> str:
    try:
        size = int(_read(connection, 4), 16)
    except ValueError:
        raise ConnectionError("what answers there is not adb") from None
    return _read(connection, size).decode(errors="replace")


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("adb closed it")
        data += part
    return data
