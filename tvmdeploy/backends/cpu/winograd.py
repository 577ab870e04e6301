"""Winograd convolution in blocks of patches, which stay in cache from transform to transform."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import gcd

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.blocks import even_block, prepared_panels, share_of_panel
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.left_panels import LeftPanels
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.winograd_prefetch import PatchPrefetch
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.size_range import fastest_over_range
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, masked, piece_size, quotient
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, hold_tile, multiply_tile, odd_lines
from tvmdeploy.backends.tir.tiling import (
    MAX_ROWS,
    Panels,
    RowTiles,
    capped,
    cycles_per_depth,
    tile_shapes,
)
from tvmdeploy.backends.tir.winograd_patches import PatchedWinograd, clamped
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Size, ceil_div, fixed, is_open, round_up
from tvmdeploy.workloads.products import TileShape

_FLOAT_BYTES = 4
# What one core can draw from main memory and from a shared cache.
MEMORY_BYTES_PER_CYCLE = 8
_SHARED_CACHE_BYTES_PER_CYCLE = 20
# Larger weights also cost storage, memory and start-up time, so each added byte must save this many
# cycles. They are counted for one lane, so that narrower vectors do not lead to larger packages.
_LANE_CYCLES_PER_ADDED_BYTE = 1.28
# Added weight bytes beyond this show in most models' peak memory, so they are charged triple.
_MANY_ADDED_BYTES = 12e6
# Those beyond this come from main memory, and dominate an open layer's smaller sizes.
_STREAMED_BYTES = 2e6
# The tiles that a block of an open number of patches may hold. The longest wins a tie.
_OPEN_BLOCKS = (16, 12, 8, 6, 4, 3, 2, 1)


@dataclass(frozen=True)
class WinogradConfig:
    step: int  # the outputs per side of a patch
    tile: TileShape
    block: int  # patches that are multiplied together; of an open number, the most that are
    # Transform the whole input first, so that threads can split the output channels. Otherwise
    # each thread takes whole blocks, which then never leave its cache.
    shared: bool


class CpuWinograd(PatchedWinograd, CpuTemplate):
    @cached_property
    def _is_open(self) -> bool:
        return is_open((self.batch, self.y.outputs, self.x.outputs))

    def _blocks(self, config: WinogradConfig) -> Size:
        return ceil_div(self.patches(config.step).count, config.block)

    def _block(self, config: WinogradConfig, patches: Size) -> Size:
        """The patches in each block but the last."""
        if not self._is_open:
            return config.block
        rows = config.tile.rows
        return even_block(ceil_div(patches, rows), config.block // rows) * rows

    def _plane(self, config: WinogradConfig) -> int:
        """Floats between a block's patch positions."""
        return odd_lines(round_up(config.block, config.tile.rows) * self.channels)

    def _left(self, config: WinogradConfig, machine: Machine) -> LeftPanels:
        part = gcd(self.depth, self.channels // (self.z.taps if self.z else 1))
        # A transform writes to many planes at once, so it should fill whole lines.
        line = CACHE_LINE_BYTES // _FLOAT_BYTES
        return LeftPanels.of(machine, config.tile.rows, self.channels, line, part)

    def _tiles(self, code: CpuBuilder, config: WinogradConfig, block: Expr) -> RowTiles:
        count = self.patches(config.step).count
        length = self._block(config, count)
        rows = code.let(piece_size(block, count, length)) if self._is_open else length
        return RowTiles(rows, config.tile.rows)

    def configs(self, machine: Machine) -> list[WinogradConfig]:
        return self._configs(machine, 0)

    def estimated_configs(self, machine: Machine) -> list[WinogradConfig]:
        return self._configs(machine, 0.6)

    def default_config(self, machine: Machine) -> WinogradConfig:
        if not self._is_open:
            return super().default_config(machine)
        # Ample sizes would ask for larger patches, whose weights slow the typical ones.
        configs = self.estimated_configs(machine)
        step = min(configs, key=lambda config: self.estimate(config, machine)).step
        same = [config for config in configs if config.step == step]
        return fastest_over_range(self, machine, [self.patches(step).count], same)

    def _configs(self, machine: Machine, least_share: float) -> list[WinogradConfig]:
        """The configurations whose tile has `least_share` of the largest tile's accumulators."""
        configs = []
        for step in self.steps:
            patches = self.patches(step).count
            most = capped(patches, MAX_ROWS * max(_OPEN_BLOCKS))
            tiles = list(tile_shapes(machine, "float32", most, self.filters // self.groups))
            if self.groups > 1:  # a panel lies within one group
                tiles = [t for t in tiles if self.filters // self.groups % t.columns == 0]
            least = least_share * max(tile.rows * tile.vectors for tile in tiles)
            for tile in (tile for tile in tiles if tile.rows * tile.vectors >= least):
                if not isinstance(patches, int) or self._is_open:
                    tile_counts = {min(ceil_div(most, tile.rows), n) for n in _OPEN_BLOCKS}
                    configs += [
                        WinogradConfig(step, tile, tile.rows * n, False)
                        for n in sorted(tile_counts, reverse=True)
                    ]
                    continue
                blocks = {tile.rows * n for n in (1, 2, 3, 4, 6, 8) if tile.rows * n <= patches}
                blocks |= {ceil_div(patches, n) for n in (1, 2, 4) if patches <= 64 * n}
                for block in sorted(blocks):
                    configs += [WinogradConfig(step, tile, block, s) for s in (False, True)]
        return configs

    def estimate(self, config: WinogradConfig, machine: Machine) -> float:
        patches = self.patches(config.step)
        count = patches.typical_count
        blocks, block = (
            ceil_div(count, config.block),
            min(fixed(self._block(config, count)), count),
        )
        positions, lanes = patches.positions, machine.lanes("float32")
        tiles, panels = RowTiles(block, config.tile.rows), Panels(self.filters, config.tile)
        panel_count = fixed(panels.count)
        per_position = self.depth * cycles_per_depth(tiles, panels, machine)
        # A fixed last block is filled up.
        filled = count / block if self._is_open else blocks
        products = filled * positions * (per_position + 20 * fixed(tiles.count) * panel_count)

        weight_bytes = patches.weights * self.depth * fixed(panels.padded_columns) * _FLOAT_BYTES
        input_bytes = positions * odd_lines(block * self.channels) * _FLOAT_BYTES
        held_bytes = input_bytes + positions * block * config.tile.columns * _FLOAT_BYTES
        traffic = weight_bytes / MEMORY_BYTES_PER_CYCLE
        if weight_bytes + held_bytes > machine.l2_bytes:
            traffic += (blocks - 1) * weight_bytes / _SHARED_CACHE_BYTES_PER_CYCLE
        if held_bytes > machine.l2_bytes * 0.75:
            traffic += (
                blocks * panel_count / self.groups * held_bytes / _SHARED_CACHE_BYTES_PER_CYCLE
            )
        spilled_bytes = config.shared * max(blocks * input_bytes - machine.l2_bytes, 0)
        vectors = ceil_div(self.channels, lanes) * (4 if config.shared else 3)
        vectors += ceil_div(self.filters, lanes) * 3
        transforms = (
            filled
            * block
            * positions
            * vectors
            * (1 if positions <= 36 else 1.35)
            * (0.8 + lanes / 20)
        )
        total = max(products, traffic) + 0.2 * min(products, traffic) + transforms
        total += 2 * spilled_bytes / _SHARED_CACHE_BYTES_PER_CYCLE

        # Charge for the time that four threads would idle.
        units = blocks * (panel_count if config.shared or self._is_open else 1)
        total *= 1 + 0.5 * (round_up(units, 4) / units - 1)
        added: float = self.added_weight_bytes(config)
        streamed = max(added - _STREAMED_BYTES, 0) if self._is_open else 0
        added += 2 * max(added - _MANY_ADDED_BYTES, 0) + 1.5 * streamed
        return total + added * machine.weight_price * _LANE_CYCLES_PER_ADDED_BYTE / lanes

    def pack(self, config: WinogradConfig, weight: np.ndarray) -> Packed:
        """[panel, position, channel, columns of the panel]: the order in which it is read."""
        panels = Panels(self.filters // self.groups, config.tile)
        layout = panels.layout(self.groups, self.y.taps * self.x.taps * self.depth)
        return self.packed(config.step, weight, layout)

    def scratch(self, config: WinogradConfig) -> list[Argument]:
        count = self._blocks(config) * self.patches(config.step).positions * self._plane(config)
        return [("float32", count)] if config.shared else []

    def emit(
        self, code: CpuBuilder, config: WinogradConfig, buffers: list[Buffer], store: Store
    ) -> None:
        blocks = self._blocks(config)
        block_size = self.patches(config.step).positions * self._plane(config)
        panels = Panels(self.filters, config.tile)
        cycles = self.estimate(config, code.machine)
        if config.shared:
            factors = buffers[2]
            grid = (blocks, ceil_div(config.block, config.tile.rows))
            with code.parallel(grid, cycles / 8) as (block, tile):
                self._transform_tile(
                    code, config, buffers[0], (factors, block * block_size), block, tile
                )
            with code.parallel((blocks, panels.count), cycles) as (block, panel):
                origin = code.let(block * block_size)
                self._finish_panel(code, config, (factors, origin), buffers, block, panel, store)
            return
        if self._is_open:
            self._emit_open(code, config, buffers, store)
            return
        with code.parallel((blocks,), cycles) as (block,):
            factors = code.workspace("float32", block_size)
            self._transform_block(code, config, buffers[0], block, factors)
            with code.loop(panels.count) as panel:
                self._finish_panel(code, config, (factors, 0), buffers, block, panel, store)

    def _emit_open(
        self, code: CpuBuilder, config: WinogradConfig, buffers: list[Buffer], store: Store
    ) -> None:
        patches = self.patches(config.step)
        transform = partial(self._transform_block, code, config, buffers[0])
        grid = (self._blocks(config), Panels(self.filters, config.tile).count)
        cost = (self.estimate(config, code.machine), patches.count)
        floats = patches.positions * self._plane(config)
        for block, panel, factors in prepared_panels(code, grid, cost, floats, transform):
            self._finish_panel(code, config, (factors, 0), buffers, block, panel, store)

    def _transform_block(
        self, code: CpuBuilder, config: WinogradConfig, source: Buffer, block: Expr, factors: Buffer
    ) -> None:
        with code.loop(self._tiles(code, config, block).count) as tile:
            self._transform_tile(code, config, source, (factors, 0), block, tile)

    def _transform_tile(
        self,
        code: CpuBuilder,
        config: WinogradConfig,
        source: Buffer,
        transformed: tuple[Buffer, Expr],
        block: Expr,
        tile: Expr,
    ) -> None:
        (factors, origin), tiles = transformed, self._tiles(code, config, block)
        first = block * self._block(config, self.patches(config.step).count)
        for row, place in self._left(config, code.machine).each_row(code, tiles, tile):
            self._transform_input(code, config, source, first + row, factors, origin + place)

    def _transform_input(
        self,
        code: CpuBuilder,
        config: WinogradConfig,
        source: Buffer,
        patch: Expr,
        factors: Buffer,
        place: Expr,
    ) -> None:
        patches, plane, place = self.patches(config.step), self._plane(config), code.let(place)
        # The last block is filled up with copies of the last patch.
        patch = code.let(tirx.min(as_index(patch), patches.count - 1))
        where = code.unravel(patch, patches.grid)
        z = self.z or WindowAxis(1, 1, 1)
        volume, layer = code.unravel(where[0], (self.batch // z.outputs, z.outputs))
        rows = patches.rows(code, (volume, *where[1:]), self.strides)
        run, layout = self.channels // z.taps, self._left(config, code.machine)
        with code.loop(z.taps) as tap:
            origin, inside = 0, None
            if self.z:
                at, inside = clamped(code, z.position(layer, tap), z.inputs)
                origin = code.let(at * self.strides[3])
            for channel, lanes in code.chunks(run, code.machine.lanes("float32")):
                inputs = _vectors(code, source, origin + channel, 1, lanes)
                target = code.let(place + layout.along(tap * run + channel))
                for position, factor in patches.factors(code, inputs, rows, where, self.strides):
                    code.store(factors, target + position * plane, masked(factor, inside))

    def _finish_panel(
        self,
        code: CpuBuilder,
        config: WinogradConfig,
        transformed: tuple[Buffer, Expr],
        buffers: list[Buffer],
        block: Expr,
        panel: Expr,
        store: Store,
    ) -> None:
        """Multiply one block by one panel of filters, and transform the products back."""
        (factors, origin), patches, shape = transformed, self.patches(config.step), config.tile
        length, panels = self._block(config, patches.count), Panels(self.filters, shape)
        count = piece_size(block, patches.count, length)
        tiles, layout = self._tiles(code, config, block), self._left(config, code.machine)
        # Each tile fetches its share of the next position's weights.
        turns = code.let(tiles.count)
        # LLVM judges by the depth of loops. Without this one it takes the epilogue for hotter than
        # the tile, and spills ARM's sums to keep constants in registers.
        is_single = code.machine.is_arm and tiles.is_fixed and tiles.count == 1
        kept = code.rolled(1) if is_single else turns
        pitch = odd_lines(patches.positions * shape.columns)
        products = code.workspace("float32", config.block * pitch)
        source = None if config.shared or self.z else buffers[0]
        pixels = PatchPrefetch(code, self, patches, panels, source, store)
        if self.groups > 1:
            group = quotient(panel, panels.count // self.groups)
            origin = code.let(origin + layout.along(group * self.depth))
        for columns in code.cases(panel, panels.runs):
            width = round_up(columns, shape.lanes)
            with code.loop(patches.positions) as position, code.loop(kept) as tile:
                pixels.emit(block * length, length, panel, position * turns + tile)
                first = code.let(tiles.first_row(tile))
                left = code.let(origin + position * self._plane(config) + layout.row(tile, 0))
                right = panel * (patches.weights * shape.columns)
                right = code.let((right + patches.weight_at(position) * width) * self.depth)
                ahead = share_of_panel(
                    code, right + width * self.depth, (self.depth, width), tile, turns
                )
                depth, last = layout.walk(self.depth), panels.last_lanes(columns)
                # A cover's spare rows are overwritten by the next tile, or never read.
                for cover in tiles.covers(code, tile):
                    rows = cover.rows(code, [left + n * layout.run for n in range(cover.most)])
                    operands = TileOperands(
                        "float32", factors, rows, depth, buffers[1], right, ahead, last_lanes=last
                    )
                    sums = multiply_tile(code, operands, width // shape.lanes, shape.lanes)
                    hold_tile(code, products, first * pitch + position * shape.columns, pitch, sums)
            with code.loop(count) as row:
                where = code.unravel(block * length + row, patches.grid)
                for column, lanes in code.chunks(columns, shape.lanes):
                    start = code.let(row * pitch + column)
                    held = _vectors(code, products, start, shape.columns, lanes)
                    patches.write(code, held, store, (*where, panel * shape.columns + column))


def _vectors(
    code: CpuBuilder, buffer: Buffer, start: Expr, pitch: int, lanes: int
) -> Callable[[Expr], Expr]:
    return lambda number: code.load(buffer, start + number * pitch, lanes)
