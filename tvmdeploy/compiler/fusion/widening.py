"""Lets a float32 reduction read float16 values itself, with no wider copy of them."""

from tvmdeploy.compiler.steps import Program, Step
from tvmdeploy.workloads.elementwise import Elementwise
from tvmdeploy.workloads.reductions import Reduce


def fuse_widening(program: Program) -> None:
    fused = set()
    for copy, reader in program.private_blocks().values():
        if (
            type(reader.workload) is Reduce
            and reader.backend == copy.backend
            and reader.backend.reduces_halves
            and reader.inputs == [copy.output]
            and _only_widens(copy)
            and copy.operands[0].block not in program.state.values()  # it may change meanwhile
        ):
            reader.inputs = list(copy.operands)
            fused.add(copy)
    program.steps = [step for step in program.steps if step not in fused]


def _only_widens(step: Step) -> bool:
    """Whether each float16 becomes a float32 at the same index."""
    epilogue = step.epilogue
    work = [(each.function, each.dtype) for each in epilogue.instructions]
    if type(step.workload) is not Elementwise or work != [("load", "float16"), ("cast", "float32")]:
        return False
    source, target = (
        (each.count, each.access, each.origin) for each in (*epilogue.operands, epilogue.output)
    )
    return source == target
