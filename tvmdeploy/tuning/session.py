"""The stages of tuning one model, from its first profile to the choices that are recorded."""

import logging
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.compiler.choices import Convolution, Decision
from tvmdeploy.errors import CheckError, InputError
from tvmdeploy.rpc import TrialError
from tvmdeploy.tuning.contests import ROUNDS, Arena, Entrant, time_ratio
from tvmdeploy.tuning.journal import Journal
from tvmdeploy.tuning.result import TunedKernel
from tvmdeploy.tuning.tasks import Task, find_tasks

_FINALISTS = 3
_PROFILE_ROUNDS = 3
# Alone, a candidate may be this much slower than the default and still win inside the model.
_FINALIST_SLACK = 1.05
# A smaller gain is as likely to be noise. An algorithm also changes the steps around it.
_KERNEL_GAIN = 0.98
_ALGORITHM_GAIN = 0.95

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    untuned_ms: float
    tuned_ms: float
    changed_algorithms: int
    kernels: tuple[TunedKernel, ...]


class Session:
    """Profiles the model and settles its algorithms. After the search, call `conclude`."""

    def __init__(self, arena: Arena, journal: Journal, nodes: set[str]) -> None:
        """`nodes` names the model's nodes whose kernels are to be tuned."""
        self._arena, self._journal = arena, journal
        try:
            arena.compare([arena.untuned], _PROFILE_ROUNDS, by_step=True)
        except TrialError as error:
            raise InputError(
                f"the untuned model does not run on the device: {str(error).rstrip('.')}. "
                "If it needs particular inputs, give them with -i."
            ) from error
        self.untuned_ms = statistics.median(arena.untuned.total_ms)
        self._algorithms = self._choose_algorithms(nodes)
        self._baseline = arena.enter(self._algorithms)
        if self._baseline is not arena.untuned:
            self._compare([self._baseline], _PROFILE_ROUNDS, by_step=True)
        self._baseline_ms = statistics.median(self._baseline.total_ms)
        self._all_tasks = find_tasks(self._baseline.program)
        kernel_ms = self._baseline.kernel_ms()
        self._profiled_ms = float(np.median(np.sum(self._baseline.step_ms, axis=1)))
        for task in self._all_tasks:
            task.model_ms = float(np.median(kernel_ms[task.workload]))
            trials = journal.earlier_trials(task.workload)
            task.space.times = {number: ms or math.inf for number, ms in trials.items()}
        self.tasks = [task for task in self._all_tasks if task.nodes & nodes]

    @property
    def estimated_ms(self) -> float:
        saved = sum(task.model_ms - task.estimated_ms for task in self._all_tasks)
        return self._baseline_ms * (1 - saved / self._profiled_ms if saved else 1)

    def concluding_s(self, build_s: float) -> float:
        """About how long `conclude` will take."""
        arena = self._arena
        builds = (_FINALISTS + 1) * (max(build_s, arena.build_s) + arena.first_run_s)
        return builds + (_FINALISTS + 3) * ROUNDS * arena.run_s

    def _compare(self, entrants: list[Entrant], rounds: int, *, by_step: bool) -> None:
        try:
            self._arena.compare(entrants, rounds, by_step=by_step)
        except TrialError as error:
            raise CheckError(
                f"the model fails with tuned kernels, so none were chosen: {error}. "
                "Please report this with the records."
            ) from error

    def _choose_algorithms(self, nodes: set[str]) -> dict[Decision, Any]:
        """Winograd or direct, each timed in the model with the padding that it needs."""
        users: dict[Convolution, set[str]] = defaultdict(set)
        for convolution, sources in self._arena.untuned.program.convolutions:
            users[convolution].add(sources[0])
        times = {each: self._journal.earlier_trials(each) for each in users}
        if unmeasured := [each for each in users if len(times[each]) < 2 and users[each] & nodes]:
            usual = self._arena.untuned
            other = self._arena.enter({each: not each.default for each in unmeasured})
            self._compare([usual, other], ROUNDS, by_step=True)
            node_ms = [usual.node_ms(), other.node_ms()]
            for each in unmeasured:
                default, changed = (sum(ms[node] for node in users[each]) for ms in node_ms)
                default_ms = max(float(np.median(default)), 1e-6)
                ratio = time_ratio(np.asarray(changed), np.asarray(default))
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
        """Time the winners again, check the whole model, and record what is to be compiled."""
        untuned = self._arena.untuned
        winners = self._play_off()
        configs = self._algorithms | {t.workload: config for t, (config, _) in winners.items()}
        tuned = self._arena.enter(configs)
        self._compare([untuned, tuned], 1 if tuned is untuned else ROUNDS, by_step=False)
        ratio, is_right = time_ratio(tuned.total_ms, untuned.total_ms), tuned.agrees_with(untuned)
        if ratio > 1 or not is_right:
            _log.info("keeping the defaults; tuned, the model takes %.3f times as long", ratio)
            # A kernel of the untuned plan alone may have a choice from an earlier run.
            others = [task.workload for task in find_tasks(untuned.program)]
            chosen = [each for each in others if self._journal.earlier_choice(each)]
            configs = {decision: decision.default for decision in [*configs, *chosen]}
            winners, ratio = {task: (task.workload.default, 1.0) for task in winners}, 1.0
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
                task.workload.knobs(config),
            )
            for task, (config, share) in winners.items()
        )
        untuned_ms = statistics.median(untuned.total_ms)
        changed = sum(configs[each] != each.default for each in self._algorithms)
        return Verdict(untuned_ms, untuned_ms * ratio, changed, kernels)

    def _finalists(self, task: Task) -> list[int]:
        # A task that is not selected only defends its earlier choice.
        times = task.space.times if task in self.tasks else {}
        limit = times.get(0, math.inf) * _FINALIST_SLACK
        fastest = sorted((n for n in times if times[n] < limit), key=times.__getitem__)
        numbers = dict.fromkeys([self._journal.earlier_choice(task.workload), *fastest])
        return [number for number in numbers if number][:_FINALISTS]

    def _play_off(self) -> dict[Task, tuple[Any, float]]:
        """Each measured task's best configuration, and its time as a share of the default's."""
        finalists = {task: self._finalists(task) for task in self._all_tasks if task.space.times}
        # The first model has every task's first finalist, and so on.
        fields = [
            {task: task.workload.space[own[rank]] for task, own in finalists.items() if own[rank:]}
            for rank in range(max(map(len, finalists.values()), default=0))
        ]
        entrants = [
            self._arena.enter(self._algorithms | {t.workload: c for t, c in field.items()})
            for field in fields
        ]
        winners = {task: (task.workload.default, 1.0) for task in finalists}
        if not entrants:
            return winners
        self._compare([self._baseline, *entrants], ROUNDS, by_step=True)
        default_ms = self._baseline.kernel_ms()
        for field, entrant in zip(fields, entrants, strict=True):
            kernel_ms = entrant.kernel_ms()
            for task, config in field.items():
                task.model_ms = float(np.median(default_ms[task.workload]))
                share = time_ratio(kernel_ms[task.workload], default_ms[task.workload])
                if share < min(winners[task][1], _KERNEL_GAIN):
                    winners[task] = config, share
        return winners
