"""`tvmdeploy serve` and `tvmdeploy run --rpc-tracker`."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.rig import PATIENCE_S, wait_until
from tests.rpc.samples import X, one_kernel
from tests.runner.packages import BIAS
from tvmdeploy.rpc import existing_farm
from tvmdeploy.rpc.server import DeviceServer
from tvmdeploy.rpc.tracker_client import TrackerClient


def test_serve_then_run(cli, tracker, phone, adder):
    farm = [f"--rpc-tracker={tracker.name}", "--rpc-key=pixel"]
    command = [sys.executable, "-m", "tvmdeploy", "serve", "--on", phone.on, "--threads=1", *farm]
    np.savez("in.npz", x=X)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        TrackerClient(tracker.address) as client,
    ):
        try:
            assert f"Serving {phone.on} as 'pixel'" in server.stdout.readline()
            outcome = cli(
                "run",
                adder.path,
                *farm,
                "-i",
                "in.npz",
                "-o",
                "out.npz",
                "--repeat=4",
                "--json=r.json",
            )
        finally:
            server.terminate()
        server.wait(PATIENCE_S)
        wait_until(lambda: "pixel" not in client.summary().servers)
    assert not phone.run_folders()
    assert outcome.status == 0, outcome.stderr
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], X + BIAS)
    report = json.loads(Path("r.json").read_text())
    assert (len(report["samples_ms"]), report["threads"]) == (4, 1)


def test_a_device_is_announced_only_once_the_tracker_lists_it(cli, tracker, monkeypatch):
    introduce = TrackerClient.introduce

    def introduce_late(*arguments, **details):
        time.sleep(0.5)
        introduce(*arguments, **details)

    monkeypatch.setattr(TrackerClient, "introduce", introduce_late)
    monkeypatch.setattr(DeviceServer, "wait", lambda _: existing_farm(tracker.name, "late"))
    outcome = cli("serve", f"--rpc-tracker={tracker.name}", "--rpc-key=late")
    assert outcome.status == 0, outcome.stderr
    assert outcome.stdout.startswith("Serving")


def test_failures_have_their_exit_codes(cli, serve, tracker, adder, tmp_path):
    serve()
    at = f"--rpc-tracker={tracker.name}"
    cli("run", adder.path, at, "--rpc-key=other").assert_refused(3, "'other'", "'lab' (")
    cli("run", adder.path, at).assert_refused(2, "--rpc-key")
    cli("run", adder.path, "--rpc-key=lab").assert_refused(2, "--rpc-tracker")
    cli("run", "net.onnx", at, "--rpc-key=lab").assert_refused(2, "only packages")
    for kernel, status, phrase in [("fail", 4, "index"), ("crash", 3, "signal")]:
        package = one_kernel(tmp_path / f"{kernel}.tar", kernel)
        cli("run", package.path, at, "--rpc-key=lab").assert_refused(status, phrase)
    package = one_kernel(tmp_path / "hang.tar", "hang")
    cli("run", package.path, at, "--rpc-key=lab", "--timeout=0.1").assert_refused(3, "--timeout")


def test_an_absent_tracker(cli, adder):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        farm = [f"--rpc-tracker=127.0.0.1:{closed_port.getsockname()[1]}", "--rpc-key=lab"]
        cli("run", adder.path, *farm).assert_refused(3, "cannot reach the RPC tracker")
        cli("serve", *farm).assert_refused(3, "cannot reach the RPC tracker")
