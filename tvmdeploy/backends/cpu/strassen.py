"""One level of Strassen's algorithm: seven products of half-size matrices in place of eight.

Rows are paired with their neighbours, and panels of columns with theirs; the depth is cut in half.
Of the seven sums of weights, four are stored, so the weights do not grow. The other three are the
first plus one of the rest, added as they are loaded.

Paired rows are scaled to one size, so neither spoils the other's rounding. A row with an infinity
or a NaN gives NaN, and leaves its partner alone.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.blocks import block_knob, even_block, prepared_panels, share_of_panel
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant_like,
    masked,
    offset_at,
    quotient,
    reinterpret,
    spread,
    when_true,
)
from tvmdeploy.backends.tir.reductions import reduce_run
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import Prefetch, TileOperands, hold_tile, multiply_tile, odd_lines
from tvmdeploy.backends.tir.tiling import Panels, RowTiles, cycles_per_depth, tile_shapes
from tvmdeploy.sizes import Size, ceil_div, fixed, is_open, round_up, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DenseGemm
from tvmdeploy.workloads.strassen_weights import Balanced

_PRODUCTS = 7
_STORED = 4
_MANTISSA_BITS = 23
_NAN_BITS = 0x7FC00000


class CpuDenseGemm(DenseGemm, CpuGemm):
    """Adds configurations with Strassen's algorithm to the plain ones.

    In those, `block_tiles` counts tiles of row pairs. With `column_parts` at 1, a thread sums the
    rows of its own blocks. At 2, all rows are summed first, so threads can split the columns.
    Open rows have only 1, and threads then split the columns of a block that each has summed.
    """

    columns: int

    @property
    def depth(self) -> int:
        return fixed(self.left.columns.size)

    @property
    def _pairs(self) -> Size:
        return ceil_div(self.left.rows.size, 2)

    @property
    def _pitch(self) -> int:
        """Between two pairs' sums, with room for the two rows' scales."""
        return odd_lines(self.depth // 2)

    def _strassen_configs(self, machine: Machine) -> list[GemmConfig]:
        configs = []
        # The second weight of a sum needs a register. On x86 it is added from memory.
        tight = replace(machine, registers=machine.registers - 2 * machine.is_arm)
        for tile in tile_shapes(tight, self.dtype, self._pairs, self.columns // 2):
            count = RowTiles(self._pairs, tile.rows).count
            blocks = {block_knob(count, n) for n in (1, 2, 4, 8, 16)}
            if self.columns % (2 * tile.lanes) == 0 and tile.rows * tile.vectors >= 8:
                configs += [
                    GemmConfig(tile, block, True, parts, strassen=True)
                    for block in sorted(blocks)
                    for parts in ((1,) if is_open(self._pairs) else (1, 2))
                ]
        return configs

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        plain = super().estimated_configs(machine)
        # On Intel's cores the sums cost more than the product that they save.
        # ARM's add in their multipliers too.
        return plain + self._strassen_configs(machine) if machine.has_spare_adders else plain

    def configs(self, machine: Machine) -> list[GemmConfig]:
        plain = CpuGemm(self.dtype, self.left, self.columns, self.which).configs(machine)
        return plain + self._strassen_configs(machine)

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        if not config.strassen:
            return super().estimate(config, machine)
        tile, half, is_shared = config.tile, self.depth // 2, config.column_parts > 1
        pairs, panels = typical(self._pairs), Panels(self.columns // 2, tile)
        tiles, panel_count = RowTiles(pairs, tile.rows), fixed(panels.count)
        tile_count = ceil_div(pairs, tile.rows)
        vectors, blocks = self.columns / 2 / tile.lanes, ceil_div(tile_count, config.block_tiles)
        products = _PRODUCTS * (
            half * cycles_per_depth(tiles, panels) + 20 * tile_count * panel_count
        )
        # Spare adders hide the sums, but few rows cannot hide the second load.
        each_sum = 0.5 if machine.is_arm else 0.2 + max(6 - tile.rows, 0) / 4
        weight_sums = 3 * half * tile_count * vectors * each_sum
        row_sums = pairs * (half / tile.lanes * (18 if is_shared else 13) + 60)
        total = products + weight_sums + row_sums + pairs * vectors * 10

        block_bytes = _PRODUCTS * config.block_tiles * tile.rows * (self._pitch + tile.columns) * 4
        panel_bytes, weight_bytes = half * tile.columns * 4, self.depth * self.columns * 4
        if not is_shared and block_bytes + weight_bytes > machine.l2_bytes:
            total += blocks * weight_bytes / 100 + (block_bytes > machine.l2_bytes / 2) * row_sums
        if is_shared:  # the sums that no near cache holds are read again for each panel
            spilled = _PRODUCTS * pairs * self._pitch * 4 - 2 * machine.l2_bytes
            total += max(spilled, 0) * (panel_count / 64 + 1 / 6)
        if 3 * panel_bytes > machine.l2_bytes * 0.7:
            total *= 1.03
        units = blocks * (panel_count if is_shared or is_open(self._pairs) else 1)
        return (
            total * (1 + 0.5 * (round_up(units, 4) / units - 1)) * (1 + 0.02 / config.block_tiles)
        )

    def pack(self, config: GemmConfig, weight: np.ndarray) -> np.ndarray:
        """[panel, stored sum, depth, column], then the scales of the rows and of the columns."""
        if not config.strassen:
            return super().pack(config, weight)
        balanced, half, width = Balanced.of(weight[0]), self.depth // 2, config.tile.columns
        packed = np.empty(weight.size + self.depth + self.columns, np.float32)
        for start in range(0, self.columns, 2 * width):
            pair = balanced.weight[:, start : start + 2 * width].reshape(2, half, 2, -1)
            (b11, b12), (b21, b22) = pair.transpose(0, 2, 1, 3)
            sums = packed[start * self.depth :][: pair.size].reshape(_STORED, half, -1)
            np.add(b11, b22, out=sums[0])
            np.negative(b11, out=sums[1])
            np.subtract(b12, b22, out=sums[2])
            np.subtract(b21, b11, out=sums[3])
        packed[weight.size :] = *balanced.row_scales, *balanced.column_scales
        return packed

    def scratch(self, config: GemmConfig) -> list[Argument]:
        is_shared = config.strassen and config.column_parts > 1
        return [("float32", _PRODUCTS * self._pairs * self._pitch)] if is_shared else []

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        if not config.strassen:
            super().emit(code, config, buffers, store)
            return
        if is_open(self._pairs):
            self._emit_open(code, config, buffers, store)
            return
        tiles = RowTiles(self._pairs, config.tile.rows)
        panels = Panels(self.columns // 2, config.tile)
        blocks = RowTiles(tiles.count, config.block_tiles)
        cycles = self.estimate(config, code.machine)
        if config.column_parts > 1:
            sums = _Sums(buffers[2], 0, self._pairs * self._pitch)
            with code.parallel((self._pairs,), cycles / 16) as (pair,):
                self._sum_rows(code, buffers, sums, pair)
            with code.parallel((panels.count, blocks.count), cycles) as (panel, block):
                own = [code.let(blocks.first_row(each)) for each in (block, block + 1)]
                self._finish(code, config, buffers, sums, own, panel, store)
            return
        with code.parallel((blocks.count,), cycles) as (block,):
            own = [code.let(blocks.first_row(each)) for each in (block, block + 1)]
            first, stop = (code.let(tiles.first_row(tile)) for tile in own)
            plane = config.block_tiles * config.tile.rows * self._pitch
            sums = _Sums(code.workspace("float32", _PRODUCTS * plane), first, plane)
            with code.loop(stop, first) as pair:
                self._sum_rows(code, buffers, sums, pair)
            with code.loop(panels.count) as panel:
                self._finish(code, config, buffers, sums, own, panel, store)

    def _emit_open(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        tiles = RowTiles(self._pairs, config.tile.rows)
        length = even_block(tiles.count, config.block_tiles)
        plane = config.block_tiles * config.tile.rows * self._pitch

        def own_tiles(block: Expr) -> list[Expr]:
            stop = tirx.min(as_index((block + 1) * length), tiles.count)
            return [code.let(block * length), code.let(stop)]

        def sum_rows(block: Expr, held: Buffer) -> None:
            first, stop = (code.let(tiles.first_row(tile)) for tile in own_tiles(block))
            with code.loop(stop, first) as pair:
                self._sum_rows(code, buffers, _Sums(held, first, plane), pair)

        panels = Panels(self.columns // 2, config.tile)
        grid = (ceil_div(tiles.count, config.block_tiles), panels.count)
        cost = (self.estimate(config, code.machine), self._pairs)
        for block, panel, held in prepared_panels(code, grid, cost, _PRODUCTS * plane, sum_rows):
            own = own_tiles(block)
            sums = _Sums(held, code.let(tiles.first_row(own[0])), plane)
            self._finish(code, config, buffers, sums, own, panel, store)

    def _sum_rows(self, code: CpuBuilder, buffers: list[Buffer], sums: "_Sums", pair: Expr) -> None:
        """The left factors of the seven products, for one pair of rows."""
        half, last = self.depth // 2, self.left.rows.size - 1
        place = code.let((pair - sums.first_pair) * self._pitch)

        def weighted(start: Expr, at: Expr, lanes: int) -> Expr:
            scales = code.load(buffers[1], self.depth * self.columns + at, lanes)
            return code.let(code.load(buffers[0], start + at, lanes) * scales)

        def size(start: Expr, at: Expr, lanes: int) -> Expr:
            bits = reinterpret(weighted(start, at, lanes), "int32")
            return bits & constant_like(bits, 0x7FFFFFFF)

        rows = []
        for member in range(2):
            start = code.let(offset_at(self.left.rows, tirx.min(as_index(2 * pair + member), last)))
            largest = reduce_run(code, "max", "int32", self.depth, partial(size, start))
            shrink, mask, restore = _row_scales(code, largest)
            code.store(sums.buffer, place + half + member, restore)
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
            for product, factor in enumerate(factors):
                code.store(sums.buffer, place + product * sums.plane + at, factor)

    def _finish(
        self,
        code: CpuBuilder,
        config: GemmConfig,
        buffers: list[Buffer],
        sums: "_Sums",
        own_tiles: list[Expr],
        panel: Expr,
        store: Store,
    ) -> None:
        """Multiply a block of pairs by a pair of panels, and combine the products."""
        (source, weights, *_), shape, half = buffers, config.tile, self.depth // 2
        tiles, panels = RowTiles(self._pairs, shape.rows), Panels(self.columns // 2, shape)
        first, stop = (code.let(tiles.first_row(tile)) for tile in own_tiles)
        pitch, lanes = _PRODUCTS * shape.columns, shape.lanes
        products = code.workspace("float32", config.block_tiles * shape.rows * pitch)
        first_column = code.let(panel * (2 * shape.columns))
        origin = code.let(first_column * self.depth)

        def fetch_rows(product: Expr, turn: Expr) -> tuple[Buffer, Prefetch] | None:
            """The three products that fetch no weights share the next block's rows."""
            if config.column_parts > 1 or not (row := self._distant_row_pitch(code.machine)):
                return None
            step = ceil_div(2 * shape.rows * row, 3 * fixed(panels.count) * half)
            share = (panel * 3 + quotient(product, 2)) * (own_tiles[1] - own_tiles[0]) + turn
            return source, Prefetch(code.let(2 * stop * row + share * (step * half)), step)

        def multiply(product: Expr, right: Expr, addend: Expr, width: int) -> None:
            turns: Expr = max(config.block_tiles - 1, 1)
            if not tiles.is_fixed:
                turns = code.let(as_index(own_tiles[1] - own_tiles[0]))
            with code.loop(*reversed(own_tiles)) as tile:
                pair = code.let(tiles.first_row(tile))
                left = code.let(product * sums.plane + (pair - sums.first_pair) * self._pitch)
                turn = tile - own_tiles[0]
                following = right + width * half
                extras: dict[str, Any] = (
                    {"prefetch": share_of_panel(code, following, (half, width), turn, turns)}
                    if addend is None
                    else {"addend_offset": addend, "input_prefetch": fetch_rows(product, turn)}
                )
                share = ceil_div(2 * shape.rows, _PRODUCTS)
                for row in range(share):
                    store.prefetch(
                        (0, 2 * pair + product * share + row, first_column),
                        2 * width,
                        code.machine.l2_bytes,
                    )
                for cover in tiles.covers(code, tile):
                    rows = cover.rows(code, [left + n * self._pitch for n in range(cover.most)])
                    depth = Access.of([(half, 1)])
                    operands = TileOperands(
                        "float32", sums.buffer, rows, depth, weights, right, **extras
                    )
                    held = multiply_tile(code, operands, width // lanes, lanes)
                    corner = (pair - first) * pitch + product * shape.columns
                    hold_tile(code, products, corner, pitch, held)

        for width in code.cases(panel, panels.runs):
            with code.loop(_STORED) as stored:
                right = code.let(origin + stored * (half * width))
                with code.when(stored > 0):
                    multiply(2 * stored - 1, right, origin, width)
                multiply(2 * stored, right, None, width)
            with code.loop(stop, first) as pair, code.loop(width // lanes) as vector:
                at = code.let((pair - first) * pitch + vector * lanes)
                m1, m5, m2, m6, m3, m7, m4 = (
                    code.let(code.load(products, at + p * shape.columns, lanes))
                    for p in range(_PRODUCTS)
                )
                # The second stored sum is negated, and so is m2.
                results = ((m1 + m4 - m5 + m7, m3 + m5), (m4 - m2, m1 + m2 + m3 + m6))
                for member, both in enumerate(results):
                    place = (pair - sums.first_pair) * self._pitch + half + member
                    is_real = member == 0 or self.left.rows.size % 2 == 0
                    with code.when(is_real or as_index(pair) < self.left.rows.size // 2):
                        restore = code.let(code.load(sums.buffer, place, lanes, stride=0))
                        for side, result in enumerate(both):
                            column = code.let(first_column + side * width + vector * lanes)
                            at = self.depth * (self.columns + 1) + column
                            result = result * code.load(weights, at, lanes) * restore
                            store(code.let(result), (0, 2 * pair + member, column))


@dataclass(frozen=True)
class _Sums:
    """[product, pair, depth], from `first_pair` on."""

    buffer: Buffer
    first_pair: Expr
    plane: Size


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
