"""Each kernel's time on one thread, beside the least that its arithmetic or its memory allows."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers.machine import Core
from benchmarks.peers.results import KernelRoofline
from benchmarks.processes import run_rtvm
from tvmdeploy.package import Package
from tvmdeploy.package.plan import Plan, Ref, Weight
from tvmdeploy.sizes import fixed

Bandwidths = Sequence[tuple[int, float]]
_PASSES = 3
_PASS_MS = 150


def profile(
    case: Case, package: Path, run_ms: float, core: Core, bandwidths: Bandwidths
) -> tuple[float, list[KernelRoofline]]:
    """The peak and the kernels are measured in turn, and each counts at its best."""
    runs = min(math.ceil(_PASS_MS / run_ms), 20)
    flags = ["--threads=1", "--profile", "--dry-run=1", f"--run-count={runs}"]
    peaks, passes = [], []
    for _ in range(_PASSES):
        peaks.append(core.peak_gflops())
        passes.append(run_rtvm(package, case.inputs_file, *flags)["kernels"])
    steps = [min(step, key=lambda each: each["median_ms"]) for step in zip(*passes, strict=True)]
    plan = Package(package).methods[0].variants[0].plan
    return max(peaks), place(steps, plan, max(peaks), bandwidths)


def place(
    steps: Sequence[Mapping[str, Any]], plan: Plan, peak: float, speeds: Bandwidths
) -> list[KernelRoofline]:
    """A kernel reads activations at the speed of the smallest cache that holds them. Its weights
    were last read a whole run ago, so they come from the cache that holds the whole model's."""
    traffic = _traffic(plan, [step["flops"] for step in steps])
    weight_speed = _bandwidth(speeds, sum(weights for weights, _ in traffic))
    kernels = []
    for step, (weights, activations) in zip(steps, traffic, strict=True):
        speed = _bandwidth(speeds, activations)
        bounds = {
            "arithmetic": step["flops"] / peak,
            "memory": weights / weight_speed + activations / speed,
        }
        limit = max(bounds, key=bounds.__getitem__)
        described = (step["name"], step["template"], step["sources"], step["flops"])
        size, bound_ms = weights + activations, bounds[limit] / 1e6
        kernels.append(KernelRoofline(*described, size, step["median_ms"], bound_ms, limit))
    return kernels


def _bandwidth(speeds: Bandwidths, size: int) -> float:
    sizes, rates = zip(*speeds, strict=True)
    return float(np.interp(math.log(max(size, 1)), np.log(sizes), rates))


def _traffic(plan: Plan, flops: Sequence[int]) -> list[tuple[int, int]]:
    """The bytes of weights and of activations for each step, leaving out its scratch buffers."""
    used = {*plan.heads, *(read for node in plan.nodes for read in node.inputs)}
    weights = {node.outputs[0].storage for node in plan.nodes if isinstance(node, Weight)}
    positions = {id(node): at for at, node in enumerate(plan.nodes)}
    traffic = []
    for step, work in zip(plan.steps, flops, strict=True):
        at = positions[id(step)]
        written = sum(fixed(x.nbytes) for n, x in enumerate(step.outputs) if Ref(at, n) in used)
        tensors = [plan.tensor(read) for read in set(step.inputs)]
        # Without arithmetic, a larger input is one that the step picks from, as a gather does.
        sizes = [fixed(x.nbytes) if work else min(fixed(x.nbytes), written) for x in tensors]
        stored = sum(size for x, size in zip(tensors, sizes, strict=True) if x.storage in weights)
        traffic.append((stored, sum(sizes) - stored + written))
    return traffic
