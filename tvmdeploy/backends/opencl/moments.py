"""The mean and variance of each column, with a few work-items for each vector of a piece."""

import math
from collections.abc import Callable
from typing import Any

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate
from tvmdeploy.backends.opencl.tile_share import TileShare
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, constant, constant_like, offset_at
from tvmdeploy.backends.tir.moments import emit_moments
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.reductions import GROUP_TERMS, Moments

_MAX_PARTS = 16
_MIN_ROWS_PER_PART = 4


class OpenClMoments(Moments, OpenClTemplate):
    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        gpu, height = code.gpu, self.rows.size // self.pieces
        if gpu.is_cpu:
            emit_moments(self, code, buffers[0], store)
            return
        # Without a short last vector, every work-item meets the same barriers.
        lanes = math.gcd(gpu.lanes("float32"), self.columns)
        grid = (self.columns // lanes, self.pieces, self.batch.size)
        most = min(2 * gpu.busy_items // math.prod(grid), height // _MIN_ROWS_PER_PART, _MAX_PARTS)
        parts = max(n for n in gpu.group_sizes if n <= max(most, 1))
        size = max(gpu.group_size // parts, 1)
        across = min(size, 1 << (grid[0] - 1).bit_length())
        with TileShare.for_each(code, grid, (across, size // across), parts) as (share, place):
            vector, piece, batch = place
            base = code.let(offset_at(self.batch, batch) + vector * lanes)

            def read(row: Expr) -> Expr:
                return code.load(
                    buffers[0], base + offset_at(self.rows, piece * height + row), lanes
                )

            def square(row: Expr) -> Expr:
                deviation = code.let(read(row) - mean)
                return deviation * deviation

            mean = _average(share, height, lanes, read)
            variance = _average(share, height, lanes, square)
            with code.when(share.stores):
                for moment, value in enumerate((mean, variance)):
                    store(value, (moment, batch * self.pieces + piece, vector * lanes))


def _average(share: TileShare, rows: int, lanes: int, term: Callable[[Expr], Expr]) -> Expr:
    code, zero = share.code, constant(0, "float32", lanes)
    total = code.variable(zero)
    for first, length in code.chunks(ceil_div(rows, share.parts), GROUP_TERMS):
        partial = code.variable(zero)
        with code.loop(length) as turn:
            row = code.let((first + turn) * share.parts + share.part)
            with code.when(rows % share.parts == 0 or as_index(row) < rows):
                partial.set(partial.get() + term(row))
        total.set(total.get() + partial.get())
    return code.let(share.total_for_all(total.get()) / constant_like(zero, rows))
