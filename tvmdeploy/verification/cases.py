"""The verdict on one set of inputs."""

from dataclasses import dataclass, field, replace

from tvmdeploy.errors import DeviceError, InputError
from tvmdeploy.verification.comparison import Comparison, compare, special_values_differ
from tvmdeploy.verification.loss import Loss, NodeLoss
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.references import Reference
from tvmdeploy.verification.replay import Replay
from tvmdeploy.verification.subject import Subject
from tvmdeploy.verification.tolerance import Tolerance
from tvmdeploy.verification.traces import Kernel, trace

_MOST_NAMED_NODES = 6


@dataclass(frozen=True)
class Divergence:
    """The first kernel whose result is wrong for its own inputs."""

    kernel: Kernel
    tensor: Comparison
    # The kernels just before it, whose results are not tensors of the model, may be at fault too.
    unchecked: tuple[str, ...]

    def __str__(self) -> str:
        nodes = ", ".join(map(repr, self.kernel.nodes[:_MOST_NAMED_NODES]))
        more = ", ..." * (len(self.kernel.nodes) > _MOST_NAMED_NODES)
        text = (
            f"The first kernel that diverges is {self.kernel.name} ({nodes}{more}): {self.tensor}."
        )
        if self.unchecked:
            first, *others = self.unchecked
            span = f"{first} to {others[-1]}" if others else first
            text += f" It is checked together with {span}."
        return text


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays = field(repr=False)
    outputs: tuple[Comparison, ...]
    passed: bool
    divergence: Divergence | None = None
    note: str = ""  # why no kernel is named, or why differing outputs pass
    loss: tuple[Loss, ...] = ()  # against the float32 model, if the package has less precision
    node_loss: tuple[NodeLoss, ...] = ()
    shortfall: str = ""  # why that loss is too large

    def explanation(self) -> str:
        if self.shortfall:
            return " ".join(filter(None, [self.shortfall, str(self.divergence or "")]))
        wrong = [f"Output {each}." for each in self.outputs if not each.matches]
        return " ".join(filter(None, [*wrong[:1], str(self.divergence or self.note)]))


def judge(
    name: str,
    subject: Subject,
    reference: Reference,
    inputs: Arrays,
    expected: Arrays,
    strict: Tolerance | None = None,
) -> Case:
    """Run the package. `strict` replaces the default tolerance, and admits no explanation."""
    actual, model = subject.run(inputs), reference.model
    allowed = strict or model.precision.output
    outputs = tuple(compare(each, actual[each], expected[each], allowed) for each in expected)
    case = Case(name, inputs, outputs, passed=all(each.matches for each in outputs))
    if model.lacks_quantization:  # only its loss can tell
        return replace(case, passed=case.passed or strict is None)
    # A tolerance that admits a short type's rounding in the outputs could hide a wrong kernel.
    if case.passed and (strict or not model.is_reduced):
        return case
    try:
        divergence = _first_divergence(subject, reference, inputs, actual)
    except (InputError, DeviceError) as error:
        return replace(case, note=f"The first kernel that diverges cannot be found: {error}")
    if divergence is not None:
        return replace(case, passed=False, divergence=divergence)
    if case.passed:
        return case
    lost = any(
        special_values_differ(each.actual, each.expected).any()
        for each in outputs
        if each.actual.shape == each.expected.shape
    )
    note = (
        "Every kernel is right for its own inputs, so the difference comes from rounding, which "
        "a near-tie can magnify."
    )
    return replace(case, passed=strict is None and not lost, note=note)


def _first_divergence(
    subject: Subject, reference: Reference, inputs: Arrays, outputs: Arrays
) -> Divergence | None:
    kernels, traces = trace(subject, inputs)
    replay = Replay(reference, inputs, {each.tensor: each.value for each in reversed(traces)})
    traces = [each for each in traces if each.tensor in replay.expected]
    checked = {each.kernel for each in traces}

    def divergence(kernel: Kernel, fault: Comparison) -> Divergence:
        start = max((each.step + 1 for each in checked if each.step < kernel.step), default=0)
        return Divergence(kernel, fault, tuple(k.name for k in kernels[start : kernel.step]))

    for each in traces:
        if fault := replay.fault(each.tensor, each.value):
            return divergence(each.kernel, fault)
    # These come from the first run, so a fault that strikes only sometimes is not excused.
    for name, value in outputs.items():
        if fault := replay.fault(name, value):
            writers = [each.kernel for each in traces if each.tensor == name]
            nodes = {node.name or name for node in reference.model.nodes if name in node.output}
            writers += [kernel for kernel in kernels if {name, *nodes}.intersection(kernel.nodes)]
            return divergence((writers or kernels)[-1], fault)
    return None
