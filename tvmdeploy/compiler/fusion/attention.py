"""Fuses a product, a softmax and a product into one attention step.

It runs after `fuse_epilogues`, so whatever a model does to its scores is already the first
product's epilogue, and its reshapes and transposes are strides.
"""

from dataclasses import replace

from tvmdeploy.compiler.fusion.attention_inputs import KEYS, QUERIES, VALUES, absorb_input
from tvmdeploy.compiler.steps import AnyStep, Program, Step
from tvmdeploy.graph.ir import merge_sources
from tvmdeploy.sizes import Size
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.attention import Attention, Stack
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Gemm
from tvmdeploy.workloads.reductions import Softmax

# Attention across channels has a whole image for each head. Such a head fits no cache and has few
# scores, so fusing it gains nothing.
_MAX_HEAD_SIZE = 512


def fuse_attention(program: Program) -> None:
    pairs = program.private_blocks()
    replacements: dict[AnyStep, Step | None] = {}
    for softmax in program.steps:
        if not (isinstance(softmax, Step) and isinstance(softmax.workload, Softmax)):
            continue
        first, _ = pairs.get(softmax.inputs[0].block, (None, None))
        _, last = pairs.get(softmax.output.block, (None, None))
        if first is None or last is None or first in replacements:
            continue
        if fused := _fused(first, softmax, last):
            for position in (QUERIES, KEYS, VALUES):
                producer, _ = pairs.get(fused.inputs[position].block, (None, None))
                if producer and (shorter := absorb_input(fused, position, producer)):
                    fused, replacements[producer] = shorter, None
            replacements |= {first: None, softmax: None, last: fused}
    steps = (replacements.get(step, step) for step in program.steps)
    program.steps = [step for step in steps if step is not None]


def _fused(first: Step, softmax: Step, last: Step) -> Step | None:
    scores, weights, mix = first.workload, softmax.workload, last.workload
    if not (type(scores) is Gemm and isinstance(weights, Softmax) and type(mix) is Gemm):
        return None
    if not last.backend.supports(Attention):
        return None
    # A constant matrix is better packed ahead.
    if scores.right is None or mix.right is None or weights.log:
        return None
    if any(not isinstance(n, int) or n > _MAX_HEAD_SIZE for n in (scores.depth, mix.columns)):
        return None
    is_float = all(region.block.dtype == "float32" for region in first.inputs + last.inputs)
    is_whole = (first.output, softmax.output) == (softmax.inputs[0], last.inputs[0])
    if not (is_float and is_whole and first.backend == softmax.backend == last.backend):
        return None

    # Each weight must lie where its score lay, and be read at the index that the score had.
    read = mix.left
    if (
        scores.domain(first.epilogue) != (read.batch.size, read.rows.size, weights.length)
        or first.epilogue.output.access != Access.concat([read.batch, read.rows, read.columns])
        or first.epilogue.output.access.size != first.output.count
        or read.columns != Access.of([(weights.length, 1)])
        or Access.concat([weights.rows, read.columns]) != Access.of([(first.output.count, 1)])
        or not softmax.epilogue.output.access.is_contiguous
        or not (scores.right.columns.is_linear and mix.right.rows.is_linear)
    ):
        return None
    is_in_order = first.epilogue.output.access.is_contiguous
    if not _gates_rows(softmax.epilogue, weights.length) or (softmax.operands and not is_in_order):
        return None

    keys, values = Stack(scores.right, scores.which), Stack(mix.right, mix.which)
    return replace(
        last,
        workload=Attention(scores.left, keys, values, first.epilogue, softmax.epilogue),
        inputs=[*first.inputs, last.inputs[1], *first.operands, *softmax.operands],
        sources=merge_sources(first.sources, softmax.sources, last.sources),
    )


def _gates_rows(epilogue: Epilogue, length: Size) -> bool:
    """Whether it only multiplies or zeroes whole rows of weights, so that it can wait for the sums.

    A softmax gives NaN for all of a row or none of it, so a test for NaN is a fact about the row.
    """
    for operand in epilogue.operands:
        axes = operand.access.split([operand.access.size // length, length])
        if axes is None or any(stride for _, stride in axes[1].dims):
            return False
    kinds: list[str] = []
    for each in epilogue.instructions:
        arguments = [kinds[at] for at in each.arguments]
        count = arguments.count("weight")
        is_scaled = each.function == "multiply" and count == 1
        is_selected = each.function == "select" and count and "row" not in arguments[1:]
        if each.function == "result" or is_scaled or is_selected:
            kinds.append("weight")
        elif count and not (each.function == "equal" and each.arguments == (0, 0)):
            return False
        else:
            kinds.append("zero" if each.function == "constant" and not any(each.literal) else "row")
    return kinds[-1] == "weight"
