"""Matrix products, as register tiles over packed panels of the right matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.backends.cpu.blocks import block_knob, even_block, longest_share
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.dots import CpuDots
from tvmdeploy.backends.cpu.gemm_tiles import TiledGemm
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.matrices import emit_packing, packing_cycles
from tvmdeploy.backends.cpu.unpacked import as_dots, has_rows_in_line
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.size_range import fastest_over_range
from tvmdeploy.backends.template import ADDED_KNOB, Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import Prefetch, TileOperands
from tvmdeploy.backends.tir.tiling import Panels, capped, cycles_per_depth, tile_shapes
from tvmdeploy.sizes import Size, at_most, ceil_div, fixed, is_open, minimum, typical
from tvmdeploy.workloads.access import pitch
from tvmdeploy.workloads.products import PlanarConv, TileShape

# A product of more cycles than this always gains from more threads.
_MAX_SERIAL_CYCLES = 50_000
# More rows than this to each right matrix repay the cost of packing it.
_MAX_UNPACKED_ROWS = 16
_MAX_WAITING_ROWS = 400
# A single tile prefetches this many elements ahead of itself.
_SINGLE_TILE_LEAD = 1024
_MAX_LINES_AT_ONCE = 32


@dataclass(frozen=True)
class GemmConfig:
    tile: TileShape
    # Row tiles that use a panel before the next panel starts; of open rows, the most that do.
    block_tiles: int
    prefetch: bool  # of the next panel
    # Threads first split the columns into this many parts, so that each reads less of the weights.
    # With 0, one thread does all the work.
    column_parts: int = 1
    strassen: bool = field(default=False, metadata=ADDED_KNOB)
    # A computed right matrix is read in place.
    unpacked: bool = field(default=False, metadata=ADDED_KNOB)


class CpuGemm(TiledGemm, CpuTemplate):
    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        return tile_shapes(machine, self.dtype, self.left.rows.size, self.columns)

    @property
    def _has_rows_in_line(self) -> bool:
        right = self.right if self.dtype == "float32" else None
        return right is not None and has_rows_in_line(self.left, right)

    @property
    def _as_dots(self) -> CpuDots | None:
        right = self.right if self.dtype == "float32" and not self._has_rows_in_line else None
        return as_dots(self.left, self.which, right) if right else None

    def _packed_configs(self, machine: Machine) -> list[GemmConfig]:
        return [
            GemmConfig(tile, self._block_tiles(tile, machine), self._streams_weights(tile, machine))
            for tile in self.tile_shapes(machine)
        ]

    def _unpacked_configs(self, machine: Machine) -> list[GemmConfig]:
        if self._as_dots:  # dot products ignore this tile and choose their own
            return [GemmConfig(next(self.tile_shapes(machine)), 1, False, unpacked=True)]
        return [
            GemmConfig(tile, capped(self.row_tiles(tile).count, 16), False, unpacked=True)
            for tile in (self.tile_shapes(machine) if self._has_rows_in_line else [])
        ]

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        is_narrow = self._as_dots and at_most(self.columns, _MAX_UNPACKED_ROWS)
        if is_narrow or at_most(self.left.rows.size, _MAX_UNPACKED_ROWS):
            return self._packed_configs(machine) + self._unpacked_configs(machine)
        return self._packed_configs(machine)

    def default_config(self, machine: Machine) -> GemmConfig:
        return fastest_over_range(self, machine, [self.left.rows.size, self.columns])

    def configs(self, machine: Machine) -> list[GemmConfig]:
        usual = self._packed_configs(machine)
        is_short = not is_open(self) and (
            min(self.estimate(config, machine) for config in usual) < _MAX_SERIAL_CYCLES
        )
        configs = usual + self._unpacked_configs(machine)
        for config in usual:
            tile = config.tile
            count = self.row_tiles(tile).count
            panels = Panels(self.columns, tile).count
            blocks = {block_knob(count, n) for n in (1, 4, 16, max(typical(count), 64))}
            blocks.add(self._cached_tiles(tile, machine, is_cold=False))  # older records name it
            for block in sorted(blocks | {config.block_tiles}):
                # With a single block of rows, threads split the columns anyway.
                splits = [n for n in (2, 4) if panels % n == 0 and not at_most(count, block)]
                configs += [
                    GemmConfig(tile, block, prefetch, parts)
                    for prefetch in (False, True)[: 2 if self.right is None else 1]
                    for parts in [1, *splits, *[0] * is_short]
                ]
        return list(dict.fromkeys(configs))

    def _streams_weights(self, tile: TileShape, machine: Machine) -> bool:
        # A single tile reads the weights in one run, which x86 fetches faster if it is left alone.
        if at_most(self.row_tiles(tile).count, 1) and not machine.is_arm:
            return False
        weights = Panels(self.columns, tile).count * self.depth * tile.columns
        cached = machine.l1_bytes if self._waits_for_weights(machine) else machine.l2_bytes
        return self.right is None and typical(weights) * 4 > cached // 2

    def _waits_for_weights(self, machine: Machine) -> bool:
        """Whether so few rows use the weights that their first reading takes a part of the time.
        The rest of the model has pushed them out of the near caches, however small they are."""
        is_layer = self.right is None and self.dtype == "float32" and self.left.batch.size == 1
        return is_layer and not machine.is_arm and typical(self.left.rows.size) <= _MAX_WAITING_ROWS

    def _block_tiles(self, tile: TileShape, machine: Machine) -> int:
        return self._cached_tiles(tile, machine, is_cold=self._waits_for_weights(machine))

    def _cached_tiles(self, tile: TileShape, machine: Machine, *, is_cold: bool) -> int:
        row_bytes = typical(self.depth) * np.dtype(self.dtype).itemsize
        # If all the weights stay cached, short blocks read and write memory in order. Otherwise
        # each block streams the weights again, so blocks are as long as the cache allows.
        weights_stay = (
            not is_open((self.depth, self.columns))
            and typical(self.columns) * row_bytes <= machine.l2_bytes // 2
            and not is_cold
        )
        budget = machine.l1_bytes // 2 if weights_stay else machine.l2_bytes // 2
        most = max(budget // (tile.rows * row_bytes), 1 if weights_stay else 16)
        return block_knob(self.row_tiles(tile).count, most)

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        if config.unpacked and (dots := self._as_dots):
            return dots.default_cycles(machine)
        tiles, depth = self.row_tiles(config.tile), typical(self.depth)
        panels = Panels(self.columns, config.tile)
        panel_bytes = depth * config.tile.columns * np.dtype(self.dtype).itemsize
        # A panel and the next one, which is being prefetched, should both fit in the cache.
        spills = typical(tiles.count) > 1 and 2 * panel_bytes > machine.l2_bytes
        work = depth * cycles_per_depth(tiles, panels, machine) * (1.1 if spills else 1)
        start_up = 20 if self._rows_are_evenly_spaced(tiles) else 20 + 4 * config.tile.rows
        work += typical(tiles.count) * typical(panels.count) * start_up
        packing = packing_cycles(self.right, panels) if self.right and not config.unpacked else 0
        return typical(self.left.batch.size) * work + packing

    def pack(self, config: GemmConfig, weight: np.ndarray) -> np.ndarray | Packed:
        return Panels(self.columns, config.tile).packed(weight)

    def scratch(self, config: GemmConfig) -> list[Argument]:
        if self.right is None or config.unpacked:
            return []
        columns = Panels(self.columns, config.tile).padded_columns
        return [(self.dtype, self.right.batch.size * self.depth * columns)]

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        if config.unpacked and (dots := self._as_dots):
            dots.emit(code, dots.default_config(code.machine), buffers, store)
            return
        left, packed = buffers[0], buffers[-1]
        shape = config.tile
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        if self.right and not config.unpacked:
            emit_packing(code, self.right, panels, buffers[1], packed)

        panel_size = self.depth * shape.columns
        for batch, tile, panel, turn in self._each_tile(code, config, tiles.count, panels.count):
            matrix = offset_at(self.which, batch)
            panel_offset = code.let(
                offset_at(self.right.batch, matrix) + panel * shape.columns
                if self.right and config.unpacked
                else matrix * (self.depth * panels.padded_columns) + panel * panel_size
            )
            prefetch = None
            if config.prefetch:
                prefetch = self._weights_ahead(code, config, panel_offset, turn)
            operands = TileOperands(
                self.dtype, left, (), self.left.columns, packed, panel_offset, prefetch
            )
            if (row := self._distant_row_pitch(code.machine)) and config.column_parts <= 1:
                # All the tiles of a block share the prefetching of the next block's rows.
                step = ceil_div(shape.rows * row, panels.count * self.depth)
                next_block = tiles.first_row(tile - turn + self._block(config)) * row
                line = CACHE_LINE_BYTES // np.dtype(self.dtype).itemsize
                lines = ceil_div(shape.rows * row, fixed(panels.count) * line)
                # ARM's loop has no issue slots to spare, so a short share comes before it.
                is_short = code.machine.is_arm and lines <= _MAX_LINES_AT_ONCE
                size = lines * line if is_short else step * self.depth
                start = code.let(next_block + (panel * self._block(config) + turn) * size)
                if is_short:
                    Prefetch(start, line).emit(code, left, 0, lines)
                else:
                    operands = replace(operands, input_prefetch=(left, Prefetch(start, step)))
            place = (batch, tile, panel)
            self.emit_tile(code, shape, operands, store, place, unpacked=config.unpacked)

    def _block(self, config: GemmConfig) -> Size:
        """The tiles in each block."""
        tiles = self.row_tiles(config.tile).count
        return even_block(tiles, config.block_tiles) if is_open(tiles) else config.block_tiles

    def _weights_ahead(
        self, code: CpuBuilder, config: GemmConfig, panel_offset: Expr, turn: Expr
    ) -> Prefetch:
        """Weights come from main memory. The tiles that share a panel each fetch a share of the
        next one, so that it arrives while this one is multiplied."""
        columns, block = config.tile.columns, self._block(config)
        step = (columns + block - 1) // block
        if block == 1:
            return Prefetch(panel_offset + _SINGLE_TILE_LEAD, step)
        if isinstance(block, int):
            return Prefetch(panel_offset + self.depth * columns + turn * (step * self.depth), step)
        is_shared = minimum(block - 1, 1)
        if not code.machine.is_arm:  # see `_streams_weights`
            step *= is_shared
        lead = _SINGLE_TILE_LEAD + is_shared * (self.depth * columns - _SINGLE_TILE_LEAD)
        start = code.let(panel_offset + lead + turn * (step * self.depth))
        return Prefetch(start, code.let(as_index(step)), longest_share(code, columns))

    def _distant_row_pitch(self, machine: Machine) -> int | None:
        """The rows' pitch, if they lie in one run that is too long to be in a near cache."""
        left, row, depth = self.left, self.left.rows.inner_stride, self.depth
        if not (isinstance(row, int) and isinstance(depth, int)) or is_open(self.columns):
            return None
        is_one_run = (
            left.batch.size == 1
            and left.rows.is_linear
            and left.columns.is_contiguous
            and depth <= row < 2 * depth
        )
        size = typical(left.rows.size) * row * np.dtype(self.dtype).itemsize
        return row if is_one_run and size > 2 * machine.l2_bytes else None

    def _grid(self, config: GemmConfig, machine: Machine, tiles: Size, panels: Size) -> list[Size]:
        """The batches, column parts, blocks, groups, a part's panels, and a block's tiles."""
        blocks, parts = ceil_div(tiles, config.block_tiles), max(config.column_parts, 1)
        groups = self.left.batch.size if self._batches_share_rows(machine) else 1
        batches = self.left.batch.size // groups
        return [batches, parts, blocks, groups, panels // parts, self._block(config)]

    def _each_tile(
        self, code: CpuBuilder, config: GemmConfig, tiles: Size, panels: Size
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yield the batch, row tile, panel and turn within the block, inside the loops."""
        grid = self._grid(config, code.machine, tiles, panels)
        parts, length = max(config.column_parts, 1), grid[-1]
        cycles = self.estimate(config, code.machine) if config.column_parts else 0
        with code.parallel(grid, cycles, self.flops) as (batch, part, block, group, panel, turn):
            if parts > 1:
                panel = code.let(part * (panels // parts) + panel)
            tile = code.let(block * length + turn)
            with code.when(tiles % length == 0 or as_index(tile) < tiles):
                yield batch + group, tile, panel, turn

    def _batches_share_rows(self, machine: Machine) -> bool:
        """Whether the batches are a convolution's groups, with weights that all stay cached.

        A block of rows then meets every group while it is cached itself.
        """
        batch = self.left.batch
        return (
            self.right is None
            and batch.is_linear
            and not is_open(batch.size)
            and pitch(batch.inner_stride) < pitch(self.left.rows.inner_stride)
            and typical(batch.size * self.depth * self.columns) * 4 <= machine.l2_bytes // 2
        )


class CpuPlanarConv(PlanarConv, CpuGemm):
    def configs(self, machine: Machine) -> list[GemmConfig]:
        return self._unpacked_configs(machine)

    estimated_configs = configs
