"""Turns the calls and their memory plan into a package's `Plan`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.planning.memory import Arenas, plan_slots
from tvmdeploy.compiler.planning.weights import Weights
from tvmdeploy.compiler.steps import BODY_END, Call, Content, DerivingCall, Program, body_ends
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.package.plan import (
    SCRATCH,
    BranchStep,
    CopyStep,
    Derivation,
    DerivedWeight,
    HeldTensor,
    Input,
    KernelStep,
    LoopStep,
    Node,
    Plan,
    Ref,
    Reservation,
    State,
    StepInfo,
    Tensor,
    ViewStep,
    Weight,
)
from tvmdeploy.package.sizes import INT64
from tvmdeploy.sizes import Shape, evaluate, is_open, upper


def make_plan(
    program: Program, calls: Sequence[Call], arenas: Arenas, weights: Weights, workspace_bytes: int
) -> Plan:
    """Adds the constants that the calls read to `weights`."""
    builder = _PlanBuilder(program, arenas, plan_slots(program, calls), weights)
    builder.add_calls(calls)
    heads = tuple(builder.read(head.block.whole, head.shape) for head in program.outputs)
    return Plan(tuple(builder.nodes), heads, workspace_bytes, builder.reservations())


class _PlanBuilder:
    def __init__(
        self, program: Program, arenas: Arenas, slots: list[list[Block]], weights: Weights
    ) -> None:
        self.nodes: list[Node] = []
        self._weights = weights
        self._written: dict[Block, list[tuple[Region, Ref]]] = defaultdict(list)
        self._weight_blocks: dict[str, Block] = {}

        external = [*program.inputs.values(), *(head.block for head in program.outputs)]
        external += program.state.values()
        self._storage_ids = itertools.count()
        self._places = {block: (next(self._storage_ids), 0) for block in external}
        for offsets in arenas.values():
            arena = next(self._storage_ids)
            self._places |= {block: (arena, offset) for block, offset in offsets.items()}

        for blocks in slots:
            self._places |= dict.fromkeys(blocks, (next(self._storage_ids), 0))
        self._open = [*(b for b in external if is_open(b.shape)), *itertools.chain(*slots)]
        for name, block in program.inputs.items():
            self.nodes.append(Input(name, (), self._write([block.whole])))
        for name, block in program.state.items():
            self.nodes.append(State(name, (), self._write([block.whole])))

    def reservations(self) -> tuple[Reservation, ...]:
        most: dict[int, float] = defaultdict(int)
        for block in self._open:
            storage, _ = self._places[block]
            most[storage] = max(most[storage], upper(block.size) * block.item_bytes)
        return tuple(Reservation(at, int(n)) for at, n in most.items() if n < INT64.stop)

    def add_calls(self, calls: Sequence[Call]) -> None:
        lengths = []  # of the list of nodes, after each call
        for at, call in enumerate(calls):
            if call.control is not BODY_END:
                self._add_call(f"{call.label}_{at}", call)
            lengths.append(len(self.nodes))
        for at, ends in body_ends(calls).items():
            counts = [lengths[b] - lengths[a] for a, b in itertools.pairwise([at, *ends])]
            step = self.nodes[place := lengths[at] - 1]
            if isinstance(step, BranchStep):
                self.nodes[place] = replace(step, then_nodes=counts[0], else_nodes=counts[1])
            elif isinstance(step, LoopStep):
                self.nodes[place] = replace(step, body_nodes=counts[0])

    def _add_call(self, name: str, call: Call) -> None:
        inputs = tuple(
            self.read(self._derived(each.block, call).whole if each.block.is_derived else each)
            for each in call.reads
        )
        if call.control:
            self.nodes.append(replace(call.control, name=name, inputs=inputs))
            return
        outputs = self._write(call.writes)
        holds = tuple(_held(each, call.writes[each.output]) for each in call.contents)
        code = call.code
        workspace = code.workspace_bytes if is_open(code.workspace_bytes) else None
        info = StepInfo(
            call.label,
            call.sources,
            call.flops,
            holds,
            code.launches,
            code.sizes,
            call.results,
            workspace,
        )
        if call.kernel is None:
            self.nodes.append(CopyStep(name, inputs, outputs, info=info))
        else:
            self.nodes.append(KernelStep(name, inputs, outputs, code.symbol, info=info))

    def read(self, region: Region, shape: Shape | None = None) -> Ref:
        """The tensor that covers `region`: as it was written, or else through a view."""
        if region.block.data is not None:
            region = Region(
                self._weight(region.block, region.block.data), region.start, region.count
            )
        writes = self._written[region.block]
        if [written for written, _ in writes] == [region] and shape in (None, region.block.shape):
            return writes[0][1]
        sources, position = tuple(reference for _, reference in writes), len(self.nodes)
        self.nodes.append(ViewStep(f"view_{position}", sources, (self._tensor(region, shape),)))
        return Ref(position)

    def _write(self, regions: Sequence[Region]) -> tuple[Tensor, ...]:
        """The outputs of the node that is added next."""
        for output, region in enumerate(regions):
            self._written[region.block].append((region, Ref(len(self.nodes), output)))
        return tuple(self._tensor(region) for region in regions)

    def _tensor(self, region: Region, shape: Shape | None = None) -> Tensor:
        block = region.block
        if shape is None:
            shape = block.shape if region == block.whole else (region.count,)
        storage, offset = self._places[block]
        return Tensor(
            block.dtype, shape, storage, offset + region.start * block.item_bytes, block.device
        )

    def _weight(self, block: Block, data: np.ndarray) -> Block:
        """The one block with this content on the device."""
        blocks = self._weight_blocks
        name = self._weights.name_of(data, lambda n: blocks.get(n, block).device == block.device)
        if name not in blocks:
            blocks[name] = replace(block, shape=self._weights.arrays[name].shape)
            self.nodes.append(Weight(name, (), self._add_weight(blocks[name])))
        return blocks[name]

    def _derived(self, block: Block, reader: Call) -> Block:
        """The one block that is derived in this way on the device."""
        steps = tuple(self._derivation(c) for c in reader.derivations if c.writes == [block.whole])
        name = self._weights.derived_name((steps, block.dtype, block.shape, block.device))
        if name not in self._weight_blocks:
            self._weight_blocks[name] = block
            self.nodes.append(DerivedWeight(name, (), self._add_weight(block), steps))
        return self._weight_blocks[name]

    def _derivation(self, call: DerivingCall) -> Derivation:
        inputs = (SCRATCH if x is None else self._weights.name_of(x) for x in call.constants)
        sizes = (evaluate(size, call.values) for size in call.code.sizes)
        return Derivation(call.code.symbol, tuple(inputs), tuple(sizes), call.scratch_bytes)

    def _add_weight(self, block: Block) -> tuple[Tensor, ...]:
        self._places[block] = (next(self._storage_ids), 0)
        return self._write([block.whole])


def _held(content: Content, written: Region) -> HeldTensor:
    view = content.view
    strides = None if view.is_row_major else view.strides
    offset = view.offset - written.start
    return HeldTensor(content.name, view.shape, content.output, strides, offset)
