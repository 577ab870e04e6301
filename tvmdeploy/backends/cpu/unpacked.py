"""Reads a computed right matrix where it lies, when too few rows use it to repay packing it."""

from dataclasses import replace

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.dots import CpuDots
from tvmdeploy.backends.cpu.matrices import walk_both
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.workloads.access import Access, shared_axes
from tvmdeploy.workloads.products import Matrices


def has_rows_in_line(left: Matrices, right: Matrices) -> bool:
    """Whether the register tile can load its vectors from `right`."""
    is_wide = right.columns.size != 1 and right.columns.is_contiguous
    return is_wide and shared_axes(left.columns, right.rows) is not None


def over_unpacked(code: CpuBuilder, operands: TileOperands, right: Matrices) -> TileOperands:
    """The operands of one tile, whose panel is a part of `right`."""
    *outer, (length, stride, pitch) = shared_axes(operands.depth, right.rows) or []
    depth = Access.of([(length, stride)])
    return replace(operands, depth=depth, pitch=pitch, parts=walk_both(code, outer))


def as_dots(left: Matrices, which: Access, right: Matrices) -> CpuDots | None:
    """The same product, if both matrices are contiguous along the depth."""
    if right.batch.is_linear:
        batch = Access.of((n, stride * right.batch.inner_stride) for n, stride in which.dims)
    elif which.is_contiguous:
        batch = right.batch
    else:
        return None
    dots = CpuDots(left, Matrices(batch, right.columns, right.rows))
    return dots if dots.is_possible else None
