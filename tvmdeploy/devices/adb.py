"""A device behind the user's adb server, which is started if need be and never stopped."""

import contextlib
import os
import select
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from tvmdeploy.devices import link
from tvmdeploy.devices.link import READ_BYTES, Link, Stream
from tvmdeploy.devices.local import LINUX_LOCK
from tvmdeploy.errors import DeviceError, UsageError

_STATE_REMEDIES = {
    "unauthorized": "Unlock it and accept the USB debugging prompt.",
    "offline": "Reconnect it, or run `adb reconnect offline`.",
    "inaccessible": "Install the udev rules for Android devices and join the plugdev group.",
}

# A packet of adb's shell protocol is its kind and its length, then the bytes.
_HEADER = struct.Struct("<BI")
_STDIN, _STDOUT, _STDERR, _EXIT, _CLOSE_STDIN = range(5)


class AdbLink(Link):
    remedy = "Check the cable and `adb devices`, then run again."
    # Linux boards run adbd too. After `adb root`, files would be closed to the usual user.
    locate = f"""if [ -d /data/local/tmp ]; then
  root=/data/local/tmp/tvmdeploy lock=/data/local/tmp/tvmdeploy.lock
  if [ "$USER_ID" = 0 ]; then root=$root-root; fi
else root=${{HOME:-/var/tmp}}/.cache/tvmdeploy/device {LINUX_LOCK}; fi"""

    def __init__(self, serial: str | None) -> None:
        """Without `serial` or ANDROID_SERIAL, exactly one device has to be attached."""
        self._serial = choose_serial(device_states(), serial or os.environ.get("ANDROID_SERIAL"))
        self.name = f"adb:{self._serial}"
        with self._explained():
            features = _client().device(self._serial).get_features().split(",")
        # The older protocol mixes stdout with stderr and has no exit status.
        if "shell_v2" not in features:
            raise DeviceError(f"the adbd of {self.name} is too old. Use Android 7 or later.")

    def _start(self, script: str) -> Stream:
        with self._explained(), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(_client().make_connection())
            for request in (f"host:transport:{self._serial}", f"shell,v2,raw:{script}"):
                connection.send_command(request)
                connection.check_okay()
            on_failure.pop_all()
        return _Shell(self, connection.conn)

    def reconnect(self) -> None:
        """The server reconnects by itself, so this only checks that it has."""
        choose_serial(device_states(), self._serial)

    def close(self) -> None:
        """Each script has its own connection."""

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import adbutils

        try:
            yield
        except (adbutils.AdbTimeout, TimeoutError) as error:
            raise self.silent() from error
        except (adbutils.AdbError, EOFError, OSError, subprocess.SubprocessError) as error:
            # adbutils reports a closed connection as "Unknown data: b''".
            raise self.lost("" if str(error).endswith("b''") else error) from error


class _Shell(Stream):
    """adbutils' own shell can neither take input nor show output before the script ends."""

    def __init__(self, adb: AdbLink, connection: socket.socket) -> None:
        super().__init__()
        self._adb = adb
        self._socket = connection
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._received = bytearray()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, data: bytes) -> None:
        self._send_packet(_STDIN, data)

    def end_input(self) -> None:
        self._send_packet(_CLOSE_STDIN, b"")

    def _send_packet(self, kind: int, data: bytes) -> None:
        with self._adb._explained():
            self._socket.settimeout(link.SILENCE_S)
            self._socket.sendall(_HEADER.pack(kind, len(data)) + data)

    def poll(self, timeout_s: float) -> None:
        if self.status is not None or not self._poller.poll(timeout_s * 1000):
            return
        with self._adb._explained():
            if not (data := self._socket.recv(READ_BYTES)):
                raise EOFError("adbd closed it")
        self._received += data
        while len(self._received) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._received)
            end = _HEADER.size + size
            if len(self._received) < end:
                break
            payload = self._received[_HEADER.size : end]
            del self._received[:end]
            if kind == _STDOUT:
                self.stdout += payload
            elif kind == _STDERR:
                self.stderr += payload
            elif kind == _EXIT:
                self.status = payload[0]

    def close(self) -> None:
        self._socket.close()


def _client() -> Any:
    # adbutils parses this variable while it is imported, and fails there if it is malformed.
    port = os.environ.get("ANDROID_ADB_SERVER_PORT")
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(
            f"ANDROID_ADB_SERVER_PORT is {port!r}, which is not a port. Correct or unset it."
        )
    import adbutils

    return adbutils.AdbClient(socket_timeout=link.SILENCE_S)


def device_states() -> dict[str, str]:
    """The state of each serial that the server knows. `device` means usable."""
    client = _client()
    import adbutils

    try:
        # Unlike device_list(), list() includes offline and unauthorized devices.
        devices = client.list()
    except (adbutils.AdbError, OSError, subprocess.SubprocessError, ValueError) as error:
        raise DeviceError(
            f"cannot reach the adb server at {client.host}:{client.port} ({error}). "
            "Start it with `adb start-server`, or correct ANDROID_ADB_SERVER_PORT."
        ) from error
    return {device.serial: device.state for device in devices}


def explain_state(state: str) -> tuple[str, str]:
    """The name of an unusable state, and the way out of it."""
    # The state "no permissions" reaches us cut at its space.
    state = "inaccessible" if state == "no" else state
    return state, _STATE_REMEDIES.get(state, "Wait until it has started normally.")


def choose_serial(states: Mapping[str, str], wanted: str | None) -> str:
    """Pick a usable device from the server's list of serials and their states."""
    listing = ", ".join(f"{serial} ({explain_state(state)[0]})" for serial, state in states.items())
    if not states:
        missing = f"device {wanted!r}" if wanted else "device"
        raise DeviceError(
            f"adb sees no {missing}. Plug it in with USB debugging on, or use `adb connect`."
        )
    if not wanted and len(states) > 1:
        raise DeviceError(
            f"adb sees several devices: {listing}. "
            "Choose one with --on adb:SERIAL or ANDROID_SERIAL."
        )
    serial = wanted or next(iter(states))
    if serial not in states:
        raise DeviceError(f"adb sees no device {serial!r}. Choose among: {listing}.")
    if states[serial] != "device":
        state, remedy = explain_state(states[serial])
        raise DeviceError(f"adb device {serial} is {state}. {remedy}")
    return serial
