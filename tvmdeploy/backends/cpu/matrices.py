"""Strided matrices, and how products walk them."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, constant, element_type, offset_at
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.backends.tir.transpose import transpose, widen
from tvmdeploy.sizes import is_open, round_up, typical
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
    elements = typical(right.batch.size * right.rows.size * panels.padded_columns)
    return elements / panels.shape.lanes * (2 if right.columns.is_contiguous else 6)


def emit_packing(
    code: CpuBuilder, right: Matrices, panels: Panels, source: Buffer, packed: Buffer
) -> None:
    """What `Panels.packed` does, at run time, for a right matrix that is not a constant."""
    lanes, depth, stride = panels.shape.lanes, right.rows.size, right.columns.inner_stride
    transposed = stride not in (0, 1) and right.rows.is_contiguous

    def copy(start: Expr, target: Expr, columns: int, last: Expr = None) -> None:
        """Any columns after `last` repeat it."""
        for row, count in code.chunks(depth, lanes if transposed else 1):
            for position, width in enumerate(panels.widths(columns)):
                line = start + offset_at(right.rows, row)
                offset = line + position * lanes * stride
                if transposed:
                    starts = (
                        offset + c * stride
                        if last is None
                        else line + tirx.min(last, position * lanes + c) * stride
                        for c in range(width)
                    )
                    vectors = transpose(code, [code.load(source, s, count) for s in starts], lanes)
                else:
                    vectors = [widen(code.load(source, offset, width, stride), lanes)]
                for step, vector in enumerate(vectors):
                    place = (row + step) * round_up(columns, lanes) + position * lanes
                    code.store(packed, target + place, vector)

    def copy_rest(start: Expr, target: Expr, filled: Expr) -> None:
        zeros = constant(0, element_type(code.load(packed, 0)), lanes)
        with code.loop(depth) as row:
            line = code.let(start + offset_at(right.rows, row))
            place = code.let(target + row * panels.shape.columns)
            for position in range(panels.shape.vectors):
                code.store(packed, place + position * lanes, zeros)
            for at, width in code.chunks(filled, lanes):
                code.store(packed, place + at, code.load(source, line + at * stride, width, stride))

    cycles = packing_cycles(right, panels)
    with code.parallel((right.batch.size, panels.count), cycles) as (batch, panel):
        first_column = code.let(panel * panels.shape.columns)
        start = code.let(offset_at(right.batch, batch) + first_column * stride)
        target = code.let((batch * panels.padded_columns + first_column) * depth)
        for columns in code.cases(panel, panels.runs):
            if not is_open(panels.columns):
                copy(start, target, columns)
            elif transposed:
                copy(start, target, columns, code.let(panels.filled(panel) - 1))
            else:
                filled = code.let(panels.filled(panel))
                with code.when(filled == columns):
                    copy(start, target, columns)
                with code.when(filled < columns):
                    copy_rest(start, target, filled)
