"""A device behind the user's adb server, which is started if need be and never stopped."""

import contextlib
import logging
import struct
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import adbutils

from tvmdeploy.devices import remote
from tvmdeploy.devices.base import Completed
from tvmdeploy.errors import DeviceError
from tvmdeploy.files import FileSpan

ROOT = "/data/local/tmp/tvmdeploy"

_STATE_REMEDIES = {
    "unauthorized": "Unlock it and accept the USB debugging prompt.",
    "offline": "Reconnect it, or run `adb reconnect offline`.",
    "inaccessible": "Install the udev rules for Android devices and join the plugdev group.",
}

# adbutils lets a closed connection surface as whatever its parsing happens to raise.
_LINK_ERRORS = (
    adbutils.AdbError,
    AssertionError,
    EOFError,
    OSError,
    struct.error,
    subprocess.SubprocessError,
)

_log = logging.getLogger(__name__)


class AdbDevice(remote.RemoteDevice):
    def __init__(self, serial: str | None, root: str = ROOT) -> None:
        """Without `serial`, exactly one device has to be attached."""
        client = adbutils.AdbClient(socket_timeout=remote.TIMEOUT_S)
        try:
            # Unlike device_list(), list() includes offline and unauthorized devices.
            states = {device.serial: device.state for device in client.list()}
        except _LINK_ERRORS as error:
            raise DeviceError(
                f"cannot reach the adb server at {client.host}:{client.port} ({error}). "
                "Start it with `adb start-server`, or correct ANDROID_ADB_SERVER_PORT."
            ) from error
        serial = choose_serial(states, serial)
        super().__init__(f"adb:{serial}", root)
        self._device = client.device(serial)
        with self._link("reading its features"):
            features = self._device.get_features().split(",")
        # The older protocol mixes stdout with stderr and has no exit status.
        if "shell_v2" not in features:
            raise DeviceError(f"the adbd of {self.name} is too old. Use Android 7 or later.")

    def download(self, source: str, destination: Path) -> None:
        # Unlike pull(), iter_content() fails on a missing file.
        with destination.open("wb") as file:
            for chunk in self._read(source):
                file.write(chunk)

    def _read(self, source: str) -> Iterator[bytes]:
        with self._link(f"fetching {source}"):
            yield from self._device.sync.iter_content(source)

    def _shell(self, script: str, timeout_s: float) -> Completed:
        _log.debug("%s$ %s", self.name, script)
        with self._link("running a command"), contextlib.suppress(adbutils.AdbTimeout):
            result = self._device.shell2(script, timeout=timeout_s, v2=True)
            return Completed(result.returncode, result.stdout, result.stderr)
        raise TimeoutError

    def _push(self, content: FileSpan, destination: str) -> None:
        with content.open() as reader, self._link(f"writing {destination}"):
            try:
                self._device.sync.push(reader, destination, mode=0o600)
            except adbutils.AdbError as error:
                # adbutils reports the status word of a refusal and drops the reason.
                if str(error) != "FAIL":
                    raise
                raise DeviceError(
                    f"{self.name} refused to write {content.size} bytes to {destination}. "
                    "Check that its storage is writable and not full."
                ) from error

    @contextlib.contextmanager
    def _link(self, activity: str) -> Iterator[None]:
        try:
            yield
        except _LINK_ERRORS as error:
            closed = isinstance(error, AssertionError | EOFError | struct.error) or not str(error)
            raise DeviceError(
                f"{self.name} failed while {activity}: "
                f"{'the connection closed' if closed else error}. "
                "Check the cable and `adb devices`, then run again."
            ) from error


def choose_serial(states: Mapping[str, str], wanted: str | None) -> str:
    """Pick a usable device from the server's list of serials and their states."""
    # The state "no permissions" reaches us cut at its space.
    states = {name: "inaccessible" if state == "no" else state for name, state in states.items()}
    listing = ", ".join(f"{serial} ({state})" for serial, state in states.items())
    if not states:
        missing = f"device {wanted!r}" if wanted else "device"
        raise DeviceError(
            f"adb sees no {missing}. Plug it in with USB debugging on, or use `adb connect`."
        )
    if wanted is None and len(states) > 1:
        raise DeviceError(
            f"adb sees several devices: {listing}. "
            "Choose one with --on adb:SERIAL or ANDROID_SERIAL."
        )
    serial = wanted or next(iter(states))
    if serial not in states:
        raise DeviceError(f"adb sees no device {serial!r}. Choose among: {listing}.")
    if (state := states[serial]) != "device":
        remedy = _STATE_REMEDIES.get(state, "Wait until it has started normally.")
        raise DeviceError(f"adb device {serial} is {state}. {remedy}")
    return serial
