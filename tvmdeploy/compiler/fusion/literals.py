"""Lets layers that differ only in their scales and zero points share one kernel."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.steps import Program, Step
from tvmdeploy.compiler.views import Block
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Operand

_WITH_IMMEDIATES = ("shift_left", "shift_right", "divide", "fmod")


def lift_literals(program: Program) -> None:
    """Where steps that write bytes are alike but for some constants, those become operands."""
    alike: dict[Hashable, list[Step]] = defaultdict(list)
    for step in program.steps:
        if not isinstance(step, Step) or not step.backend.has_cheap_calls:
            continue
        if step.epilogue.output.dtype in ("int8", "uint8"):
            inputs = tuple(region.argument for region in step.inputs)
            alike[step.workload, inputs, _without_literals(step.epilogue)].append(step)
    for steps in alike.values():
        columns = zip(*(step.epilogue.instructions for step in steps), strict=True)
        for position in [at for at, column in enumerate(columns) if len(set(column)) > 1]:
            for step in steps:
                _lift(step, position)


def _without_literals(epilogue: Epilogue) -> Epilogue:
    """It keeps those that are cheaper as part of an instruction: divisors and lengths of shifts."""
    steps = epilogue.instructions
    kept = {each.arguments[1] for each in steps if each.function in _WITH_IMMEDIATES}
    blank = (each if at in kept else replace(each, literal=b"") for at, each in enumerate(steps))
    return replace(epilogue, instructions=tuple(blank))


def _lift(step: Step, position: int) -> None:
    epilogue = step.epilogue
    instructions = list(epilogue.instructions)
    dtype, literal = instructions[position].dtype, instructions[position].literal
    instructions[position] = Instruction("load", dtype, operand=len(epilogue.operands))
    operand = Operand(dtype, 1, Access.of([(epilogue.output.access.size, 0)]))
    step.epilogue = replace(
        epilogue, instructions=tuple(instructions), operands=(*epilogue.operands, operand)
    )
    step.operands = [*step.operands, Block.holding(np.frombuffer(literal, dtype).copy()).whole]
