"""The verdict on one set of inputs."""

from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.errors import DeviceError, InputError
from tvmdeploy.package.dimensions import sizes_set_by
from tvmdeploy.package.inputs import input_shapes_of
from tvmdeploy.verification.comparison import Comparison, compare, squeezed_like
from tvmdeploy.verification.loss import Loss, NodeLoss
from tvmdeploy.verification.magnified import Differences
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.references import Reference
from tvmdeploy.verification.replay import Replay
from tvmdeploy.verification.subject import Subject
from tvmdeploy.verification.tolerance import Tolerance
from tvmdeploy.verification.traces import TracedKernel, trace

SEEDED = "seeded inputs"
WITH_ZEROS = "seeded inputs with regions of zeros"

_MOST_NAMED_NODES = 6
_QUICK_RUNS = 4
_MOVES_AS_FAR = "Rounding moves the reference as far."


@dataclass(frozen=True)
class Divergence:
    """The first kernel whose result is wrong for its own inputs."""

    kernel: TracedKernel
    tensor: Comparison
    # The kernels just before it, whose results are not tensors of the model, may be at fault too.
    unchecked: tuple[str, ...]
    is_magnified: bool = False  # its error is small, until later nodes have read it

    def __str__(self) -> str:
        nodes = ", ".join(map(repr, self.kernel.nodes[:_MOST_NAMED_NODES]))
        more = ", ..." * (len(self.kernel.nodes) > _MOST_NAMED_NODES)
        text = (
            f"The first kernel that diverges is {self.kernel.name} ({nodes}{more}): {self.tensor}."
        )
        if self.is_magnified:
            text += " That is more than rounding at those values, and later nodes magnify it."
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
    dims: dict[str, int] = field(default_factory=dict)  # the size of each open dimension
    by_kernel: bool = False  # whether each kernel's result was compared too

    def explanation(self) -> str:
        if self.shortfall:
            return " ".join(filter(None, [self.shortfall, str(self.divergence or "")]))
        wrong = [f"Output {each}." for each in self.outputs if not each.matches]
        text = " ".join(filter(None, [*wrong[:1], str(self.divergence or self.note)]))
        has_zeros = self.name.startswith(WITH_ZEROS) and not self.passed
        return text + " The inputs had regions of zeros." * has_zeros


def judge(
    name: str,
    subject: Subject,
    reference: Reference,
    inputs: Arrays,
    expected: Arrays,
    strict: Tolerance | None = None,
    *,
    is_large: bool = False,
) -> Case:
    """Run the package. `strict` replaces the default tolerance, and admits no explanation.

    If the case `is_large`, kernels are compared only where a few disturbed runs do not explain it.
    """
    actual, model = subject.run(inputs), reference.model
    if model.squeezes_open_axes:
        actual = {name: squeezed_like(actual[name], each) for name, each in expected.items()}
    allowed = strict or model.precision.output
    outputs = tuple(compare(each, actual[each], expected[each], allowed) for each in expected)
    dims = sizes_set_by(model.inputs, input_shapes_of(inputs))
    case = Case(name, inputs, outputs, all(each.matches for each in outputs), dims=dims)
    if model.lacks_quantization:  # only its loss can tell
        return replace(case, passed=case.passed or strict is None)
    # A tolerance that admits a short type's rounding in the outputs could hide a wrong kernel.
    if case.passed and (strict or not model.is_reduced):
        return case
    # A tolerance that the user gave may be tighter than any rounding.
    usual = (
        outputs
        if strict is None
        else tuple(compare(n, actual[n], expected[n], model.precision.output) for n in expected)
    )
    differences = Differences(reference, inputs, usual)
    try:
        has_shapes = all(each.actual.shape == each.expected.shape for each in outputs)
        if is_large and has_shapes and strict is None and differences.are_rounding(_QUICK_RUNS):
            return replace(case, passed=True, note=_MOVES_AS_FAR)
        divergence = _first_divergence(subject, reference, inputs, actual, differences)
    except MemoryError:
        if model.is_quantized or model.is_reduced:  # its outputs alone say nothing
            raise
        return replace(case, note="The first kernel that diverges cannot be found: memory ran out.")
    except (InputError, DeviceError) as error:
        if strict is None and differences and differences.are_rounding():
            return replace(case, passed=True, note=_MOVES_AS_FAR)
        return replace(case, note=f"The first kernel that diverges cannot be found: {error}")
    case = replace(case, by_kernel=True)
    if divergence is not None:
        return replace(case, passed=False, divergence=divergence)
    if case.passed:
        return case
    note = (
        "Every kernel is right for its own inputs, so the difference comes from rounding, which "
        "a near-tie can magnify."
    )
    return replace(case, passed=strict is None and not differences.loses_values(), note=note)


def _first_divergence(
    subject: Subject,
    reference: Reference,
    inputs: Arrays,
    outputs: Arrays,
    differences: Differences,
) -> Divergence | None:
    kernels, traces = trace(subject, inputs)
    replay = Replay(reference, inputs, {each.tensor: each.value for each in reversed(traces)})
    traces = [
        replace(each, value=replay.in_own_rank(each.tensor, each.value))
        for each in traces
        if each.tensor in replay.unforced
    ]
    checked = {each.kernel for each in traces}

    def divergence(kernel: TracedKernel, fault: Comparison) -> Divergence:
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
    # Any small error flips some of a quantized model's roundings, so it would always be a cause.
    if not differences or reference.model.is_quantized or differences.are_within_movement():
        return None
    firsts = {each.tensor: each for each in reversed(traces)}
    found = (
        (each.tensor, replay.residue(each.tensor, each.value))
        for each in traces
        if firsts[each.tensor] is each and replay.unforced[each.tensor].shape == each.value.shape
    )
    residues = {name: residue for name, residue in found if residue is not None}
    if (cause := differences.cause(residues)) is None:
        return None
    value = firsts[cause].value
    right = np.where(residues[cause] != 0, replay.expected[cause], value)
    fault = compare(cause, value, right, Tolerance(0, 0))
    return replace(divergence(firsts[cause].kernel, fault), is_magnified=True)
