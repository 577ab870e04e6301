"""The loops of attention for one part of a head's queries.

Keys lie along the vectors, so masks are read and results written in their own order. A tile of
queries is scored against a block of keys, weighed and mixed while its scores are in the first-level
cache. Each row carries its largest score, its total weight and its sums from block to block.
"""

import math
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.attention_keys import prefetch_head, prefetch_keys
from tvmdeploy.backends.tir.attention_products import AttentionProducts
from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    lanes_of,
    multiply_add,
    quotient,
    remainder,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.reductions import across_lanes
from tvmdeploy.backends.tir.store import Store

# A finite start for the largest score, so that -inf gets the weight 0 rather than NaN.
LOWEST_SCORE = float(np.finfo(np.float32).min)


class AttentionLoops(AttentionProducts):
    def emit_part(self, part: Expr, store: Store) -> None:
        code, work, tiles, size = self.code, self.work, self.tiles, self.config.block_keys
        parts = work.parts(self.config)
        start, stop = (code.let(quotient(n * tiles.count, parts)) for n in (part, part + 1))
        if self.has_blocks:
            for row in range(0 if tiles.is_fixed else self.config.rows):
                code.store(self.decays, row, constant(0, "float32"))
            with code.when(self.is_split), code.loop((stop - start) * self.config.rows) as slot:
                code.store(self.peaks, slot, constant(LOWEST_SCORE, "float32"))
                code.store(self.totals, slot, constant(0, "float32"))
                for at, lanes in code.chunks(self.width, self.value_panels.shape.lanes):
                    code.store(self.sums, slot * self.width + at, constant(0, "float32", lanes))
        for first_key, count in code.pieces(work.length, size):
            count = count if isinstance(count, int) else code.count(count)
            keys, values = self.prepare_block(first_key, count)
            with code.loop(stop, start) as tile:
                first_row = code.let(tiles.first_row(tile))
                height = code.let(tiles.height(tile))
                slot = code.let((tile - start) * self.config.rows) if self.has_blocks else 0
                if not isinstance(self.is_split, bool):
                    slot = code.let(tirx.Select(self.is_split, as_index(slot), as_index(0)))
                if self.config.key_vectors:
                    for rows in self.heights(tile):
                        self.score(first_row, rows, count)
                else:
                    self.score_in_place(keys, first_row, height, count)
                with code.loop(height) as row:
                    self._find_peak(row, (self.head, first_row + row), first_key, count)
                with code.loop(height) as row:
                    self._prefetch(first_row + row, slot + row, first_key)
                    self._weigh(row, slot + row, count)
                for rows in self.heights(tile):
                    self.mix(values, slot, rows, count)
                if not isinstance(count, int) or count == (work.length % size or size):
                    with code.when(first_key + count >= work.length), code.loop(height) as row:
                        self._finish(store, slot + row, first_row + row)

    def _prefetch(self, row: Expr, slot: Expr, first_key: Expr) -> None:
        """The next block of keys, or the next head if all of them are one block."""
        code, size = self.code, self.config.block_keys
        for is_split in code.either(self.is_split) if self.style.prefetches else ():
            if is_split:
                with code.when(as_index(slot) < size):
                    key = code.let(first_key + size + slot)
                    prefetch_keys(code, self.work, self.buffers, self.head, [key])
            else:
                prefetch_head(code, self.work, self.buffers, self.head + 1, row)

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
        top, decay = code.variable(code.load(self.tops, row)), code.variable(constant(0, "float32"))
        if self.has_blocks:
            with code.when(self.is_split):
                earlier = code.let(code.load(self.peaks, slot))
                top.set(largest(code, [top.get(), earlier]))
                decay.set(vector_math.softmax_weight(code, code.let(earlier - top.get())))
                code.store(self.peaks, slot, top.get())
                code.store(self.decays, row, decay.get())
        peak, sums = code.let(top.get()), code.variable(constant(0, "float32", lanes))
        vectors = quotient(count + (lanes - 1), lanes)
        for start, span in code.chunks(vectors, self.style.exponentials):
            # LLVM splits each operation on a long vector into neighbouring instructions.
            place, width = row * self.pitch + start * lanes, span * lanes
            shifted = code.let(code.load(self.scores, place, width) - spread(peak, width))
            weights = vector_math.softmax_weight(code, shifted)
            code.store(self.scores, place, weights)
            first, *rest = (shuffle([weights], range(n, n + lanes)) for n in range(0, width, lanes))
            sums.set(sums.get() + sum(rest, first))
        total = code.variable(across_lanes(code, "sum", sums.get()))
        if self.has_blocks:
            with code.when(self.is_split):
                total.set(multiply_add(code.load(self.totals, slot), decay.get(), total.get()))
        code.store(self.totals, slot, total.get())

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


def _spans(code: KernelBuilder, count: Expr, unroll: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """(start, length) of `unroll` vectors at a time. An open rest comes vector by vector."""
    size = unroll * lanes
    if isinstance(count, int):
        yield from code.chunks(count, size)
        return
    rest = code.let(remainder(count, size)) if unroll > 1 else count
    if unroll > 1:
        with code.loop(quotient(count, size)) as turn:
            yield turn * size, size
    yield from ((count - rest + at, lanes) for at, _ in code.vectors(rest, lanes))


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
