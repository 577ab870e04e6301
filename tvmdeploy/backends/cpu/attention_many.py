"""Grouped attention for many rows, with the queries of a group's heads along the vectors.

So keys need no transposition, the softmax no sums across lanes, and a tile spans so few rows that
little is computed past a causal mask's diagonal. A unit of work has tiles from all over the rows,
which makes the units cost alike under such a mask. They share each block of keys and values,
which is widened to float32 once.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tvmdeploy.backends.cpu.attention_parts import Factors, GroupedLoops
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.attention_loops import LOWEST_SCORE, largest
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    multiply_add,
    quotient,
    remainder,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, multiply_tile
from tvmdeploy.backends.tir.transpose import transpose
from tvmdeploy.sizes import ceil_div, minimum, round_up
from tvmdeploy.workloads.access import Access

_UNIT_TILES = 8
_PREFETCHED_KEYS = 16
# Of each tile: the keys that any query sees, those that all see, and whether it needs the bias.
_FIRST, _STOP, _COMMON_FIRST, _COMMON_STOP, _IS_BIASED = _FACTS = range(5)


class QueryTile(NamedTuple):
    queries: int
    keys: int  # that are scored against all of the queries at once
    mixed_queries: int  # whose sums are in registers together
    mixed_vectors: int


def query_tile(machine: Machine) -> QueryTile:
    lanes, is_roomy = machine.lanes("float32"), machine.registers >= 32
    if machine.multiplies_by_lane:
        return QueryTile(4 * lanes, 5, lanes, 4) if is_roomy else QueryTile(2 * lanes, 4, lanes, 2)
    return QueryTile(3 * lanes, 8, 6, 4) if is_roomy else QueryTile(3 * lanes, 4, 6, 2)


class ManyRows(GroupedLoops):
    def emit(self, store: Store, cycles: float) -> None:
        code, work = self.code, self.work
        self.tile = query_tile(code.machine)
        tiles = ceil_div(work.rows * work.group, self.tile.queries)
        parts = minimum(round_up(ceil_div(tiles, _UNIT_TILES), self.config.pieces), tiles)
        with code.parallel((work.shared_heads, parts), cycles, work.rows * work.length) as unit:
            self.shared, self.part = unit
            self.parts = code.let(as_index(parts))
            self._allocate()
            self._emit_unit(store, code.let(quotient(as_index(tiles) - 1 - self.part, parts) + 1))

    def _allocate(self) -> None:
        size, block = self.tile.queries, self.config.many_keys
        floats, held = partial(self.code.workspace, "float32"), _UNIT_TILES * size
        self.queries, self.sums = floats(held * self.work.depth), floats(held * self.padded_width)
        self.peaks, self.totals, self.decays = floats(held), floats(held), floats(size)
        self.firsts, self.stops = (self.code.workspace("int32", held) for _ in range(2))
        self.facts = self.code.stack_array("int32", _UNIT_TILES * len(_FACTS))
        self.wide_keys = floats(block * self.work.depth + self.lanes)
        self.wide_values = floats(block * self.padded_width)
        self.scores = floats((block + self.tile.keys) * size)

    def _number(self, slot: Expr, lane: Expr) -> Expr:
        return (self.part + slot * self.parts) * self.tile.queries + lane

    def _query(self, slot: Expr, lane: Expr) -> tuple[Expr, Expr]:
        """The head and the row. The last query fills up its tile."""
        code, group = self.code, self.work.group
        number = code.let(tirx.min(self._number(slot, lane), as_index(self.work.rows * group - 1)))
        return self.shared * group + remainder(number, group), quotient(number, group)

    def _fact(self, slot: Expr, which: int) -> Expr:
        return self.code.let(self.code.load(self.facts, slot * len(_FACTS) + which))

    def _emit_unit(self, store: Store, slots: Expr) -> None:
        code, work, size = self.code, self.work, self.tile.queries
        first, stop = code.variable(as_index(work.length)), code.variable(as_index(0))
        with code.loop(slots) as slot:
            self._start_tile(slot)
            self._find_keys(slot)
            first.set(tirx.min(first.get(), self._fact(slot, _FIRST)))
            stop.set(tirx.max(stop.get(), self._fact(slot, _STOP)))
        for done, count in code.pieces(stop.get() - first.get(), self.config.many_keys):
            block = code.let(first.get() + done)
            self._widen(block, count)
            with code.loop(slots) as slot:
                key = code.let(tirx.max(block, self._fact(slot, _FIRST)))
                own = code.count(tirx.min(block + count, self._fact(slot, _STOP)) - key)
                with code.when(own > 0):
                    self._score(slot, key - block, own)
                    self._adjust(slot, key, own)
                    self._weigh(slot, own)
                    self._mix(slot, key - block, own)
        with code.loop(slots) as slot:
            left = as_index(work.rows * work.group) - self._number(slot, 0)
            with code.loop(tirx.min(left, size)) as lane:
                at = code.let(slot * size + lane)
                self.finish(
                    store,
                    *self._query(slot, lane),
                    code.let(code.load(self.totals, at)),
                    lambda column, n: code.load(self.sums, at * self.padded_width + column, n),
                )

    def _start_tile(self, slot: Expr) -> None:
        """Scale and transpose its queries, and clear its sums."""
        code, work, lanes, size = self.code, self.work, self.lanes, self.tile.queries
        zero, scale = (constant(number, "float32", lanes) for number in (0, work.scale))
        for lane, _ in code.chunks(size, lanes):
            starts = [
                self.start_in(work.queries, *self._query(slot, lane + n)) for n in range(lanes)
            ]
            for feature, span in code.chunks(work.depth, lanes):
                lines = [code.load(self.buffers[0], start + feature, span) for start in starts]
                corner = code.let((slot * work.depth + feature) * size + lane)
                for step, vector in enumerate(transpose(code, lines, lanes)):
                    code.store(self.queries, corner + step * size, vector * scale)
            code.store(self.peaks, slot * size + lane, constant(LOWEST_SCORE, "float32", lanes))
            code.store(self.totals, slot * size + lane, zero)
        for at, _ in code.chunks(size * self.padded_width, lanes):
            code.store(self.sums, slot * size * self.padded_width + at, zero)

    def _find_keys(self, slot: Expr) -> None:
        code, length = self.code, self.work.length
        facts = [code.variable(as_index(n)) for n in (length, 0, 0, length, 0)]
        with code.loop(self.tile.queries) as lane:
            first, stop, is_plain = self.visible(self._query(slot, lane)[1])
            code.store(self.firsts, slot * self.tile.queries + lane, first)
            code.store(self.stops, slot * self.tile.queries + lane, stop)
            is_biased = 0 if is_plain is True else cast(tirx.Not(is_plain), "int32")
            own = (first, stop, first, stop, is_biased)
            for which, fact in enumerate(facts):
                pick = tirx.min if which in (_FIRST, _COMMON_STOP) else tirx.max
                fact.set(pick(fact.get(), own[which]))
        for which, fact in enumerate(facts):
            code.store(self.facts, slot * len(_FACTS) + which, fact.get())

    def _panels(self) -> Iterator[tuple[Expr, int]]:
        return self.code.chunks(self.work.width, self.tile.mixed_vectors * self.lanes)

    def _widen(self, block: Expr, count: Expr) -> None:
        """The keys become float32 rows, and the values float32 panels."""
        code, work, lanes = self.code, self.work, self.lanes
        with code.loop(count) as key:
            for rows, features in ((self.keys, work.depth), (self.values, work.width)):
                ahead = rows.start(self.shared, block + key + _PREFETCHED_KEYS)
                self.prefetch(rows.buffer, ahead, features)
            start = code.let(self.keys.start(self.shared, block + key))
            for at, span in code.chunks(work.depth, lanes):
                vector = self.read(self.keys.buffer, start + at, span)
                code.store(self.wide_keys, key * work.depth + at, vector)
            start = code.let(self.values.start(self.shared, block + key))
            for column, span in self._panels():
                line = column * self.config.many_keys + key * round_up(span, lanes)
                for at in range(0, span, lanes):
                    vector = self.read(
                        self.values.buffer, start + column + at, min(lanes, span - at)
                    )
                    code.store(self.wide_values, line + at, vector)

    def _score(self, slot: Expr, skipped: Expr, count: Expr) -> None:
        code, depth, size, height = self.code, self.work.depth, self.tile.queries, self.tile.keys
        panel = code.let(slot * (depth * size))
        with code.loop(quotient(count + (height - 1), height)) as turn:
            keys = (skipped + tirx.min(turn * height + n, count - 1) for n in range(height))
            starts = [code.let(key * depth) for key in keys]
            operands = TileOperands(
                "float32", self.wide_keys, starts, Access.of([(depth, 1)]), self.queries, panel
            )
            tile = multiply_tile(code, operands, size // self.lanes, self.lanes)
            for n, vectors in enumerate(tile):
                for at, vector in enumerate(vectors):
                    code.store(self.scores, (turn * height + n) * size + at * self.lanes, vector)

    def _adjust(self, slot: Expr, key: Expr, count: Expr) -> None:
        """Cap the scores, then add the bias, or else hide what lies outside each query's range."""
        code, work, lanes, size = self.code, self.work, self.lanes, self.tile.queries
        if work.cap:
            with code.loop(count * (size // lanes)) as vector:
                score = code.load(self.scores, vector * lanes, lanes)
                code.store(self.scores, vector * lanes, self.capped(score))
        if work.bias is None:
            return
        for is_biased in code.either(self._fact(slot, _IS_BIASED) > 0):
            if is_biased:
                with code.loop(size) as lane:
                    start = self.start_in(work.bias, *self._query(slot, lane))
                    with code.loop(count) as at:
                        place = start + (key + at) * work.bias.columns.inner_stride
                        score = code.load(self.scores, at * size + lane)
                        score = score + code.load(self.buffers[3], place)
                        code.store(self.scores, at * size + lane, score)
                continue
            first, stop = self._fact(slot, _COMMON_FIRST), self._fact(slot, _COMMON_STOP)
            skipped = code.let(tirx.Select(key < first, as_index(0), tirx.max(stop - key, 0)))
            with code.loop(count, skipped) as at:
                for lane in range(0, size, lanes):
                    own = spread(key + at, lanes)
                    is_seen = tirx.And(
                        code.load(self.firsts, slot * size + lane, lanes) <= own,
                        own < code.load(self.stops, slot * size + lane, lanes),
                    )
                    score = code.load(self.scores, at * size + lane, lanes)
                    score = tirx.Select(is_seen, score, constant(-math.inf, "float32", lanes))
                    code.store(self.scores, at * size + lane, score)

    def _weigh(self, slot: Expr, count: Expr) -> None:
        """Replace the scores by weights, and note the factors for those of earlier blocks."""
        code, lanes, size = self.code, self.lanes, self.tile.queries
        across = range(0, size, lanes)
        tops = [code.variable(code.load(self.peaks, slot * size + at, lanes)) for at in across]
        with code.loop(count) as key:
            for at, top in zip(across, tops, strict=True):
                top.set(largest(code, [code.load(self.scores, key * size + at, lanes), top.get()]))
        for at, top in zip(across, tops, strict=True):
            earlier = code.load(self.peaks, slot * size + at, lanes)
            decay = vector_math.exp_nonpositive(code, code.let(earlier - top.get()))
            code.store(self.decays, at, decay)
            code.store(self.peaks, slot * size + at, top.get())
        for at, _ in code.chunks(size, lanes):
            top = code.let(code.load(self.peaks, slot * size + at, lanes))
            total = code.variable(constant(0, "float32", lanes))
            for key, steps in code.chunks(count, 4):
                places = [(key + step) * size + at for step in range(steps)]
                shifted = [code.let(code.load(self.scores, p, lanes) - top) for p in places]
                weights = [vector_math.exp_nonpositive(code, each) for each in shifted]
                for place, weight in zip(places, weights, strict=True):
                    code.store(self.scores, place, weight)
                total.set(total.get() + sum(weights[1:], weights[0]))
            before = code.load(self.totals, slot * size + at, lanes)
            after = multiply_add(before, code.load(self.decays, at, lanes), total.get())
            code.store(self.totals, slot * size + at, after)

    def _mix(self, slot: Expr, skipped: Expr, count: Expr) -> None:
        code, lanes, size, height = (
            self.code,
            self.lanes,
            self.tile.queries,
            self.tile.mixed_queries,
        )

        def factors(lane: Expr, panel: Expr, pitch: int, key: Expr) -> Factors:
            line = panel + key * pitch
            value = [self.read(self.wide_values, line + at, lanes) for at in range(0, pitch, lanes)]
            place = key * size + lane
            if code.machine.multiplies_by_lane:
                held = code.let(code.load(self.scores, place, height))
                return [shuffle([held], [n] * lanes) for n in range(height)], value
            return [code.load(self.scores, place + n, lanes, 0) for n in range(height)], value

        for column, span in self._panels():
            pitch = round_up(span, lanes)
            panel = code.let(column * self.config.many_keys + skipped * pitch)
            for lane, _ in code.chunks(size, height):
                corner = code.let((slot * size + lane) * self.padded_width + column)
                self.mix(
                    self.sums,
                    [corner + n * self.padded_width for n in range(height)],
                    [code.load(self.decays, lane + n) for n in range(height)],
                    pitch // lanes,
                    count,
                    partial(factors, lane, panel, pitch),
                )
