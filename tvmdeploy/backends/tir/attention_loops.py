"""The loops of attention for one part of a head's queries.

Keys lie along the vectors, so masks are read and results written in their own order. A tile of
queries is scored against a block of keys, weighed and mixed while its scores are in the first-level
cache. Each row carries its largest score, its total weight and its sums from block to block.

Open queries are multiplied in whole tiles and open keys in whole panels, by repeating the last.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.attention import AttentionConfig, TiledAttention, stack_start
from tvmdeploy.backends.tir.attention_keys import (
    Source,
    dot_products,
    pack_open_panels,
    pack_panels,
    prefetch_head,
)
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    lanes_of,
    multiply_add,
    offset_at,
    quotient,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.reductions import across_lanes
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import RowTiles, TileOperands, multiply_tile
from tvmdeploy.sizes import Size, at_most, ceil_div, fixed, is_open
from tvmdeploy.workloads.access import Access

# A finite start for the largest score, so that -inf gets the weight 0 rather than NaN.
LOWEST_SCORE = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class LoopStyle:
    """The defaults give the shortest code, for drivers that compile it on the device."""

    unroll: int = 1
    exponentials: int = 1  # the vectors that are exponentiated together
    transposes: bool = False  # keys are packed by transposing them in registers
    prefetches: bool = False


class AttentionLoops:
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

    def emit_part(self, part: Expr, store: Store) -> None:
        code, work, tiles, size = self.code, self.work, self.tiles, self.config.block_keys
        parts = work.parts(self.config)
        start, stop = (code.let(quotient(n * tiles.count, parts)) for n in (part, part + 1))
        if self.has_blocks:
            for row in range(0 if tiles.is_fixed else self.config.rows):
                code.store(self.decays, row, constant(0, "float32"))
            with code.loop((stop - start) * self.config.rows) as slot:
                code.store(self.peaks, slot, constant(LOWEST_SCORE, "float32"))
                code.store(self.totals, slot, constant(0, "float32"))
                for at, lanes in code.chunks(self.width, self.value_panels.shape.lanes):
                    code.store(self.sums, slot * self.width + at, constant(0, "float32", lanes))
        for first_key, count in code.pieces(work.length, size):
            count = as_index(count) if is_open(count) else count
            keys, values = self._prepare_block(first_key, count)
            with code.loop(stop, start) as tile:
                first_row = code.let(tiles.first_row(tile))
                height = code.let(tiles.height(tile))
                slot = code.let((tile - start) * self.config.rows) if self.has_blocks else 0
                if self.config.key_vectors:
                    for rows in self._heights(tile):
                        self._score(first_row, rows, count)
                else:
                    self._score_in_place(keys, first_row, height, count)
                with code.loop(height) as row:
                    self._find_peak(row, (self.head, first_row + row), first_key, count)
                with code.loop(height) as row:
                    self._prefetch(first_row + row)
                    self._weigh(row, slot + row, count)
                for rows in self._heights(tile):
                    self._mix(values, slot, rows, count)
                if not isinstance(count, int) or count == (work.length % size or size):
                    with code.when(first_key + count >= work.length), code.loop(height) as row:
                        self._finish(store, slot + row, first_row + row)

    def _heights(self, tile: Expr) -> Iterator[int]:
        """The rows that the tile's products compute."""
        is_fixed = self.tiles.is_fixed
        return self.tiles.heights(self.code, tile) if is_fixed else iter([self.config.rows])

    def _prefetch(self, row: Expr) -> None:
        """The next head, if all of its keys are one block."""
        length, size = self.work.length, self.config.block_keys
        if self.style.prefetches and (is_open(length) or not self.has_blocks):
            with self.code.when(not self.has_blocks or as_index(length) <= size):
                prefetch_head(self.code, self.work, self.buffers, self.head + 1, row)

    def _prepare_block(self, first_key: Expr, count: Expr) -> tuple[Expr, Expr]:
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

    def _score(self, first_row: Expr, height: int, count: Expr) -> None:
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

    def _score_in_place(self, keys: Expr, first_row: Expr, height: Expr, count: Expr) -> None:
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

    def _find_peak(self, row: Expr, index: tuple[Expr, Expr], first_key: Expr, count: Expr) -> None:
        """Apply the scales and masks. A NaN may be missed here, but then its weight is NaN."""
        code, lanes = self.code, self.lanes
        is_changed = len(self.work.scoring.instructions) > 1
        peak = code.variable(constant(LOWEST_SCORE, "float32", lanes))
        unroll = self.style.unroll if self.scorer.cycles <= 4 else 1
        for start, span in _spans(code, count, unroll, lanes):
            vectors = []
            for at in range(0, span, lanes):
                width, place = min(lanes, span - at), row * self.pitch + start + at
                with code.partial(None):
                    score = code.load(self.scores, place, width)
                score = self.scorer.evaluate(score, (*index, first_key + start + at), width)
                score = code.filled(spread(score, width), constant(-math.inf, "float32"))
                vectors.append(code.let(masked_tail(score, lanes)))
                if is_changed or width < lanes or code.active is not None:
                    with code.partial(None):
                        code.store(self.scores, place, vectors[-1])
            peak.set(vector_math.at_least(code, largest(code, vectors), peak.get()))
        top = code.let(peak.get())
        while (half := lanes_of(top) // 2) > 0:
            top = largest(code, [shuffle([top], range(n, n + half)) for n in (0, half)])
        code.store(self.tops, row, top)

    def _weigh(self, row: Expr, slot: Expr, count: Expr) -> None:
        """Replace the scores by weights that are not yet divided by their total."""
        code, lanes = self.code, self.lanes
        peak = code.let(code.load(self.tops, row))
        if self.has_blocks:
            earlier = code.let(code.load(self.peaks, slot))
            peak = largest(code, [peak, earlier])
            decay = vector_math.exp_nonpositive(code, code.let(earlier - peak))
            code.store(self.peaks, slot, peak)
            code.store(self.decays, row, decay)
        sums = code.variable(constant(0, "float32", lanes))
        for start, span in code.chunks(
            quotient(count + (lanes - 1), lanes), self.style.exponentials
        ):
            places = [row * self.pitch + (start + vector) * lanes for vector in range(span)]
            shifted = [
                code.let(code.load(self.scores, place, lanes) - spread(peak, lanes))
                for place in places
            ]
            weights = [vector_math.exp_nonpositive(code, each) for each in shifted]
            for place, weight in zip(places, weights, strict=True):
                code.store(self.scores, place, weight)
            sums.set(sums.get() + sum(weights[1:], weights[0]))
        total = across_lanes(code, "sum", sums.get())
        if self.has_blocks:
            total = multiply_add(code.load(self.totals, slot), decay, total)
        code.store(self.totals, slot, total)

    def _mix(self, values: Expr, slot: Expr, height: int, count: Expr) -> None:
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
            for row, vectors in enumerate(tile):
                for position, vector in enumerate(vectors):
                    place = (slot + row) * self.width + at + position * shape.lanes
                    if self.has_blocks:
                        decay = code.load(self.decays, row, shape.lanes, stride=0)
                        earlier = code.load(self.sums, place, shape.lanes)
                        vector = multiply_add(earlier, decay, vector)
                    code.store(self.sums, place, vector)

    def _finish(self, store: Store, slot: Expr, row: Expr) -> None:
        code, work, lanes = self.code, self.work, self.value_panels.shape.lanes
        total = code.let(code.load(self.totals, slot))
        factor, is_void = work.gate(code, self.buffers, self.head, row, total)
        if is_void is not False:
            with code.when(is_void):
                for at, width in code.chunks(work.width, lanes):
                    nothing = work.mix_nothing(code, self.values, self.head, at, width)
                    code.store(self.sums, slot * self.width + at, nothing)
        for at, width in code.chunks(work.width, lanes):
            sums = code.load(self.sums, slot * self.width + at, width)
            store(sums * spread(factor, width), (self.head, row, at))


def _run(count: Expr, stride: Size) -> Access:
    return Access.of([(count, stride)]) if isinstance(count, int) else Access(((count, stride),))


def _spans(code: KernelBuilder, count: Expr, unroll: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """(start, length) of `unroll` vectors at a time. An open rest comes vector by vector."""
    size = unroll * lanes
    if isinstance(count, int):
        yield from code.chunks(count, size)
        return
    turns = code.let(quotient(count, size)) if unroll > 1 else 0
    if unroll > 1:
        with code.loop(turns) as turn:
            yield turn * size, size
    yield from ((turns * size + at, lanes) for at, _ in code.vectors(count - turns * size, lanes))


def largest(code: KernelBuilder, values: list[Expr]) -> Expr:
    while len(values) > 1:
        values = [*values[2:], vector_math.at_least(code, values[0], values[1])]
    return values[0]


def masked_tail(scores: Expr, lanes: int) -> Expr:
    """The scores with -inf after them."""
    width = lanes_of(scores)
    if width == lanes:
        return scores
    masked = constant(-math.inf, "float32", width)
    return shuffle([scores, masked], [min(lane, width) for lane in range(lanes)])
