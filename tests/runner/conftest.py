import json
import os
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from tests.runner.packages import Files


class Rtvm:
    """Runs the real rtvm on files in one folder. TEST_RTVM names another build to test."""

    def __init__(self, folder):
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.program = os.environ.get("TEST_RTVM") or shutil.which("rtvm", path=search_path)
        assert self.program, "rtvm is not installed: run `pip install .`"
        self.folder = folder
        self.output = folder / "out.npz"

    def call(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", timeout=120, cwd=self.folder, **options
        )

    def attempt(self, model, inputs=None, *flags, **options):
        """`model` is Files or a path, and `inputs` is a dict of arrays, a path or None."""
        if isinstance(model, Files):
            model = model.write(self.folder / "model")
        if isinstance(inputs, dict):
            np.savez(self.folder / "in.npz", **inputs)
            inputs = self.folder / "in.npz"
        if inputs is not None:
            flags = (f"--input={inputs}", *flags)
        self.output.unlink(missing_ok=True)
        common = (f"--model={model}", "--device=cpu", f"--output={self.output}")
        return self.call(*common, *flags, **options)

    def succeed(self, model, inputs=None, *flags, **options):
        result = self.attempt(model, inputs, *flags, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result

    def run(self, model, inputs=None, *flags):
        self.succeed(model, inputs, *flags)
        return self.outputs()

    def outputs(self):
        with np.load(self.output) as arrays:
            return dict(arrays)

    def report(self, model, *flags, **options):
        self.succeed(model, None, "--json=report.json", *flags, **options)
        return json.loads((self.folder / "report.json").read_text(encoding="utf-8"))

    def refuse(self, model, inputs=None, *flags, code=4, **options):
        return self.error_of(self.attempt(model, inputs, *flags, **options), code)

    def error_of(self, result, code=4):
        """Checks that the run failed cleanly, and returns its message."""
        assert result.returncode == code, result.stderr
        assert result.stderr.startswith("Error: ")
        assert result.stderr.count("\n") == 1
        assert not self.output.exists()
        assert not list(self.folder.glob(".rtvm*"))
        return result.stderr


@pytest.fixture
def rtvm(tmp_path):
    return Rtvm(tmp_path)
