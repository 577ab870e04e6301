"""Timing one candidate on a device, and checking its results."""

import statistics

import numpy as np

from tvmdeploy.package import Package
from tvmdeploy.rpc import Worker
from tvmdeploy.rpc.sampling import Sampling
from tvmdeploy.sizes import fixed, substitute
from tvmdeploy.tuning.candidates import OUTPUT
from tvmdeploy.tuning.options import Timing
from tvmdeploy.tuning.tasks import Task
from tvmdeploy.workloads.epilogue import Operand

# The largest difference allowed from the default's results, relative to their largest value.
TOLERANCE = 1e-3

_SAMPLING_MS = 10
_MIN_SAMPLES, _MAX_SAMPLES = 3, 20
# A clock may be too coarse for a tiny kernel, and the search divides by times.
_SHORTEST_MS = 1e-6


def measure(
    worker: Worker, task: Task, package: Package, timing: Timing
) -> tuple[float, np.ndarray]:
    """The candidate's time in milliseconds, and the elements that it wrote."""
    device = task.decision.runs_on
    kernel_ms = max(task.estimated_ms / len(task.steps), _SHORTEST_MS)
    sample_ms = max(kernel_ms * timing.number, timing.min_repeat_ms)
    samples = timing.repeat or int(np.clip(_SAMPLING_MS / sample_ms, _MIN_SAMPLES, _MAX_SAMPLES))
    sampling = Sampling(
        repeat=samples,
        number=timing.number,
        min_repeat_ms=timing.min_repeat_ms,
        # In a model, the other layers push a kernel's weights out of the cache.
        evict_weights=device == "cpu",
        # The device's own events leave out the download of the output.
        kernel_times=device == "opencl",
        # The sampling that was asked for is no sign of a hang, even at half the default's speed.
        timeout_s=timing.timeout_s + 2 * samples * sample_ms / 1e3,
    )
    result = worker.run(package, None, sampling, device=device, threads=timing.threads)
    if result.kernels:
        ms = sum(kernel.median_ms for kernel in result.kernels)
    else:
        # Interference only ever adds time, so the faster half says more about the kernel.
        ordered = sorted(result.samples_ms)
        ms = statistics.median(ordered[: len(ordered) // 2 + 1])
    place = substitute(task.decision.epilogue.output, task.sizes)
    return max(ms, _SHORTEST_MS), _written(result.outputs[OUTPUT], place)


def _written(output: np.ndarray, place: Operand) -> np.ndarray:
    """A kernel that writes into a padded or concatenated tensor leaves the gaps undefined."""
    shape = [fixed(length) for length, _ in place.access.dims]
    strides = [fixed(stride) * output.itemsize for _, stride in place.access.dims]
    return np.lib.stride_tricks.as_strided(
        output[fixed(place.origin) :], shape, strides, writeable=False
    )


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Floats may differ by the order of their sums. Everything else is equal."""
    if actual.shape != expected.shape:
        return False
    if np.array_equal(actual, expected):
        return True
    if expected.dtype.kind != "f":
        return False
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
