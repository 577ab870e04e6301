"""Products of 8-bit tensors and constant weights on ARM, summed exactly in int32."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.arm_tiles import ARM_TILES, LANES, ArmTile, ZippedSmmla, innermost_run
from tvmdeploy.backends.cpu.blocks import prepared_panels
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.gemm_tiles import Place
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    narrow,
    offset_at,
    piece_size,
    quotient,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, hold_tile
from tvmdeploy.backends.tir.tiling import MAX_ROWS, Cover, Panels, RowTiles, capped
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import Size, at_most, ceil_div, fixed, product, typical
from tvmdeploy.workloads.products import DOT_BYTES, IntegerGemm, Matrices, TileShape

_MAX_VECTORS = 6
_USUAL_VECTORS = 4
_MAX_ZIPPED_TILES = 32
# A costlier epilogue runs in a loop over the tile's rows, to keep the code small.
_MAX_UNROLLED_EPILOGUE_CYCLES = 6


def arm_dot(machine: Machine, left: Matrices, weight: np.ndarray) -> str:
    """The fastest of `ARM_TILES` that the machine has and that is exact with these weights."""
    if machine.integer_dot == "sdot":
        fills_matrices = (
            not at_most(left.rows.size, 1) and innermost_run(left.columns)[0] > DOT_BYTES
        )
        return "smmla" if machine.has_byte_matrices and fills_matrices else "sdot"
    # Two products overflow 16 bits only if all four factors are -128.
    lowest = weight == -128
    return "widening" if (lowest[:, DOT_BYTES:] & lowest[:, :-DOT_BYTES]).any() else "paired"


@dataclass(frozen=True)
class ArmConfig(GemmConfig):
    zips: bool = False  # each block's rows are zipped for smmla once, not for every panel


class _WholeTiles(RowTiles):
    """Fixed rows as whole tiles and a rest, so that only the rest can have an odd height."""

    @property
    def runs(self) -> list[tuple[int, int]]:
        whole, rest = divmod(fixed(self.rows), self.limit)
        return [run for run in [(whole, self.limit), (1, rest)] if all(run)]

    def first_row(self, tile: Expr) -> Expr:
        return tile * self.limit


class ArmIntegerGemm(IntegerGemm, CpuGemm):
    """A step of its depth is four bytes, so it is blocked like a float32 product of that depth."""

    version = 2

    @property
    def _kind(self) -> ArmTile:
        return ARM_TILES[self.dot]

    @property
    def depth(self) -> int:
        return self._kind.words(self.left.columns)

    @property
    def flops(self) -> Size:
        return super().flops // self.depth * self.left.columns.size

    def extensions(self, config: GemmConfig) -> frozenset[str]:
        return self._kind.extensions

    def row_tiles(self, tile: TileShape) -> RowTiles:
        rows = self.left.rows.size
        if isinstance(rows, int) and self._kind.rows_together > 1:
            return _WholeTiles(rows, tile.rows)
        return super().row_tiles(tile)

    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        return (tile for tile in self._shapes() if _fits(self._kind, tile, machine))

    def _shapes(self) -> Iterator[TileShape]:
        tallest, together = capped(self.left.rows.size, MAX_ROWS), self._kind.rows_together
        heights = [n for n in range(1, tallest + 1) if n % together == 0 or n == tallest]
        for vectors in range(1, min(_MAX_VECTORS, ceil_div(fixed(self.columns), LANES)) + 1):
            yield from (TileShape(rows, vectors, LANES) for rows in heights)

    def _zipped_configs(self, machine: Machine) -> list[GemmConfig]:
        return [
            ArmConfig(
                tile,
                min(self._block_tiles(tile, machine), _MAX_ZIPPED_TILES),
                self._streams_weights(tile, machine),
                zips=True,
            )
            for tile in (self._shapes() if self.dot == "smmla" else ())
            if _fits(ZippedSmmla(tile.rows), tile, machine)
            and tile.columns < fixed(self.columns)
            and tile.rows * self.depth * DOT_BYTES <= machine.l2_bytes // 4
        ]

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        """sdot and plain NEON take panels of one width, so that a package's variants share them."""
        configs = [ArmConfig(**vars(each)) for each in self._packed_configs(machine)]
        if self.dot == "smmla" or machine.arch != "aarch64":
            return [*configs, *self._zipped_configs(machine)]
        vectors = ceil_div(fixed(self.columns), LANES)
        shared = ceil_div(vectors, ceil_div(vectors, _USUAL_VECTORS))
        return [config for config in configs if config.tile.vectors == shared]

    def configs(self, machine: Machine) -> list[GemmConfig]:
        configs = [ArmConfig(**vars(each)) for each in super().configs(machine)]
        zipped = [
            replace(config, block_tiles=block, prefetch=prefetch)
            for config in self._zipped_configs(machine)
            for block in (config.block_tiles, ceil_div(config.block_tiles, 4))
            for prefetch in (False, True)
        ]
        return list(dict.fromkeys([*configs, *zipped]))

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        tiles, panels = self.row_tiles(config.tile), Panels(self.columns, config.tile)
        kind, steps = self._kind, self.depth / LANES
        start_up = 10 if self._rows_are_evenly_spaced(tiles) else 10 + 2 * config.tile.rows
        total = 0.0
        if _zips(config):
            total = typical(tiles.count) * (start_up + 1.6 * config.tile.rows * steps)
            kind, start_up = ZippedSmmla(config.tile.rows), 8
        for (count, height), (panel_count, columns) in itertools.product(
            tiles.at_typical.runs, panels.runs
        ):
            vectors = ceil_div(columns, LANES)
            # A row's results are narrowed and stored sixteen at a time.
            results = height * (vectors + 3 * ceil_div(vectors, _USUAL_VECTORS))
            each = steps * kind.cycles(height, vectors) + start_up + results
            total += count * typical(panel_count) * each
        # A second height doubles the code.
        return typical(self.left.batch.size) * total * (1 + 0.01 * len(tiles.at_typical.runs))

    def pack(self, config: GemmConfig, weight: np.ndarray) -> Packed:
        (batch, depth, columns), (run, _) = weight.shape, innermost_run(self.left.columns)
        layout = Layout((batch, depth, columns), config.tile.columns, LANES, self._kind.group, run)
        return Packed.of(weight, layout, "int32")

    def multiply(
        self, code: CpuBuilder, operands: TileOperands, vectors: int, lanes: int
    ) -> list[list[Expr]]:
        return self._kind.multiply(code, operands, vectors)

    def _distant_row_pitch(self, machine: Machine) -> int | None:
        return None

    def _each_tile(
        self, code: CpuBuilder, config: GemmConfig, tiles: Size, panels: Size
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """A short tile takes few cycles, so the innermost axis is a loop that divides nothing."""
        blocks, parts = ceil_div(tiles, config.block_tiles), max(config.column_parts, 1)
        length = self._block(config)
        groups = self.left.batch.size if self._batches_share_rows(code.machine) else 1
        grid = [self.left.batch.size // groups, parts, blocks, groups, panels // parts, length]
        axis = max((at for at, n in enumerate(grid) if n != 1), default=0)
        inner, outer = grid[axis], [1 if at == axis else n for at, n in enumerate(grid)]
        cycles = self.estimate(config, code.machine) if config.column_parts else 0
        with code.shares(product(grid), cycles, self.flops) as bounds:
            start, stop = (code.let(as_index(each)) for each in bounds)
            lines = quotient(stop - 1, inner) + 1, quotient(start, inner)
            with code.when(start < stop), code.loop(*lines) as line:
                place = code.unravel(line, outer)
                first = tirx.max(start - line * inner, 0)
                last = tirx.min(stop - line * inner, as_index(inner))
                if axis == len(grid) - 1:
                    last = tirx.min(last, as_index(tiles - place[2] * length))
                with code.loop(code.let(last), first) as counter:
                    place[axis] = counter
                    batch, part, block, group, panel, turn = place
                    tile, panel = block * length + turn, part * (panels // parts) + panel
                    yield batch + group, code.let(tile), code.let(panel), turn

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        if _zips(config):
            self._emit_zipped(code, config, buffers, store)
        else:
            super().emit(code, config, buffers, store)

    def _emit_zipped(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        (left, packed), shape, kind = buffers, config.tile, ZippedSmmla(config.tile.rows)
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        length, blocks = self._block(config), ceil_div(tiles.count, config.block_tiles)
        words, batches = kind.tile_words(self.left.columns), self.left.batch.size
        operands = TileOperands(self.dtype, left, (), self.left.columns, packed, 0)

        def tiles_of(unit: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
            """The batch, the tile and its turn in the block."""
            batch, block = code.unravel(unit, (batches, blocks))
            with code.loop(code.let(piece_size(block, tiles.count, length))) as turn:
                yield batch, code.let(block * length + turn), turn

        def zip_block(unit: Expr, zipped: Buffer) -> None:
            for batch, tile, turn in tiles_of(unit):
                first = code.let(tiles.first_row(tile))
                height = code.let(tirx.min(as_index(tiles.rows - first), shape.rows))
                cover = Cover(height, min(tiles.possible_heights), shape.rows)
                rows = cover.rows(code, self._row_offsets(code, tiles, batch, first, shape.rows))
                kind.zip_rows(code, replace(operands, row_offsets=rows), zipped, turn * words)

        grid = (batches * blocks, panels.count)
        cost = (self.estimate(config, code.machine), self.flops)
        floats = config.block_tiles * words
        for unit, panel, zipped in prepared_panels(code, grid, cost, floats, zip_block):
            for batch, tile, turn in tiles_of(unit):
                matrix = offset_at(self.which, batch) * panels.padded_columns
                offset = code.let((matrix + panel * shape.columns) * self.depth)
                ahead = self._weights_ahead(code, config, offset, turn) if config.prefetch else None
                own = replace(operands, left=zipped, panel_offset=offset, prefetch=ahead)
                for cover, initial, finish in self._cases(code, shape, store, (batch, tile, panel)):
                    own = replace(own, row_offsets=[turn * words] * cover.most, initial=initial)
                    finish(kind.multiply(code, own, len(initial)))

    def emit_tile(
        self,
        code: CpuBuilder,
        shape: TileShape,
        operands: TileOperands,
        store: Store,
        place: Place,
        *,
        unpacked: bool = False,
    ) -> None:
        (batch, tile, _), tiles = place, self.row_tiles(shape)
        for cover, initial, finish in self._cases(code, shape, store, place):
            first = code.let(tiles.first_row(tile))
            rows = cover.rows(code, self._row_offsets(code, tiles, batch, first, cover.most))
            own = replace(operands, row_offsets=rows, initial=initial)
            finish(self._kind.multiply(code, own, len(initial)))

    def _cases(
        self, code: CpuBuilder, shape: TileShape, store: Store, place: Place
    ) -> Iterator[tuple[Cover, list[Expr], Callable[[list[list[Expr]]], None]]]:
        """Branch on a tile's size. Yield its rows, what its sums start from, and what stores them."""
        batch, tile, panel = place
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        first_row, column = code.let(tiles.first_row(tile)), panel * shape.columns
        for columns in code.cases(panel, panels.runs):
            widths = panels.widths(columns)
            for cover in tiles.covers(code, tile, single=True):
                initial = [
                    widen(store.start((batch, first_row, column + at * LANES), width), LANES)
                    for at, width in enumerate(widths)
                ]
                is_usual = tiles.is_fixed or cover.most == tiles.possible_heights[0]
                corner = (batch, first_row, column)
                yield cover, initial, partial(_finish, code, store, cover, corner, widths, is_usual)


def _zips(config: GemmConfig) -> bool:
    return isinstance(config, ArmConfig) and config.zips


def _fits(kind: ArmTile, tile: TileShape, machine: Machine) -> bool:
    return kind.registers(tile.rows, tile.vectors) <= machine.registers


def _finish(
    code: CpuBuilder,
    store: Store,
    cover: Cover,
    corner: Place,
    widths: Sequence[int],
    is_usual: bool,
    sums: list[list[Expr]],
) -> None:
    """From the registers, or else row by row from the stack, in less code."""
    is_direct = is_usual and store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES
    is_whole = cover.least == cover.most or cover.height == cover.most
    for from_registers in code.either(is_direct and is_whole):
        if from_registers:
            _store_rows(store, sums, corner, widths)
            continue
        pitch = len(widths) * LANES
        held = code.stack_array("int32", cover.most * pitch)
        hold_tile(code, held, 0, pitch, sums)
        with code.loop(cover.height) as row:
            loads = (code.load(held, row * pitch + at, LANES) for at in range(0, pitch, LANES))
            index = (corner[0], corner[1] + row, corner[2])
            _store_rows(store, [list(map(code.let, loads))], index, widths)


def _store_rows(store: Store, sums: list[list[Expr]], corner: Place, widths: Sequence[int]) -> None:
    batch, first_row, column = corner
    rows = [[narrow(*each) for each in zip(row, widths, strict=True)] for row in sums]
    indices = [(batch, first_row + row, column) for row in range(len(rows))]
    store.tile(rows, indices, started=True)
