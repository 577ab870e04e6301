"""The left factors of Strassen's seven products, which are sums of halves of paired rows.

Paired rows are scaled to one size, so neither spoils the other's rounding. A row with an infinity
or a NaN gives NaN, and leaves its partner alone.
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.left_panels import LeftPanels
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant_like,
    masked,
    offset_at,
    reinterpret,
    spread,
    when_true,
)
from tvmdeploy.backends.tir.reductions import reduce_run
from tvmdeploy.backends.tir.tile import odd_lines
from tvmdeploy.backends.tir.tiling import RowTiles
from tvmdeploy.sizes import Size, ceil_div, fixed
from tvmdeploy.workloads.products import Gemm

PRODUCTS = 7
_MANTISSA_BITS = 23
_NAN_BITS = 0x7FC00000


def plane_floats(work: Gemm, pairs: Size) -> Size:
    """The room for one product's factors. Each pair has a spare float, for a row's scale."""
    return odd_lines(pairs * (fixed(work.depth) // 2 + 1))


@dataclass(frozen=True)
class RowSums:
    """A plane of `LeftPanels` for each product, for `count` tiles from `first_tile` on."""

    code: CpuBuilder
    work: Gemm
    tile_rows: int
    buffer: Buffer
    first_tile: Expr
    count: Size

    @property
    def tiles(self) -> RowTiles:
        return RowTiles(ceil_div(self.work.left.rows.size, 2), self.tile_rows)

    @property
    def layout(self) -> LeftPanels:
        half, machine = fixed(self.work.depth) // 2, self.code.machine
        return LeftPanels.of(machine, self.tile_rows, half, machine.lanes("float32"), half)

    @property
    def _plane(self) -> Size:
        return plane_floats(self.work, self.count * self.tile_rows)

    def start(self, product: Expr, tile: Expr) -> Expr:
        return product * self._plane + self.layout.row(tile - self.first_tile, 0)

    def scale_at(self, pair: Expr, member: int) -> Expr:
        """Where the factor lies that undoes the scaling of a row."""
        end = self.layout.row(self.count, 0) + member * self._plane
        return end + (pair - self.tiles.first_row(self.first_tile))

    def fill(self, source: Buffer, weights: Buffer, tile: Expr) -> None:
        for pair, place in self.layout.each_row(self.code, self.tiles, tile, self.first_tile):
            self._fill_pair(source, weights, pair, place)

    def _fill_pair(self, source: Buffer, weights: Buffer, pair: Expr, place: Expr) -> None:
        code, work, layout = self.code, self.work, self.layout
        half, last = layout.depth, work.left.rows.size - 1

        def weighted(start: Expr, at: Expr, lanes: int) -> Expr:
            scales = code.load(weights, work.depth * work.columns + at, lanes)
            return code.let(code.load(source, start + at, lanes) * scales)

        def size(start: Expr, at: Expr, lanes: int) -> Expr:
            bits = reinterpret(weighted(start, at, lanes), "int32")
            return bits & constant_like(bits, 0x7FFFFFFF)

        rows = []
        for member in range(2):
            start = code.let(offset_at(work.left.rows, tirx.min(as_index(2 * pair + member), last)))
            largest = reduce_run(code, "max", "int32", work.depth, partial(size, start))
            shrink, mask, restore = _row_scales(code, largest)
            code.store(self.buffer, self.scale_at(pair, member), restore)
            rows.append((start, shrink, mask))
        for at, lanes in code.chunks(half, code.machine.lanes("float32")):
            a11, a12, a21, a22 = (
                code.let(masked(weighted(start, at + part, lanes) * spread(shrink, lanes), mask))
                for start, shrink, mask in rows
                for part in (0, half)
            )
            # The left factors are ordered by the stored weight sums that they meet: first,
            # first + second, second, first + third, and so on.
            factors = (a11 + a22, a11 + a12, a21 + a22, a21 - a11, a11, a12 - a22, a22)
            target = code.let(place + layout.along(at))
            for product, factor in enumerate(factors):
                code.store(self.buffer, target + product * self._plane, factor)


def _row_scales(code: CpuBuilder, largest: Expr) -> tuple[Expr, Expr, Expr]:
    """From the bits of a row's largest size: the power of two that brings it near 1, a mask that
    clears a row which is not finite, and the factor for its results."""
    exponent = code.let(largest >> _MANTISSA_BITS)
    is_finite = code.let(exponent < 255)
    usable = code.let(tirx.max(tirx.min(exponent, 253), 1))
    restore = tirx.Select(
        is_finite, cast(largest > 0, "int32") * usable << _MANTISSA_BITS, _NAN_BITS
    )
    return (
        code.let(reinterpret((254 - usable) << _MANTISSA_BITS, "float32")),
        code.let(when_true(is_finite)),
        code.let(reinterpret(restore, "float32")),
    )
