"""The stages of tuning one model, from its first profile to the choices that are recorded."""

import logging
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.compiler.choices import AlgorithmDecision, Decision
from tvmdeploy.errors import CheckError, InputError
from tvmdeploy.measure import paired_ratio
from tvmdeploy.rpc import TrialError
from tvmdeploy.tuning.journal import Journal
from tvmdeploy.tuning.model_timer import ModelTimer, TimedModel
from tvmdeploy.tuning.result import TunedKernel
from tvmdeploy.tuning.tasks import Task, find_tasks

_ROUNDS = 7
_FINALISTS = 3
_PROFILE_ROUNDS = 3
# A candidate this much slower than the default when run alone may still be faster in the model.
_FINALIST_SLACK = 1.05
# A time must fall to this share of the default's, since a smaller gain is as likely to be noise.
# A convolution algorithm needs more, because it also changes the steps around it.
_KERNEL_GAIN = 0.98
_ALGORITHM_GAIN = 0.95

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    untuned_ms: float
    tuned_ms: float
    changed_algorithms: int
    kernels: tuple[TunedKernel, ...]


class TuningSession:
    """Profiles the model and chooses its algorithms. After the search, call `conclude`."""

    def __init__(self, timer: ModelTimer, journal: Journal, nodes: set[str]) -> None:
        """`nodes` names the model's nodes whose kernels are to be tuned."""
        self._timer, self._journal = timer, journal
        try:
            timer.compare([timer.untuned], _PROFILE_ROUNDS, by_step=True)
        except TrialError as error:
            message = f"the untuned model does not run on the device: {str(error).rstrip('.')}."
            # Other inputs may cure a crash, a hang or a bad index, but not a refused package.
            if error.status != InputError.exit_code or "an index that is out of range" in message:
                message += " If it needs particular inputs, give them with -i."
            raise InputError(message) from error
        self.untuned_ms = statistics.median(timer.untuned.total_ms)
        self._algorithms = self._choose_algorithms(nodes)
        self._baseline = timer.build(self._algorithms)
        if self._baseline is not timer.untuned:
            self._compare([self._baseline], _PROFILE_ROUNDS, by_step=True)
        self._baseline_ms = statistics.median(self._baseline.total_ms)
        self._all_tasks = find_tasks(self._baseline.program)
        kernel_ms = self._baseline.kernel_ms()
        self._profiled_ms = float(np.median(np.sum(self._baseline.step_ms, axis=1)))
        for task in self._all_tasks:
            task.model_ms = float(np.median(kernel_ms[task.decision]))
            task.sizes = self._baseline.sizes
            trials = journal.earlier_trials(task.decision)
            task.space.times = {number: ms or math.inf for number, ms in trials.items()}
        self.tasks = [task for task in self._all_tasks if task.nodes & nodes and task.runs]

    @property
    def estimated_ms(self) -> float:
        saved = sum(task.model_ms - task.estimated_ms for task in self._all_tasks)
        return self._baseline_ms * (1 - saved / self._profiled_ms if saved else 1)

    def concluding_s(self, build_s: float) -> float:
        """About how long `conclude` will take."""
        timer = self._timer
        builds = (_FINALISTS + 1) * (max(build_s, timer.build_s) + timer.longest_run_s)
        return builds + (_FINALISTS + 3) * _ROUNDS * timer.run_s

    def _compare(self, models: list[TimedModel], rounds: int, *, by_step: bool) -> None:
        try:
            self._timer.compare(models, rounds, by_step=by_step)
        except TrialError as error:
            raise CheckError(
                f"the model fails with tuned kernels, so none were chosen: {error}. "
                "Please report this with the records."
            ) from error

    def _choose_algorithms(self, nodes: set[str]) -> dict[Decision, Any]:
        """Winograd or direct, each timed in the model with the padding that it needs."""
        users: dict[AlgorithmDecision, set[str]] = defaultdict(set)
        for convolution, sources in self._timer.untuned.program.convolutions:
            users[convolution].add(sources[0])
        times = {each: self._journal.earlier_trials(each) for each in users}
        if unmeasured := [each for each in users if len(times[each]) < 2 and users[each] & nodes]:
            usual = self._timer.untuned
            other = self._timer.build({each: not each.default for each in unmeasured})
            self._compare([usual, other], _ROUNDS, by_step=True)
            node_ms = [usual.node_ms(), other.node_ms()]
            for each in unmeasured:
                default, changed = (sum(ms[node] for node in users[each]) for ms in node_ms)
                default_ms = max(float(np.median(default)), 1e-6)
                ratio = paired_ratio(changed, default).median
                times[each] = {0: default_ms, 1: max(default_ms * ratio, 1e-6)}
                for number, ms in times[each].items():
                    self._journal.add_trial(each, number, ms)
        numbers = {
            each: (ms[1] or math.inf) < _ALGORITHM_GAIN * (ms[0] or 0)
            if users[each] & nodes
            else self._journal.earlier_choice(each) or 0
            for each, ms in times.items()
            if len(ms) == 2
        }
        return {each: each.space[number] for each, number in numbers.items()}

    def conclude(self) -> Verdict:
        """Time the best candidates in the model, check the result, and record the choices."""
        untuned = self._timer.untuned
        best = self._compare_finalists()
        configs = self._algorithms | {t.decision: config for t, (config, _) in best.items()}
        tuned = self._timer.build(configs)
        self._compare([untuned, tuned], 1 if tuned is untuned else _ROUNDS, by_step=False)
        ratio = paired_ratio(tuned.total_ms, untuned.total_ms).median
        is_right = tuned.agrees_with(untuned)
        if ratio > 1 or not is_right:
            _log.info("keeping the defaults; tuned, the model takes %.3f times as long", ratio)
            # Also reset earlier runs' choices for kernels that only the untuned plan has.
            others = [task.decision for task in find_tasks(untuned.program)]
            chosen = [each for each in others if self._journal.earlier_choice(each)]
            configs = {decision: decision.default for decision in [*configs, *chosen]}
            best, ratio = {task: (task.decision.default, 1.0) for task in best}, 1.0
        self._journal.add_choices(configs)
        if not is_right:
            raise CheckError(
                "the tuned model's outputs differ from the untuned one's, so the records choose "
                "the defaults. Leave out the sensitive kernels with --tasks."
            )
        kernels = tuple(
            TunedKernel(
                str(task),
                len(task.steps),
                len(task.space.times),
                task.model_ms,
                task.model_ms * share,
                task.decision.knobs(config),
            )
            for task, (config, share) in best.items()
        )
        untuned_ms = statistics.median(untuned.total_ms)
        changed = sum(configs[each] != each.default for each in self._algorithms)
        return Verdict(untuned_ms, untuned_ms * ratio, changed, kernels)

    def _finalists(self, task: Task) -> list[int]:
        """The task's best configurations other than the default, to be timed in the model."""
        # For a task that --tasks leaves out, only its earlier choice is timed again.
        times = task.space.times if task in self.tasks else {}
        limit = times.get(0, math.inf) * _FINALIST_SLACK
        fastest = sorted((n for n in times if times[n] < limit), key=times.__getitem__)
        numbers = dict.fromkeys([self._journal.earlier_choice(task.decision), *fastest])
        return [number for number in numbers if number][:_FINALISTS]

    def _compare_finalists(self) -> dict[Task, tuple[Any, float]]:
        """Each measured task's best configuration, and its time as a share of the default's."""
        finalists = {task: self._finalists(task) for task in self._all_tasks if task.space.times}
        # Model n has every task's nth finalist, so a few builds cover all tasks.
        selections = [
            {task: task.decision.space[own[rank]] for task, own in finalists.items() if own[rank:]}
            for rank in range(max(map(len, finalists.values()), default=0))
        ]
        models = [
            self._timer.build(self._algorithms | {t.decision: c for t, c in selection.items()})
            for selection in selections
        ]
        best = {task: (task.decision.default, 1.0) for task in finalists}
        if not models:
            return best
        self._compare([self._baseline, *models], _ROUNDS, by_step=True)
        default_ms = self._baseline.kernel_ms()
        for selection, model in zip(selections, models, strict=True):
            kernel_ms = model.kernel_ms()
            for task, config in selection.items():
                task.model_ms = float(np.median(default_ms[task.decision]))
                share = paired_ratio(kernel_ms[task.decision], default_ms[task.decision]).median
                if share < min(best[task][1], _KERNEL_GAIN):
                    best[task] = config, share
        return best
