import json
import os

import numpy as np
import pytest

from tests.runner.conftest import Rtvm
from tests.runner.opencl.packages import X
from tests.runner.packages import BIAS


class OpenClRtvm(Rtvm):
    """Runs with --device=cl. `shim` has the variables of shim.c, and makes rtvm go through it."""

    def __init__(self, folder, shim_library):
        super().__init__(folder)
        self.shim_library = shim_library

    def call(self, *arguments, shim=None, **options):
        if shim is not None:
            arguments = (*arguments, f"--opencl-library={self.shim_library}")
            options["env"] = os.environ | {f"SHIM_{key}": str(shim[key]) for key in shim}
        return super().call(*arguments, **options)

    def attempt(self, model, inputs=None, *flags, **options):
        return super().attempt(model, inputs, "--device=cl", *flags, **options)

    def add(self, model, *flags, extra=0, **options):
        """Runs an `add_on_device` package, checks the sum, and returns the report."""
        result = self.attempt(model, {"x": X}, "--json=report.json", *flags, **options)
        assert result.returncode == 0, result.stderr
        np.testing.assert_array_equal(self.outputs()["y"], X + BIAS + np.float32(extra))
        report = json.loads((self.folder / "report.json").read_text(encoding="utf-8"))
        return report | {"stderr": result.stderr}


@pytest.fixture
def rtvm(tmp_path, shim_library, monkeypatch):
    # PoCL's own cache, shared by these tests, makes most of their builds quick.
    monkeypatch.setenv("POCL_CACHE_DIR", str(shim_library.parent / "pocl"))
    monkeypatch.setenv("POCL_KERNEL_CACHE", "1")
    # PoCL and its LLVM leak. Leaks of OpenCL objects could not be told from theirs.
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    return OpenClRtvm(tmp_path, shim_library)
