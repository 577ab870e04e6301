"""Farms: their faults, what they expose, and what they leave behind."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import tvmdeploy
from tests.rig import PATIENCE_S, wait_until
from tests.rpc.samples import assert_adds
from tvmdeploy.devices import connection
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.rpc import existing_farm, open_farm, registration
from tvmdeploy.rpc.server import DeviceServer, ServerOptions
from tvmdeploy.rpc.tracker_client import TrackerClient, parse_tracker


def assert_works(farm, package):
    with farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S) as worker:
        assert_adds(worker, package)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_wrong_key_and_a_busy_farm_list_the_keys(serve, tracker, adder):
    farm = serve(key="pixel")
    with pytest.raises(DeviceError, match=r"key 'pixle'. Its keys: 'pixel' \(\d of 1 free\)"):
        existing_farm(tracker.name, "pixle")
    with (
        farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S),
        pytest.raises(DeviceError, match=r"no free device .* 'pixel' \(0 of 1 free\)"),
        farm.lease(wait_s=0, session_s=1),
    ):
        pass
    assert_works(farm, adder)


def test_the_tracker_restarts(serve, tracker, adder):
    farm = serve()
    with farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S) as worker:
        tracker.process.kill()
        tracker.process.wait()
        assert_adds(worker, adder)
    tracker.keep_alive()
    assert_works(farm, adder)


def test_a_key_that_is_taken_and_not_used_is_replaced(serve, tracker, adder, monkeypatch):
    monkeypatch.setattr(registration, "CLAIM_S", 0.5)
    farm = serve()
    with TrackerClient(tracker.address) as client:
        client.request(farm.key)
        assert client.granted(PATIENCE_S)
    assert_works(farm, adder)


def test_a_lost_device_is_reported_and_served_again(serve, remote, adder):
    farm = serve(remote.on)
    with farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S) as worker:
        remote.kill_daemon()
        with pytest.raises(DeviceError, match="lost the connection"):
            assert_adds(worker, adder)
    assert_works(farm, adder)


def test_an_own_farm_outlives_its_tracker_but_not_its_last_device(board, adder, monkeypatch):
    monkeypatch.setattr(connection, "RECONNECT_S", 0)
    with open_farm([board.on], adder.target) as farm:
        children = psutil.Process().children()
        (own_tracker,) = [
            child
            for child in children
            if is_alive(child)
            and any(each.laddr == farm.tracker for each in child.net_connections())
        ]
        own_tracker.kill()
        # It shows as a zombie before its other threads have gone and the farm can see it dead.
        os.waitid(os.P_PID, own_tracker.pid, os.WEXITED | os.WNOWAIT)
        assert_works(farm, adder)
        board.kill_daemon()
        with pytest.raises(DeviceError, match=r"lost the connection to ssh://board"):
            assert_works(farm, adder)


def test_only_loopback_is_exposed_and_the_device_is_locked(serve, tracker, phone, board, adder):
    for device in (phone, board):
        serve(device.on, key=device.kind)
        with TrackerClient(tracker.address) as client:
            client.request(device.kind)
            (host, port), match_key = client.granted(PATIENCE_S)
        ours = [each.laddr for each in psutil.Process().net_connections()]
        assert host == "127.0.0.1"
        assert (host, port) in ours
        (pid,) = [
            pid
            for pid in device.processes()
            if "--serve" in " ".join(psutil.Process(pid).cmdline())
        ]
        server = psutil.Process(pid)
        assert match_key.split(":")[1] not in str([server.cmdline(), server.environ()])
        with Path(f"/proc/{pid}/net/tcp").open() as table:
            listening = [row.split()[1] for row in table if row.split()[3] == "0A"]
        assert all(address.startswith("0100007F:") for address in listening)
        assert server.cmdline()[1].startswith("--serve=@") == (device is phone)
        with pytest.raises(DeviceError, match="in use"):
            tvmdeploy.run(adder, on=device.on, lock_timeout_s=0)
    assert not phone.adb("forward", "--list").strip()
    assert not phone.adb("-s", phone.serial, "reverse", "--list").strip()


HOST = """
import sys
from tvmdeploy.package import Package
from tvmdeploy.rpc import open_farm
from tvmdeploy.rpc.sampling import Sampling
package = Package(sys.argv[1])
with open_farm(sys.argv[2:], package.target) as farm:
    with farm.lease(wait_s=100, session_s=1000) as worker:
        print("leased", flush=True)
        endless = Sampling(repeat=1, timeout_s=1000, min_repeat_ms=1e6)
        worker.run(package, None, endless, device="cpu", threads=1)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_of_a_host_that_is_ended(phone, board, adder, tmp_path, number):
    command = [sys.executable, "-c", HOST, adder.path, "local", phone.on, board.on]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **streams) as host:
        try:
            assert host.stdout.readline() == b"leased\n"
            started = psutil.Process(host.pid).children(recursive=True)
            assert len(started) >= 3
            assert phone.run_folders() and board.run_folders() and list(tmp_path.iterdir())
        finally:
            host.send_signal(number)
    wait_until(lambda: not any(map(is_alive, started)))
    wait_until(lambda: not (phone.run_folders() or board.run_folders() or list(tmp_path.iterdir())))
    wait_until(lambda: not (phone.pids("rtvm") or board.pids("rtvm")))
    for on in ("local", phone.on, board.on):
        assert tvmdeploy.run(adder, on=on, lock_timeout_s=PATIENCE_S).outputs


def test_addresses_and_keys(adder):
    assert parse_tracker("farm.example") == ("farm.example", 9190)
    assert parse_tracker("[::1]:9000") == ("::1", 9000)
    for text in ("", "host:", "host:0", "host:70000", "a b"):
        with pytest.raises(UsageError, match="HOST:PORT"):
            parse_tracker(text)
    with pytest.raises(UsageError, match="without spaces or colons"):
        existing_farm("127.0.0.1:1", "a:b")
    with pytest.raises(UsageError, match="only once"), open_farm(["local"] * 2, adder.target):
        pass


@pytest.mark.parametrize(("name", "is_found"), [("0", True), ("no such device", False)])
def test_a_server_uses_the_opencl_device_that_it_is_given(serve, name, is_found):
    farm = serve(opencl_device=name)
    with farm.lease(wait_s=PATIENCE_S, session_s=PATIENCE_S) as worker:
        assert (worker.describe()["opencl"] is not None) == is_found


def test_a_signal_to_another_thread_ends_the_wait_for_a_server(tracker):
    def interrupt():
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    try:
        with DeviceServer(
            DeviceAccess(), tracker.address, "signalled", ServerOptions(None)
        ) as server:
            with pytest.raises(SystemExit):
                threading.Timer(0.2, interrupt).start()
                server.wait()
            assert server.failure is None
    finally:
        signal.signal(signal.SIGUSR1, previous)
