import dataclasses
import os
import stat
import subprocess

import numpy as np
import pytest

from tests.package.samples import GRAPH, LIBRARY, WEIGHTS
from tests.rig import PATIENCE_S
from tests.tiny_models import unpack
from tvmdeploy import DeviceError, InputError, UsageError
from tvmdeploy.devices import find_device
from tvmdeploy.devices.adb import AdbDevice, choose_serial
from tvmdeploy.package import Package, write_package


@pytest.fixture
def package(tmp_path):
    return write_package(tmp_path / "it's $(a).tar", LIBRARY, GRAPH, WEIGHTS)


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "program"
    path.write_text("#!/bin/sh\necho hello\n")
    return path


def install(program, package):
    with find_device("adb") as device:
        device.install(program, package)


def test_installed_files_are_usable_and_private(phone, program, package, tmp_path):
    with find_device("adb") as device:
        runner, model = device.install(program, package)
        assert device.execute([runner], 60).stdout == "hello\n"
        device.download(f"{model}/mod.so", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == LIBRARY
    assert not phone.run_folders()
    assert {stat.S_IMODE(path.stat().st_mode) for path in phone.storage.rglob("*")} == {0o700}


def test_only_changed_content_is_sent_again(phone, program, package, tmp_path):
    install(program, package)
    first = phone.stored()
    assert len(first) == 4
    install(program, Package(unpack(package, tmp_path / "renamed")))
    assert phone.stored() == first
    retrained = write_package(tmp_path / "new.tar", LIBRARY, GRAPH, {"w": np.ones(3, np.float32)})
    install(program, retrained)
    added = dict(phone.stored().items() - first.items())
    assert added.keys() == {retrained.sha256("mod.json"), retrained.sha256("mod.params")}


def test_a_truncated_stored_file_is_replaced(phone, program, package):
    install(program, package)
    stored = phone.storage / "tvmdeploy/store" / package.sha256("mod.so")
    os.truncate(stored, 10)
    install(program, package)
    assert stored.read_bytes() == LIBRARY


def test_a_push_that_arrives_short_is_not_stored(phone, program, package):
    class LossyLink(AdbDevice):
        def _push(self, content, destination):
            super()._push(dataclasses.replace(content, size=content.size - 1), destination)

    with pytest.raises(DeviceError, match="arrived damaged"), LossyLink(phone.serial) as device:
        device.install(program, package)
    assert not phone.stored()
    assert not phone.run_folders()


def test_damaged_weights_are_blamed_on_the_package(phone, program, package, tmp_path):
    folder = unpack(package, tmp_path / "net")
    (folder / "mod.params").write_bytes((folder / "mod.params").read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match=r"mod\.params does not match its checksum"):
        install(program, Package(folder))
    assert package.sha256("mod.params") not in phone.stored()


def test_only_old_abandoned_folders_are_swept(phone):
    runs = phone.storage / "tvmdeploy/runs"
    phone.shell("mkdir -p /data/local/tmp/tvmdeploy/runs/{old/part,recent}")
    os.utime(runs / "old", (0, 0))
    with find_device("adb"):
        pass
    assert phone.run_folders() == [runs / "recent"]


def test_read_only_storage_is_named(phone):
    with pytest.raises(DeviceError, match="Read-only"), AdbDevice(phone.serial, "/system/tvm"):
        pass


def test_a_refused_push_is_explained(phone, program):
    with find_device("adb") as device:
        phone.shell(f"chmod 500 {device.folder}")
        with pytest.raises(DeviceError, match="refused to write"):
            device.upload(program)


def test_fetching_a_missing_file_fails(phone, tmp_path):
    with find_device("adb") as device, pytest.raises(DeviceError, match="No such file"):
        device.download(f"{device.folder}/absent", tmp_path / "back")


def test_the_argument_wins_over_android_serial(phone, monkeypatch):
    monkeypatch.setenv("ANDROID_SERIAL", "another")
    assert find_device(f"adb:{phone.serial}").name == f"adb:{phone.serial}"
    with pytest.raises(DeviceError, match=f"no device 'another'.*{phone.serial}"):
        find_device("adb")


@pytest.mark.parametrize(
    ("states", "phrase"),
    [
        ({}, "USB debugging"),
        ({"a": "device", "b": "offline"}, r"a \(device\), b \(offline\).*adb:SERIAL"),
        ({"a": "unauthorized"}, "accept"),
        ({"a": "offline"}, "Reconnect"),
        ({"a": "no"}, "udev"),
        ({"a": "recovery"}, "is recovery"),
    ],
)
def test_unusable_devices_come_with_a_remedy(states, phrase):
    with pytest.raises(DeviceError, match=phrase):
        choose_serial(states, None)


def test_without_the_phone_fixture_there_is_no_server():
    port = os.environ["ANDROID_ADB_SERVER_PORT"]
    with pytest.raises(DeviceError, match=rf"cannot reach the adb server at 127\.0\.0\.1:{port}"):
        find_device("adb")


def test_a_malformed_port_is_refused(monkeypatch):
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", "five")
    with pytest.raises(UsageError, match="ANDROID_ADB_SERVER_PORT"):
        find_device("adb")


def test_the_rig_s_board_answers_over_ssh(rig):
    command = ["ssh", "-n", "-F", rig.ssh_config, "board", "id", "-un"]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_S) == "board\n"
