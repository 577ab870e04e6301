"""Whether a package in lower precision is still close enough to the float32 model."""

import logging
import math
from dataclasses import dataclass, replace

from tvmdeploy.errors import DeviceError, InputError
from tvmdeploy.verification.cases import Case
from tvmdeploy.verification.loss import NodeLoss, node_losses, output_losses
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.references import Reference
from tvmdeploy.verification.subject import Subject
from tvmdeploy.verification.tolerance import MIN_SQNR_HALF, MIN_SQNR_QUANTIZED
from tvmdeploy.verification.traces import trace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Accuracy:
    """`compiled` is the model that the kernels compute, and `original` runs the float32 one."""

    compiled: ReferenceModel
    original: Reference
    min_sqnr: float | None = None
    per_node: bool = False

    def measure(self, case: Case) -> Case:
        """With its loss, and with what is unacceptable about that. Its verdict stays."""
        is_same = self.original.model is self.compiled
        exact = {each.name: each.expected for each in case.outputs}
        actual = {each.name: each.actual for each in case.outputs}
        loss = output_losses(actual, exact if is_same else self.original.run(case.inputs))
        is_integer = self.compiled.is_quantized or self.compiled.lacks_quantization
        default = MIN_SQNR_QUANTIZED if is_integer else MIN_SQNR_HALF
        floor = default if self.min_sqnr is None else self.min_sqnr
        shortfall = next(filter(None, (each.complaint(floor) for each in loss)), "")
        return replace(case, loss=loss, shortfall=shortfall)

    def judge(self, case: Case, subject: Subject) -> Case:
        case = self.measure(case)
        if self.per_node:
            case = replace(case, node_loss=self._by_node(case, subject))
        if not case.shortfall:
            return case
        if case.divergence is None:
            case = replace(case, shortfall=f"{case.shortfall} {self._cause(case, subject)}".strip())
        return replace(case, passed=False)

    def _by_node(self, case: Case, subject: Subject) -> tuple[NodeLoss, ...]:
        traces = trace(subject, case.inputs)[1]
        return node_losses(traces, self.compiled, self.original, case.inputs)

    def _cause(self, case: Case, subject: Subject) -> str:
        if self.compiled.lacks_quantization:
            return ""
        try:
            nodes = case.node_loss or self._by_node(case, subject)
        except (InputError, DeviceError) as error:
            _log.info("the loss of each node cannot be found: %s", error)
            return ""
        worst = costliest(nodes)
        return "".join(
            f"The node that costs most is {each.node!r}, in {each.kernel}: its error alone leaves "
            f"{each.output_sqnr_db:.1f} dB."
            for each in worst[:1]
        )


def costliest(nodes: tuple[NodeLoss, ...]) -> list[NodeLoss]:
    """Those whose error reaches the outputs, the worst first."""
    lossy = (each for each in nodes if each.output_sqnr_db not in (None, math.inf))
    return sorted(lossy, key=lambda each: each.output_sqnr_db or 0.0)
