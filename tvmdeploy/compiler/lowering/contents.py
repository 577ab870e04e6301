"""Notes which of the model's tensors each step writes, so that `verify` can check one kernel."""

from collections.abc import Sequence

from tvmdeploy.backends.backend import Backend
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.steps import Content, ImportedStep, Step
from tvmdeploy.compiler.views import Block, View
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import at_most


class NotingEmitter(Emitter):
    def __init__(self, backend: Backend, choices: Choices) -> None:
        super().__init__(backend, choices)
        self._names: dict[View, str] = {}
        self._last_writers: dict[Block, tuple[Step | ImportedStep, int]] = {}
        self._steps_seen = 0

    def note(self, values: Sequence[Value], views: Sequence[View]) -> None:
        """Record that the steps so far leave the model's `values` in `views`."""
        for step in self.steps[self._steps_seen :]:
            if not isinstance(step, Step | ImportedStep):
                continue
            for position, region in enumerate(step.writes):
                self._last_writers[region.block] = step, position
        self._steps_seen = len(self.steps)
        for value, view in zip(values, views, strict=True):
            if not value.name or view.shape != value.shape:
                continue
            self._names.setdefault(view, value.name)
            if view.block not in self._last_writers:
                continue
            step, position = self._last_writers[view.block]
            written, own = step.writes[position], view.region
            lead = own.start - written.start
            is_inside = at_most(0, lead) and at_most(lead + own.count, written.count)
            if is_inside and all(each.output != position for each in step.contents):
                step.contents += (Content(position, value.name, view),)

    def copy(self, source: Tensor, target: View) -> View:
        """After fusion, the copy may be the only place where its source exists."""
        super().copy(source, target)
        if isinstance(source, View) and source in self._names and source.shape == target.shape:
            assert isinstance(self.steps[-1], Step)
            self.steps[-1].contents = (Content(0, self._names[source], target),)
        return target
