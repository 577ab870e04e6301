"""Compiling with what tuning chose."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tvmdeploy.backends.cpu.llvm_target import features_of, level_for
from tvmdeploy.compiler.choices import Choices, ConfigDecision, Decision, canonical
from tvmdeploy.compiler.records import CHOICE, DeviceModel, Record, target_key
from tvmdeploy.errors import UsageError
from tvmdeploy.toolchain.target import Target, parse_target

_log = logging.getLogger(__name__)


class _Processor(NamedTuple):
    """The GPU, or one of the target's CPU levels."""

    runs_on: str
    cpu_features: frozenset[str] = frozenset()


class RecordedChoices(Choices):
    """The latest choice for each kernel, from the records of one device for each processor.

    That is the one which `device_names` gives for `cpu` or `opencl`, or else the one on which this
    model was tuned last. Devices are never mixed, since only each one's own choices were checked
    together.
    """

    def __init__(
        self, records: Sequence[Record], path: str, target: Target, device_names: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._records, self._path, self._target = records, path, target
        self._device_names = device_names
        self._picked: dict[Decision, Any] = {}
        self._found: dict[ConfigDecision, DeviceModel | None] = {}
        self._choices: dict[_Processor, list[Record]] = defaultdict(list)
        for record in self._records:
            runs_on = str(record.workload.get("runs_on"))
            if record.kind == CHOICE and (owner := _owner(target, record.target, runs_on)):
                self._choices[owner].append(record)
        self._latest = self._from_one_device(None)

    def _from_one_device(self, wanted: set[str] | None) -> dict[_Processor, dict[str, Record]]:
        """`wanted` holds the descriptions of the model's kernels, once they are known."""
        latest: dict[_Processor, dict[str, Record]] = {}
        for owner, choices in self._choices.items():
            useful = [r for r in choices if wanted is None or canonical(r.workload) in wanted]
            name = self._device_names.get(owner.runs_on)
            candidates = [record for record in useful if record.device.name == name] or useful
            if not candidates:
                continue
            # A device that has only a few of the kernels was tuned for another model.
            kernels = Counter(d for d, _ in {(r.device, canonical(r.workload)) for r in candidates})
            enough = max(kernels.values()) / 2 if wanted else 0
            device = [r.device for r in candidates if kernels[r.device] >= enough][-1]
            is_for_others = owner.runs_on == "cpu" and len(self._target.levels()) > 1
            if wanted and name not in (None, device.name) and not is_for_others:
                _log.warning(
                    "%s has no records for %s; using those for %s", self._path, name, device
                )
            latest[owner] = {canonical(r.workload): r for r in choices if r.device == device}
        return latest

    def reconsider(self) -> bool:
        latest = self._from_one_device({canonical(each.description) for each in self._picked})
        if not latest or latest == self._latest:
            return False
        self._latest, self._picked, self._found = latest, {}, {}
        return True

    def pick(self, decision: Decision) -> Any:
        if decision not in self._picked:
            self._picked[decision] = self._look_up(decision)
        return self._picked[decision]

    def _records_for(self, decision: Decision) -> Mapping[str, Record]:
        own = _Processor(decision.runs_on, decision.backend.cpu_features)
        if own in self._latest or self._target.arch != "aarch64":
            return self._latest.get(own, {})
        # ARM's levels have most kernels in common, so one without records takes the nearest's.
        others = [each for each in self._latest if each.runs_on == own.runs_on]
        nearest = min(others, key=lambda e: len(e.cpu_features ^ own.cpu_features), default=own)
        return self._latest.get(nearest, {})

    def has(self, decision: Decision) -> bool:
        return isinstance(decision, ConfigDecision) and self._found.get(decision) is not None

    def _look_up(self, decision: Decision) -> Any:
        space = decision.space
        if len(space) == 1:
            return space[0]
        config, device = space[0], None
        if record := self._records_for(decision).get(canonical(decision.description)):
            # Only what the template lists is compiled, whatever the file says.
            matching = (each for each in space if decision.knobs(each) == record.config)
            config, device = next(((each, record.device) for each in matching), (config, None))
        if isinstance(decision, ConfigDecision):
            self._found[decision] = device
        return config

    def report(self) -> dict[str, Any]:
        devices = [str(device) for device in self._found.values() if device]
        if self._found and not devices:
            _log.warning("compiling untuned: %s %s", self._path, self._why_none_fit())
        return {"kernels": len(self._found), "found": len(devices), "devices": sorted(set(devices))}

    def _why_none_fit(self) -> str:
        processors = {each.runs_on for each in self._found}
        targets = {record.target for record in self._records}
        owners = (_owner(self._target, text, name) for text in targets for name in processors)
        if targets and not any(owners):
            listed = "; ".join(sorted(targets))
            return f"is for another target ({listed}). Tune for {self._target}."
        if targets and not self._latest:
            return "is from an unfinished run. Run `tvmdeploy tune` again to finish it."
        return "has none of this model's kernels. Tune this model, with these input shapes."


@functools.lru_cache(maxsize=64)
def _owner(target: Target, recorded: str, runs_on: str) -> _Processor | None:
    """Which part of `target` a record is for. A level takes those of every CPU that runs it."""
    level = target
    if len(target.levels()) > 1:
        try:
            tuned = parse_target(recorded)
            level = level_for(target, tuned)
        except UsageError:
            return None
        if tuned.triple != target.triple or (runs_on != "cpu" and tuned.opencl != target.opencl):
            return None
    elif recorded != target_key(target, runs_on):
        return None
    return _Processor(runs_on, features_of(level) if runs_on == "cpu" else frozenset())
