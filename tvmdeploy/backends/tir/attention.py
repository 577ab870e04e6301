"""The tiles of attention on one thread, their cost, and the parts of its code that never vary."""

import itertools
import math
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.processor import USUAL_THREADS, Processor
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import Expr, constant, multiply_add, offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import (
    MAX_ROWS,
    Panels,
    RowTiles,
    capped,
    cycles_per_depth,
    tile_shapes,
)
from tvmdeploy.sizes import Size, at_most, ceil_div, fixed, is_open, minimum, round_up, typical
from tvmdeploy.workloads.attention import Attention, Stack
from tvmdeploy.workloads.products import TileShape

# These limits bound a thread's workspace, however long the sequences are.
_MAX_BLOCK_KEYS = 1024
_MAX_PART_QUERIES = 512
_SOFTMAX_CYCLES_PER_VECTOR = 8
_SOFTMAX_CYCLES_PER_ROW = 30


@dataclass(frozen=True)
class AttentionConfig:
    rows: int  # the queries of a tile, in both products
    key_vectors: int  # the width of a tile of scores; with 0, keys are read in place, unpacked
    value_vectors: int
    block_keys: int  # the keys that all of a part's queries meet before the next ones are packed
    # Of a head's queries, or a factor of their number if it is open. A part is one unit of work.
    parts: int


def stack_start(stack: Stack, head: Expr) -> Expr:
    """The offset of the matrix that `head` uses."""
    return offset_at(stack.matrices.batch, offset_at(stack.which, head))


class TiledAttention(Attention):
    """What the attention templates of all back ends are built from."""

    def parts(self, config: AttentionConfig) -> Size:
        if isinstance(self.rows, int):
            return config.parts
        parts = round_up(ceil_div(self.rows, _MAX_PART_QUERIES), config.parts)
        return minimum(parts, ceil_div(self.rows, config.rows))

    def tiles_per_part(self, config: AttentionConfig) -> int:
        """At most."""
        if isinstance(self.rows, int):
            return ceil_div(ceil_div(self.rows, config.rows), config.parts)
        return ceil_div(capped(self.rows, _MAX_PART_QUERIES), config.rows)

    @property
    def has_dense_keys(self) -> bool:
        """Whether they can be read in place."""
        return self.keys.matrices.rows.is_contiguous and self.queries.columns.is_contiguous

    def scorer(self, code: KernelBuilder, buffers: list[Buffer]) -> Store:
        return Store(code, self.scoring, (self.heads, self.rows, self.length), buffers[3:])

    def gate(
        self, code: KernelBuilder, buffers: list[Buffer], head: Expr, row: Expr, total: Expr
    ) -> tuple[Expr, Expr]:
        """The factor for a row's sums, and whether they are NaN although its weights are 0.

        A fully masked row has the total 0. Its softmax is NaN, as is that of a row with a NaN.
        """
        zero, one, nan = (constant(number, "float32") for number in (0, 1, math.nan))
        if len(self.gating.instructions) == 1:
            return code.let(tirx.Div(one, total)), False
        operands = buffers[3 + len(self.scoring.operands) :]
        gating = Store(code, self.gating, (self.heads * self.rows, self.length), operands)
        weight = code.let(tirx.Select(total > zero, one, nan))
        scale = gating.evaluate(weight, (head * self.rows + row, 0), 1)
        factor = code.let(tirx.Div(scale, tirx.Select(total > zero, total, one)))
        return factor, tirx.And(tirx.EQ(scale, zero), tirx.Not(tirx.EQ(total, total)))

    def mix_nothing(
        self, code: KernelBuilder, source: Buffer, head: Expr, column: Expr, lanes: int
    ) -> Expr:
        """The sums for weights that are all 0: themselves 0, unless a value is infinite or NaN."""
        values, zero = self.values.matrices, constant(0, "float32", lanes)
        start = code.let(stack_start(self.values, head) + offset_at(values.columns, column))
        total = code.variable(zero)
        with code.loop(self.length) as key:
            place = start + offset_at(values.rows, key)
            value = code.load(source, place, lanes, values.columns.inner_stride)
            total.set(multiply_add(value, zero, total.get()))
        return total.get()

    def panels(self, config: AttentionConfig, machine: Processor) -> tuple[Panels, Panels]:
        """The panels of a whole block of keys, and the panels of the values."""

        def cut(columns: int, vectors: int) -> Panels:
            lanes = next(tile_shapes(machine, "float32", 1, columns)).lanes
            return Panels(columns, TileShape(config.rows, vectors, lanes))

        keys = cut(config.block_keys, config.key_vectors or 1)
        if not isinstance(self.length, int):
            keys = Panels(round_up(config.block_keys, keys.shape.columns), keys.shape)
        return keys, cut(self.width, config.value_vectors)

    def packs_values(self, config: AttentionConfig, lanes: int) -> bool:
        values = self.values.matrices
        is_readable = values.rows.is_linear and values.columns.is_contiguous
        return bool(config.key_vectors) or not is_readable or self.width % lanes > 0

    def _tiles(self, machine: Processor) -> list[tuple[int, TileShape, int]]:
        """(key vectors, tile of scores, value vectors). Narrow tiles only waste loads."""
        found = []
        for rows in range(1, capped(self.rows, MAX_ROWS) + 1):
            for_keys, for_values = (
                [t for t in tile_shapes(machine, "float32", self.rows, n) if t.rows == rows][-2:]
                for n in (self.length, self.width)
            )
            if not (for_keys and for_values):
                break
            choices = [(tile.vectors, tile) for tile in for_keys]
            if self.has_dense_keys and at_most(self.rows, 2 * rows):
                choices.append((0, TileShape(rows, 1, for_keys[0].lanes)))
            found += [(*keys, tile.vectors) for keys in choices for tile in for_values]
        return found

    def tiled_configs(
        self, machine: Processor, cache_bytes: int, *, is_tuned: bool
    ) -> list[AttentionConfig]:
        """A block's packed keys and values take a quarter of the cache. Tuning tries others."""
        budgets = [cache_bytes // 4, *[cache_bytes // 2, cache_bytes // 8, 0] * is_tuned]
        configs = []
        for (key_vectors, tile, value_vectors), budget in itertools.product(
            self._tiles(machine), budgets
        ):
            limit = min(max(budget // (4 * (self.depth + self.width)), 64), _MAX_BLOCK_KEYS)
            if isinstance(self.length, int):
                limit = ceil_div(self.length, ceil_div(self.length, limit))
            block = capped(self.length, round_up(limit, tile.columns))
            counts = {1, 2, 4, 8}
            if isinstance(self.rows, int):
                fewest, most = (ceil_div(self.rows, n) for n in (_MAX_PART_QUERIES, tile.rows))
                counts = {min(round_up(fewest, n), most) for n in counts}
            configs += [
                AttentionConfig(tile.rows, key_vectors, value_vectors, block, parts)
                for parts in sorted(counts)
            ]
        return list(dict.fromkeys(configs))

    def tiled_cycles(self, config: AttentionConfig, machine: Processor) -> float:
        keys, values = self.panels(config, machine)
        heads, rows, length = (typical(n) for n in (self.heads, self.rows, self.length))
        parts, blocks = typical(self.parts(config)), length / config.block_keys
        tiles, vectors = RowTiles(rows, config.rows), ceil_div(length, keys.shape.lanes)
        # The last tile of open rows, and the last panel of open keys, are half empty on average.
        scored, repeats = blocks, 1.0
        if is_open(self.rows):
            tiles, repeats = RowTiles(config.rows, config.rows), (rows - 0.5) / config.rows + 0.5
        if is_open(self.length):
            scored = (length + keys.shape.columns / 2) / typical(keys.columns)
            blocks = math.ceil(blocks)
        if config.key_vectors:
            start_up = 20 * fixed(tiles.count * keys.count)
            scores = repeats * scored * (self.depth * cycles_per_depth(tiles, keys) + start_up)
            packing = vectors * self.depth * (2 if self.keys.matrices.columns.is_contiguous else 5)
        else:
            scores, packing = rows * vectors * (self.depth + 3 * keys.shape.lanes), 0
        if self.packs_values(config, values.shape.lanes):
            packing += 2 * length * ceil_div(self.width, values.shape.lanes)
        per_vector = _SOFTMAX_CYCLES_PER_VECTOR + functions.epilogue_cycles(self.scoring)
        softmax = rows * (vectors * per_vector + blocks * _SOFTMAX_CYCLES_PER_ROW)
        mixing = length * cycles_per_depth(tiles, values)
        mixing += 20 * blocks * fixed(tiles.count * values.count)
        units = heads * parts
        idle = sum(round_up(units, n) / units for n in USUAL_THREADS) / len(USUAL_THREADS)
        return heads * (scores + softmax + repeats * mixing + parts * packing) * idle
