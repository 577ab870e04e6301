"""Timing builds of the whole model, where caches and neighbours are as in real use."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.compiler.build import Build, rebuild
from tvmdeploy.compiler.choices import Choices, ConfigDecision, Decision
from tvmdeploy.compiler.packaging import write_build
from tvmdeploy.compiler.steps import ImportedStep, Program, RunnerStep, Step
from tvmdeploy.measure import iter_rounds
from tvmdeploy.options import DEFAULT_TIMEOUT_S
from tvmdeploy.package import Package
from tvmdeploy.package.inputs import prepare_inputs
from tvmdeploy.rpc import Worker
from tvmdeploy.rpc.sampling import Sampling
from tvmdeploy.tuning.measure import agree
from tvmdeploy.tuning.pool import DevicePool

_ROUND_MS = 100
_MIN_SAMPLES, _MAX_SAMPLES = 2, 30

Configs = Mapping[Decision, Any]


@dataclass(eq=False)
class TimedModel:
    """A build of the model. The times have an entry for each round of its latest comparison."""

    program: Program
    package: Package
    is_copy: list[bool]  # for each step of the plan that the runner reports
    total_ms: list[float] = field(default_factory=list)
    step_ms: list[list[float]] = field(default_factory=list)
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of the symbols, as a run left them

    @property
    def _kernel_steps(self) -> list[Step | ImportedStep]:
        return [step for step in self.program.in_order() if not isinstance(step, RunnerStep)]

    def kernel_ms(self) -> dict[ConfigDecision, np.ndarray]:
        steps = self._kernel_steps
        return self._summed([step.decision if isinstance(step, Step) else None for step in steps])

    def node_ms(self) -> dict[str, np.ndarray]:
        """A fused step's time is credited to the first node that it computes."""
        return self._summed([step.sources[0] for step in self._kernel_steps])

    def _summed(self, keys: Sequence[Any]) -> dict[Any, np.ndarray]:
        sums: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(len(self.step_ms)))
        for key, times in zip(keys, np.transpose(self.step_ms), strict=True):
            sums[key] += times
        return sums

    def agrees_with(self, other: "TimedModel") -> bool:
        return all(agree(self.outputs[name], array) for name, array in other.outputs.items())


class ModelTimer:
    """Compiles the model with given configurations, and times such builds on a pool's device."""

    def __init__(
        self,
        build: Build,
        inputs: Mapping[str, ArrayLike],
        sizes: Mapping[str, int],
        pool: DevicePool,
        threads: int | None,
        folder: Path,
    ) -> None:
        self._build, self._pool, self._threads, self._folder = build, pool, threads, folder
        self._numbers = itertools.count()
        self._samples = _MIN_SAMPLES
        # Seconds that building and running have taken, to reserve time for the final checks.
        self.build_s = self.longest_run_s = self.run_s = 0.0
        self.untuned = self._write(build)
        self._inputs = prepare_inputs(self.untuned.package.inputs, inputs, "random", sizes)

    def build(self, configs: Configs) -> TimedModel:
        if all(config == decision.default for decision, config in configs.items()):
            return self.untuned
        start = time.monotonic()
        options = replace(self._build.options, choices=Choices(configs))
        model = self._write(rebuild(self._build, options))
        self.build_s = time.monotonic() - start
        return model

    def _write(self, build: Build) -> TimedModel:
        program, calls = build.preferred.program, build.preferred.calls
        package = write_build(build, self._folder / f"model{next(self._numbers)}.tar")
        return TimedModel(
            program, package, [call.kernel is None for call in calls if not call.control]
        )

    def compare(self, models: Sequence[TimedModel], rounds: int, *, by_step: bool) -> None:
        """Run `models` interleaved on one device, and replace their times."""
        self._pool.submit(partial(self._interleave, models, rounds, by_step)).result()

    def _interleave(
        self, models: Sequence[TimedModel], rounds: int, by_step: bool, worker: Worker
    ) -> None:
        # The pool repeats a job whose device was lost, and two devices' times must not mix.
        for model in models:
            model.total_ms, model.step_ms = [], []
        runs = {model: partial(self._run, model, by_step, worker) for model in models}
        for latest in itertools.islice(iter_rounds(runs), rounds):
            for model, (total_ms, step_ms) in latest.items():
                model.total_ms.append(total_ms)
                model.step_ms.append(step_ms)
            samples = math.ceil(_ROUND_MS / max(models[0].total_ms[-1], 1e-3))
            self._samples = min(max(samples, _MIN_SAMPLES), _MAX_SAMPLES)

    def _run(self, model: TimedModel, by_step: bool, worker: Worker) -> tuple[float, list[float]]:
        """The model's median time, and with `by_step` each step's."""
        start = time.monotonic()
        result = worker.run(
            model.package,
            self._inputs,
            Sampling(self._samples, DEFAULT_TIMEOUT_S, kernel_times=by_step),
            device=model.package.plans[0],
            threads=self._threads,
            want_outputs=not model.outputs,
        )
        self.run_s = time.monotonic() - start
        self.longest_run_s = max(self.longest_run_s, self.run_s)
        model.outputs = model.outputs or result.outputs
        model.sizes = result.report.symbols
        calls = zip(result.kernels, model.is_copy, strict=True) if by_step else ()
        step_ms = [kernel.median_ms for kernel, is_copy in calls if not is_copy]
        return statistics.median(result.samples_ms), step_ms
