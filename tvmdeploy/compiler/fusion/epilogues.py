"""Moves element-wise steps into the epilogue of the step that produces their input.

Copies are element-wise steps too, so this also makes a producer write straight into a padded,
concatenated or transposed tensor.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvmdeploy.compiler.steps import AnyStep, Program, Step
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.graph.ir import merge_sources
from tvmdeploy.workloads.access import Access, pitch
from tvmdeploy.workloads.elementwise import Elementwise
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Operand

# Bounds the size of a kernel, and keeps the time that fusion takes linear in the graph.
_MAX_INSTRUCTIONS = 64
# More work between a transposition's scattered stores costs more than the pass that it saves.
_MAX_TURNED_CYCLES = 8


def fuse_epilogues(program: Program) -> None:
    _fuse_by(_merge, program)
    # This goes second, or a transposition would take an epilogue away from the kernel before it.
    _fuse_by(_merge_in_reader_order, program)


def _fuse_by(merge: Callable[[Step, Step], Step | None], program: Program) -> None:
    steps: list[AnyStep | None] = list(program.steps)
    writers = Counter(region.block for step in program.steps for region in step.writes)
    readers: dict[Block, set[int]] = defaultdict(set)
    for position, step in enumerate(program.steps):
        for region in step.reads:
            readers[region.block].add(position)
    lasting = program.lasting

    # Backwards, so that the branches of x * f(x) have become one reader by the time x is reached.
    for position, producer in reversed(list(enumerate(program.steps))):
        if not isinstance(producer, Step):
            continue
        block = producer.output.block
        if block in lasting or writers[block] != 1 or len(readers[block]) != 1:
            continue
        (place,) = readers[block]
        consumer = steps[place]
        if isinstance(consumer, Step) and (fused := merge(producer, consumer)):
            steps[position], steps[place] = None, fused
            for region in producer.reads:
                readers[region.block].discard(position)
                readers[region.block].add(place)
    program.steps = [step for step in steps if step is not None]


def _merge(producer: Step, consumer: Step) -> Step | None:
    if not isinstance(consumer.workload, Elementwise) or consumer.backend != producer.backend:
        return None
    block = producer.output.block
    uses = [i for i, region in enumerate(consumer.operands) if region.block is block]
    written, read = producer.epilogue.output, consumer.epilogue.operands[uses[0]]
    if (
        not (_visits_once(written, block) and _visits_once(read, block))
        or any(consumer.epilogue.operands[use] != read for use in uses)
        or any(each.lookups and each.operand in uses for each in consumer.epilogue.instructions)
    ):
        return None

    moved = []
    for operand in (*consumer.epilogue.operands, consumer.epilogue.output):
        access = _in_writer_order(operand.access, read.access, written.access)
        if access is None:
            return None
        moved.append(replace(operand, access=access))

    arguments = list(zip(producer.operands, producer.epilogue.operands, strict=True))
    instructions = _chain(producer.epilogue.instructions, consumer, moved, uses, arguments)
    epilogue = Epilogue(instructions, tuple(operand for _, operand in arguments), moved[-1])
    if len(instructions) > _MAX_INSTRUCTIONS or not _accepts(producer, epilogue):
        return None
    return replace(
        producer,
        epilogue=epilogue,
        operands=[region for region, _ in arguments],
        output=consumer.output,
        contents=consumer.contents,
        sources=merge_sources(producer.sources, consumer.sources),
    )


def _merge_in_reader_order(producer: Step, consumer: Step) -> Step | None:
    """An element-wise step before a transposition transposes its operands instead."""
    epilogue, block = producer.epilogue, producer.output.block
    if not isinstance(producer.workload, Elementwise) or not _is_plain(epilogue):
        return None
    if not isinstance(consumer.workload, Elementwise):
        return None
    if producer.backend.epilogue_cycles(epilogue) > _MAX_TURNED_CYCLES:
        return None
    read = consumer.epilogue.operands[[r.block for r in consumer.operands].index(block)]
    if not (_visits_once(epilogue.output, block) and _visits_once(read, block)):
        return None
    moved = []
    for operand in (*epilogue.operands, epilogue.output):
        access = _in_writer_order(operand.access, epilogue.output.access, read.access)
        if access is None:
            return None
        moved.append(replace(operand, access=access))
    turned = Epilogue(epilogue.instructions, tuple(moved[:-1]), moved[-1])
    return _merge(replace(producer, epilogue=turned), consumer)


def _is_plain(epilogue: Epilogue) -> bool:
    """Whether it loads whole vectors, which can be transposed in registers."""
    has_lookups = any(each.lookups for each in epilogue.instructions)
    return not has_lookups and all(each.inner_stride in (0, 1) for each in epilogue.accesses)


def _accepts(producer: Step, epilogue: Epilogue) -> bool:
    """Also lets a convolution store its filters in several runs, as transposed ones need."""
    workload = producer.workload
    if workload.accepts(epilogue):
        return True
    if type(workload) not in producer.backend.splits_filters or producer.weight is None:
        return False
    domain = workload.domain(epilogue)
    assert domain is not None
    lanes = producer.backend.widest_vector(producer.inputs[0].block.dtype)
    for access in epilogue.accesses:
        axes = access.split(domain)
        if axes is None or axes[-1].inner_stride not in (0, 1):
            return False
        if not axes[-1].is_linear and axes[-1].dims[-1][0] % lanes:
            return False
    return True


def _chain(
    first: Sequence[Instruction],
    consumer: Step,
    operands: Sequence[Operand],
    uses: Sequence[int],
    arguments: list[tuple[Region, Operand]],
) -> tuple[Instruction, ...]:
    """Append the consumer's instructions, adding the operands that they need to `arguments`."""
    instructions = list(first)
    places: list[int] = []
    for instruction in consumer.epilogue.instructions:
        operand = instruction.operand
        if operand in uses:
            places.append(len(first) - 1)
            continue
        if operand is not None:
            argument = (consumer.operands[operand], operands[operand])
            if argument not in arguments:
                arguments.append(argument)
            operand = arguments.index(argument)
        inputs = tuple(places[position] for position in instruction.arguments)
        places.append(len(instructions))
        instructions.append(replace(instruction, operand=operand, arguments=inputs))
    return tuple(instructions)


def _by_stride(access: Access) -> list[int]:
    strides = [n if isinstance(n, int) else pitch(n) for _, n in access.dims]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _visits_once(operand: Operand, block: Block) -> bool:
    in_order = Access.of(operand.access.dims[dim] for dim in _by_stride(operand.access))
    return in_order.is_contiguous and in_order.size == operand.count == block.size


def _in_writer_order(access: Access, reader: Access, writer: Access) -> Access | None:
    """Re-index `access` from the order in which a block is read to that in which it is written."""
    parts = access.split([length for length, _ in reader.dims])
    if parts is None:
        return None
    in_memory = Access.concat(parts[dim] for dim in _by_stride(reader))
    order = _by_stride(writer)
    parts = in_memory.split([writer.dims[dim][0] for dim in order])
    if parts is None:
        return None
    return Access.concat(parts[order.index(dim)] for dim in range(len(order)))
