"""One level of Strassen's algorithm: seven products of half-size matrices in place of eight.

Rows are paired with their neighbours, and panels of columns with theirs; the depth is cut in half.
Of the seven sums of weights, four are stored, so the weights do not grow. The other three are the
first plus one of the rest, added as they are loaded.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.blocks import block_knob, even_block, prepared_panels
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.strassen_packing import STORED_SUMS, StrassenSums
from tvmdeploy.backends.cpu.strassen_rows import PRODUCTS, RowSums, plane_floats
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, lanes_of, quotient
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import Prefetch, TileOperands, hold_tile, multiply_tile
from tvmdeploy.backends.tir.tiling import Panels, RowTiles, cycles_per_depth, tile_shapes
from tvmdeploy.sizes import Size, ceil_div, fixed, is_open, round_up, typical
from tvmdeploy.workloads.products import DenseGemm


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
        products = PRODUCTS * (
            half * cycles_per_depth(tiles, panels, machine) + 20 * tile_count * panel_count
        )
        # Spare adders hide the sums, but few rows cannot hide the second load.
        each_sum = 0.5 if machine.is_arm else 0.2 + max(6 - tile.rows, 0) / 4
        weight_sums = 3 * half * tile_count * vectors * each_sum
        row_sums = pairs * (half / tile.lanes * (18 if is_shared else 13) + 60)
        total = products + weight_sums + row_sums + pairs * vectors * 10

        block_bytes = PRODUCTS * config.block_tiles * tile.rows * (half + tile.columns) * 4
        panel_bytes, weight_bytes = half * tile.columns * 4, self.depth * self.columns * 4
        if not is_shared and block_bytes + weight_bytes > machine.l2_bytes:
            total += blocks * weight_bytes / 100 + (block_bytes > machine.l2_bytes / 2) * row_sums
        # The sums that no near cache holds are read again for each panel.
        held_bytes = PRODUCTS * pairs * half * 4 if is_shared else block_bytes
        spilled = max(held_bytes - 2 * machine.l2_bytes, 0) * (1 if is_shared else blocks)
        total += spilled * (panel_count / 64 + 1 / 6)
        if 3 * panel_bytes > machine.l2_bytes * 0.7:
            total *= 1.03
        units = blocks * (panel_count if is_shared or is_open(self._pairs) else 1)
        # The first block to meet a panel waits for the next one, unless it has enough tiles.
        total *= 1 + (0.15 if is_shared else 0.02) / config.block_tiles
        idle = 0.1 if is_shared else 0.5
        return total * (1 + idle * (round_up(units, 4) / units - 1))

    def pack(self, config: GemmConfig, weight: np.ndarray) -> np.ndarray | Packed:
        if not config.strassen:
            return super().pack(config, weight)
        pairs = Layout((1, self.depth, self.columns), 2 * config.tile.columns, config.tile.lanes)
        return Packed.of(weight, StrassenSums(pairs))

    def scratch(self, config: GemmConfig) -> list[Argument]:
        is_shared = config.strassen and config.column_parts > 1
        tiles = RowTiles(self._pairs, config.tile.rows).count
        return [("float32", self._summed_floats(config, tiles))] if is_shared else []

    def _summed_floats(self, config: GemmConfig, tiles: Size) -> Size:
        return PRODUCTS * plane_floats(self, tiles * config.tile.rows)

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
            sums = RowSums(code, self, tiles.limit, buffers[2], 0, tiles.count)
            with code.parallel((tiles.count,), cycles / 16) as (tile,):
                sums.fill(buffers[0], buffers[1], tile)
            with code.parallel((panels.count, blocks.count), cycles) as (panel, block):
                own = [code.let(blocks.first_row(each)) for each in (block, block + 1)]
                self._finish(code, config, buffers, sums, own, panel, store)
            return
        with code.parallel((blocks.count,), cycles) as (block,):
            own = [code.let(blocks.first_row(each)) for each in (block, block + 1)]
            held = code.workspace("float32", self._summed_floats(config, config.block_tiles))
            sums = RowSums(code, self, tiles.limit, held, own[0], config.block_tiles)
            with code.loop(*reversed(own)) as tile:
                sums.fill(buffers[0], buffers[1], tile)
            with code.loop(panels.count) as panel:
                self._finish(code, config, buffers, sums, own, panel, store)

    def _emit_open(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        tiles = RowTiles(self._pairs, config.tile.rows)
        length = even_block(tiles.count, config.block_tiles)
        floats = fixed(self._summed_floats(config, config.block_tiles))

        def own_tiles(block: Expr) -> list[Expr]:
            stop = tirx.min(as_index((block + 1) * length), tiles.count)
            return [code.let(block * length), code.let(stop)]

        def sum_rows(block: Expr, held: Buffer) -> None:
            first, stop = own_tiles(block)
            sums = RowSums(code, self, tiles.limit, held, first, config.block_tiles)
            with code.loop(stop, first) as tile:
                sums.fill(buffers[0], buffers[1], tile)

        panels = Panels(self.columns // 2, config.tile)
        grid = (ceil_div(tiles.count, config.block_tiles), panels.count)
        cost = (self.estimate(config, code.machine), self._pairs)
        for block, panel, held in prepared_panels(code, grid, cost, floats, sum_rows):
            own = own_tiles(block)
            sums = RowSums(code, self, tiles.limit, held, own[0], config.block_tiles)
            self._finish(code, config, buffers, sums, own, panel, store)

    def _finish(
        self,
        code: CpuBuilder,
        config: GemmConfig,
        buffers: list[Buffer],
        sums: RowSums,
        own_tiles: list[Expr],
        panel: Expr,
        store: Store,
    ) -> None:
        """Multiply a block of pairs by a pair of panels, and combine the products."""
        (source, weights, *_), shape, half = buffers, config.tile, self.depth // 2
        tiles, panels = RowTiles(self._pairs, shape.rows), Panels(self.columns // 2, shape)
        first, stop = (code.let(tiles.first_row(tile)) for tile in own_tiles)
        pitch, lanes, layout = PRODUCTS * shape.columns, shape.lanes, sums.layout
        products = code.workspace("float32", config.block_tiles * shape.rows * pitch)
        first_column = code.let(panel * (2 * shape.columns))
        origin = code.let(first_column * self.depth)

        def fetch_rows(product: Expr, turn: Expr) -> tuple[Buffer, Prefetch] | None:
            """The three products with two panels share the next block's rows."""
            if config.column_parts > 1 or not (row := self._distant_row_pitch(code.machine)):
                return None
            step = ceil_div(2 * shape.rows * row, 3 * fixed(panels.count) * half)
            share = (panel * 3 + quotient(product, 2)) * (own_tiles[1] - own_tiles[0]) + turn
            return source, Prefetch(code.let(2 * stop * row + share * (step * half)), step)

        def multiply(product: Expr, right: Expr, addend: Expr, width: int) -> None:
            turns: Expr = code.let(as_index(own_tiles[1] - own_tiles[0]))
            if tiles.is_fixed:  # those of the shorter blocks
                turns = tiles.count // ceil_div(tiles.count, config.block_tiles)
            with code.loop(*reversed(own_tiles)) as tile:
                pair = code.let(tiles.first_row(tile))
                left = code.let(sums.start(product, tile))
                turn = tile - own_tiles[0]
                extras: dict[str, Any] = {
                    "prefetch": _weights_ahead(
                        code, origin, (half, width), product * turns + turn, PRODUCTS * turns
                    )
                }
                if addend is not None:
                    extras |= {"addend_offset": addend, "input_prefetch": fetch_rows(product, turn)}
                share = ceil_div(2 * shape.rows, PRODUCTS)
                for row in range(share):
                    # The weights pass through the cache, and leave nothing else in it.
                    index = (0, 2 * pair + product * share + row, first_column)
                    store.prefetch(index, 2 * width, code.machine.l1_bytes)
                for cover in tiles.covers(code, tile):
                    rows = cover.rows(code, [left + n * layout.run for n in range(cover.most)])
                    operands = TileOperands(
                        "float32", sums.buffer, rows, layout.walk(half), weights, right, **extras
                    )
                    held = multiply_tile(code, operands, width // lanes, lanes)
                    corner = (pair - first) * pitch + product * shape.columns
                    hold_tile(code, products, corner, pitch, held)

        for width in code.cases(panel, panels.runs):
            with code.loop(STORED_SUMS) as stored:
                right = code.let(origin + stored * (half * width))
                with code.when(stored > 0):
                    multiply(2 * stored - 1, right, origin, width)
                multiply(2 * stored, right, None, width)
            with code.loop(stop, first) as pair:
                start = code.let((pair - first) * pitch)
                for at, columns in code.chunks(width, max(store.together // 2, 1) * lanes):
                    parts = [
                        [
                            code.let(code.load(products, start + at + n + p, lanes))
                            for p in range(0, pitch, shape.columns)
                        ]
                        for n in range(0, columns, lanes)
                    ]
                    self._combine(sums, weights, parts, (pair, first_column + at, width), store)

    def _combine(
        self,
        sums: RowSums,
        weights: Buffer,
        products: list[list[Expr]],
        place: tuple[Expr, Expr, int],
        store: Store,
    ) -> None:
        """Store the results of neighbouring vectors of the seven products. `place` holds the pair,
        the first column, and the distance to its partner in the other panel."""
        (pair, first_column, width), code, rows = place, sums.code, self.left.rows.size
        lanes = lanes_of(products[0][0])
        columns = [
            code.let(first_column + vector * lanes + side)
            for vector in range(len(products))
            for side in (0, width)
        ]
        upper, lower = [], []
        for m1, m5, m2, m6, m3, m7, m4 in products:
            # The second stored sum is negated, and so is m2.
            upper += [m1 + m4 - m5 + m7, m3 + m5]
            lower += [m4 - m2, m1 + m2 + m3 + m6]
        scales = self.depth * (self.columns + 1)
        for member, results in enumerate((upper, lower)):
            with code.when(member == 0 or rows % 2 == 0 or as_index(pair) < rows // 2):
                restore = code.let(code.load(sums.buffer, sums.scale_at(pair, member), lanes, 0))
                scaled = [
                    code.let(result * code.load(weights, scales + column, lanes) * restore)
                    for result, column in zip(results, columns, strict=True)
                ]
                store.several(scaled, [(0, 2 * pair + member, column) for column in columns])


def _weights_ahead(
    code: CpuBuilder, origin: Expr, sides: tuple[int, int], turn: Expr, turns: int | Expr
) -> Prefetch:
    """All tiles of all products fetch the stored sums, each of (depth, columns), at an even pace.
    The lead is just enough for the second, which is needed after a single product."""
    depth, columns = sides
    share = code.let(quotient(turns + (STORED_SUMS * depth * columns - 1), turns))
    start = code.let(origin + 3 * depth * columns // 2 + turn * share)
    step = code.let(quotient(share + (depth - 1), depth))
    return Prefetch(start, step, 0 if isinstance(turns, int) else columns // 4)
