"""Grouped attention for one row at a time, which streams the cache through the core once.

Features lie along the vectors. A unit of work is one piece of a shared head's keys, for all the
query heads of its group. The pieces' peaks, totals and sums are merged at the end.
"""

import math
from collections.abc import Sequence
from functools import partial

from tvm import tirx

from tvmdeploy.backends.cpu.attention_parts import Factors, GroupedLoops, Visible
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.attention_loops import LOWEST_SCORE, largest
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    lanes_of,
    multiply_add,
    quotient,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.reductions import across_lanes
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, round_up
from tvmdeploy.workloads.grouped_attention import GroupedAttention

_LINE = CACHE_LINE_BYTES // 4
_MAX_VALUE_VECTORS = 8
_SHORTEST_PIECE = 32


def partial_floats(work: GroupedAttention) -> int:
    """For one query and one piece: its sums, a vector of partial totals, and its peak."""
    return round_up(work.width, _LINE) + 2 * _LINE


class FewRows(GroupedLoops):
    @property
    def _partials(self) -> Buffer:
        return self.buffers[-1]

    def _partial(self, head: Expr, row: Expr, piece: Expr) -> tuple[Expr, Expr, Expr]:
        """Where its sums, its totals and its peak lie."""
        size = partial_floats(self.work)
        start = self.code.let(((row * self.config.pieces + piece) * self.work.heads + head) * size)
        return start, start + (size - 2 * _LINE), start + (size - _LINE)

    def emit(self, store: Store, cycles: float) -> None:
        code, work = self.code, self.work
        grid = (work.shared_heads, work.rows, self.config.pieces)
        with code.parallel(grid, cycles, work.rows * work.length) as (shared, row, piece):
            self._emit_piece(shared, row, piece)
        with code.loop(work.rows) as row, code.loop(work.heads) as head:
            self._merge(store, head, row)

    def _emit_piece(self, shared: Expr, row: Expr, piece: Expr) -> None:
        code, work, lanes, block = self.code, self.work, self.lanes, self.config.few_keys
        seen, unit = self.visible(row), self.config.pieces * lanes
        share = quotient(seen.stop - seen.first + (unit - 1), unit) * lanes
        share = code.let(tirx.max(share, _SHORTEST_PIECE))
        start = code.let(seen.first + piece * share)
        with code.loop(work.group) as member:
            sums, _, peak = self._partial(shared * work.group + member, row, piece)
            for at, _ in code.chunks(partial_floats(work) - _LINE, lanes):
                code.store(self._partials, sums + at, constant(0, "float32", lanes))
            code.store(self._partials, peak, constant(LOWEST_SCORE, "float32"))
        most = code.machine.registers // 4  # each query takes three while it is scored
        together = ceil_div(work.group, ceil_div(work.group, most))
        scores = code.stack_array("float32", together * block)
        decays = code.stack_array("float32", together)
        for done, count in code.pieces(tirx.min(seen.stop - start, share), block):
            key, count = code.let(start + done), code.count(count)
            for member, height in code.chunks(work.group, together):
                head = code.let(shared * work.group + member)
                queries = [self.start_in(work.queries, head + n, row) for n in range(height)]
                self._score(scores, queries, shared, key, count)
                with code.loop(height) as n:
                    top = self._adjust(scores, n * block, seen, (head + n, row, key), count)
                    _, totals, peak = self._partial(head + n, row, piece)
                    code.store(decays, n, self._weigh(scores, n * block, top, totals, peak, count))
                starts = [self._partial(head + n, row, piece)[0] for n in range(height)]
                self._mix(scores, decays, starts, shared, key, count)

    def _score(
        self, scores: Buffer, queries: list[Expr], shared: Expr, key: Expr, count: Expr
    ) -> None:
        """It fetches the block's values meanwhile, as `_mix` does the next block's keys."""
        code, pitch = self.code, self.config.few_keys
        keys, values = (code.let(rows.start(shared, key)) for rows in (self.keys, self.values))
        with code.loop(quotient(count + 1, 2)) as turn:
            at = turn * 2
            for each in (at, at + 1):
                ahead = values + self.values.start(0, each)
                self.prefetch(self.values.buffer, ahead, self.work.width)
            pair = (at, tirx.min(at + 1, count - 1))
            tile = self._products(queries, [code.let(keys + self.keys.start(0, n)) for n in pair])
            folded = [_fold(code, both, 1) for both in tile]
            for first in range(0, len(folded), 2):
                two = folded[first : first + 2]
                total = _fold(code, (two[0], two[-1]), 2)
                while (half := lanes_of(total) // 2) >= 4:
                    low, high = (shuffle([total], range(n, n + half)) for n in (0, half))
                    total = code.let(low + high)
                for n in range(len(two)):
                    own = shuffle([total], (2 * n, 2 * n + 1))
                    code.store(scores, (first + n) * pitch + at, own)

    def _products(self, queries: list[Expr], keys: list[Expr]) -> list[list[Expr]]:
        """For each query and each key, a vector whose lanes add up to their product."""
        code, zero = self.code, constant(0, "float32", self.lanes)
        tile = [[code.variable(zero) for _ in keys] for _ in queries]
        for feature, span in code.chunks(self.work.depth, self.lanes):
            right = [self.read(self.keys.buffer, start + feature, span) for start in keys]
            for start, totals in zip(queries, tile, strict=True):
                left = self.read(self.buffers[0], start + feature, span)
                for vector, total in zip(right, totals, strict=True):
                    total.set(multiply_add(left, vector, total.get()))
        return [[code.let(total.get()) for total in totals] for totals in tile]

    def _adjust(
        self, scores: Buffer, start: Expr, seen: Visible, index: tuple[Expr, ...], count: Expr
    ) -> Expr:
        """Scale, cap and bias one query's scores, pad them with -inf, and give the largest."""
        code, work, lanes = self.code, self.work, self.lanes
        head, row, key = index
        top = code.variable(constant(LOWEST_SCORE, "float32", lanes))
        for is_plain in code.either(seen.is_plain):
            for at, _ in code.vectors(count, lanes):
                with code.partial(None):
                    score = code.load(scores, start + at, lanes)
                score = self.capped(score * constant(work.scale, "float32", lanes))
                if work.bias and not is_plain:
                    stride = work.bias.columns.inner_stride
                    place = self.start_in(work.bias, head, row) + (key + at) * stride
                    score = score + code.load(self.buffers[3], place, lanes, stride)
                score = code.let(code.filled(score, constant(-math.inf, "float32")))
                with code.partial(None):
                    code.store(scores, start + at, score)
                top.set(largest(code, [score, top.get()]))
        vector = code.let(top.get())
        while (half := lanes_of(vector) // 2) > 0:
            vector = largest(code, [shuffle([vector], range(n, n + half)) for n in (0, half)])
        return vector

    def _weigh(
        self, scores: Buffer, start: Expr, top: Expr, totals: Expr, peak: Expr, count: Expr
    ) -> Expr:
        """Replace the scores by weights, and give the factor for those of earlier blocks."""
        code, lanes, partials = self.code, self.lanes, self._partials
        earlier = code.let(code.load(partials, peak))
        top = largest(code, [top, earlier])
        code.store(partials, peak, top)
        decay = vector_math.exp_nonpositive(code, code.let(earlier - top))
        total = code.variable(constant(0, "float32", lanes))
        with code.loop(quotient(count + (lanes - 1), lanes)) as vector:
            place = start + vector * lanes
            shifted = code.let(code.load(scores, place, lanes) - spread(top, lanes))
            weight = vector_math.exp_nonpositive(code, shifted)
            code.store(scores, place, weight)
            total.set(total.get() + weight)
        before = code.load(partials, totals, lanes)
        code.store(partials, totals, multiply_add(before, spread(decay, lanes), total.get()))
        return decay

    def _mix(
        self,
        weights: Buffer,
        decays: Buffer,
        starts: list[Expr],
        shared: Expr,
        key: Expr,
        count: Expr,
    ) -> None:
        code, lanes, height = self.code, self.lanes, len(starts)
        # LLVM spills sums if a tile leaves no register free.
        room = min((code.machine.registers - height - 2) // height, _MAX_VALUE_VECTORS)
        passes = ceil_div(self.work.width, room * lanes)
        columns = ceil_div(self.work.width, passes * lanes) * lanes
        values = code.let(self.values.start(shared, key))
        ahead = code.let(self.keys.start(shared, key + count))
        share = ceil_div(self.work.depth, passes)

        def factors(column: Expr, span: int, at: Expr) -> Factors:
            # At an even pace over all the passes, since memory cannot keep up with bursts.
            steps = quotient(column, columns) * count + at
            self.prefetch(self.keys.buffer, ahead + steps * share, share)
            line = values + self.values.start(0, at) + column
            places = (n * self.config.few_keys + at for n in range(height))
            return (code.let(code.load(weights, place, lanes, 0)) for place in places), (
                self.read(self.values.buffer, line + n, min(lanes, span - n))
                for n in range(0, span, lanes)
            )

        for column, span in code.chunks(self.work.width, columns):
            self.mix(
                self._partials,
                [start + column for start in starts],
                [code.load(decays, n) for n in range(height)],
                ceil_div(span, lanes),
                count,
                partial(factors, column, span),
            )

    def _merge(self, store: Store, head: Expr, row: Expr) -> None:
        code, lanes, partials = self.code, self.lanes, self._partials
        pieces = [self._partial(head, row, piece) for piece in range(self.config.pieces)]
        peaks = [code.let(code.load(partials, peak)) for _, _, peak in pieces]
        top = largest(code, peaks)
        shares = [vector_math.exp_nonpositive(code, code.let(peak - top)) for peak in peaks]

        def merged(part: int, at: Expr, count: int) -> Expr:
            result = constant(0, "float32", count)
            for share, piece in zip(shares, pieces, strict=True):
                own = code.load(partials, piece[part] + at, count)
                result = multiply_add(own, spread(share, count), result)
            return result

        total = code.let(across_lanes(code, "sum", merged(1, 0, lanes)))
        self.finish(store, head, row, total, partial(merged, 0))


def _fold(code: KernelBuilder, pair: Sequence[Expr], run: int) -> Expr:
    """Interleave two vectors in runs of lanes, and add the two halves of each 128 bits.

    Twice over, that sums four vectors. x86's horizontal additions are slower.
    """
    lanes = lanes_of(pair[0])
    picks = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
    low = [at + pick for at in range(0, lanes, 4) for pick in picks]
    return code.let(shuffle(pair, low) + shuffle(pair, [lane + 2 for lane in low]))
