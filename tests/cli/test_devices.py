import json
from pathlib import Path

from tvmdeploy.devices import listing


def test_every_device_is_listed_with_its_state(cli, phone, monkeypatch):
    states = listing.device_states() | {"R5C": "unauthorized", "emulator-5554": "offline"}
    monkeypatch.setattr(listing, "device_states", lambda: states)
    outcome = cli("devices", "--json", "list.json")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.stdout.startswith("local  ready\n")
    assert f"{phone.on}  ready\n" in outcome.stdout
    assert "  temperature  unknown\n" in outcome.stdout
    assert "adb:R5C  unauthorized\n  Unlock it" in outcome.stdout
    assert "adb:emulator-5554  offline\n  Reconnect it" in outcome.stdout
    listed = json.loads(Path("list.json").read_text())["devices"]
    assert [device["state"] for device in listed] == ["ready", "ready", "unauthorized", "offline"]
    assert listed[1]["info"]["libc"] == "glibc"
    assert not list(phone.storage.iterdir())


def test_no_adb_server_is_no_failure(cli):
    outcome = cli("devices")
    assert outcome.status == 0
    assert "adb  unusable\n  cannot reach the adb server" in outcome.stdout


def test_a_named_device_has_to_answer(cli, rig):
    outcome = cli("devices", "--on=ssh://board", "--on=adb:absent", "--ssh-config", rig.ssh_config)
    assert outcome.status == 3
    assert outcome.stdout.startswith("ssh://board  ready\n")
    assert "adb:absent" in outcome.stderr
