"""Fixtures that tests of several parts share."""

import gc
import os
import shutil
import signal
import socket
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, settings

import tvmdeploy
from tests import tiny_models
from tests.kernel_objects import KernelObjects
from tests.rig import Board, Phone, running_rig
from tvmdeploy import isolation
from tvmdeploy.backends.cpu import codegen
from tvmdeploy.cli.main import main

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The modules and the tests stay to the end, so searching them for garbage is wasted time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def no_real_adb():
    """Keep every test, and every process that one starts, away from the developer's devices.

    adb is pointed at a port that this fixture holds without listening, and no server can be
    started. Only the `phone` fixture replaces the port, with the rig's.
    """
    with socket.socket() as closed_port, pytest.MonkeyPatch.context() as patch:
        closed_port.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            if name.startswith(("ADB_", "ANDROID_ADB_", "ANDROID_SERIAL", "TVMDEPLOY_NDK")):
                patch.delenv(name)
        patch.setenv("ANDROID_ADB_SERVER_HOST", "127.0.0.1")
        patch.setenv("ANDROID_ADB_SERVER_PORT", str(closed_port.getsockname()[1]))
        patch.setenv("ADBUTILS_ADB_PATH", shutil.which("false"))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_real_ssh(tmp_path_factory):
    """Keep them away from the developer's ssh configuration, keys, agent and hosts too.

    Under this configuration every connection fails unmade. Only `board` replaces it.
    """
    config = tmp_path_factory.mktemp("ssh") / "config"
    files = ("IdentityFile", "UserKnownHostsFile", "GlobalKnownHostsFile")
    config.write_text("ProxyCommand false\n" + "".join(f"{name} /dev/null\n" for name in files))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSH_AUTH_SOCK", raising=False)
        patch.setenv("TVMDEPLOY_SSH_CONFIG", str(config))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_local_lock(tmp_path_factory):
    """Workers wait neither for each other nor for the developer's own runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMDEPLOY_LOCK", str(tmp_path_factory.mktemp("lock")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_compile_cache():
    """Every compile really runs, also in the processes that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMDEPLOY_NO_CACHE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A background job inherits an ignored SIGINT, and would hand it on to its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def rig(tmp_path_factory, no_real_adb, no_real_ssh):
    """Each pytest-xdist worker gets a rig of its own, so tests never share a device."""
    with running_rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@pytest.fixture
def phone(rig, monkeypatch):
    """The rig's phone, with nothing on it, as the only device that `--on adb` can see."""
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(rig.adb_port))
    device = Phone(rig)
    device.empty()
    return device


@pytest.fixture
def board(rig, monkeypatch):
    """The rig's board, with nothing on it, as `ssh://board` and, by a jump, `ssh://inner`."""
    monkeypatch.setenv("TVMDEPLOY_SSH_CONFIG", str(rig.ssh_config))
    device = Board(rig)
    device.empty()
    return device


@pytest.fixture(params=["phone", "board"])
def remote(request):
    """Runs a test on the real adbd, then on the real sshd."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["local", "phone", "board"])
def on(request):
    """Runs a test on each kind of device."""
    return "local" if request.param == "local" else request.getfixturevalue(request.param).on


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    from tests import generative_models

    return generative_models.genai_decoder(tmp_path_factory.mktemp("decoder") / "model")


@pytest.fixture(scope="session")
def decoder_package(decoder_folder):
    return tvmdeploy.compile(decoder_folder, decoder_folder.with_name("chat.tar"), verify=False)


@pytest.fixture(scope="session")
def classifier_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("classifier") / "classifier.onnx"
    onnx.save(tiny_models.classifier(), path)
    return path


@pytest.fixture(scope="session")
def classifier(classifier_model):
    """The package of `tiny_models.classifier`. Copy it before changing it."""
    return tvmdeploy.compile(classifier_model, classifier_model.with_suffix(".tar"))


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    def assert_refused(self, status, *phrases):
        """One message that holds the phrases, with no traceback and no output."""
        assert self.status == status, self.stderr
        assert self.stdout == ""
        assert "Traceback" not in self.stderr
        assert self.stderr.lower().count("error: ") == 1, self.stderr
        for phrase in phrases:
            assert str(phrase) in self.stderr


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return invoke


@pytest.fixture(scope="session")
def shim_library(tmp_path_factory):
    """An OpenCL library over PoCL that imitates other drivers, as its variables say."""
    library = tmp_path_factory.mktemp("shim") / "libshim.so"
    source = Path(__file__).parent / "runner" / "opencl" / "shim.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture(scope="session", autouse=True)
def forked_compiler():
    """Fixtures' threads only serve devices. A fork starts at once, and sees a test's patches."""
    with pytest.MonkeyPatch.context() as patch:
        main = threading.main_thread()
        patch.setattr(isolation, "_can_fork", lambda: threading.current_thread() is main)
        yield


@pytest.fixture(scope="session", autouse=True)
def kept_kernel_objects():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codegen, "_object_code", KernelObjects(cache / "tvmdeploy" / "test-kernels"))
        yield


@pytest.fixture
def real_llvm(monkeypatch):
    """LLVM compiles every kernel anew, for tests of its crashes and of reproducible builds."""
    monkeypatch.setattr(codegen, "_object_code", codegen._object_code.compile)


@pytest.fixture(scope="module", autouse=True)
def no_fork_for_small_graphs(request):
    """These folders compile thousands of graphs, and a fork costs as much as compiling one."""
    folders = request.path.relative_to(Path(__file__).parent).parent.parts
    with pytest.MonkeyPatch.context() as patch:
        if {"analysis", "backends", "frontend", "lowering", "passes"}.intersection(folders):
            patch.setattr(isolation._Worker, "start", lambda self: None)
            patch.setattr(isolation._Worker, "ask", lambda self, call: isolation._answer(call))
        yield
