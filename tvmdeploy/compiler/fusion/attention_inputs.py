"""Lets attention read a tensor in place, where the model first copies or scales it.

Exporters scale queries and keys before their product, and repeat grouped keys for each head.
"""

from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.steps import Step
from tvmdeploy.graph.ir import merge_sources
from tvmdeploy.workloads.access import Access, pitch
from tvmdeploy.workloads.attention import Attention
from tvmdeploy.workloads.elementwise import Elementwise
from tvmdeploy.workloads.epilogue import Epilogue, Instruction
from tvmdeploy.workloads.products import Matrices

QUERIES, KEYS, VALUES = range(3)
# Moving a more extreme scale from an input to the scores could change what overflows.
_MAX_SCALE = 2.0**12


def absorb_input(step: Step, position: int, producer: Step) -> Step | None:
    """The attention step that does without `producer`, which writes its input at `position`."""
    work, made = step.workload, producer.epilogue
    assert isinstance(work, Attention)
    if not (
        isinstance(producer.workload, Elementwise)
        and producer.backend == step.backend
        and producer.output == step.inputs[position]
        and made.output.access == Access.of([(producer.output.count, 1)])
        and [(each.dtype, each.origin) for each in made.operands] == [("float32", 0)]
    ):
        return None
    is_copy = [each.function for each in made.instructions] == ["load"]
    scoring = work.scoring if is_copy else _scaled(work.scoring, made)
    stack = work.keys if position == KEYS else work.values
    matrices = _through(work.queries if position == QUERIES else stack.matrices, made)
    if matrices is None or scoring is None or (position == VALUES and not is_copy):
        return None
    if position == QUERIES:
        work = replace(work, queries=matrices)
    elif position == KEYS:
        work = replace(work, keys=replace(stack, matrices=matrices))
    else:
        work = replace(work, values=replace(stack, matrices=matrices))
    return replace(
        step,
        workload=replace(work, scoring=scoring),
        inputs=[*step.inputs[:position], *producer.operands, *step.inputs[position + 1 :]],
        sources=merge_sources(producer.sources, step.sources),
    )


def _scaled(scoring: Epilogue, made: Epilogue) -> Epilogue | None:
    """If `made` only multiplies or divides by a constant: `scoring` with that done first."""
    *sources, last = made.instructions
    arguments = [sources[at] for at in last.arguments]
    if last.function == "multiply":
        arguments.sort(key=lambda each: each.function != "load")
    elif last.function != "divide":
        return None
    if [each.function for each in arguments] != ["load", "constant"]:
        return None
    if not 1 / _MAX_SCALE <= abs(np.frombuffer(arguments[1].literal, np.float32)[0]) <= _MAX_SCALE:
        return None
    result, *rest = scoring.instructions
    scale = Instruction(last.function, "float32", (0, 1))
    rest = [replace(each, arguments=tuple(at + 2 for at in each.arguments)) for each in rest]
    return replace(scoring, instructions=(result, arguments[1], scale, *rest))


def _through(matrices: Matrices, made: Epilogue) -> Matrices | None:
    """The same matrices in the tensor that `made` reads, if they are as easy to read there."""
    axes = (matrices.batch, matrices.rows, matrices.columns)
    dims = sorted((dim for axis in axes for dim in axis.dims), key=lambda dim: -pitch(dim[1]))
    if Access.of(dims) != made.output.access:
        return None
    parts = made.operands[0].access.split([length for length, _ in dims])
    if parts is None:
        return None
    batch, rows, columns = (Access.concat(parts[dims.index(d)] for d in axis.dims) for axis in axes)
    is_dense = 1 in (rows.inner_stride, columns.inner_stride)
    is_even = rows.is_linear and columns.is_linear
    return Matrices(batch, rows, columns) if is_dense and is_even else None
