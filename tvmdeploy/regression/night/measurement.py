"""Launching a build on a device, and summing up its launches."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tvmdeploy.devices.thermal import ThermalState
from tvmdeploy.errors import DeviceError
from tvmdeploy.execution.deploy import Deployment
from tvmdeploy.execution.report import Report, parse_report
from tvmdeploy.measure import interleave
from tvmdeploy.regression.detection.comparison import Launch
from tvmdeploy.regression.night.generating import GeneratingBuild
from tvmdeploy.regression.outcome import Conditions, KernelChange, Metrics, RecordedKernel
from tvmdeploy.regression.suite import Settings

_COOLING_POLL_S = 2.0
_COOLING_MARGIN_C = 5.0
_KERNEL_ROUNDS = 8
_MOST_KERNEL_CHANGES = 10
# A kernel's change below this share of the largest one is mostly noise.
_SMALLEST_KERNEL_SHARE = 0.2

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeployedBuild:
    """A build on the device. `flags` name its plan, threads and program cache."""

    deployment: Deployment
    flags: Sequence[str]
    settings: Settings

    def launch(self, runs: int) -> Launch:
        report = self._run(runs, "--no-kernel-times")
        load_ms = report.load_ms["total"]
        return Launch(report.samples_ms, load_ms, report.first_run_ms, report.peak_rss_bytes)

    def kernels(self, runs: int) -> tuple[RecordedKernel, ...]:
        timed = self._run(runs, "--kernel-times").kernels
        return tuple(
            RecordedKernel(k.name, k.template, k.device, k.sources, k.median_ms) for k in timed
        )

    def _run(self, runs: int, kernel_flag: str) -> Report:
        deployment, job = self.deployment, self.deployment.job
        path = f"{job.folder}/launch.json"
        flags = [
            f"--model={deployment.model}",
            f"--input={deployment.inputs}",
            f"--json={path}",
            *self.flags,
        ]
        flags += ["--profile", f"--dry-run={self.settings.warmup}", f"--run-count={runs}"]
        deployment.runner.run([*flags, "--no-copies", kernel_flag], self.settings.timeout_s)
        if job.is_local:
            report = parse_report(Path(path).read_bytes())
        else:
            report = parse_report(job.require("read the report", "cat launch.json").encode())
        if report.fallback_reason:
            raise DeviceError(f"the OpenCL plan did not run. {report.fallback_reason}")
        return report


Build = DeployedBuild | GeneratingBuild


def summarize(launches: Sequence[Launch], package_bytes: int) -> Metrics:
    samples = np.concatenate([launch.samples_ms for launch in launches])
    median, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
    low, high = np.percentile([np.median(each.samples_ms) for each in launches], [10, 90]).tolist()
    load, first_run, peak = np.median(
        [(each.load_ms, each.first_run_ms, each.peak_rss_bytes) for each in launches], axis=0
    ).tolist()
    return Metrics(median, p90, p99, low, high, load, first_run, int(peak), package_bytes)


def wait_until_cool(
    read: Callable[[], ThermalState], settings: Settings, sleep: Callable[[float], object]
) -> ThermalState:
    """The state once the device is cool, or once the time for that is up."""
    state, deadline = read(), time.monotonic() + settings.cooldown_s
    if _is_hot(state, settings) and settings.cooldown_s:
        _log.warning("a device is hot or throttled; waiting up to %g s", settings.cooldown_s)
        while _is_hot(state, settings, _COOLING_MARGIN_C) and time.monotonic() < deadline:
            sleep(min(_COOLING_POLL_S, settings.cooldown_s))
            state = read()
    return state


def conditions_between(start: ThermalState, end: ThermalState, settings: Settings) -> Conditions:
    throttled = end.throttled_since(start) or _is_hot(start, settings)
    return Conditions(start.temperature_c, end.temperature_c, start.mhz, end.mhz, throttled)


def compare_kernels(baseline: Build, candidate: Build, runs: int) -> tuple[KernelChange, ...]:
    """The kernels that slowed most. They are matched by source nodes, since names change."""
    builds = {"baseline": baseline, "candidate": candidate}
    timed = interleave({k: partial(b.kernels, runs) for k, b in builds.items()}, _KERNEL_ROUNDS)
    rounds: dict[tuple[str, ...], np.ndarray] = defaultdict(lambda: np.zeros((2, _KERNEL_ROUNDS)))
    # A change is named after its slowest kernel in the candidate, or else in the baseline.
    names: dict[tuple[str, ...], tuple[int, RecordedKernel]] = {}
    for side, launches in enumerate(timed.values()):
        for number, kernels in enumerate(launches):
            for kernel in kernels:
                key = kernel.sources or ("", kernel.template)
                rounds[key][side, number] += kernel.median_ms
                known = names.setdefault(key, (side, kernel))
                if (side, kernel.median_ms) > (known[0], known[1].median_ms):
                    names[key] = (side, kernel)
    changes = []
    for key, (before, after) in rounds.items():
        kernel, typical = names[key][1], float(np.median(before))
        if (added := float(np.median(after - before))) > 0:
            changes.append(KernelChange(kernel.name, kernel.sources, typical, typical + added))
    changes.sort(key=_added, reverse=True)
    least = _SMALLEST_KERNEL_SHARE * max(map(_added, changes), default=0)
    return tuple(each for each in changes[:_MOST_KERNEL_CHANGES] if _added(each) >= least)


def _added(change: KernelChange) -> float:
    return change.after_ms - change.before_ms


def _is_hot(state: ThermalState, settings: Settings, margin_c: float = 0.0) -> bool:
    limit, temperature = settings.max_temperature_c, state.temperature_c
    is_warm = limit is not None and temperature is not None and temperature > limit - margin_c
    return is_warm or state.is_throttled
