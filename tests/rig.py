"""Starting scripts/rig.sh, and looking at its devices from outside the code under test."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "rig.sh"

# Only ends a test that would hang. No test depends on being quicker than this.
PATIENCE_S = 120


@dataclass(frozen=True)
class Rig:
    folder: Path
    adb_port: int
    serial: str
    ssh_config: Path


@contextlib.contextmanager
def running_rig(folder):
    log = folder / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [SCRIPT, "hold"],
            env={**os.environ, "RIG_DIR": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        ) as process,
    ):
        if process.stdout.readline() != b"ready\n":
            raise RuntimeError(f"no rig; scripts/test.sh installs its needs:\n{log.read_text()}")
        words = shlex.split((folder / "env").read_text())
        variables = dict(word.split("=", 1) for word in words if word != "export")
        yield Rig(
            folder,
            int(variables["ANDROID_ADB_SERVER_PORT"]),
            variables["ANDROID_SERIAL"],
            Path(variables["RIG_SSH_CONFIG"]),
        )


class RigDevice:
    """`on` is its name for `--on`, and `root` is tvmdeploy's folder there, as the host sees it."""

    kind: str
    daemon: str
    on: str
    storage: Path

    def __init__(self, rig):
        self._rig = rig
        starter = (rig.folder / f"run/{self.kind}.pid").read_text().strip()
        self._namespace = Path(f"/proc/{starter}/ns/pid_for_children").readlink()

    @property
    def root(self):
        return self.storage / "tvmdeploy"

    def empty(self):
        for path in self.storage.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def processes(self):
        """The name of each live process in the device's namespace, by its id on the host."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/pid").readlink() == self._namespace:
                    name, _, rest = (folder / "stat").read_text().partition("(")[2].rpartition(") ")
                    if not rest.startswith("Z"):
                        found[int(folder.name)] = name
        return found

    def pids(self, program):
        return [pid for pid, name in self.processes().items() if name == program]

    def signal(self, program, number):
        for pid in self.pids(program):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_daemon(self):
        """As on a real device, the next connection finds a new one."""
        self.signal(self.daemon, signal.SIGKILL)

    def freeze_daemon(self):
        self.signal(self.daemon, signal.SIGSTOP)

    def thaw_daemon(self):
        self.signal(self.daemon, signal.SIGCONT)

    @contextlib.contextmanager
    def mounted(self, options):
        """Put an empty tmpfs with these mount options in the place of `storage`."""
        self.enter("mount", "-n", "-t", "tmpfs", "-o", options, "tmpfs", self.storage)
        try:
            yield
        finally:
            self.enter("umount", "-n", "--lazy", self.storage)

    def enter(self, *command):
        """Run a host program among the device's mounts."""
        environment = {**os.environ, "RIG_DIR": str(self._rig.folder)}
        command = [SCRIPT, "enter", self.kind, *command]
        return subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE_S)

    def stored(self):
        """Each stored file's name and inode, which changes if the file is sent again."""
        return {file.name: file.stat().st_ino for file in self.root.glob("store/*")}

    def run_folders(self):
        return list(self.root.glob("runs/*"))


class Phone(RigDevice):
    kind, daemon = "phone", "adbd"

    def __init__(self, rig):
        super().__init__(rig)
        self.serial = rig.serial
        self.on = f"adb:{rig.serial}"
        self.storage = rig.folder / "run/phone/data/local/tmp"

    def adb(self, *arguments):
        command = [self._rig.folder / "run/adb", "-P", str(self._rig.adb_port), *arguments]
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE_S
        )

    def shell(self, script):
        return self.adb("-s", self.serial, "wait-for-device", "shell", script)


class Board(RigDevice):
    kind, daemon, on = "board", "sshd", "ssh://board"

    def __init__(self, rig):
        super().__init__(rig)
        self.ssh_config = rig.ssh_config
        self.home = rig.folder / "run/board"
        self.storage = self.home / ".cache"
        self.storage.mkdir(exist_ok=True)

    @property
    def root(self):
        return self.storage / "tvmdeploy/device"

    def pids(self, program):
        # The listener that only ProxyJump reaches has nobody to restart it.
        return [pid for pid in super().pids(program) if not _is_listener(pid)]

    def shell(self, script):
        command = ["ssh", "-n", "-F", self.ssh_config, "board", script]
        return subprocess.check_output(command, text=True, timeout=PATIENCE_S)


def _is_listener(pid):
    try:
        return b"[listener]" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def wait_until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value
