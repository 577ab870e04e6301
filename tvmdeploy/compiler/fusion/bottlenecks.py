"""Fuses a depthwise convolution with the convolutions around it, after `fuse_epilogues`."""

from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.steps import AnyStep, Program, Step
from tvmdeploy.compiler.views import Block
from tvmdeploy.graph.ir import merge_sources
from tvmdeploy.sizes import Size, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import Gemm, IntegerGemm, Matrices
from tvmdeploy.workloads.windows import Bottleneck, Depthwise, IntegerBottleneck, IntegerDepthwise

# A fused product works line by line, and short lines leave its tiles few rows.
# Fusion is skipped if that makes the product slower by more than this factor.
_MAX_SLOWDOWN = 1.2
# Bytes gain only from the cache, so for them this applies to the whole fused step.
_MAX_INTEGER_SLOWDOWN = 1.005
_MAX_INTEGER_SPAN = 9
# For the type of the sums, those of the tensors between the convolutions.
_HELD_TYPES = {"float32": ("float32",), "float16": ("float16",), "int32": ("int8", "uint8")}


def fuse_bottlenecks(program: Program) -> None:
    pairs = program.private_blocks()
    replacements: dict[AnyStep, Step | None] = {}
    for middle in program.steps:
        if not isinstance(middle, Step) or not isinstance(middle.workload, Depthwise):
            continue
        first, _ = pairs.get(middle.inputs[0].block, (None, None))
        if first is None or first in replacements or not (fused := _with_expansion(first, middle)):
            continue
        replacements |= {first: None, middle: fused}
        _, last = pairs.get(middle.output.block, (None, None))
        if last and (longer := _with_projection(fused, last)):
            replacements |= {middle: None, last: longer}
    steps = (replacements.get(step, step) for step in program.steps)
    program.steps = [step for step in steps if step is not None]


def _with_expansion(first: Step, middle: Step) -> Step | None:
    depthwise = middle.workload
    assert isinstance(depthwise, Depthwise)
    kind = IntegerBottleneck if isinstance(depthwise, IntegerDepthwise) else Bottleneck
    if len(depthwise.window) != 2 or middle.weight is None or not middle.backend.supports(kind):
        return None
    if isinstance(depthwise, IntegerDepthwise) and not _suits_bytes(depthwise, first):
        return None
    (y, x), channels = depthwise.window, depthwise.channels
    expand = _by_lines(first, depthwise.batch * y.inputs, x.inputs)
    pixels = zip((depthwise.batch, y.inputs, x.inputs), depthwise.strides, strict=True)
    if (
        expand is None
        or first.weight is None
        or (expand.columns, expand.dtype) != (channels, depthwise.dtype)
        or first.backend != middle.backend
        or not _hands_over(first, middle, Access.of([*pixels, (channels, 1)]), expand.dtype)
        or not expand.accepts(first.epilogue)
    ):
        return None
    taps = Block.holding(np.ascontiguousarray(middle.weight).reshape(-1)).whole
    fused = replace(
        middle,
        workload=kind(expand, first.epilogue, depthwise),
        inputs=[first.inputs[0], taps, *first.operands],
        weight=first.weight.reshape(-1),
        sources=merge_sources(first.sources, middle.sources),
    )
    return fused if _pays(fused, first, middle) else None


def _with_projection(fused: Step, last: Step) -> Step | None:
    workload, product = fused.workload, last.workload
    assert isinstance(workload, Bottleneck) and fused.weight is not None
    batch, lines, width, channels = workload.depthwise.domain()
    # A projection whose input stays cached is faster alone, where its tiles can cross lines.
    if _stays_cached(fused):
        return None
    project = _by_lines(last, batch * lines, width)
    if (
        project is None
        or not isinstance(product, Gemm)
        or last.weight is None
        or last.weight.dtype != fused.weight.dtype
        or last.backend != fused.backend
        or (project.depth, project.dtype) != (channels, workload.dtype)
        or not _hands_over(
            fused, last, Access.concat([product.left.rows, product.left.columns]), project.dtype
        )
        or not project.accepts(last.epilogue)
    ):
        return None
    held = Matrices(
        Access.of([(batch * lines, 0)]), Access.of([(width, channels)]), Access.of([(channels, 1)])
    )
    longer = replace(
        last,
        workload=replace(workload, filtered=fused.epilogue, project=replace(project, left=held)),
        inputs=fused.reads,
        weight=np.concatenate([fused.weight, last.weight.reshape(-1)]),
        sources=merge_sources(fused.sources, last.sources),
    )
    return longer if _pays(longer, fused, last) else None


def _stays_cached(writer: Step) -> bool:
    output = writer.epilogue.output
    size = np.dtype(output.dtype).itemsize * typical(output.access.size)
    return writer.backend.keeps_cached(size)


def _suits_bytes(depthwise: IntegerDepthwise, first: Step) -> bool:
    """Each thread expands the lines that a window spans again, so those have to be few."""
    is_short = depthwise.window[0].span <= _MAX_INTEGER_SPAN
    return depthwise.is_image and is_short and not _stays_cached(first)


def _pays(fused: Step, *apart: Step) -> bool:
    if not isinstance(fused.workload, IntegerBottleneck):
        return True
    after, *before = (step.backend.cycles(step.workload) for step in (fused, *apart))
    return after <= _MAX_INTEGER_SLOWDOWN * sum(before)


def _by_lines(step: Step, lines: Size, width: Size) -> Gemm | None:
    """The step's product with a batch for each line, if it is a plain one over these pixels."""
    product = step.workload
    if not isinstance(product, Gemm) or product.right or product.dtype not in _HELD_TYPES:
        return None
    if type(product) is not (IntegerGemm if product.dtype == "int32" else Gemm):
        return None
    left = product.left
    if (left.batch.size, left.rows.size) != (1, lines * width):
        return None
    if not (axes := left.rows.split([lines, width])):
        return None
    each_line = Matrices(axes[0], axes[1], left.columns)
    by_lines = replace(product, left=each_line, which=Access.of([(lines, 0)]))
    if isinstance(by_lines, IntegerGemm):
        return replace(by_lines, reordered=False, winograd=None)
    before, after = (step.backend.cycles(each) for each in (product, by_lines))
    return by_lines if after <= _MAX_SLOWDOWN * before else None


def _hands_over(writer: Step, reader: Step, read: Access, dtype: str) -> bool:
    """Whether each result is read at the index that it was written at."""
    output = writer.epilogue.output
    is_same = writer.output == reader.inputs[0] and output.access == read
    return is_same and output.origin == 0 and output.dtype in _HELD_TYPES[dtype]
