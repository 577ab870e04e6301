"""The steps of a plan, before and after their kernels are configured."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmdeploy.backends.backend import Backend, Job, KernelCode
from tvmdeploy.backends.failures import blaming
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.template import Argument, ImportedKernel, Kernel
from tvmdeploy.compiler.choices import AlgorithmDecision, Choices, ConfigDecision
from tvmdeploy.compiler.views import Block, Region, View
from tvmdeploy.package.plan import BranchStep, ControlStep, LoopStep
from tvmdeploy.sizes import Shape, Size, Symbol, is_open
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload

BODY_END = ControlStep("end", (), ())

_MAX_BIAS_ELEMENTS = 1 << 16
_MAX_STARTING_BIAS = 256


class Content(NamedTuple):
    """One of a step's outputs holds the model's tensor `name`, laid out as `view`."""

    output: int
    name: str
    view: View


@dataclass(eq=False)
class Call:
    """A call of a configured kernel. A copy between devices has no kernel and no back end.

    Nor has one with a `control` step, whose inputs and counts of nodes the plan fills in. Each body
    of a branch or a loop follows it, and is followed by `BODY_END`.
    """

    kernel: Kernel | ImportedKernel | None
    backend: Backend | None
    reads: list[Region]
    writes: list[Region]
    sources: tuple[str, ...]
    label: str = "generic"
    flops: Size = 0
    # Blocks that the first output may overwrite: each element is read once, just before.
    overwritable: list[Block] = field(default_factory=list)
    contents: tuple[Content, ...] = ()
    results: Size | None = None  # how many it stores, if that is open
    control: ControlStep | None = None
    code: KernelCode = field(default_factory=lambda: KernelCode(""))  # once it is generated
    # The weight before packing, while the call may still take another configuration.
    plain_weight: np.ndarray | None = None
    derivations: list["DerivingCall"] = field(default_factory=list)  # of the weights that it reads

    @staticmethod
    def copy(source: Block, target: Block, sources: tuple[str, ...]) -> "Call":
        return Call(None, None, [source.whole], [target.whole], sources, "copy")

    @property
    def device(self) -> str:
        if self.control:
            return "cpu"
        return self.backend.name if self.backend else self.writes[0].block.device

    @property
    def arguments(self) -> list[Argument]:
        return [region.argument for region in self.reads + self.writes]

    def job(self, symbol: str) -> Job:
        assert self.kernel is not None
        return Job(symbol, self.kernel, self.generator.processor, self.sources)

    @property
    def generator(self) -> Backend:
        """The back end that writes its kernel's code."""
        assert self.kernel is not None and self.backend is not None
        return self.backend.for_kernel(self.kernel)

    def symbol_for(self, number: int) -> str:
        """A name that ends in the checksum of the arguments, which the runner verifies."""
        signature = ",".join(
            f"{dtype}:{'?' if is_open(count) else count}" for dtype, count in self.arguments
        )
        return f"{self.label}_{number}_{zlib.crc32(signature.encode()):08x}"


@dataclass(eq=False, kw_only=True)
class DerivingCall(Call):
    """It runs at load. It writes its weight, or else a scratch block for the next one."""

    constants: tuple[np.ndarray | None, ...]  # its inputs. None is the scratch block
    values: Mapping[str, int]  # of its kernel's open sizes
    scratch_bytes: int

    @property
    def arguments(self) -> list[Argument]:
        return [("uint8", Symbol("bytes").size)] * (len(self.constants) + 1)


@dataclass(eq=False)
class RunnerStep:
    """Something that the runner does itself, such as setting a symbol."""

    control: ControlStep
    sources: tuple[str, ...]
    reads: list[Region] = field(default_factory=list)
    writes: list[Region] = field(default_factory=list)

    def configure(self, choices: Choices) -> Call:
        name = self.control.name
        return Call(None, None, self.reads, [], self.sources, name, control=self.control)


@dataclass(eq=False)
class NestedStep(RunnerStep):
    """A branch or a loop. `reads` and `writes` are the blocks around it that its bodies use."""

    bodies: list["Program"] = field(default_factory=list)

    def configure(self, choices: Choices) -> Call:
        """It counts as a writer, since its results have to last through all of its bodies."""
        name = self.control.name
        return Call(None, None, [], self.writes, self.sources, name, control=self.control)


@dataclass(eq=False)
class ImportedStep:
    """A use of a function from TVM's importer."""

    function: Any
    backend: Backend
    reads: list[Region]
    writes: list[Region]
    sources: tuple[str, ...]
    contents: tuple[Content, ...] = ()

    def configure(self, choices: Choices) -> Call:
        weights = tuple(at for at, each in enumerate(self.reads) if each.block.data is not None)
        with blaming(self.sources):
            kernel = self.backend.imported_kernel(self.function, weights)
        scratch = scratch_for(list(kernel.function.params)[len(self.reads) + len(self.writes) :])
        writes = self.writes + scratch
        return Call(kernel, self.backend, self.reads, writes, self.sources, contents=self.contents)


def scratch_for(buffers: list[Any]) -> list[Region]:
    return [Block(str(b.dtype), (math.prod(map(int, b.shape)),)).whole for b in buffers]


@dataclass(eq=False)
class Step:
    """A workload on a back end, whose epilogue can still grow."""

    workload: Workload
    inputs: list[Region]
    weight: np.ndarray | None  # a last input, which the template packs
    epilogue: Epilogue
    operands: list[Region]
    output: Region
    sources: tuple[str, ...]
    backend: Backend
    contents: tuple[Content, ...] = ()

    @property
    def reads(self) -> list[Region]:
        return self.inputs + self.operands

    @property
    def writes(self) -> list[Region]:
        return [self.output]

    @property
    def device(self) -> str:
        return self.backend.name

    @property
    def decision(self) -> ConfigDecision:
        return ConfigDecision(self.workload, self.epilogue, self.backend)

    def configure(self, choices: Choices, *, packs_later: bool = False) -> Call:
        decision = self.decision
        template, config = decision.template, choices.pick(decision)
        inputs = list(self.inputs)
        if self.weight is not None:
            packed = template.pack(config, self.weight)
            if packs_later and isinstance(packed, Packed):
                inputs.append(Block.to_hold(packed).whole)
            else:
                inputs.append(Block.holding(np.asarray(packed)).whole)
        arguments, modest = tuple(r.argument for r in inputs), frozenset[int]()
        if self.backend.processor.starts_from_bias and getattr(template, "dtype", "") == "float32":
            unpacked = [*enumerate(self.inputs), *enumerate(self.operands, len(inputs))]
            modest = frozenset(at for at, region in unpacked if _is_modest(region))
        kernel = Kernel(template, config, arguments, self.epilogue, modest)
        scratch = [Block(dtype, (count,)).whole for dtype, count in template.scratch(config)]
        return Call(
            kernel,
            self.backend,
            inputs + self.operands,
            [self.output, *scratch],
            self.sources,
            template.name,
            template.flops,
            self._overwritable() if self.backend.works_in_place else [],
            self.contents,
            results if is_open(results := self.epilogue.output.access.size) else None,
            plain_weight=None if choices.has(decision) else self.weight,
        )

    def _overwritable(self) -> list[Block]:
        output = self.epilogue.output
        if self.output != self.output.block.whole or output.access.size != output.count:
            return []
        looked_up = {each.operand for each in self.epilogue.instructions if each.lookups}
        blocks = [region.block for region in self.reads]
        return [
            region.block
            for position, region in enumerate(self.operands)
            if self.epilogue.operands[position] == output
            and position not in looked_up
            and region == region.block.whole
            and blocks.count(region.block) == 1
        ]


def _is_modest(region: Region) -> bool:
    """Whether it could be a bias, and is too small to round the terms that are added to it."""
    data = region.block.data
    if data is None or data.dtype != np.float32 or not 0 < data.size <= _MAX_BIAS_ELEMENTS:
        return False
    return bool(np.abs(data).max() <= _MAX_STARTING_BIAS)


AnyStep = Step | ImportedStep | RunnerStep


class Head(NamedTuple):
    name: str
    block: Block
    shape: Shape


@dataclass
class Program:
    """Each input and each output fills a row-major block of its own."""

    inputs: dict[str, Block]
    outputs: list[Head]  # in the order of `Graph.outputs`
    steps: list[AnyStep]
    # The convolutions that had a choice of algorithm, each with the names of its nodes.
    convolutions: list[tuple[AlgorithmDecision, tuple[str, ...]]] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # the inputs', then those that steps set
    state: dict[str, Block] = field(default_factory=dict)

    @property
    def lasting(self) -> set[Block]:
        """The blocks whose content is wanted after the run."""
        return {*self.state.values(), *(head.block for head in self.outputs)}

    def family(self) -> list["Program"]:
        """Itself, then the bodies of its branches and loops, at every depth."""
        bodies = (body for s in self.steps if isinstance(s, NestedStep) for body in s.bodies)
        return [self, *(each for body in bodies for each in body.family())]

    def in_order(self) -> Iterator[AnyStep]:
        """Every step, with each body behind its branch or loop, and closed by `BODY_END`."""
        for step in self.steps:
            yield step
            for body in step.bodies if isinstance(step, NestedStep) else ():
                yield from body.in_order()
                yield RunnerStep(BODY_END, step.sources)

    def private_blocks(self) -> dict[Block, tuple[Step, Step]]:
        """The blocks that one step writes and one other reads, once, with those two steps."""
        users: dict[Block, list[AnyStep]] = defaultdict(list)
        for step in self.steps:
            for region in step.reads + step.writes:
                users[region.block].append(step)
        for block in self.lasting:
            users.pop(block, None)
        return {
            block: (first, last)
            for block, (first, last) in ((b, u) for b, u in users.items() if len(u) == 2)
            if isinstance(first, Step) and isinstance(last, Step)
            if first.output.block is block and last.output.block is not block
        }


def with_derivations(calls: Sequence[Call]) -> list[Call]:
    return [each for call in calls for each in (*call.derivations, call)]


def cpu_features_of(calls: Sequence[Call]) -> frozenset[str]:
    """The extensions that their kernels use."""
    generators = (c.generator for c in with_derivations(calls) if c.kernel is not None)
    return frozenset().union(*(each.cpu_features for each in generators))


def body_ends(calls: Sequence[Call]) -> dict[int, list[int]]:
    """For the position of each branch and loop, those of its `BODY_END`s."""
    ends: dict[int, list[int]] = defaultdict(list)
    pending: list[int] = []
    for at, call in enumerate(calls):
        if call.control is BODY_END:
            ends[pending.pop()].append(at)
        elif isinstance(call.control, BranchStep | LoopStep):
            pending += [at] * (2 if isinstance(call.control, BranchStep) else 1)
    return dict(ends)
