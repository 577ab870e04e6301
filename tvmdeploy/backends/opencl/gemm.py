"""Matrix products and convolutions, with one register tile for each work-item.

Neighbouring work-items take neighbouring columns: they read the same rows, and consecutive weights.
No operand is staged in local memory, which on mobile GPUs is no faster than the cache.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from tvm import tirx

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate, computed_type
from tvmdeploy.backends.opencl.device import VECTOR_WIDTHS, Gpu
from tvmdeploy.backends.opencl.tile import STEPS_PER_LOAD, GpuTile, Stretch
from tvmdeploy.backends.opencl.tile_share import TileShare
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.size_range import at_ample_sizes, fastest_over_range
from tvmdeploy.backends.template import ADDED_KNOB, Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    element_type,
    narrow,
    offset_at,
    quotient,
    shuffle,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, multiply_tile
from tvmdeploy.backends.tir.tiling import Panels, capped
from tvmdeploy.sizes import Size, ceil_div, round_up, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import Gemm, Matrices, TileShape

# Takes a vector of results, and its batch, row and first column.
_Sink = Callable[[Expr, tuple[Expr, Expr, Expr]], None]
# Sharing a tile costs a barrier and local memory, so the estimated gain has to be clear.
_BARRIER_COST = 60
_SHARING_PENALTY = 1.25
_MAX_DEPTH_PARTS = 32
# Groups with fewer filters than this read and write only a part of each cache line.
_NARROW_GROUP = 32


@dataclass(frozen=True)
class OpenClGemmConfig:
    tile: TileShape
    group_columns: int  # the work-group's shape, in tiles
    group_rows: int
    # The work-items that share each tile, when the tiles are too few to occupy the device.
    depth_parts: int = field(default=1, metadata=ADDED_KNOB)
    # A convolution's groups lie side by side in the grid and the weights, as in its tensors.
    groups_across: bool = field(default=False, metadata=ADDED_KNOB)

    @property
    def panel(self) -> TileShape:
        """Weights are packed so that one work-group reads them in order."""
        return TileShape(self.tile.rows, self.group_columns, self.tile.columns)

    @property
    def work_group(self) -> int:
        return self.group_columns * self.group_rows * self.depth_parts


class OpenClGemm(Gemm, OpenClTemplate):
    def _in_half(self, gpu: Gpu) -> bool:
        return self.dtype == "float16" and gpu.multiplies_halves

    @property
    def run(self) -> tuple[Size, Size]:
        """The length and stride of the innermost axis of the depth, which work-items may share."""
        return self.left.columns.dims[-1] if self.left.columns.dims else (1, 1)

    @property
    def _has_groups(self) -> bool:
        batch = self.left.batch
        return (
            self.right is None
            and batch.size != 1
            and self.which == Access.of([(batch.size, 1)])
            and typical(batch.inner_stride) < typical(self.left.rows.inner_stride)
        )

    def _tiles(self, gpu: Gpu, lanes: int) -> list[TileShape]:
        lanes = min(lanes, 1 << (capped(self.columns, lanes) - 1).bit_length())
        return [
            TileShape(rows, vectors, lanes)
            for vectors in range(1, capped(ceil_div(self.columns, lanes), 4) + 1)
            for rows in range(1, capped(self.left.rows.size, 8) + 1)
        ]

    def _depth_parts(self, tile: TileShape, gpu: Gpu, work_group: int) -> list[int]:
        """The numbers of work-items that may share the tile, in a work-group of that size."""
        item_bytes = np.dtype(computed_type(self.dtype)).itemsize
        held_bytes = work_group * tile.rows * tile.columns * item_bytes
        # Local memory should hold two work-groups, so that one runs while the other waits.
        if gpu.is_cpu or 2 * held_bytes > gpu.local_bytes:
            return [1]
        grid, (length, _) = self._typical_grid(tile), self.run
        tiles = math.prod(grid)
        # The rest of the work-group should still read whole cache lines of the weights.
        most = min(_MAX_DEPTH_PARTS, work_group // min(grid[0], 4))
        return [
            n
            for n in gpu.group_sizes
            if n == 1 or (n <= most and length % n == 0 and tiles * n < 2 * gpu.busy_items)
        ]

    def configs(self, machine: Gpu) -> list[Any]:
        sizes, ample = machine.group_sizes, self._ample
        tiles = dict.fromkeys(tile for n in VECTOR_WIDTHS for tile in self._tiles(machine, n))
        return [
            OpenClGemmConfig(tile, columns, size // (columns * parts), parts, groups_across)
            for tile in tiles
            if tile.rows * tile.vectors <= max(2 * machine.registers, 24)
            for groups_across in (False, True)[: 1 + self._has_groups]
            for across, down, _ in [ample._typical_grid(tile, groups_across)]
            for size in sizes
            for parts in self._depth_parts(tile, machine, size)
            if parts == 1 or 2 * size >= machine.group_size
            for columns in sizes
            if columns < 2 * across and 0 < size // (columns * parts) < 2 * down
        ]

    def grid(self, tile: TileShape, groups_across: bool = False) -> tuple[Size, Size, Size]:
        across, batches = ceil_div(self.columns, tile.columns), self.left.batch.size
        down = ceil_div(self.left.rows.size, tile.rows)
        return (across * batches, down, 1) if groups_across else (across, down, batches)

    def _typical_grid(self, tile: TileShape, groups_across: bool = False) -> list[int]:
        sides = (self.columns, self.left.rows.size, self.left.batch.size)
        columns, rows, batches = map(typical, sides)
        across, down = ceil_div(columns, tile.columns), ceil_div(rows, tile.rows)
        return [across * batches, down, 1] if groups_across else [across, down, batches]

    @property
    def _ample(self) -> Self:
        return at_ample_sizes(self, [self.left.rows.size, self.columns])

    def _item_cost(self, tile: TileShape, parts: int, gpu: Gpu) -> float:
        products, depth = tile.rows * tile.vectors, typical(self.depth)
        if gpu.is_cpu:
            return depth * (max(products, 8) + 0.2 * (tile.rows + tile.vectors))
        # A load costs a GPU about as much as two vector multiply-adds.
        length = typical(self.run[0]) // parts
        loads = tile.rows * ceil_div(length, STEPS_PER_LOAD) / length + tile.vectors
        return depth / parts * (products + 2 * loads)

    def _cost(self, tile: TileShape, parts: int, gpu: Gpu) -> float:
        cost = self._item_cost(tile, parts, gpu)
        if parts > 1:
            cost = _SHARING_PENALTY * cost + _BARRIER_COST + 3 * tile.rows * tile.vectors * parts
        # With too few work-items, part of the device waits.
        return max(math.prod(self._typical_grid(tile)) * parts, gpu.busy_items) * cost

    def estimate(self, config: Any, machine: Gpu) -> float:
        return self._cost(config.tile, config.depth_parts, machine)

    def default_config(self, machine: Gpu) -> OpenClGemmConfig:
        # A vector holds twice the halves. Their float totals limit the tile to as many results.
        packing = 2 if self._in_half(machine) else 1
        tiles = self._tiles(machine, min(packing * machine.lanes(self.dtype), VECTOR_WIDTHS[-1]))
        fitting = [
            OpenClGemmConfig(tile, 1, 1, parts)
            for tile in tiles
            if tile.rows * tile.vectors * packing <= machine.registers
            for parts in self._depth_parts(tile, machine, machine.group_size)
        ]
        best = fastest_over_range(self, machine, [self.left.rows.size, self.columns], fitting)
        tile, parts = best.tile, best.depth_parts
        groups_across = self._has_groups and typical(self.columns) < _NARROW_GROUP
        across, down, _ = self._typical_grid(tile, groups_across)
        if machine.is_cpu:
            # Items run one after another, so those of a group should share one panel in cache.
            rows = ceil_div(down, ceil_div(down, 2 * machine.group_size))
            return OpenClGemmConfig(tile, 1, min(rows, machine.max_work_group), 1, groups_across)
        size = machine.group_size // parts

        def waste(columns: int) -> float:
            rows = size // columns
            idle = round_up(across, columns) * round_up(down, min(rows, down)) / (across * down)
            small = size / (columns * min(rows, down))
            # A square group reads the least memory for its results.
            return float(idle * small**0.5 * (columns + rows) ** 0.2)

        columns = min((n for n in machine.group_sizes if n <= size), key=waste)
        return OpenClGemmConfig(tile, columns, size // columns, parts, groups_across)

    def pack(self, config: Any, weight: np.ndarray) -> Packed:
        if config.groups_across:
            weight = np.pad(weight, [(0, 0), (0, 0), (0, -self.columns % config.tile.columns)])
            weight = weight.swapaxes(0, 1).reshape(1, weight.shape[1], -1)
        return Panels(weight.shape[2], config.panel).packed(weight)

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

    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        if self.right is not None and not self._reads_in_place(config):
            self._emit_packing(code, config, self.right, buffers[1], buffers[-1])
        self.multiply_all(code, config, buffers[0], buffers[-1], store)

    def multiply_all(
        self,
        code: OpenClBuilder,
        config: OpenClGemmConfig,
        left: Buffer,
        right: Buffer,
        store: _Sink,
    ) -> None:
        """The launch that does the multiplications."""
        tile, total_rows = config.tile, self.left.rows.size
        grid, group = (
            self.grid(tile, config.groups_across),
            (config.group_columns, config.group_rows),
        )
        with TileShare.for_each(code, grid, group, config.depth_parts) as (share, place):
            across, down, batch = place
            if config.groups_across:
                batch, across = code.unravel(across, (self.left.batch.size, self.grid(tile)[0]))
            first_row, column = code.let(down * tile.rows), code.let(across * tile.columns)
            # The last tile repeats the last row, so that every work-item runs the same loop.
            whole = self._sure_rows(tile)
            rows = [first_row + row for row in range(tile.rows)]
            rows[whole:] = [tirx.min(as_index(row), total_rows - 1) for row in rows[whole:]]
            rows, base = (
                [code.let(row) for row in rows],
                code.let(offset_at(self.left.batch, batch)),
            )
            start, pitch = self._right_place(code, config, offset_at(self.which, batch), column)
            dtype = "float16" if self._in_half(code.gpu) else computed_type(self.dtype)
            product = GpuTile(code, tile, dtype, left, right, pitch)
            sums = self.multiply_rows(product, share, rows, (base, code.let(start)))
            with share.totals(sums) as totals:
                self._store_sums(code, store, totals, tile, (batch, first_row, across))

    def _sure_rows(self, tile: TileShape) -> int:
        """The rows that even the last tile has."""
        rest = self.left.rows.size % tile.rows
        return (rest or tile.rows) if isinstance(rest, int) else 1

    def multiply_rows(
        self, tile: GpuTile, share: TileShare, rows: list[Expr], origins: tuple[Expr, Expr]
    ) -> list[list[Expr]]:
        """A work-item's sums. `origins` are those of its left matrix and of its panel."""
        code, depth, (base, panel) = tile.code, self.left.columns, origins
        offsets = [code.let(base + offset_at(self.left.rows, row)) for row in rows]
        if code.gpu.is_cpu and tile.dtype != "float16":
            operands = TileOperands(
                tile.dtype, tile.left, offsets, depth, tile.right, panel, pitch=tile.pitch
            )
            # The depth is not unrolled, which would only slow the driver's compiler.
            return multiply_tile(code, operands, tile.shape.vectors, tile.shape.lanes, 1)
        if share.parts == 1:
            return tile.multiply([Stretch(offsets, panel)], depth)
        outer, (length, stride) = Access(depth.dims[:-1]), self.run
        own = length // share.parts

        def stretches() -> Iterator[Stretch]:
            with code.loop(outer.size) as turn:
                along = code.let(offset_at(outer, turn) + share.part * (own * stride))
                done = turn * length + share.part * own
                starts = [code.let(offset + along) for offset in offsets]
                yield Stretch(starts, code.let(panel + done * tile.pitch))

        return tile.multiply(stretches(), Access.of([(own, stride)]))

    def _store_sums(
        self,
        code: OpenClBuilder,
        store: _Sink,
        sums: list[list[Expr]],
        tile: TileShape,
        corner: tuple[Expr, ...],
    ) -> None:
        batch, first_row, across = corner
        total_rows, panels = self.left.rows.size, Panels(self.columns, tile)
        is_cut = not isinstance(self.columns, int) and self.columns % tile.columns != 0

        def store_row(row: Expr, vectors: list[Expr]) -> None:
            for columns in code.cases(across, panels.runs):
                for v, width in enumerate(panels.widths(columns)):
                    column = across * tile.columns + v * tile.lanes
                    for _ in code.first_lanes(self.columns - column, width) if is_cut else [None]:
                        store(narrow(vectors[v], width), (batch, first_row + row, column))

        # A GPU would keep an array that a loop indexes in memory, so there the rows are unrolled.
        if not code.gpu.is_cpu:
            for row, vectors in enumerate(sums):
                is_sure = row < self._sure_rows(tile)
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

    def _right_place(
        self, code: OpenClBuilder, config: OpenClGemmConfig, matrix: Expr, column: Expr
    ) -> tuple[Expr, Expr]:
        """Where a column starts in the right matrices, and the distance between its rows."""
        if self.right is not None and self._reads_in_place(config):
            return offset_at(self.right.batch, matrix) + column, self.right.rows.inner_stride
        padded, width = round_up(self.columns, config.tile.columns), config.panel.columns
        if config.groups_across:
            matrix, column = 0, code.let(matrix * padded + column)
            padded *= self.left.batch.size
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
                code.let(offset_at(right.batch, matrix) + offset_at(right.rows, row)),
            )
            picks = [tirx.min(as_index(column + lane), self.columns - 1) for lane in range(lanes)]
            elements = [code.load(source, start + offset_at(right.columns, pick)) for pick in picks]
            place, pitch = self._right_place(code, config, matrix, column)
            code.store(packed, place + row * pitch, shuffle(elements, range(lanes)))
