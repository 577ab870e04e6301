"""Every device within reach, usable or not."""

import concurrent.futures
from collections.abc import Sequence
from dataclasses import dataclass

from tvmdeploy.devices.adb import device_states, explain_state
from tvmdeploy.devices.connection import probe_device
from tvmdeploy.devices.info import DeviceInfo
from tvmdeploy.errors import DeviceError
from tvmdeploy.files import StrPath


@dataclass(frozen=True)
class Listed:
    """A device whose `state` is `ready` has `info`. Any other has a `problem`, with its remedy."""

    on: str
    state: str
    info: DeviceInfo | None = None
    problem: str | None = None


def list_devices(places: Sequence[str] = (), *, ssh_config: StrPath | None = None) -> list[Listed]:
    """The devices in `places`, or else this machine and all that adb sees.

    An ssh host is never contacted unless it is named.
    """
    unusable: list[Listed] = []
    if not places:
        usable, unusable = _adb_devices()
        places = ["local", *usable]

    def examine(on: str) -> Listed:
        try:
            info = probe_device(on, ssh_config=ssh_config)
        except DeviceError as error:
            return Listed(on, "unusable", problem=str(error))
        return Listed(info.name, "ready", info)

    # Together, so that silent devices cost one timeout and not one each.
    with concurrent.futures.ThreadPoolExecutor(len(places)) as pool:
        return [*pool.map(examine, places), *unusable]


def _adb_devices() -> tuple[list[str], list[Listed]]:
    try:
        states = device_states()
    except DeviceError as error:
        return [], [Listed("adb", "unusable", problem=str(error))]
    if not states:
        remedy = "Plug a device in with USB debugging on, or use `adb connect`."
        return [], [Listed("adb", "empty", problem=remedy)]
    usable, unusable = [], []
    for serial, state in states.items():
        if state == "device":
            usable.append(f"adb:{serial}")
        else:
            state, remedy = explain_state(state)
            unusable.append(Listed(f"adb:{serial}", state, problem=remedy))
    return usable, unusable
