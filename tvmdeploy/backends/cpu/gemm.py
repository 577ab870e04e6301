"""Matrix products, as register tiles over packed panels of the right matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.dots import CpuDots
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.matrices import emit_packing, packing_cycles
from tvmdeploy.backends.cpu.unpacked import as_dots, has_rows_in_line, over_unpacked
from tvmdeploy.backends.template import ADDED_KNOB, Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, element_type, narrow, offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import (
    Panels,
    Prefetch,
    RowTiles,
    TileOperands,
    cycles_per_depth,
    multiply_tile,
    tile_shapes,
)
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.products import Gemm, PlanarConv, TileShape

# A costlier epilogue runs in a loop over the tile's rows, to keep the code small.
_MAX_UNROLLED_EPILOGUE_CYCLES = 6
# A product of more cycles than this always gains from more threads.
_MAX_SERIAL_CYCLES = 50_000
# More rows than this to each right matrix repay the cost of packing it.
_MAX_UNPACKED_ROWS = 16


@dataclass(frozen=True)
class GemmConfig:
    tile: TileShape
    block_tiles: int  # row tiles that use a panel before the next panel starts
    prefetch: bool  # of the next panel
    # Threads first split the columns into this many parts, so that each reads less of the weights.
    # With 0, one thread does all the work.
    column_parts: int = 1
    strassen: bool = field(default=False, metadata=ADDED_KNOB)
    # A computed right matrix is read in place.
    unpacked: bool = field(default=False, metadata=ADDED_KNOB)


class CpuGemm(Gemm, CpuTemplate):
    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        return tile_shapes(machine, self.dtype, self.left.rows.size, self.columns)

    @property
    def narrows_last_vector(self) -> bool:
        return self.dtype == "float32"

    def row_tiles(self, tile: TileShape) -> RowTiles:
        return RowTiles(self.left.rows.size, tile.rows)

    def multiply(
        self, code: CpuBuilder, operands: TileOperands, vectors: int, lanes: int
    ) -> list[list[Expr]]:
        return multiply_tile(code, operands, vectors, lanes)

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
            GemmConfig(tile, min(self.row_tiles(tile).count, 16), False, unpacked=True)
            for tile in (self.tile_shapes(machine) if self._has_rows_in_line else [])
        ]

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        is_narrow = self._as_dots and self.columns <= _MAX_UNPACKED_ROWS
        if is_narrow or self.left.rows.size <= _MAX_UNPACKED_ROWS:
            return self._packed_configs(machine) + self._unpacked_configs(machine)
        return self._packed_configs(machine)

    def configs(self, machine: Machine) -> list[GemmConfig]:
        usual = self._packed_configs(machine)
        is_short = min(self.estimate(config, machine) for config in usual) < _MAX_SERIAL_CYCLES
        configs = usual + self._unpacked_configs(machine)
        for config in usual:
            tile = config.tile
            count = self.row_tiles(tile).count
            panels = Panels(self.columns, tile).count
            blocks = {ceil_div(count, ceil_div(count, n)) for n in (1, 4, 16, count)}
            for block in sorted(blocks | {config.block_tiles}):
                # With a single block of rows, threads split the columns anyway.
                splits = [n for n in (2, 4) if panels % n == 0 and block < count]
                configs += [
                    GemmConfig(tile, block, prefetch, parts)
                    for prefetch in (False, True)[: 2 if self.right is None else 1]
                    for parts in [1, *splits, *[0] * is_short]
                ]
        return list(dict.fromkeys(configs))

    def _streams_weights(self, tile: TileShape, machine: Machine) -> bool:
        # A single tile reads the weights in one run, which x86 fetches faster if it is left alone.
        if self.row_tiles(tile).count == 1 and not machine.is_arm:
            return False
        weight_bytes = Panels(self.columns, tile).count * self.depth * tile.columns * 4
        return self.right is None and weight_bytes > machine.l2_bytes // 2

    def _block_tiles(self, tile: TileShape, machine: Machine) -> int:
        row_bytes = self.depth * np.dtype(self.dtype).itemsize
        # If all the weights stay cached, short blocks read and write memory in order. Otherwise
        # each block streams the weights again, so blocks are as long as the cache allows.
        weights_stay = self.columns * row_bytes <= machine.l2_bytes // 2
        budget = machine.l1_bytes // 2 if weights_stay else machine.l2_bytes // 2
        count = self.row_tiles(tile).count
        blocks = ceil_div(count, max(budget // (tile.rows * row_bytes), 1 if weights_stay else 16))
        return ceil_div(count, blocks)

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        if config.unpacked and (dots := self._as_dots):
            return dots.default_cycles(machine)
        tiles = self.row_tiles(config.tile)
        panels = Panels(self.columns, config.tile)
        panel_bytes = self.depth * config.tile.columns * np.dtype(self.dtype).itemsize
        # A panel and the next one, which is being prefetched, should both fit in the cache.
        spills = tiles.count > 1 and 2 * panel_bytes > machine.l2_bytes
        work = self.depth * cycles_per_depth(tiles, panels) * (1.1 if spills else 1)
        start_up = 20 if self._rows_are_evenly_spaced(tiles) else 20 + 4 * config.tile.rows
        packing = packing_cycles(self.right, panels) if self.right and not config.unpacked else 0
        return self.left.batch.size * (work + tiles.count * panels.count * start_up) + packing

    def _rows_are_evenly_spaced(self, tiles: RowTiles) -> bool:
        rows = self.left.rows
        return rows.is_linear or (len(tiles.runs) == 1 and rows.dims[-1][0] % tiles.runs[0][1] == 0)

    def pack(self, config: GemmConfig, weight: np.ndarray) -> np.ndarray:
        return Panels(self.columns, config.tile).pack(weight)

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
                # Weights come from main memory. The tiles that share a panel each fetch a share
                # of the next one, so that it arrives while this one is multiplied.
                step = ceil_div(shape.columns, config.block_tiles)
                prefetch = Prefetch(panel_offset + panel_size + turn * (step * self.depth), step)
                if config.block_tiles == 1:
                    prefetch = Prefetch(panel_offset + 1024, step)
            operands = TileOperands(
                self.dtype, left, (), self.left.columns, packed, panel_offset, prefetch
            )
            if (pitch := self._distant_row_pitch(code.machine)) and config.column_parts <= 1:
                # All the tiles of a block share the prefetching of the next block's rows.
                step = ceil_div(shape.rows * pitch, panels.count * self.depth)
                next_block = tiles.first_row(tile - turn + config.block_tiles) * pitch
                share = (panel * config.block_tiles + turn) * (step * self.depth)
                ahead = Prefetch(code.let(next_block + share), step)
                operands = replace(operands, input_prefetch=(left, ahead))
            self.emit_tile(code, config, operands, store, (batch, tile, panel))

    def _distant_row_pitch(self, machine: Machine) -> int | None:
        """The rows' pitch, if they lie in one run that is too long to be in a near cache."""
        left, pitch = self.left, self.left.rows.inner_stride
        is_one_run = (
            left.batch.size == 1
            and left.rows.is_linear
            and left.columns.is_contiguous
            and self.depth <= pitch < 2 * self.depth
        )
        size = left.rows.size * pitch * np.dtype(self.dtype).itemsize
        return pitch if is_one_run and size > 2 * machine.l2_bytes else None

    def _each_tile(
        self, code: CpuBuilder, config: GemmConfig, tiles: int, panels: int
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yield the batch, row tile, panel and turn within the block, inside the loops."""
        blocks, parts = ceil_div(tiles, config.block_tiles), max(config.column_parts, 1)
        groups = self.left.batch.size if self._batches_share_rows(code.machine) else 1
        batches = self.left.batch.size // groups
        grid = (batches, parts, blocks, groups, panels // parts, config.block_tiles)
        cycles = self.estimate(config, code.machine) if config.column_parts else 0
        with code.parallel(grid, cycles) as (batch, part, block, group, panel, turn):
            if parts > 1:
                panel = code.let(part * (panels // parts) + panel)
            tile = code.let(block * config.block_tiles + turn)
            with code.when(tiles % config.block_tiles == 0 or tile < tiles):
                yield batch + group, tile, panel, turn

    def _batches_share_rows(self, machine: Machine) -> bool:
        """Whether the batches are a convolution's groups, with weights that all stay cached.

        A block of rows then meets every group while it is cached itself.
        """
        batch = self.left.batch
        return (
            self.right is None
            and batch.is_linear
            and batch.inner_stride < self.left.rows.inner_stride
            and batch.size * self.depth * self.columns * 4 <= machine.l2_bytes // 2
        )

    def emit_tile(
        self,
        code: CpuBuilder,
        config: GemmConfig,
        operands: TileOperands,
        store: Store,
        place: tuple[Expr, Expr, Expr],
    ) -> None:
        """Multiply and store the (batch, row tile, panel) at `place`. `operands` lacks its rows."""
        batch, tile, panel = place
        shape = config.tile
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        first_row = code.let(tiles.first_row(tile))
        for height in code.cases(tile, tiles.runs):
            rows = self._row_offsets(code, tiles, batch, first_row, height)
            rows = [operands.left_origin + row for row in rows]
            for columns in code.cases(panel, panels.runs):
                widths = panels.widths(columns)
                last = panels.last_lanes(columns) if self.narrows_last_vector else None
                own = replace(operands, row_offsets=rows, last_lanes=last)
                if self.right and config.unpacked:
                    own = over_unpacked(code, replace(own, last_lanes=widths[-1]), self.right)
                for row in range(height):
                    store.prefetch(
                        (batch, first_row + row, panel * shape.columns),
                        columns,
                        code.machine.l2_bytes,
                    )
                sums = self.multiply(code, own, len(widths), shape.lanes)
                corner = (batch, first_row, panel * shape.columns)
                self._store_tile(code, store, sums, corner, widths, shape.lanes)

    def _row_offsets(
        self, code: CpuBuilder, tiles: RowTiles, batch: Expr, first_row: Expr, height: int
    ) -> list[Expr]:
        rows, base = self.left.rows, offset_at(self.left.batch, batch)
        if self._rows_are_evenly_spaced(tiles):
            first = code.let(base + offset_at(rows, first_row))
            return [first + row * rows.inner_stride for row in range(height)]
        return [code.let(base + offset_at(rows, first_row + row)) for row in range(height)]

    def _store_tile(
        self,
        code: CpuBuilder,
        store: Store,
        sums: list[list[Expr]],
        corner: tuple[Expr, Expr, Expr],
        widths: list[int],
        lanes: int,
    ) -> None:
        batch, first_row, first_column = corner

        def store_row(row: Expr, vectors: list[Expr]) -> None:
            for position, (vector, width) in enumerate(zip(vectors, widths, strict=True)):
                store(
                    narrow(vector, width), (batch, first_row + row, first_column + position * lanes)
                )

        if store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES:
            for row, vectors in enumerate(sums):
                store_row(row, vectors)
            return
        held = code.stack_array(element_type(sums[0][0]), len(sums) * len(widths), lanes)
        for position, vector in enumerate(vector for vectors in sums for vector in vectors):
            code.store(held, position, widen(vector, lanes))
        with code.loop(len(sums)) as row:
            store_row(row, [code.load(held, row * len(widths) + v) for v in range(len(widths))])


class CpuPlanarConv(PlanarConv, CpuGemm):
    def configs(self, machine: Machine) -> list[GemmConfig]:
        return self._unpacked_configs(machine)

    estimated_configs = configs
