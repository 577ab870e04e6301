"""Products of 8-bit tensors and constant weights on ARM, summed exactly in int32."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.backends.cpu.arm_tiles import ARM_TILES, LANES, ArmTile, ZippedSmmla
from tvmdeploy.backends.cpu.blocks import block_knob, prepared_panels
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer_dots import innermost_run
from tvmdeploy.backends.cpu.integer_tiles import TiledIntegerGemm
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, offset_at, piece_size
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.backends.tir.tiling import MAX_ROWS, Cover, Panels, RowTiles, capped
from tvmdeploy.sizes import at_most, ceil_div, fixed, typical
from tvmdeploy.workloads.products import DOT_BYTES, Matrices, TileShape

_MAX_VECTORS = 6
_USUAL_VECTORS = 4
# A block's results are written a panel at a time, so a line of each row has to stay in the cache.
_MAX_BLOCK_ROWS = 256


def arm_dot(machine: Machine, left: Matrices, weight: np.ndarray) -> str:
    """The fastest of `ARM_TILES` that the machine has and that is exact with these weights."""
    if machine.integer_dot == "sdot":
        run, _ = innermost_run(left.columns)
        fills_matrices = run > DOT_BYTES and not at_most(left.rows.size, 1)
        return "smmla" if machine.has_byte_matrices and fills_matrices else "sdot"
    # Two products overflow 16 bits only if all four factors are -128.
    lowest = weight == -128
    return "widening" if (lowest[:, DOT_BYTES:] & lowest[:, :-DOT_BYTES]).any() else "paired"


@dataclass(frozen=True)
class ArmConfig(GemmConfig):
    zips: bool = False  # each block's rows are zipped for smmla once, not for every panel


class _WholeTiles(RowTiles):
    """Fixed rows as whole tiles and a rest, since only the tallest keep the units busy."""

    @property
    def runs(self) -> list[tuple[int, int]]:
        whole, rest = divmod(fixed(self.rows), self.limit)
        return [run for run in [(whole, self.limit), (1, rest)] if all(run)]

    @property
    def at_typical(self) -> RowTiles:
        return self

    def first_row(self, tile: Expr) -> Expr:
        return tile * self.limit

    def height(self, tile: Expr) -> Expr:
        return piece_size(tile, self.rows, self.limit)


class ArmIntegerGemm(TiledIntegerGemm):
    version = 2

    @property
    def _kind(self) -> ArmTile:
        return ARM_TILES[self.dot]

    @property
    def depth(self) -> int:
        return self._kind.words(self.left.columns)

    def extensions(self, config: GemmConfig) -> frozenset[str]:
        return self._kind.extensions

    def row_tiles(self, tile: TileShape) -> RowTiles:
        rows = self.left.rows.size
        if isinstance(rows, int):
            return _WholeTiles(rows, tile.rows)
        return super().row_tiles(tile)

    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        return (tile for tile in self._shapes() if _fits(self._kind, tile, machine))

    def _shapes(self) -> Iterator[TileShape]:
        tallest, together = capped(self.left.rows.size, MAX_ROWS), self._kind.rows_together
        heights = [n for n in range(1, tallest + 1) if n % together == 0 or n == tallest]
        for vectors in range(1, min(_MAX_VECTORS, ceil_div(fixed(self.columns), LANES)) + 1):
            yield from (TileShape(rows, vectors, LANES) for rows in heights)

    def _block_tiles(self, tile: TileShape, machine: Machine) -> int:
        most = min(super()._block_tiles(tile, machine), _MAX_BLOCK_ROWS // tile.rows)
        return block_knob(self.row_tiles(tile).count, most)

    def _zipped_configs(self, machine: Machine) -> list[GemmConfig]:
        return [
            ArmConfig(
                tile,
                self._block_tiles(tile, machine),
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
        shared = min(ceil_div(fixed(self.columns), LANES), _USUAL_VECTORS)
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
            # A row's results are narrowed and stored by 16, 8 and 4.
            results = height * (2 * vectors + 3 * (vectors // 4 + (vectors % 4).bit_count()))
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
        """Its loops have no slot to spare for prefetching rows, which lie in one run anyway."""
        return None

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
            with code.loop(code.let(piece_size(block, tiles.count, code.rolled(length)))) as turn:
                yield batch, code.let(block * length + turn), turn

        def zip_block(unit: Expr, zipped: Buffer) -> None:
            for batch, tile, turn in tiles_of(unit):
                height = code.let(as_index(tiles.rows - tiles.first_row(tile)))
                cover = Cover(height, min(tiles.possible_heights), shape.rows)
                rows = self._covered_rows(code, shape, (batch, tile, 0), cover)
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


def _zips(config: GemmConfig) -> bool:
    return isinstance(config, ArmConfig) and config.zips


def _fits(kind: ArmTile, tile: TileShape, machine: Machine) -> bool:
    return kind.registers(tile.rows, tile.vectors) <= machine.registers
