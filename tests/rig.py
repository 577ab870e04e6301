"""Starting scripts/rig.sh, and looking at its phone from outside the code under test."""

import contextlib
import os
import shlex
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


class Phone:
    def __init__(self, rig):
        import adbutils

        self.serial = rig.serial
        self._device = adbutils.AdbClient("127.0.0.1", rig.adb_port, PATIENCE_S).device(rig.serial)
        # The phone's /data/local/tmp, as the host sees it.
        self.storage = rig.folder / "run/phone/data/local/tmp"

    def shell(self, script):
        result = self._device.shell2(script, v2=True, timeout=PATIENCE_S)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def pids(self, program):
        rows = (line.split(maxsplit=1) for line in self.shell("ps -A -o PID,CMD").splitlines())
        return [int(pid) for pid, name in rows if name.strip() == program]

    def stored(self):
        """Each stored file's name and inode, which changes if the file is sent again."""
        return {file.name: file.stat().st_ino for file in self.storage.glob("tvmdeploy/store/*")}

    def run_folders(self):
        return list(self.storage.glob("tvmdeploy/runs/*"))


def wait_until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value
