"""The kernels of a model that have more than one configuration."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tvmdeploy.compiler.choices import ConfigDecision
from tvmdeploy.compiler.steps import Program, Step
from tvmdeploy.errors import UsageError
from tvmdeploy.sizes import evaluate, symbols_in
from tvmdeploy.tuning.features import config_features
from tvmdeploy.tuning.search import Space

_RANGE = re.compile(r"([0-9]+)|([0-9]*)-([0-9]*)")


@dataclass(eq=False)
class Task:
    """One distinct kernel. Configurations go by their position in `decision.space`."""

    decision: ConfigDecision
    steps: list[Step] = field(default_factory=list)
    model_ms: float = 0.0  # of all its uses in the model, with the default
    reference: np.ndarray | None = None  # the default's results
    sizes: Mapping[str, int] = field(default_factory=dict)  # the symbols' values in the trials

    @cached_property
    def space(self) -> Space:
        return Space(len(self.decision.space), lambda: config_features(self.decision))

    @property
    def family(self) -> type:
        """Tasks of one family have the same knobs, so they learn from each other."""
        return type(self.decision.template)

    @property
    def runs(self) -> bool:
        """False if the sizes at which the model is tuned leave it out, or give it no results."""
        decision = self.decision
        if any(
            each.name not in self.sizes
            for each in symbols_in((decision.workload, decision.epilogue))
        ):
            return False
        return evaluate(decision.epilogue.output.access.size, self.sizes) > 0

    @property
    def nodes(self) -> set[str]:
        return {step.sources[0] for step in self.steps}

    @property
    def estimated_ms(self) -> float:
        times = self.space.times
        default = times.get(0, math.inf)
        return self.model_ms * (min(times.values()) / default if default < math.inf else 1)

    def __str__(self) -> str:
        decision = self.decision
        template, epilogue, device = decision.template, decision.epilogue, decision.runs_on
        shape = "x".join(map(str, template.domain(epilogue) or ()))
        functions = dict.fromkeys(each.function for each in epilogue.instructions if each.arguments)
        words = [device if device != "cpu" else "", template.name, shape, template.details]
        return " ".join(filter(None, words)) + (f" + {','.join(functions)}" if functions else "")


def find_tasks(program: Program) -> list[Task]:
    """In the order in which they first run."""
    tasks: dict[ConfigDecision, Task] = {}
    for step in program.in_order():
        if isinstance(step, Step):
            decision = step.decision
            tasks.setdefault(decision, Task(decision)).steps.append(step)
    return [task for task in tasks.values() if len(task.decision.space) > 1]


def select_tasks(tasks: Sequence[Task], selection: str) -> list[Task]:
    """`selection` is tvmc's: `all`, or commas between `N`, `A-B`, `A-` and `-B`."""
    chosen: set[int] = set()
    for part in (part.strip() for part in selection.split(",")):
        match = _RANGE.fullmatch("-" if part == "all" else part)
        if not match:
            raise UsageError(f"cannot read {part!r} in --tasks. Write it as 0,2-4,7- or all.")
        first, last = int(match[1] or match[2] or 0), int(match[1] or match[3] or len(tasks) - 1)
        if part != "all" and not first <= last < len(tasks):
            raise UsageError(
                f"--tasks names {part}, but the model has {len(tasks)} tasks, numbered from 0. "
                "See them with --tasks list."
            )
        chosen.update(range(first, last + 1))
    return [tasks[number] for number in sorted(chosen)]
