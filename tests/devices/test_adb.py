import os
import socket

import pytest

from tvmdeploy import DeviceError, UsageError
from tvmdeploy.devices import connect
from tvmdeploy.devices.adb import choose_serial


def test_two_devices_and_no_serial(cli, phone, classifier):
    # The same adbd under a second name.
    twin = phone.serial.replace("127.0.0.1", "localhost")
    phone.adb("connect", twin)
    try:
        outcome = cli("run", classifier.path, "--on", "adb")
        outcome.assert_refused(3, "several devices", phone.serial, twin, "--on adb:SERIAL")
        assert not phone.root.exists()
        assert cli("run", classifier.path, "--on", f"adb:{twin}").status == 0
    finally:
        phone.adb("disconnect", twin)


def test_the_argument_wins_over_android_serial(phone, monkeypatch):
    monkeypatch.setenv("ANDROID_SERIAL", "another")
    assert connect(f"adb:{phone.serial}").name == f"adb:{phone.serial}"
    with pytest.raises(DeviceError, match=f"no device 'another'.*{phone.serial}"):
        connect("adb")


@pytest.mark.parametrize(
    ("states", "phrase"),
    [
        ({}, "USB debugging"),
        ({"a": "device", "b": "offline"}, r"a \(device\), b \(offline\).*adb:SERIAL"),
        ({"a": "unauthorized"}, "accept"),
        ({"a": "offline"}, "Reconnect"),
        ({"a": "no permissions (missing udev rules?)"}, "udev"),
        ({"a": "recovery"}, "is recovery"),
    ],
)
def test_unusable_devices_come_with_a_remedy(states, phrase):
    with pytest.raises(DeviceError, match=phrase):
        choose_serial(states, None)


def test_without_the_phone_fixture_there_is_no_server():
    port = os.environ["ANDROID_ADB_SERVER_PORT"]
    with pytest.raises(DeviceError, match=rf"cannot reach the adb server at 127\.0\.0\.1:{port}"):
        connect("adb")


def test_a_server_that_is_not_running_is_started(phone, tmp_path, monkeypatch):
    # In the place of adb, a script that records its arguments and starts nothing.
    adb = tmp_path / "adb"
    adb.write_text('#!/bin/sh\necho "$@" >>"$0.calls"\n')
    adb.chmod(0o755)
    monkeypatch.setenv("ADBUTILS_ADB_PATH", str(adb))
    connect("adb")
    assert not adb.with_suffix(".calls").exists()
    with socket.socket() as closed, pytest.raises(DeviceError, match="cannot reach"):
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(closed.getsockname()[1]))
        connect("adb")
    assert adb.with_suffix(".calls").read_text() == "start-server\n"


def test_a_malformed_port_is_refused(monkeypatch):
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", "five")
    with pytest.raises(UsageError, match="ANDROID_ADB_SERVER_PORT"):
        connect("adb")
