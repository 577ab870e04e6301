"""Matrix products and convolutions, with one register tile for each work-item.

Neighbouring work-items take neighbouring columns: they read the same rows, and consecutive weights.
Nothing is staged in local memory, which on mobile GPUs is no faster than the cache.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tvmdeploy.kernels.builder import Buffer
from tvmdeploy.kernels.cpu.gemm import Gemm, Matrices
from tvmdeploy.kernels.cpu.tile import Panels, TileOperands, TileShape, multiply_tile
from tvmdeploy.kernels.epilogue import Store
from tvmdeploy.kernels.expressions import (
    Expr,
    as_index,
    ceil_div,
    element_type,
    narrow,
    quotient,
    round_up,
    shuffle,
)
from tvmdeploy.kernels.opencl.builder import OpenClBuilder, computed_type
from tvmdeploy.kernels.opencl.device import VECTOR_WIDTHS, Gpu
from tvmdeploy.kernels.opencl.half_tile import multiply_half_tile
from tvmdeploy.kernels.template import Argument


@dataclass(frozen=True)
class OpenClGemmConfig:
    tile: TileShape
    group_columns: int  # the work-group's shape, in tiles
    group_rows: int

    @property
    def panel(self) -> TileShape:
        """Weights are packed so that one work-group reads them in order."""
        return TileShape(self.tile.rows, self.group_columns, self.tile.columns)


@dataclass(frozen=True)
class OpenClGemm(Gemm):
    def _in_half(self, gpu: Gpu) -> bool:
        return self.dtype == "float16" and gpu.multiplies_halves

    def _tiles(self, gpu: Gpu, lanes: int) -> list[TileShape]:
        lanes = min(lanes, 1 << (self.columns - 1).bit_length())
        return [
            TileShape(rows, vectors, lanes)
            for vectors in range(1, min(4, ceil_div(self.columns, lanes)) + 1)
            for rows in range(1, min(8, self.left.rows.size) + 1)
        ]

    def configs(self, machine: Any) -> list[Any]:
        sizes = machine.group_sizes
        tiles = dict.fromkeys(tile for n in VECTOR_WIDTHS for tile in self._tiles(machine, n))
        return [
            OpenClGemmConfig(tile, columns, rows)
            for tile in tiles
            if tile.rows * tile.vectors <= max(2 * machine.registers, 24)
            for across, down, _ in [self._grid(tile)]
            for columns, rows in itertools.product(sizes, sizes)
            if columns * rows in sizes and columns < 2 * across and rows < 2 * down
        ]

    def _grid(self, tile: TileShape) -> tuple[int, int, int]:
        rows = ceil_div(self.left.rows.size, tile.rows)
        return ceil_div(self.columns, tile.columns), rows, self.left.batch.size

    def _tile_cost(self, tile: TileShape, gpu: Gpu) -> float:
        products = tile.rows * tile.vectors
        if gpu.is_cpu:
            step = max(products, 8) + 0.2 * (tile.rows + tile.vectors)
        else:  # a load costs a GPU about as much as two vector multiply-adds
            step = products + 2 * (tile.rows / tile.lanes + tile.vectors)
        # With too few work-items, part of the device waits.
        return max(int(np.prod(self._grid(tile))), gpu.busy_items) * step

    def estimate(self, config: Any, machine: Any) -> float:
        return self.depth * self._tile_cost(config.tile, machine)

    def default_config(self, machine: Any) -> OpenClGemmConfig:
        # A vector holds twice the halves. Their float totals limit the tile to as many results.
        packing = 2 if self._in_half(machine) else 1
        tiles = self._tiles(machine, min(packing * machine.lanes(self.dtype), VECTOR_WIDTHS[-1]))
        fitting = [t for t in tiles if t.rows * t.vectors * packing <= machine.registers]
        tile = min(fitting, key=lambda tile: self._tile_cost(tile, machine))
        across, down, _ = self._grid(tile)
        if machine.is_cpu:
            # Items run one after another, so those of a group should share one panel in cache.
            rows = ceil_div(down, ceil_div(down, 2 * machine.group_size))
            return OpenClGemmConfig(tile, 1, min(rows, machine.max_work_group))

        def waste(columns: int) -> float:
            rows = machine.group_size // columns
            idle = round_up(across, columns) * round_up(down, min(rows, down)) / (across * down)
            small = machine.group_size / (columns * min(rows, down))
            # A square group reads the least memory for its results.
            return idle * small**0.5 * (columns + rows) ** 0.2

        columns = min((n for n in machine.group_sizes if n <= machine.group_size), key=waste)
        return OpenClGemmConfig(tile, columns, machine.group_size // columns)

    def pack(self, config: Any, weight: np.ndarray) -> np.ndarray:
        return Panels(self.columns, config.panel).pack(weight)

    def _reads_in_place(self, config: OpenClGemmConfig) -> bool:
        right = self.right
        return (
            right is not None
            and right.rows.is_linear
            and right.columns.is_contiguous
            and self.columns % config.tile.columns == 0
        )

    def scratch(self, config: Any) -> list[Argument]:
        if self.right is None or self._reads_in_place(config):
            return []
        columns = round_up(self.columns, config.tile.columns)
        return [(self.dtype, self.right.batch.size * self.depth * columns)]

    def emit(self, code: Any, config: Any, buffers: list[Buffer], store: Store) -> None:
        tile, total_rows = config.tile, self.left.rows.size
        if self.right is not None and not self._reads_in_place(config):
            self._emit_packing(code, config, self.right, buffers[1], buffers[-1])
        group = (config.group_columns, config.group_rows, 1)
        with code.launch(self._grid(tile), group) as (across, down, batch):
            first_row, column = code.let(down * tile.rows), code.let(across * tile.columns)
            base = code.let(self.left.batch.offset(batch))
            # The last tile repeats the last row, so that every work-item runs the same loop.
            whole = total_rows % tile.rows or tile.rows
            rows = [first_row + row for row in range(tile.rows)]
            rows[whole:] = [tirx.min(as_index(row), total_rows - 1) for row in rows[whole:]]
            offsets = [code.let(base + self.left.rows.offset(code.let(row))) for row in rows]
            matrix = self.which.offset(batch)
            if self.right is not None and self._reads_in_place(config):
                start, pitch = (
                    self.right.batch.offset(matrix) + column,
                    self.right.rows.inner_stride,
                )
            else:
                start, pitch = self._packed_place(code, config, matrix, column)
            operands = TileOperands(
                computed_type(self.dtype),
                buffers[0],
                offsets,
                self.left.columns,
                buffers[-1],
                code.let(start),
                pitch=pitch,
            )
            # A GPU loads a vector of each row at once. Otherwise unrolling only slows the driver.
            unroll = tile.lanes if code.gpu.multiplies_by_lane else 1
            if self._in_half(code.gpu):
                sums = multiply_half_tile(code, operands, tile.vectors, tile.lanes)
            else:
                sums = multiply_tile(code, operands, tile.vectors, tile.lanes, min(unroll, 4))
            self._store_sums(code, store, sums, tile, (batch, first_row, across))

    def _store_sums(
        self,
        code: OpenClBuilder,
        store: Store,
        sums: list[list[Expr]],
        tile: TileShape,
        corner: tuple[Expr, ...],
    ) -> None:
        batch, first_row, across = corner
        total_rows, panels = self.left.rows.size, Panels(self.columns, tile)

        def store_row(row: Expr, vectors: list[Expr]) -> None:
            for columns in code.cases(across, panels.runs):
                for v, width in enumerate(panels.widths(columns)):
                    column = across * tile.columns + v * tile.lanes
                    store(narrow(vectors[v], width), (batch, first_row + row, column))

        # A GPU would keep an array that a loop indexes in memory, so there the rows are unrolled.
        if not code.gpu.is_cpu:
            for row, vectors in enumerate(sums):
                is_sure = row < (total_rows % tile.rows or tile.rows)
                with code.when(True if is_sure else as_index(first_row + row) < total_rows):
                    store_row(row, vectors)
            return
        held = code.stack_array(element_type(sums[0][0]), tile.rows * tile.vectors, tile.lanes)
        for position, vector in enumerate(itertools.chain(*sums)):
            code.store(held, position, vector)
        with code.loop(tirx.min(as_index(total_rows - first_row), tile.rows)) as row:
            store_row(
                row,
                [code.let(code.load(held, row * tile.vectors + v)) for v in range(tile.vectors)],
            )

    def _packed_place(
        self, code: OpenClBuilder, config: OpenClGemmConfig, matrix: Expr, column: Expr
    ) -> tuple[Expr, Expr]:
        """Where a column starts in the packed matrices, and the distance between its rows."""
        padded, width = round_up(self.columns, config.tile.columns), config.panel.columns
        first = code.let(quotient(column, width) * width)
        pitch = (
            width if padded % width == 0 else code.let(tirx.min(as_index(padded - first), width))
        )
        return (matrix * padded + first) * self.depth + (column - first), pitch

    def _emit_packing(
        self,
        code: OpenClBuilder,
        config: OpenClGemmConfig,
        right: Matrices,
        source: Buffer,
        packed: Buffer,
    ) -> None:
        lanes = config.tile.lanes
        vectors = round_up(self.columns, config.tile.columns) // lanes
        shape = (right.batch.size, self.depth, vectors)
        with code.items(shape, code.gpu.group_size) as (matrix, row, vector):
            column, start = (
                code.let(vector * lanes),
                code.let(right.batch.offset(matrix) + right.rows.offset(row)),
            )
            picks = [tirx.min(as_index(column + lane), self.columns - 1) for lane in range(lanes)]
            elements = [code.load(source, start + right.columns.offset(pick)) for pick in picks]
            place, pitch = self._packed_place(code, config, matrix, column)
            code.store(packed, place + row * pitch, shuffle(elements, range(lanes)))
