"""3x3 convolution with stride 1 by Winograd's F(m x m, 3 x 3), which saves multiplications.

Each input patch is transformed, each position of the patch is a matrix product over the channels,
and the products are transformed back to m x m outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.builder import Buffer, KernelBuilder
from tvmdeploy.kernels.cpu.tile import (
    Panels,
    Prefetch,
    RowTiles,
    TileOperands,
    TileShape,
    cycles_per_depth,
    multiply_tile,
    tile_shapes,
)
from tvmdeploy.kernels.cpu.winograd_transforms import Transforms, transform
from tvmdeploy.kernels.epilogue import Epilogue, Store
from tvmdeploy.kernels.expressions import (
    Expr,
    as_index,
    cast,
    ceil_div,
    reinterpret,
    round_up,
    spread,
)
from tvmdeploy.kernels.machine import Machine
from tvmdeploy.kernels.template import Argument, Template

_FLOAT_BYTES = 4
_LINE_FLOATS = 16
# What one core can draw from main memory and from a shared cache.
MEMORY_BYTES_PER_CYCLE = 8
_SHARED_CACHE_BYTES_PER_CYCLE = 20


@dataclass(frozen=True)
class WinogradConfig:
    step: int  # m, the outputs per side of a patch
    tile: TileShape
    block: int  # patches that are multiplied together
    # Transform the whole input first, so that threads can split the output channels. Otherwise
    # each thread takes whole blocks, which then never leave its cache.
    shared: bool


@dataclass(frozen=True)
class Winograd(Template):
    """The input is [batch, y, x, channel] with `strides`; the weight is [out, in, 3, 3]."""

    name = "winograd"

    batch: int
    y: WindowAxis
    x: WindowAxis
    channels: int
    filters: int
    strides: tuple[int, ...]
    stored_as: str | None = None  # the transformed weights' type, if it has 16 bits

    @staticmethod
    def can_store(weight: np.ndarray) -> bool:
        """Whether a 16-bit weight stays in range: F(2x2, 3x3) scales it by up to 2.25."""
        with np.errstate(all="ignore"):
            largest = np.abs(weight.astype(np.float32)).max() * 2.25
            return bool(np.isfinite(largest.astype(weight.dtype)))

    def domain(self, epilogue: Epilogue) -> tuple[int, ...]:
        return (self.batch, self.y.outputs, self.x.outputs, self.filters)

    @property
    def flops(self) -> int:
        return 18 * self.batch * self.y.outputs * self.x.outputs * self.channels * self.filters

    def _patch_grid(self, step: int) -> tuple[int, int, int]:
        return (self.batch, ceil_div(self.y.outputs, step), ceil_div(self.x.outputs, step))

    def _patches(self, step: int) -> int:
        return int(np.prod(self._patch_grid(step)))

    def _blocks(self, config: WinogradConfig) -> int:
        return ceil_div(self._patches(config.step), config.block)

    def _plane(self, config: WinogradConfig) -> int:
        """Floats between a block's patch positions: an odd number of lines, to use all sets."""
        return round_up(config.block * self.channels, 2 * _LINE_FLOATS) + _LINE_FLOATS

    def configs(self, machine: Machine) -> list[WinogradConfig]:
        configs = []
        # F(4x4, 3x3) would magnify the rounding of 16-bit weights about tenfold.
        for step in (2,) if self.stored_as else (2, 4):
            patches = self._patches(step)
            for tile in tile_shapes(machine, "float32", patches, self.filters):
                blocks = {tile.rows * n for n in (1, 2, 3, 4, 6, 8) if tile.rows * n <= patches}
                blocks |= {ceil_div(patches, n) for n in (1, 2, 4) if patches <= 64 * n}
                for block in sorted(blocks):
                    configs += [WinogradConfig(step, tile, block, s) for s in (False, True)]
        return configs

    def estimate(self, config: WinogradConfig, machine: Machine) -> float:
        positions, blocks = (config.step + 2) ** 2, self._blocks(config)
        tiles, panels = RowTiles(config.block, config.tile.rows), Panels(self.filters, config.tile)
        per_position = self.channels * cycles_per_depth(tiles, panels)
        products = blocks * positions * (per_position + 30 * tiles.count * panels.count)

        weight_bytes = positions * self.channels * panels.padded_columns * _FLOAT_BYTES
        input_bytes = positions * self._plane(config) * _FLOAT_BYTES
        held_bytes = input_bytes + positions * config.block * config.tile.columns * _FLOAT_BYTES
        traffic = weight_bytes / MEMORY_BYTES_PER_CYCLE
        if weight_bytes + held_bytes > machine.l2_bytes:
            traffic += (blocks - 1) * weight_bytes / _SHARED_CACHE_BYTES_PER_CYCLE
        if held_bytes > machine.l2_bytes * 0.75:
            traffic += blocks * panels.count * held_bytes / _SHARED_CACHE_BYTES_PER_CYCLE
        vectors = blocks * config.block * positions / machine.lanes("float32")
        transforms = vectors * (self.channels * (4 if config.shared else 3) + self.filters * 3)
        total = max(products, traffic) + 0.3 * min(products, traffic) + transforms

        # Charge for the time that four threads would idle.
        units = blocks * (panels.count if config.shared else 1)
        return total * (1 + 0.5 * (round_up(units, 4) / units - 1))

    def pack(self, config: WinogradConfig, weight: np.ndarray) -> np.ndarray:
        """[panel, position, channel, columns of the panel]: the order in which it is read."""
        matrix = Transforms.of(config.step).weight
        both_axes = np.kron(matrix, matrix).astype(np.float32)
        taps = np.ascontiguousarray(weight.transpose(2, 3, 1, 0), np.float32).reshape(9, -1)
        transformed = (both_axes @ taps).reshape(1, -1, self.filters)
        return Panels(self.filters, config.tile).pack(transformed.astype(weight.dtype, copy=False))

    def scratch(self, config: WinogradConfig) -> list[Argument]:
        count = self._blocks(config) * (config.step + 2) ** 2 * self._plane(config)
        return [("float32", count)] if config.shared else []

    def emit(
        self, code: KernelBuilder, config: WinogradConfig, buffers: list[Buffer], store: Store
    ) -> None:
        source, weights = buffers[:2]
        positions, blocks = (config.step + 2) ** 2, self._blocks(config)
        block_size = positions * self._plane(config)
        panels = Panels(self.filters, config.tile)
        cycles = self.estimate(config, code.machine)
        if config.shared:
            patches = buffers[2]
            with code.parallel((blocks, config.block), cycles / 8) as (block, row):
                place = block * block_size + row * self.channels
                patch = block * config.block + row
                self._transform_input(code, config, source, patch, patches, place)
            with code.parallel((blocks, panels.count), cycles) as (block, panel):
                origin = code.let(block * block_size)
                self._finish_panel(code, config, (patches, origin), weights, block, panel, store)
        else:
            with code.parallel((blocks,), cycles) as (block,):
                patches = code.workspace("float32", block_size)
                with code.loop(config.block) as row:
                    patch = block * config.block + row
                    self._transform_input(code, config, source, patch, patches, row * self.channels)
                with code.loop(panels.count) as panel:
                    self._finish_panel(code, config, (patches, 0), weights, block, panel, store)

    def _transform_input(
        self,
        code: KernelBuilder,
        config: WinogradConfig,
        source: Buffer,
        patch: Expr,
        patches: Buffer,
        place: Expr,
    ) -> None:
        side, matrix = config.step + 2, Transforms.of(config.step).input
        # The last block is filled up with copies of the last patch.
        patch = code.let(tirx.min(as_index(patch), self._patches(config.step) - 1))
        image, patch_y, patch_x = code.unravel(patch, self._patch_grid(config.step))
        rows = _clamped_taps(code, self.y, patch_y, config.step, self.strides[1])
        columns = _clamped_taps(code, self.x, patch_x, config.step, self.strides[2])
        base, place = code.let(image * self.strides[0]), code.let(place)
        for channel, lanes in code.chunks(self.channels, code.machine.lanes("float32")):
            halfway = []
            for x_offset, x_inside in columns:
                start = code.let(base + x_offset + channel)
                line = [
                    _masked(code.load(source, start + y, lanes), y_in, lanes) for y, y_in in rows
                ]
                halfway.append([_masked(v, x_inside, lanes) for v in transform(code, matrix, line)])
            for i in range(side):
                for j, value in enumerate(transform(code, matrix, [c[i] for c in halfway])):
                    code.store(
                        patches, place + channel + (i * side + j) * self._plane(config), value
                    )

    def _finish_panel(
        self,
        code: KernelBuilder,
        config: WinogradConfig,
        transformed: tuple[Buffer, Expr],
        weights: Buffer,
        block: Expr,
        panel: Expr,
        store: Store,
    ) -> None:
        """Multiply one block by one panel of filters, and transform the products back."""
        patches, origin = transformed
        shape, positions = config.tile, (config.step + 2) ** 2
        tiles, panels = RowTiles(config.block, shape.rows), Panels(self.filters, shape)
        depth = Access.of([(self.channels, 1)])
        pitch = positions * shape.columns + _LINE_FLOATS
        products = code.workspace("float32", config.block * pitch)
        for columns in code.cases(panel, panels.runs):
            width = round_up(columns, shape.lanes)
            with code.loop(positions) as position, code.loop(tiles.count) as tile:
                first = code.let(tiles.first_row(tile))
                left = code.let(origin + position * self._plane(config) + first * self.channels)
                right = code.let(
                    (panel * (positions * shape.columns) + position * width) * self.channels
                )
                # Each tile fetches its share of the next position's weights.
                step = ceil_div(width, tiles.count)
                prefetch = Prefetch(right + (width + tile * step) * self.channels, step)
                for height in code.cases(tile, tiles.runs):
                    rows = [left + row * self.channels for row in range(height)]
                    operands = TileOperands(
                        "float32", patches, rows, depth, weights, right, prefetch
                    )
                    sums = multiply_tile(code, operands, width // shape.lanes, shape.lanes)
                    corner = code.let(first * pitch + position * shape.columns)
                    for row, vectors in enumerate(sums):
                        for v, vector in enumerate(vectors):
                            code.store(products, corner + (row * pitch + v * shape.lanes), vector)
            remaining = self._patches(config.step) - block * config.block
            with code.loop(tirx.min(as_index(remaining), config.block)) as row:
                where = code.unravel(block * config.block + row, self._patch_grid(config.step))
                for column, lanes in code.chunks(columns, shape.lanes):
                    start = code.let(row * pitch + column)
                    patch = [
                        code.load(products, start + p * shape.columns, lanes)
                        for p in range(positions)
                    ]
                    first_filter = panel * shape.columns + column
                    self._transform_output(code, config.step, patch, (*where, first_filter), store)

    def _transform_output(
        self, code: KernelBuilder, step: int, patch: list[Expr], where: Sequence[Expr], store: Store
    ) -> None:
        image, patch_y, patch_x, first_filter = where
        side, matrix = step + 2, Transforms.of(step).output
        halfway = [transform(code, matrix, patch[j::side]) for j in range(side)]
        for i in range(step):
            y = code.let(patch_y * step + i)
            for j, value in enumerate(transform(code, matrix, [c[i] for c in halfway])):
                x = code.let(patch_x * step + j)
                inside = [
                    as_index(at) < axis.outputs
                    for at, own, axis in ((y, i, self.y), (x, j, self.x))
                    if own >= (axis.outputs % step or step)
                ]
                with code.when(tirx.all(*inside) if inside else True):
                    store(value, (image, y, x, first_filter))


def _clamped_taps(
    code: KernelBuilder, axis: WindowAxis, patch: Expr, step: int, stride: int
) -> list[tuple[Expr, Expr]]:
    """For each input of a patch along `axis`: a safe offset, and a mask if it may be padding."""
    last_patch = ceil_div(axis.outputs, step) - 1
    taps = []
    for tap in range(step + 2):
        position = code.let(as_index(patch * step + (tap - axis.pad_before)))
        mask = None
        if tap < axis.pad_before or last_patch * step + tap - axis.pad_before >= axis.inputs:
            mask = code.let(0 - cast(tirx.all(position >= 0, position < axis.inputs), "int32"))
            position = tirx.max(tirx.min(position, axis.inputs - 1), 0)
        taps.append((code.let(position * stride), mask))
    return taps


def _masked(value: Expr, mask: Expr, lanes: int) -> Expr:
    if mask is None:
        return value
    return reinterpret(reinterpret(value, "int32") & spread(mask, lanes), "float32")
