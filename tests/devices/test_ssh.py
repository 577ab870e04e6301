"""Each test changes a copy of the rig's ssh configuration, and connects to the rig's sshd."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import paramiko
import pytest

import tvmdeploy
from tests.rig import wait_until
from tests.tiny_models import assert_classifier_outputs, classifier_inputs
from tvmdeploy import DeviceError, InputError, UsageError
from tvmdeploy.devices import Completed, connect, link, ssh_config
from tvmdeploy.devices.ssh_config import resolve_route
from tvmdeploy.rpc import open_farm


class Setup:
    def __init__(self, board, folder):
        self.folder = folder / "a b"
        self.folder.mkdir()
        self.rig_config = board.ssh_config.read_text()
        self.port = int(re.search(r"Port (\d+)", self.rig_config)[1])
        self.host_key = " ".join((board.home.parent / "host_key.pub").read_text().split()[:2])
        self.user_key = shutil.copy(board.home.parent / "user_key", self.folder)
        shutil.copy(board.home.parent / "user_key.pub", self.folder)
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {self.host_key}\n")

    def config(self, **settings):
        settings = {
            "HostName": "127.0.0.1",
            "Port": self.port,
            "User": "board",
            "IdentityFile": f'"{self.user_key}"',
            "UserKnownHostsFile": f'"{self.known_hosts}"',
            "GlobalKnownHostsFile": "/dev/null",
            **settings,
        }
        path = self.folder / "config"
        path.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        return path

    def whoami(self, on="ssh://pi", **settings):
        with connect(on, ssh_config=self.config(**settings)) as connection:
            return connection.run("id -un").stdout.strip()

    def new_key(self):
        path = self.folder / "other"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
        return path


@pytest.fixture
def setup(board, tmp_path):
    return Setup(board, tmp_path)


@pytest.fixture
def agent(setup):
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/agent"
        with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE) as process:
            try:
                # The socket's file appears before the agent listens. Status 2 means no answer.
                listing = ["env", f"SSH_AUTH_SOCK={path}", "ssh-add", "-l"]
                wait_until(lambda: subprocess.run(listing, capture_output=True).returncode != 2)
                environment = {**os.environ, "SSH_AUTH_SOCK": path}
                subprocess.run(["ssh-add", "-q", setup.user_key], env=environment, check=True)
                yield path
            finally:
                process.terminate()


def test_a_run_through_a_jump_host(rig, classifier):
    inputs = classifier_inputs()
    result = tvmdeploy.run(classifier, inputs, on="ssh://inner", ssh_config=rig.ssh_config)
    assert_classifier_outputs(result.outputs, inputs)


def test_the_address_overrides_the_configuration(setup):
    assert setup.whoami(f"ssh://board@pi:{setup.port}", User="nobody", Port=1) == "board"


def test_include_and_lists_of_jumps_are_followed(setup, board):
    config = setup.folder / "outer"
    config.write_text(
        f'Include "{board.ssh_config}"\n'
        "Host far\n HostName 127.0.0.1\n ProxyJump board,me@inner:7\n"
    )
    route = [(host.alias, host.port) for host in resolve_route("ssh://far", config)]
    assert route == [("board", setup.port), ("inner", 7), ("far", 22)]
    config.write_text("Host a\n ProxyJump b\nHost b\n ProxyJump a\n")
    with pytest.raises(InputError, match="loop"):
        resolve_route("ssh://a", config)


def test_without_openssh_paramiko_reads_the_configuration(board, monkeypatch):
    expected = resolve_route("ssh://inner", board.ssh_config)
    monkeypatch.setattr(ssh_config.shutil, "which", lambda name: None)
    assert resolve_route("ssh://inner", board.ssh_config) == expected


def test_a_proxy_command_carries_the_connection(setup):
    relay = setup.folder / "relay.py"
    relay.write_text(
        "import os, select, socket, sys\n"
        "server = socket.create_connection((sys.argv[1], int(sys.argv[2]))).detach()\n"
        "open(sys.argv[0] + '.used', 'w')\n"
        "while data := os.read(source := select.select([0, server], [], [])[0][0], 4096):\n"
        "    os.write(1 if source else server, data)\n"
    )
    assert setup.whoami(ProxyCommand=f"{sys.executable} '{relay}' %h %p") == "board"
    assert relay.with_suffix(".py.used").exists()


def test_an_unknown_host_is_refused_with_the_line_to_add(setup):
    setup.known_hosts.write_text("")
    with pytest.raises(DeviceError, match=r"ssh-ed25519 SHA256:.* is not known") as refusal:
        setup.whoami(StrictHostKeyChecking="no")
    assert setup.known_hosts.read_text() == ""
    setup.known_hosts.write_text(str(refusal.value).rpartition(": ")[2])
    assert setup.whoami() == "board"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_known_hosts_from_windows_keep_their_first_line(setup, encoding):
    known = setup.known_hosts.read_text()
    setup.known_hosts.write_text(known, encoding, newline="\r\n")
    assert setup.whoami() == "board"
    setup.known_hosts.write_text(f"@revoked * {setup.host_key}\n{known}", encoding, newline="\r\n")
    with pytest.raises(DeviceError, match="revoked"):
        setup.whoami()


def test_changed_revoked_and_excluded_host_keys_are_refused(setup):
    name, other = f"[127.0.0.1]:{setup.port}", setup.new_key().with_suffix(".pub").read_text()
    for lines, phrase in (
        (f"# comment\n{name} {other}", r"differs from .*known_hosts:2.*ssh-keygen -R"),
        (f"{name} {setup.host_key}\n@revoked * {setup.host_key}", "revoked"),
        (f"*,!{name} {setup.host_key}", "not known"),
        (f"@cert-authority * {setup.host_key}", "not known"),
        (f"127.0.0.1 {setup.host_key}", "not known"),
    ):
        setup.known_hosts.write_text(lines)
        with pytest.raises(DeviceError, match=phrase):
            setup.whoami()


def test_hashed_wildcard_and_aliased_host_keys_are_found(setup):
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", setup.known_hosts], check=True)
    assert setup.known_hosts.read_text().startswith("|1|")
    assert setup.whoami() == "board"
    setup.known_hosts.write_text(f"@cert-authority * x y\n|1|bad x y\nla?-* {setup.host_key}\n")
    assert setup.whoami(HostKeyAlias="lab-7") == "board"


def test_a_wrong_or_missing_key_names_the_remedy(setup):
    with pytest.raises(DeviceError, match=r"as board: .*other was refused.*ssh-copy-id"):
        setup.whoami(IdentityFile=f'"{setup.new_key()}"')
    with pytest.raises(DeviceError, match="there is no key"):
        setup.whoami(IdentityFile=f'"{setup.folder}/absent"')


def test_a_key_with_a_passphrase_works_through_the_agent(setup, agent, monkeypatch):
    lock = ["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", "phrase", "-f", setup.user_key]
    subprocess.run(lock, check=True)
    with pytest.raises(DeviceError, match=r"has a passphrase.*ssh-add"):
        setup.whoami()
    assert setup.whoami(IdentityAgent=agent, IdentitiesOnly="yes") == "board"
    monkeypatch.setenv("SSH_AUTH_SOCK", agent)
    assert setup.whoami(IdentityFile="/dev/null") == "board"
    with pytest.raises(DeviceError, match="cannot log in"):
        setup.whoami(IdentityFile="/dev/null", IdentitiesOnly="yes")


def test_a_closed_port_and_a_mute_one(setup, monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        number = port.getsockname()[1]
        with pytest.raises(DeviceError, match=rf"cannot reach pi at 127\.0\.0\.1:{number}"):
            setup.whoami(Port=number)
        port.listen()
        monkeypatch.setattr(link, "SILENCE_S", 0.5)
        with pytest.raises(DeviceError, match="stopped answering"):
            setup.whoami(Port=number)


def test_what_the_login_shell_prints_is_dropped(board):
    bashrc = board.home / ".bashrc"
    bashrc.write_text("printf welcome; echo mind the gap >&2")
    try:
        assert board.shell("true") == "welcome"
        with connect(board.on) as connection:
            assert connection.run("echo hello") == Completed(0, "hello\n", "")
    finally:
        bashrc.unlink()


@pytest.mark.parametrize("address", ["", "-oProxyCommand=x", "a b", "$(id)", "pi:0", "pi:x", "a/b"])
def test_malformed_addresses_are_refused(address):
    with pytest.raises(UsageError, match=r"ssh://\[user@\]host"):
        connect(f"ssh://{address}")


def test_a_bad_configuration_is_refused(cli, tmp_path):
    cli("devices", "--on=ssh://pi", "--ssh-config=absent").assert_refused(4, "absent")
    (tmp_path / "config").write_text("Prot 22\n")
    cli("devices", "--on=ssh://pi", "--ssh-config=config").assert_refused(4, "prot")


def test_without_the_board_fixture_no_host_is_in_reach():
    (host,) = resolve_route("ssh://board", None)
    assert (host.proxy_command, host.agent_socket) == ("false", None)
    assert set(map(str, host.key_files + host.known_hosts_files)) == {"/dev/null"}


def test_ctrl_c_cannot_land_where_paramiko_holds_a_lock(board, classifier):
    """It takes them before `try`, so the clean-up would wait for one for ever."""
    folder, takers = Path(paramiko.__file__).parent, set()

    def note(frame, event, function):
        is_taken = event == "c_call" and function.__name__ == "acquire"
        if is_taken and Path(frame.f_code.co_filename).parent == folder:
            callers = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
            # Nothing else can want the lock of a channel that is being collected.
            if "__del__" not in callers:
                takers.add(frame.f_code.co_qualname)

    sys.setprofile(note)  # For this thread alone, which is the one that gets signals.
    try:
        tvmdeploy.run(classifier, on="ssh://inner")
        with open_farm([board.on], classifier.target):
            pass
    finally:
        sys.setprofile(None)
    assert not takers
