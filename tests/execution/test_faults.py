"""Each fault, on the real adbd and the real sshd: it is named, leaves nothing, and passes."""

import concurrent.futures
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tvmdeploy
from tests.rig import PATIENCE_S, wait_until
from tests.tiny_models import assert_classifier_outputs, classifier_inputs, unpack
from tvmdeploy import DeviceError
from tvmdeploy.devices import connection, keeper, link
from tvmdeploy.execution import deploy

ENDLESS = {"repeat": 100_000, "number": 1_000_000, "threads": 1}
WIDTH = 2048


@pytest.fixture(scope="session")
def heavy(tmp_path_factory):
    """A package with 17 MB of weights, so that a fault can fall in the middle of its push."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, WIDTH]) for name in "xy")
    weight = numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32) * 2, "w")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "heavy", [x], [y], [weight])
    path = tmp_path_factory.mktemp("heavy") / "heavy.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return tvmdeploy.compile(path, path.with_suffix(".tar"))


@pytest.fixture
def device(remote, classifier, monkeypatch):
    """After the test, the device has to be clean and the next run has to work."""
    monkeypatch.setattr(keeper, "HEARTBEAT_S", 0.1)
    before, silence_s = remote.processes(), link.SILENCE_S
    yield remote
    monkeypatch.setattr(link, "SILENCE_S", silence_s)
    remote.thaw_daemon()
    # The phone's init starts a new adbd in the place of a dead one.
    wait_until(
        lambda: {name for _, name in remote.processes().items() - before.items()} <= {"adbd"}
    )
    assert not remote.run_folders()
    wait_until(lambda: is_reachable(remote))
    if remote.kind == "phone":
        assert not remote.adb("forward", "--list").strip()
    result = tvmdeploy.run(classifier, classifier_inputs(), on=remote.on, lock_timeout_s=0)
    assert_classifier_outputs(result.outputs, classifier_inputs())


@pytest.fixture
def freeze(device, monkeypatch):
    def freeze_daemon():
        device.freeze_daemon()
        # Only now, so that a slow machine is not taken for a frozen one.
        monkeypatch.setattr(link, "SILENCE_S", 1)

    return freeze_daemon


def is_reachable(device):
    try:
        tvmdeploy.devices.probe_device(device.on)
    except DeviceError:
        return False
    return True


class DuringPush:
    """A progress callback that strikes early in each of the first `times` pushes of weights."""

    def __init__(self, fault, times=1):
        self.pushes = 0
        self._fault, self._times = fault, times

    def __call__(self, step):
        if "mod.params" in step.text and step.done_bytes == 1 << 20:
            self.pushes += 1
            if self.pushes <= self._times:
                self._fault()


def fail_during_run(device, package, fault):
    """Returns the error. The run's own timeout is so long that it cannot be the cause."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        run = pool.submit(tvmdeploy.run, package, on=device.on, timeout_s=PATIENCE_S, **ENDLESS)
        wait_until(lambda: device.pids("rtvm") or run.done())
        fault()
        error = run.exception()
    assert isinstance(error, DeviceError)
    return str(error)


def test_a_daemon_killed_during_a_push_gets_one_more_try(device, heavy, monkeypatch):
    monkeypatch.setattr(connection, "RECONNECT_S", PATIENCE_S)
    strike = DuringPush(device.kill_daemon)
    result = tvmdeploy.run(heavy, on=device.on, fill_mode="ones", progress=strike)
    np.testing.assert_array_equal(result.outputs["y"], np.full((1, WIDTH), 2))
    assert strike.pushes == 2


def test_a_daemon_killed_during_every_push(device, heavy, monkeypatch):
    monkeypatch.setattr(connection, "RECONNECT_S", PATIENCE_S)
    strike = DuringPush(device.kill_daemon, times=10)
    with pytest.raises(DeviceError, match=f"lost the connection to {device.on}"):
        tvmdeploy.run(heavy, on=device.on, progress=strike)
    assert strike.pushes == 2
    assert heavy.sha256("mod.params") not in device.stored()


def test_a_daemon_frozen_during_a_push(device, heavy, freeze):
    strike = DuringPush(freeze)
    with pytest.raises(DeviceError, match=f"{device.on} stopped answering"):
        tvmdeploy.run(heavy, on=device.on, progress=strike)
    assert strike.pushes == 1
    assert heavy.sha256("mod.params") not in device.stored()


def test_a_daemon_killed_during_a_run(device, classifier):
    assert "lost the connection" in fail_during_run(device, classifier, device.kill_daemon)


def test_a_daemon_frozen_during_a_run(device, classifier, freeze):
    assert "stopped answering" in fail_during_run(device, classifier, freeze)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV], ids=lambda number: number.name)
def test_the_runner_killed_by_a_signal(device, classifier, number):
    assert number.name in fail_during_run(device, classifier, lambda: device.signal("rtvm", number))


def test_a_run_that_outlasts_its_timeout(device, classifier):
    with pytest.raises(DeviceError, match=r"within 0\.3 s"):
        tvmdeploy.run(classifier, on=device.on, timeout_s=0.3, **ENDLESS)


def test_a_full_device_is_refused_before_the_push(cli, device, heavy):
    with device.mounted("size=8m"):
        outcome = cli("run", heavy.path, "--on", device.on)
    outcome.assert_refused(3, "too full", "16.8 MB")


def test_a_device_that_fills_during_a_push(device, heavy):
    strike = DuringPush(lambda: device.enter("fallocate", "-l", "20M", device.storage / "film"))
    with device.mounted("size=30m"):
        with pytest.raises(DeviceError, match=r"cannot write mod\.params.*No space left"):
            tvmdeploy.run(heavy, on=device.on, progress=strike)
        assert not device.enter("find", device.root, "-size", "+2000k", "-o", "-name", ".part")
    assert strike.pushes == 1


@pytest.mark.parametrize(("option", "cause"), [("ro", "Read-only"), ("noexec", "noexec")])
def test_storage_that_forbids_writing_or_executing(cli, device, classifier, option, cause):
    with device.mounted(option):
        outcome = cli("run", classifier.path, "--on", device.on)
    outcome.assert_refused(3, device.on, cause)


def test_a_package_whose_runner_the_device_cannot_execute(
    cli, device, classifier, tmp_path, monkeypatch
):
    # The rig executes every architecture that has a runner, so this one is marked as RISC-V's.
    program = bytearray(tvmdeploy.toolchain.runner.host_runner().read_bytes())
    program[18] = 243
    (tmp_path / "rtvm").write_bytes(program)
    target = {"arch": "armv7", "triple": "armv7-linux-gnueabihf"}
    unpack(classifier, tmp_path / "net", lambda metadata: metadata["target"].update(target))
    with monkeypatch.context() as patch:
        patch.setattr(deploy, "runner_for", lambda *_, **__: tmp_path / "rtvm")
        outcome = cli("run", "net", "--on", device.on)
    outcome.assert_refused(4, target["triple"], "linux (glibc", f"compile MODEL --on {device.on}")
    assert "Success" not in outcome.stderr
    assert classifier.sha256("mod.params") not in device.stored()


def test_ctrl_c_during_a_push(device, heavy):
    with pytest.raises(KeyboardInterrupt):
        tvmdeploy.run(heavy, on=device.on, progress=DuringPush(interrupt))
    assert not device.run_folders()
    assert heavy.sha256("mod.params") not in device.stored()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_during_a_run(device, classifier, tmp_path, number):
    command = [sys.executable, "-m", "tvmdeploy", "run", classifier, "--on", device.on]
    endless = [f"--{name}={value}" for name, value in ENDLESS.items()]
    with subprocess.Popen(
        [*command, "-o", tmp_path / "out.npz", "--print-time", *endless],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
    ) as process:
        try:
            wait_until(lambda: device.pids("rtvm"))
            process.send_signal(number)
            _, stderr = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert b"Traceback" not in stderr
    assert not device.run_folders()
    assert not list(tmp_path.iterdir())
