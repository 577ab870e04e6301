"""Strided matrices, and how products walk them."""

from collections.abc import Iterator, Sequence

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, offset_at
from tvmdeploy.backends.tir.tile import Panels
from tvmdeploy.backends.tir.transpose import transpose, widen
from tvmdeploy.sizes import round_up
from tvmdeploy.workloads.access import SharedAxis
from tvmdeploy.workloads.products import Matrices


def walk_both(
    code: CpuBuilder, axes: Sequence[SharedAxis], first: Expr = 0, second: Expr = 0
) -> Iterator[tuple[Expr, Expr]]:
    """Yield the offsets in the two operands, inside loops over `axes`."""
    if not axes:
        yield first, second
        return
    (length, one, other), *inner = axes
    with code.loop(length) as at:
        yield from walk_both(code, inner, first + at * one, second + at * other)


def packing_cycles(right: Matrices, panels: Panels) -> float:
    vectors = right.batch.size * right.rows.size * panels.padded_columns / panels.shape.lanes
    return vectors * (2 if right.columns.is_contiguous else 6)


def emit_packing(
    code: CpuBuilder, right: Matrices, panels: Panels, source: Buffer, packed: Buffer
) -> None:
    """What `Panels.pack` does, at run time, for a right matrix that is not a constant."""
    lanes, depth, stride = panels.shape.lanes, right.rows.size, right.columns.inner_stride
    transposed = stride > 1 and right.rows.is_contiguous
    cycles = packing_cycles(right, panels)
    with code.parallel((right.batch.size, panels.count), cycles) as (batch, panel):
        first_column = code.let(panel * panels.shape.columns)
        start = code.let(offset_at(right.batch, batch) + first_column * stride)
        target = code.let((batch * panels.padded_columns + first_column) * depth)
        for columns in code.cases(panel, panels.runs):
            for row, count in code.chunks(depth, lanes if transposed else 1):
                for position, width in enumerate(panels.widths(columns)):
                    offset = start + offset_at(right.rows, row) + position * lanes * stride
                    if transposed:
                        lines = [
                            code.load(source, offset + c * stride, count) for c in range(width)
                        ]
                        vectors = transpose(code, lines, lanes)
                    else:
                        vectors = [widen(code.load(source, offset, width, stride), lanes)]
                    for step, vector in enumerate(vectors):
                        place = (row + step) * round_up(columns, lanes) + position * lanes
                        code.store(packed, target + place, vector)
