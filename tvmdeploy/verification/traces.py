"""The model's tensors as a package's kernels really wrote them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.package import Method
from tvmdeploy.package.plan import HeldTensor, LoopStep, Plan, Step
from tvmdeploy.sizes import evaluate, fixed, fixed_shape, substitute
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.subject import Subject

# The runner holds a dump in memory, so a long model is dumped in several runs.
_MOST_DUMPED_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class TracedKernel:
    step: int
    name: str
    nodes: tuple[str, ...]  # the model's nodes that it computes


@dataclass(frozen=True)
class Trace:
    kernel: TracedKernel
    tensor: str
    value: np.ndarray = field(repr=False)


def trace(subject: Subject, inputs: Arrays) -> tuple[list[TracedKernel], list[Trace]]:
    """The kernels of the variant that has run, and their recorded tensors, in execution order."""
    variants = subject.package.methods[0].variants
    (variant,) = (each for each in variants if each.name == subject.variant)
    steps = variant.plan.steps
    infos = {number: step.info for number, step in enumerate(steps) if step.info}
    if all(info.holds is None for info in infos.values()):
        raise InputError(
            "the package does not record which tensors its kernels write. Compile it again."
        )
    kernels = {at: TracedKernel(at, steps[at].name, info.sources) for at, info in infos.items()}
    traces, repeated = [], _steps_in_loops(variant.plan)
    method = subject.package.methods[0]
    for batch in _batches(steps, _values(method, subject.symbols)):
        dump = subject.dump(inputs, batch)
        values = _values(method, subject.symbols)
        for at in filter(infos.__contains__, batch):
            # A step is skipped if it has no results, or lies in a branch that was not taken.
            is_skipped = bool(method.symbols) and f"{at}.0" not in dump
            for held in () if is_skipped or at in repeated else infos[at].holds or ():
                tensor = _tensor(dump, at, substitute(held, values))
                traces.append(Trace(kernels[at], held.tensor, tensor))
    return list(kernels.values()), traces


def _values(method: Method, found: Mapping[str, int]) -> dict[str, int]:
    return {symbol.name: found.get(symbol.name, 0) for symbol in method.symbols}


def _steps_in_loops(plan: Plan) -> set[int]:
    """A dump has only their last results, so a loop is checked as a whole."""
    inside = {
        id(inner)
        for start, node in enumerate(plan.nodes, 1)
        if isinstance(node, LoopStep)
        for inner in plan.nodes[start : start + node.body_nodes]
    }
    return {number for number, step in enumerate(plan.steps) if id(step) in inside}


def _batches(steps: Sequence[Step], values: Mapping[str, int]) -> Iterator[range]:
    start, total = 0, 0
    for number, step in enumerate(steps):
        size = sum(max(evaluate(tensor.size, values), 0) for tensor in step.outputs)
        if total and total + size > _MOST_DUMPED_ELEMENTS:
            yield range(start, number)
            start, total = number, 0
        total += size
    yield range(start, len(steps))


def _tensor(dump: Arrays, step: int, held: HeldTensor) -> np.ndarray:
    try:
        memory, shape = dump[f"{step}.{held.output}"], [max(n, 0) for n in fixed_shape(held.shape)]
        if 0 in shape:
            return np.zeros(shape, memory.dtype)
        size = memory.itemsize
        strides = None if held.strides is None else [fixed(each) * size for each in held.strides]
        # Unlike as_strided, this refuses a view that leaves the memory.
        view = np.ndarray(shape, memory.dtype, memory.data, fixed(held.offset) * size, strides)
        return view.copy()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError("the package's list of kernels is damaged. Compile it again.") from error
