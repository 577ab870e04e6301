"""What the compiler has to decide about a kernel, and how tuning records spell it."""

import dataclasses
import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tvmdeploy.backends.backend import Backend
from tvmdeploy.backends.template import ADDED_KNOB, Template
from tvmdeploy.sizes import OpenSize
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Gemm
from tvmdeploy.workloads.winograd import Convolution, Winograd
from tvmdeploy.workloads.workload import HINT, Workload

Knobs = dict[str, int]


@dataclass(frozen=True)
class ConfigDecision:
    """A kernel whose configuration is still open."""

    workload: Workload
    epilogue: Epilogue
    backend: Backend

    @property
    def runs_on(self) -> str:
        return self.backend.name

    @cached_property
    def template(self) -> Template[Any, Any]:
        return self.backend.template(self.workload)

    @cached_property
    def default(self) -> Any:
        return self.template.default_config(self.backend.processor)

    @cached_property
    def space(self) -> list[Hashable]:
        """Every configuration, the default first."""
        processors = dict.fromkeys([self.backend.processor, self.backend.processor.for_any_core])
        configs = (config for each in processors for config in self.template.configs(each))
        return list(dict.fromkeys([self.default, *configs]))

    @cached_property
    def description(self) -> dict[str, Any]:
        return {
            "template": self.workload.name,
            "template_version": self.template.version,
            "runs_on": self.runs_on,
            "shape": _plain(self.workload),
            "epilogue": _plain(self.epilogue),
        }

    def knobs(self, config: Any) -> Knobs:
        """The configuration as a tuning record spells it."""
        return {self.template.knob: config} if isinstance(config, int) else _flattened(config)


@dataclass(frozen=True)
class AlgorithmDecision:
    """A convolution that may be direct or `winograd`. Its configuration is True for the latter."""

    convolution: Convolution
    winograd: Winograd
    backend: Backend

    @property
    def runs_on(self) -> str:
        return self.backend.name

    @property
    def default(self) -> bool:
        return _prefers_winograd(self)

    @property
    def space(self) -> list[Hashable]:
        return [self.default, not self.default]

    @property
    def description(self) -> dict[str, Any]:
        templates = self.backend.templates
        return {
            "template": "conv_algorithm",
            "template_version": templates[Gemm].version + templates[Winograd].version - 1,
            "runs_on": self.runs_on,
            "shape": _plain(self.convolution) | {"dtype": "float32"},
        }

    def knobs(self, config: Any) -> Knobs:
        return {"winograd": int(config)}


@lru_cache(maxsize=1024)
def _prefers_winograd(decision: AlgorithmDecision) -> bool:
    backend = decision.backend
    return backend.cycles(decision.winograd) < backend.direct_cycles(decision.convolution)


Decision = ConfigDecision | AlgorithmDecision


class Choices:
    """The configurations that replace the defaults."""

    # Whether Winograd's and Strassen's algorithms, which round differently, may be used.
    allows_fast_products = True

    def __init__(self, configs: Mapping[Decision, Any] | None = None) -> None:
        self._configs = configs or {}

    def pick(self, decision: Decision) -> Any:
        config = self._configs.get(decision)
        return decision.default if config is None else config

    def has(self, decision: Decision) -> bool:
        """Whether `pick` gave a configuration that was chosen for it, and not just the default."""
        return decision in self._configs

    def reconsider(self) -> bool:
        """Called once the whole model has been seen. True if it has to be planned again."""
        return False

    def report(self) -> dict[str, Any] | None:
        """What mod.json says about the picks so far."""
        return None


class WithoutWinograd(Choices):
    allows_fast_products = False

    def __init__(self, others: Choices) -> None:
        super().__init__()
        self._others = others

    def pick(self, decision: Decision) -> Any:
        return False if isinstance(decision, AlgorithmDecision) else self._others.pick(decision)

    def has(self, decision: Decision) -> bool:
        return self._others.has(decision)


def canonical(document: Any) -> str:
    """The same text for equal documents, to look them up by."""
    return json.dumps(document, sort_keys=True, separators=(",", ":"))


def _plain(value: Any) -> Any:
    """A value as JSON. Fields at their default are left out, so adding one changes no record."""
    if isinstance(value, Access):
        return _plain(value.dims)
    if dataclasses.is_dataclass(value):
        named = (field for field in dataclasses.fields(value) if field.metadata != HINT)
        fields = ((field, getattr(value, field.name)) for field in named)
        return {field.name: _plain(item) for field, item in fields if item != field.default}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, OpenSize):
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    return value.item() if hasattr(value, "item") else value


def _flattened(config: Any) -> Knobs:
    knobs: Knobs = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            knobs |= _flattened(value)
        elif field.metadata != ADDED_KNOB or value != field.default:
            knobs[field.name] = int(value)
    return knobs
