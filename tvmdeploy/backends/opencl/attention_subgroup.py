"""The code of one work-item in a subgroup that computes attention for a few queries.

A subgroup is a slice of a work-group that exchanges values through local memory. It needs none of
OpenCL's sub-group extensions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.opencl.builder import OpenClBuilder
from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.attention import TiledAttention, stack_start
from tvmdeploy.backends.tir.attention_loops import LOWEST_SCORE, largest, masked_tail
from tvmdeploy.backends.tir.builder import Buffer, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    multiply_add,
    narrow,
    offset_at,
    quotient,
    remainder,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped, each_value
from tvmdeploy.sizes import Size, ceil_div, is_open, round_up
from tvmdeploy.workloads.access import Access

_LANES = 4
_MIN_MEMBERS = 4


@dataclass(frozen=True)
class SubgroupConfig:
    rows: int  # a subgroup's queries
    work_group: int  # the most work-items in a group, which holds whole subgroups


def _lane(vector: Expr, lane: int, lanes: int = _LANES) -> Expr:
    return shuffle([vector], [lane] * lanes)


class AttentionSubgroup:
    """Per-query state, such as the largest score, is held as a vector over the queries."""

    def __init__(
        self,
        code: OpenClBuilder,
        work: TiledAttention,
        config: SubgroupConfig,
        buffers: list[Buffer],
    ) -> None:
        self.code, self.work, self.buffers, self.rows = code, work, buffers, config.rows
        # A width that divides the columns, so that no vector has a tail.
        self.lanes = min(_LANES, work.width & -work.width)
        fitting = max(code.gpu.local_bytes // (4 * self.rows * (_LANES + 1)), 1)
        group = min(config.work_group, code.gpu.max_work_group, fitting)
        vectors = work.width // self.lanes
        self.turns = ceil_div(vectors, group)
        self.size = min(max(ceil_div(vectors, self.turns), _MIN_MEMBERS), group)
        self.tiles = ceil_div(work.rows, self.rows)
        self.subgroups = capped(work.heads * self.tiles, group // self.size)

    def emit(self, store: Store) -> None:
        code, work, rows = self.code, self.work, self.rows
        units = work.heads * self.tiles
        grid = (self.size, round_up(units, self.subgroups))
        with code.launch(grid, (self.size, self.subgroups)) as (member, unit):
            # Every work-item has to reach each barrier, so spare ones take the last one's place.
            self.head, tile = code.unravel(self._at_most(unit, units - 1), (work.heads, self.tiles))
            self.queries = [self._at_most(tile * rows + n, work.rows - 1) for n in range(rows)]
            columns = [(turn * self.size + member) * self.lanes for turn in range(self.turns)]
            self.columns = [self._at_most(each, work.width - self.lanes) for each in columns]
            self.member, self.base = member, code.let(remainder(unit, self.subgroups) * self.size)
            # Skipping loops also stops PoCL from putting barriers of its own into them.
            self.is_needed = as_index(unit) < units
            self.weights = code.shared_array("float32x4", self.subgroups * self.size * rows)
            self.parts = code.shared_array("float32", self.subgroups * self.size * rows)
            self.peak = code.variable(constant(LOWEST_SCORE, "float32", rows))
            self.total = code.variable(constant(0, "float32", rows))
            zero = constant(0, "float32", self.lanes)
            sums = [[code.variable(zero) for _ in columns] for _ in range(rows)]
            for first_key, count in code.pieces(work.length, self.size * _LANES):
                count = as_index(count) if is_open(count) else count
                decay = self._weigh(self._score(first_key, count))
                with code.when(self.is_needed):
                    self._mix(sums, decay, first_key, count)

            total = code.variable(constant(0, "float32", rows))
            for part in self._exchange(self.total.get()):
                total.set(total.get() + part)
            for row in range(rows):
                for column, vector in zip(columns, sums[row], strict=True):
                    inside = [(unit, units), (tile * rows + row, work.rows), (column, work.width)]
                    with code.when(tirx.all(*(as_index(at) < count for at, count in inside))):
                        self._finish(store, row, column, vector, _lane(total.get(), row, 1))

    def _at_most(self, index: Expr, last: Size) -> Expr:
        return self.code.let(tirx.min(as_index(index), last))

    def _exchange(self, own: Expr) -> Iterator[Expr]:
        """Share `own` within the subgroup, and loop over every member's value."""
        code = self.code
        code.store(self.parts, (self.base + self.member) * self.rows, own)
        code.barrier()
        with code.when(self.is_needed), code.loop(self.size) as other:
            yield code.let(code.load(self.parts, (self.base + other) * self.rows, self.rows))

    def _score(self, first_key: Expr, count: Expr) -> list[Expr]:
        """For each query, the scores of this member's keys: -inf for those past the end."""
        code, work = self.code, self.work
        queries, keys = work.queries, work.keys.matrices
        key = code.let(first_key + self.member * _LANES)
        picks = [key + lane for lane in range(_LANES)]
        if not isinstance(count, int) or count < self.size * _LANES:
            picks = [self._at_most(pick, work.length - 1) for pick in picks]
        key_starts = [
            code.let(stack_start(work.keys, self.head) + offset_at(keys.columns, n)) for n in picks
        ]
        base = offset_at(queries.batch, self.head)
        starts = [code.let(base + offset_at(queries.rows, query)) for query in self.queries]
        totals = [code.variable(constant(0, "float32", _LANES)) for _ in starts]
        with code.when(tirx.all(self.is_needed, as_index(key) < work.length)):
            for at, steps in code.chunks(work.depth, _LANES):
                lines = [self._line(1, start, keys.rows, at, steps) for start in key_starts]
                columns = [
                    code.let(shuffle(lines, range(step, _LANES * steps, steps)))
                    for step in range(steps)
                ]
                for total, start in zip(totals, starts, strict=True):
                    line = self._line(0, start, queries.columns, at, steps)
                    for step, column in enumerate(columns):
                        total.set(multiply_add(_lane(line, step), column, total.get()))

        scorer = work.scorer(code, self.buffers)
        for width in self._own_keys(count):
            for total, query in zip(totals, self.queries, strict=True):
                if not width:
                    total.set(constant(-math.inf, "float32", _LANES))
                    continue
                score = scorer.evaluate(narrow(total.get(), width), (self.head, query, key), width)
                score = code.filled(spread(score, width), constant(-math.inf, "float32"))
                total.set(masked_tail(score, _LANES))
        return [code.let(total.get()) for total in totals]

    def _own_keys(self, count: Expr) -> Iterator[int]:
        """Branch on the width of this member's vector of a block's keys, which may be `partial`."""
        code = self.code
        if isinstance(count, int):
            whole, rest = divmod(count, _LANES)
            runs = [(whole, _LANES), (min(rest, 1), rest), (self.size - ceil_div(count, _LANES), 0)]
            yield from code.cases(self.member, runs)
            return
        left = code.let(count - self.member * _LANES)
        yield from (_LANES for _ in code.first_lanes(left, _LANES))
        with code.when(left <= 0):
            yield 0

    def _members_keys(self, count: Expr) -> Iterator[tuple[Expr, int]]:
        """Yield (first key, keys) for each member's vector of a block."""
        code = self.code
        if isinstance(count, int):
            yield from code.chunks(count, _LANES)
            return
        with code.loop(quotient(count, _LANES)) as member:
            yield member * _LANES, _LANES
        for rest in each_value(code, code.let(remainder(count, _LANES)), range(1, _LANES)):
            yield count - rest, rest

    def _line(self, position: int, start: Expr, depth: Access, at: Expr, count: int) -> Expr:
        code, buffer = self.code, self.buffers[position]
        return code.let(code.load(buffer, start + offset_at(depth, at), count, depth.inner_stride))

    def _weigh(self, scores: list[Expr]) -> Expr:
        """Put the block's weights in local memory. Returns the factor for the earlier sums."""
        code, rows = self.code, self.rows

        def by_key(vectors: list[Expr]) -> list[Expr]:
            return [
                code.let(shuffle(vectors, range(key, rows * _LANES, _LANES)))
                for key in range(_LANES)
            ]

        earlier = code.let(self.peak.get())
        for part in self._exchange(largest(code, by_key(scores))):
            self.peak.set(largest(code, [part, self.peak.get()]))
        peak = code.let(self.peak.get())
        decay = vector_math.exp_nonpositive(code, code.let(earlier - peak))
        weights = [
            vector_math.exp_nonpositive(code, code.let(score - _lane(peak, row)))
            for row, score in enumerate(scores)
        ]
        for row, vector in enumerate(weights):
            code.store(self.weights, (self.base + self.member) * rows + row, vector)
        first, *others = by_key(weights)
        self.total.set(multiply_add(self.total.get(), decay, sum(others, first)))
        code.barrier()
        return decay

    def _mix(self, sums: list[list[Variable]], decay: Expr, first_key: Expr, count: Expr) -> None:
        code, values, lanes = self.code, self.work.values.matrices, self.lanes
        for row, vectors in enumerate(sums):
            for total in vectors:
                total.set(total.get() * _lane(decay, row, lanes))
        base = stack_start(self.work.values, self.head) + offset_at(values.rows, first_key)
        starts = [code.let(base + offset_at(values.columns, column)) for column in self.columns]
        for at, steps in self._members_keys(count):
            place = code.let((self.base + quotient(at, _LANES)) * self.rows)
            for turn, start in enumerate(starts):
                lines = [
                    self._line(
                        2, start + offset_at(values.rows, at + step), values.columns, 0, lanes
                    )
                    for step in range(steps)
                ]
                for row, vectors in enumerate(sums):
                    weights, total = code.let(code.load(self.weights, place + row)), vectors[turn]
                    for step, line in enumerate(lines):
                        total.set(multiply_add(_lane(weights, step, lanes), line, total.get()))

    def _finish(self, store: Store, row: int, column: Expr, sums: Variable, total: Expr) -> None:
        code, work, query = self.code, self.work, self.queries[row]
        factor, is_void = work.gate(code, self.buffers, self.head, query, code.let(total))
        if is_void is not False:
            with code.when(is_void):
                sums.set(work.mix_nothing(code, self.buffers[2], self.head, column, self.lanes))
        store(sums.get() * spread(factor, self.lanes), (self.head, query, column))
