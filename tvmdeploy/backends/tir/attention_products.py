"""The two products of attention for one tile of queries, and the buffers that they work in.

Open queries are multiplied in whole tiles and open keys in whole panels, by repeating the last.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from tvmdeploy.backends.tir.attention import AttentionConfig, TiledAttention, stack_start
from tvmdeploy.backends.tir.attention_keys import (
    Source,
    dot_products,
    pack_open_panels,
    pack_panels,
)
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    multiply_add,
    offset_at,
)
from tvmdeploy.backends.tir.tile import TileOperands, multiply_tile
from tvmdeploy.backends.tir.tiling import RowTiles
from tvmdeploy.sizes import Size, at_most, ceil_div, fixed, is_open
from tvmdeploy.workloads.access import Access


@dataclass(frozen=True)
class LoopStyle:
    """The defaults give the shortest code, for drivers that compile it on the device."""

    unroll: int = 1
    exponentials: int = 1  # the vectors that are exponentiated together
    transposes: bool = False  # keys are packed by transposing them in registers
    prefetches: bool = False


class AttentionProducts:
    def __init__(
        self,
        code: KernelBuilder,
        work: TiledAttention,
        config: AttentionConfig,
        buffers: list[Buffer],
        head: Expr,
        style: LoopStyle,
    ) -> None:
        self.code, self.work, self.config, self.head = code, work, config, head
        self.buffers, self.style = buffers, style
        self.queries, self.keys, self.values = buffers[:3]
        self.scorer = work.scorer(code, buffers)
        self.tiles = RowTiles(work.rows, config.rows)
        self.key_panels, self.value_panels = work.panels(config, code.machine)
        self.lanes = self.key_panels.shape.lanes
        self.has_blocks = not at_most(work.length, config.block_keys)
        # The same, as the run finds it.
        self.is_split = self.has_blocks and (
            not is_open(work.length) or as_index(work.length) > config.block_keys
        )
        self.packs_values = work.packs_values(config, self.value_panels.shape.lanes)
        self.width = fixed(self.value_panels.padded_columns)
        padded_keys = fixed(self.key_panels.padded_columns)
        # Rows a multiple of a page apart would share their cache sets.
        self.pitch = padded_keys + (16 if padded_keys % 256 == 0 else 0)
        held = config.rows * (work.tiles_per_part(config) if self.has_blocks else 1)

        def workspace(count: int) -> Buffer:
            return code.workspace("float32", count)

        self.scores, self.sums = workspace(config.rows * self.pitch), workspace(held * self.width)
        self.peaks, self.totals = workspace(held), workspace(held)
        self.tops = code.stack_array("float32", config.rows)
        self.decays = code.stack_array("float32", config.rows)
        if config.key_vectors:
            self.packed_keys = workspace(work.depth * padded_keys)
        if self.packs_values:
            self.packed_values = workspace(config.block_keys * self.width)

    def heights(self, tile: Expr) -> Iterator[int]:
        """The rows that the tile's products compute."""
        is_fixed = self.tiles.is_fixed
        return self.tiles.heights(self.code, tile) if is_fixed else iter([self.config.rows])

    def prepare_block(self, first_key: Expr, count: Expr) -> tuple[Expr, Expr]:
        """Pack what has to be packed. Returns where the block's keys and values start."""
        code, keys, values = self.code, self.work.keys.matrices, self.work.values.matrices
        transposes = self.style.transposes
        at_keys = code.let(
            stack_start(self.work.keys, self.head) + offset_at(keys.columns, first_key)
        )
        at_values = code.let(
            stack_start(self.work.values, self.head) + offset_at(values.rows, first_key)
        )
        if self.config.key_vectors:
            source = Source(self.keys, at_keys, keys.rows, keys.columns.inner_stride, transposes)
            if isinstance(count, int):
                pack_panels(code, source, replace(self.key_panels, columns=count), self.packed_keys)
            else:
                pack_open_panels(code, source, count, self.key_panels.shape, self.packed_keys)
        if self.packs_values:
            rows = _run(count, values.rows.inner_stride)
            source = Source(self.values, at_values, rows, values.columns.inner_stride, transposes)
            pack_panels(code, source, self.value_panels, self.packed_values)
        return at_keys, at_values

    def _query_start(self, row: Expr) -> Expr:
        queries = self.work.queries
        return self.code.let(offset_at(queries.batch, self.head) + offset_at(queries.rows, row))

    def _panels(self, count: Expr, size: int) -> Iterator[tuple[Expr, int]]:
        if isinstance(count, int):
            return self.code.chunks(count, size)
        return ((at, size) for at, _ in self.code.pieces(count, size))

    def score(self, first_row: Expr, height: int, count: Expr) -> None:
        code, queries, lanes = self.code, self.work.queries, self.lanes
        first = self._query_start(first_row)
        last = None if self.tiles.is_fixed else code.let(as_index(self.work.rows - 1 - first_row))
        starts = [
            first + row * queries.rows.inner_stride
            if queries.rows.is_linear
            else self._query_start(first_row + row)
            for row in (n if last is None else tirx.min(last, n) for n in range(height))
        ]
        for at, columns in self._panels(count, self.key_panels.shape.columns):
            panel = code.let(at * self.work.depth)
            operands = TileOperands(
                "float32", self.queries, starts, queries.columns, self.packed_keys, panel
            )
            tile = multiply_tile(code, operands, ceil_div(columns, lanes), lanes, self.style.unroll)
            for row, vectors in enumerate(tile):
                for position, vector in enumerate(vectors):
                    code.store(self.scores, at + (row * self.pitch + position * lanes), vector)

    def score_in_place(self, keys: Expr, first_row: Expr, height: Expr, count: Expr) -> None:
        code, work = self.code, self.work
        stride = work.keys.matrices.columns.inner_stride
        for at, columns in self._panels(count, self.lanes):
            first = code.let(keys + at * stride)
            with code.partial(None if isinstance(count, int) else count - at):
                starts = [first + code.lane(key) * stride for key in range(columns)]
            with code.loop(height) as row:
                query = self._query_start(first_row + row)
                vector = dot_products(
                    code, self.queries, query, self.keys, starts, work.depth, self.lanes
                )
                code.store(self.scores, row * self.pitch + at, vector)

    def mix(self, values: Expr, slot: Expr, height: int, count: Expr) -> None:
        code, shape = self.code, self.value_panels.shape
        starts, depth = [row * self.pitch for row in range(height)], _run(count, 1)
        for at, columns in code.chunks(self.work.width, shape.columns):
            if self.packs_values:
                source, panel, pitch = self.packed_values, at * count, None
            else:
                rows = self.work.values.matrices.rows
                source, panel, pitch = self.values, values + at, rows.inner_stride
            operands = TileOperands(
                "float32", self.scores, starts, depth, source, code.let(panel), pitch=pitch
            )
            across = ceil_div(columns, shape.lanes)
            tile = multiply_tile(code, operands, across, shape.lanes, self.style.unroll)
            for is_added in code.either(self.is_split):
                for row, vectors in enumerate(tile):
                    for position, vector in enumerate(vectors):
                        place = (slot + row) * self.width + at + position * shape.lanes
                        if is_added:
                            decay = code.load(self.decays, row, shape.lanes, stride=0)
                            earlier = code.load(self.sums, place, shape.lanes)
                            vector = multiply_add(earlier, decay, vector)
                        code.store(self.sums, place, vector)


def _run(count: Expr, stride: Size) -> Access:
    return Access.of([(count, stride)]) if isinstance(count, int) else Access(((count, stride),))
