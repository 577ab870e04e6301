"""The places where a package can run, behind one interface."""

import os

from tvmdeploy.devices.base import Completed, Device
from tvmdeploy.devices.local import LocalDevice
from tvmdeploy.errors import UsageError

__all__ = ["Completed", "Device", "find_device"]


def find_device(where: str) -> Device:
    """The device that `--on` names. Enter it with `with` to use it."""
    kind, separator, address = where.partition(":")
    if where == "local":
        return LocalDevice()
    if kind == "adb" and (address or not separator):
        _check_adb_port()
        # Imported here because adbutils is slow to load.
        from tvmdeploy.devices.adb import AdbDevice

        return AdbDevice(address or os.environ.get("ANDROID_SERIAL") or None)
    raise UsageError(f"cannot run on {where!r}. Choose local, adb or adb:SERIAL.")


def _check_adb_port() -> None:
    """adbutils parses this variable while it is imported, and fails there if it is malformed."""
    port = os.environ.get("ANDROID_ADB_SERVER_PORT")
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(
            f"ANDROID_ADB_SERVER_PORT is {port!r}, which is not a port. Correct or unset it."
        )
