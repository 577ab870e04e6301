"""This machine as a device. Files are used where they lie."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tvmdeploy.devices.base import Completed, Device
from tvmdeploy.package import Package

_CANNOT_EXECUTE = 126


class LocalDevice(Device):
    name = "local"

    def __enter__(self) -> Self:
        self.folder = tempfile.mkdtemp(prefix="tvmdeploy-")
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def install(self, runner: Path, package: Package) -> tuple[str, str]:
        return str(runner), str(package.path)

    def upload(self, source: Path) -> str:
        return str(source)

    def download(self, source: str, destination: Path) -> None:
        shutil.copyfile(source, destination)

    def execute(self, command: Sequence[str], timeout_s: float) -> Completed:
        try:
            process = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
            )
        except subprocess.TimeoutExpired as error:
            raise TimeoutError from error
        except OSError as error:
            return Completed(_CANNOT_EXECUTE, "", str(error))
        status = process.returncode if process.returncode >= 0 else 128 - process.returncode
        return Completed(status, process.stdout, process.stderr)
