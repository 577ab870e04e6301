"""This machine: what else runs on it, and one core's peak arithmetic and read bandwidth."""

import ctypes
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tvmdeploy.toolchain.commands import run_commands, zig_path

_BUFFER_BYTES = [1 << shift for shift in range(14, 29, 2)]
_BYTES_PER_SAMPLE = 1 << 28
_STEPS_PER_SAMPLE = 1_000_000
_SAMPLES = 7
_MEMORY_PASSES = 4


def description() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def others_cpu_seconds() -> float:
    """The CPU time so far of all but this process and its finished children."""
    user, nice, system, *_, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


class Core:
    def __init__(self, scratch: Path) -> None:
        source, library = Path(__file__).with_name("peaks.c"), scratch / "peaks.so"
        flags = ["-O2", "-mcpu=native", "-ffp-contract=fast", "-shared", "-fPIC", "-nostdlib"]
        run_commands([[zig_path(), "cc", *flags, source, "-o", library]])
        self._loops = ctypes.CDLL(str(library))
        self._loops.multiply_add.restype = self._loops.read_all.restype = ctypes.c_double
        self._loops.multiply_add.argtypes = [ctypes.c_long]
        self._loops.read_all.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]

    def peak_gflops(self) -> float:
        return _best_rate(self._loops.multiply_add, _STEPS_PER_SAMPLE)

    def bandwidths(self) -> list[tuple[int, float]]:
        """GB/s, for buffers that range from the first cache to main memory."""
        memory = np.ones(max(_BUFFER_BYTES) + 64, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % 64
        return [
            (size, _best_rate(self._loops.read_all, start, size, _BYTES_PER_SAMPLE // size))
            for size in _BUFFER_BYTES
        ]

    def memory_bandwidth(self, threads: int) -> float:
        """GB/s, when that many threads each read a buffer that no cache holds."""
        size = max(_BUFFER_BYTES)
        memory = np.ones(threads * size + 64, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % 64

        def read(thread: int) -> float:
            return float(self._loops.read_all(start + thread * size, size, _MEMORY_PASSES))

        with ThreadPoolExecutor(threads) as pool:
            return _best_rate(lambda: sum(pool.map(read, range(threads))))


def _best_rate(loop: Callable[..., float], *arguments: int) -> float:
    rates = []
    for _ in range(_SAMPLES):
        start = time.perf_counter()
        rates.append(loop(*arguments) / (time.perf_counter() - start) / 1e9)
    return max(rates)
