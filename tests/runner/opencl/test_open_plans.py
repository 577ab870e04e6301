"""OpenCL plans with open sizes and control steps."""

import json

import numpy as np

from tests.runner.opencl.packages import SIZED_SOURCE, doubling_loop


def test_one_cached_program_serves_every_size(rtvm):
    files, states = doubling_loop().build(SIZED_SOURCE), []
    timed = ["--zero-copy", "--profile", "--run-count=1", "--dry-run=0"]
    for n, count, flags in [(5, 3, []), (0, 2, []), (3, 0, []), (1001, 40, timed)]:
        x = np.arange(n, dtype=np.float32)
        flags = [*flags, "--pre-compiled=cache", "--json=report.json"]
        y = rtvm.run(files, {"x": x, "count": count}, *flags)["y"]
        expected = np.outer(np.arange(1, count + 1, dtype=np.float32), 2 * x)
        np.testing.assert_array_equal(y, expected, strict=True)
        report = json.loads((rtvm.folder / "report.json").read_text())
        states.append(report["program_cache"])
    assert states == ["miss", "hit", "hit", "hit"]
    assert [kernel["calls"] for kernel in report["kernels"]] == [1, 1, 1, 40, 40, 40, 40]


def test_device_buffers_count_against_the_memory_limit(rtvm):
    inputs = {"x": np.ones(1000), "count": 10**12}
    error = rtvm.refuse(doubling_loop().build(SIZED_SOURCE), inputs, "--memory-limit=100K")
    assert "past its memory limit of 102400" in error
