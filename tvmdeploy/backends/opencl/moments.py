"""The mean and variance of each column, with a few work-items for each vector of a piece."""

from collections.abc import Callable
from typing import Any

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate, dividing_lanes
from tvmdeploy.backends.opencl.tile_share import TileShare
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    offset_at,
    piece_size,
    quotient,
    spread,
)
from tvmdeploy.backends.tir.moments import emit_moments
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import ceil_div, product, typical
from tvmdeploy.workloads.reductions import GROUP_TERMS, Moments

_MAX_PARTS = 16
_MIN_ROWS_PER_PART = 4


class OpenClMoments(Moments, OpenClTemplate):
    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        gpu, pitch = code.gpu, ceil_div(self.rows.size, self.pieces)
        if gpu.is_cpu:
            emit_moments(self, code, buffers[0], store)
            return
        # Without a short last vector, every work-item meets the same barriers.
        lanes = dividing_lanes(self.columns, gpu.lanes("float32"))
        grid = (self.columns // lanes, self.pieces, self.batch.size)
        useful = typical(pitch) // _MIN_ROWS_PER_PART
        most = min(2 * gpu.busy_items // typical(product(grid)), useful, _MAX_PARTS)
        parts = max(n for n in gpu.group_sizes if n <= max(most, 1))
        size = max(gpu.group_size // parts, 1)
        across = min(size, 1 << (capped(grid[0], size) - 1).bit_length())
        with TileShare.for_each(code, grid, (across, size // across), parts) as (share, place):
            vector, piece, batch = place
            base = code.let(offset_at(self.batch, batch) + vector * lanes)
            height = pitch
            if self.is_weighted:
                height = code.let(piece_size(piece, self.rows.size, pitch))

            def read(row: Expr) -> Expr:
                return code.load(
                    buffers[0], base + offset_at(self.rows, piece * pitch + row), lanes
                )

            def square(row: Expr) -> Expr:
                deviation = code.let(read(row) - mean)
                return deviation * deviation

            mean = _average(share, height, lanes, read)
            moments = [mean, _average(share, height, lanes, square)]
            if self.is_weighted:
                weight = _count(height, lanes) * _count(self.pieces, lanes)
                moments.append(weight / _count(self.rows.size, lanes))
            with code.when(share.stores):
                for moment, value in enumerate(moments):
                    store(value, (moment, batch * self.pieces + piece, vector * lanes))


def _count(number: Expr, lanes: int) -> Expr:
    if isinstance(number, int):
        return constant(number, "float32", lanes)
    return spread(cast(as_index(number), "float32"), lanes)


def _average(share: TileShare, rows: Expr, lanes: int, term: Callable[[Expr], Expr]) -> Expr:
    code, zero = share.code, constant(0, "float32", lanes)
    total = code.variable(zero)
    is_even = isinstance(rows, int) and rows % share.parts == 0
    for first, length in code.pieces(quotient(rows + (share.parts - 1), share.parts), GROUP_TERMS):
        partial = code.variable(zero)
        with code.loop(length) as turn:
            row = code.let((first + turn) * share.parts + share.part)
            with code.when(is_even or as_index(row) < rows):
                partial.set(partial.get() + term(row))
        total.set(total.get() + partial.get())
    return code.let(share.total_for_all(total.get()) / _count(rows, lanes))
