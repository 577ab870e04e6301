"""The search's main loop: pick a task, build some candidates, have them measured."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from tvmdeploy.errors import CompilerError, Error
from tvmdeploy.package import Package
from tvmdeploy.rpc import TrialError, Worker
from tvmdeploy.tuning.candidates import CandidateBuilder
from tvmdeploy.tuning.journal import Journal
from tvmdeploy.tuning.measure import agree, measure
from tvmdeploy.tuning.options import Budget, Timing
from tvmdeploy.tuning.pool import DevicePool
from tvmdeploy.tuning.search import RandomSearch
from tvmdeploy.tuning.tasks import Task

BATCH = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trial:
    task: Task
    number: int
    package: Package


@dataclass
class TrialLoop:
    tasks: Sequence[Task]
    search: RandomSearch
    builder: CandidateBuilder
    pool: DevicePool
    journal: Journal
    timing: Timing
    budget: Budget

    def __post_init__(self) -> None:
        self.done = self.failed = 0
        self.resumed = sum(len(task.space.times) for task in self.tasks)
        self._running: dict[Future[float], _Trial] = {}
        self._abandoned: set[Task] = set()

    def run(self, deadline: float, report: Callable[[float], None]) -> None:
        """`report` gets the seconds that are left, after each trial."""
        start = time.monotonic()
        # Building runs ahead of measuring, unless both share this machine and would interfere.
        backlog = 0 if self.pool.shares_host else 2 * self.pool.size
        while True:
            may_start = len(self._running) <= backlog and time.monotonic() < deadline
            if may_start and (task := self._next_task()):
                self._start(task)
            elif self._running:
                wait(self._running, return_when=FIRST_COMPLETED)
            else:
                return
            for future in [future for future in self._running if future.done()]:
                self._collect(future)
                now = time.monotonic()
                by_trials = (
                    (now - start) / max(self.done, 1) * (self._trials_left() + len(self._running))
                )
                report(max(min(deadline - now, by_trials), 0))

    def _trials_left(self) -> int:
        untried = sum(task.space.size - task.space.taken for task in self.tasks)
        spent = sum(task.space.taken for task in self.tasks)
        return min(untried, max(self.budget.trials - spent, 0)) if self.budget.trials else untried

    def _next_task(self) -> Task | None:
        """The open task with the most time in the model for each trial that it has had."""

        def is_open(task: Task) -> bool:
            space = task.space
            return (
                task not in self._abandoned
                and space.taken < space.size
                and (task.reference is not None or not space.pending)
                and space.trials_without_gain < (self.budget.early_stopping or math.inf)
            )

        def priority(task: Task) -> float:
            # The default's trial is not counted: it only sets the baseline for the first batch.
            spent = max(task.space.taken - 1, 0) + task.space.trials_without_gain
            return task.estimated_ms / (BATCH + spent)

        tasks = filter(is_open, self.tasks if self._trials_left() else ())
        return max(tasks, key=priority, default=None)

    def _start(self, task: Task) -> None:
        numbers = [0]  # The default comes first, as the others are checked against it.
        if task.reference is not None:
            similar = [t.space for t in self.tasks if t is not task and t.family is task.family]
            numbers = self.search.propose(task.space, min(BATCH, self._trials_left()), similar)
        for trial in self._build(task, numbers):
            task.space.pending.add(trial.number)
            self._running[self.pool.submit(partial(self._measure, trial))] = trial

    def _build(self, task: Task, numbers: list[int]) -> list[_Trial]:
        try:
            packages = self.builder.build(
                task.steps[0], [task.decision.space[n] for n in numbers], task.sizes
            )
        except Exception as error:  # one configuration that TVM refuses must not end the run
            if isinstance(error, Error | OSError) and not isinstance(error, CompilerError):
                raise
            if len(numbers) > 1:
                return [trial for number in numbers for trial in self._build(task, [number])]
            self._note_failure(task, numbers[0], f"build: {error}")
            return []
        return [_Trial(task, *pair) for pair in zip(numbers, packages, strict=True)]

    def _measure(self, trial: _Trial, worker: Worker) -> float:
        """Runs on the device's thread, so that a measurement is saved the moment it ends."""
        task = trial.task
        ms, results = measure(worker, task, trial.package, self.timing)
        if task.reference is None:
            task.reference = results
        elif not agree(results, task.reference):
            return math.inf
        if task.space.times.get(trial.number, math.inf) == math.inf:
            self.journal.add_trial(task.decision, trial.number, ms)
        return ms

    def _collect(self, future: Future[float]) -> None:
        trial = self._running.pop(future)
        task, number = trial.task, trial.number
        trial.package.path.unlink()
        task.space.pending.discard(number)
        try:
            ms = future.result()
        except TrialError as error:
            self._note_failure(
                task, number, f"{'timeout' if error.timed_out else 'crash'}: {error}"
            )
            return
        if ms == math.inf:
            self._note_failure(task, number, "mismatch: its results are not the default's")
        elif task.space.times.get(number, math.inf) == math.inf:
            task.space.times[number] = ms
            self.done += 1

    def _note_failure(self, task: Task, number: int, reason: str) -> None:
        self.journal.add_trial(task.decision, number, None, reason[:300])
        task.space.times[number] = math.inf
        self.done += 1
        self.failed += 1
        if number == 0:
            self._abandoned.add(task)
            _log.warning("not tuning %s, whose default fails alone (%s)", task, reason)
        else:
            knobs = task.decision.knobs(task.decision.space[number])
            _log.info("%s with %s failed (%s)", task, knobs, reason)
