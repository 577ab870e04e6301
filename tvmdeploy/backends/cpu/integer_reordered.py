"""Products of bytes by AVX2's pmaddubsw, made exact by reordering the depth for each panel.

The package holds the plain weights, and a small table of orders. A thread reorders a panel into
the cache for a block of rows, and each tile reorders its own rows to match.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.blocks import block_knob
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.byte_orders import BLOCK, PANEL, order_table, sampled_orders
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer import CpuIntegerGemm
from tvmdeploy.backends.cpu.integer_dots import (
    DOTS,
    add_word_pairs,
    as_type,
    byte_pair_products,
    shuffle_bytes,
)
from tvmdeploy.backends.cpu.integer_tiles import Sums
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.size_range import at_typical_sizes
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    piece_size,
    quotient,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, odd_lines
from tvmdeploy.sizes import ceil_div, fixed, is_open, lower, round_up, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES, IntegerGemm, TileShape

_TILE = TileShape(4, 2, 8)
_STEPS = BLOCK // DOT_BYTES
# A thread's workspace has about 56 bytes for each of the depth.
_MAX_DEPTH = 1 << 14
# Relative to `DOTS["byte_pairs"]`: a step that shares its widening, and the reordering of a row.
_JOINED_COST, _ROW_COST = 0.84, 0.04
_PANEL_CYCLES = 12  # to reorder one step of a panel
_BLOCK_ROWS = (256, 64, 1024)  # the default first
_CLEAR_GAIN = 0.97
# Few rows do not repay the reordering of a panel, so open ones count as this many times fewer.
_SPREAD = 4


def gains_from_reordering(product: IntegerGemm, weight: np.ndarray, machine: Machine) -> bool:
    run, stride = product.left.columns.dims[-1] if product.left.columns.dims else (1, 1)
    if not (
        (machine.integer_dot, machine.integer_lanes) == ("byte_pairs", _TILE.lanes)
        and product.left.batch.size == 1
        and (fixed(run) % BLOCK, stride) == (0, 1)
        and weight.shape[1] <= _MAX_DEPTH
    ):
        return False
    count = product.left.rows.size
    product = at_typical_sizes(product)
    if is_open(count):
        few = Access.of([(int(max(lower(count), typical(count) // _SPREAD, 1)), weight.shape[1])])
        product = replace(product, left=replace(product.left, rows=few))
    own = CpuReorderedGemm.implementing(product)
    config = own.default_config(machine)
    limit = _CLEAR_GAIN * CpuIntegerGemm.implementing(product).default_cycles(machine)
    if own.cycles(config, joined=1, split=0) >= limit:
        return False
    orders = sampled_orders(weight[0])
    return own.cycles(config, orders.joined.mean() / 2, orders.split.mean() / _STEPS) < limit


class _Panel(NamedTuple):
    """Its steps are in two lists: those that are joined, and the rest."""

    orders: Buffer  # a byte for each of the depth
    weights: Buffer  # [place in the lists, column]
    steps: Buffer  # for each place in the lists, the step of the reordered rows that it meets
    joined: Expr  # the length of the first list, in pairs of steps
    end: Expr  # of the second list, which starts at the number of steps in the depth


class CpuReorderedGemm(CpuIntegerGemm):
    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        yield _TILE

    def _config(self, rows: int, machine: Machine) -> GemmConfig:
        most = min(rows, max(machine.l2_bytes // 2 // (self.depth * DOT_BYTES), min(_BLOCK_ROWS)))
        return GemmConfig(_TILE, block_knob(self.row_tiles(_TILE).count, most // _TILE.rows), True)

    def configs(self, machine: Machine) -> list[GemmConfig]:
        return list(dict.fromkeys(self._config(rows, machine) for rows in _BLOCK_ROWS))

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        return self.configs(machine)[:1]

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        return self.cycles(config, joined=0.5, split=0)

    def cycles(self, config: GemmConfig, joined: float, split: float) -> float:
        """If these shares of the steps are joined and split."""
        rows, tiles = typical(self.left.rows.size), typical(self.row_tiles(_TILE).count)
        step = DOTS["byte_pairs"].cost * (1 + (_JOINED_COST - 1) * joined + split + _ROW_COST)
        preparing = _PANEL_CYCLES * ceil_div(tiles, config.block_tiles)
        panel = self.depth * (1.1 * rows * step + preparing) + 25 * tiles + 8 * rows
        return ceil_div(fixed(self.columns), PANEL) * panel

    @property
    def _table_words(self) -> int:
        """For each panel."""
        return 2 * self.depth // _STEPS + round_up(self.depth // _STEPS, 4) // 4

    def pack(self, config: GemmConfig, weight: np.ndarray) -> Packed:
        (_, depth, columns), table = weight.shape, order_table(weight[0]).reshape(1, -1, 1)
        panels = Layout((1, depth, columns), PANEL, PANEL, DOT_BYTES)
        return Packed.of(weight, panels, "int32") + Packed.of(
            table, Layout((1, table.size, 1), 1, 1)
        )

    def scratch(self, config: GemmConfig) -> list[Argument]:
        return []

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        (left, packed), tiles, length = buffers, self.row_tiles(_TILE).count, self._block(config)
        grid = (ceil_div(tiles, config.block_tiles), ceil_div(fixed(self.columns), PANEL))
        operands = TileOperands(self.dtype, left, (), self.left.columns, packed, 0)
        cycles, size = self.estimate(config, code.machine), self.depth * PANEL
        lines = (self.depth + length - 1) // length
        with code.parallel(grid, cycles, self.flops) as (block, number):
            panel = self._reorder_panel(code, packed, number)
            held = code.workspace("int32", _TILE.rows * odd_lines(self.depth))
            with code.loop(code.let(piece_size(block, tiles, length))) as turn:
                if config.prefetch and size * grid[1] * DOT_BYTES > code.machine.l1_bytes:
                    with code.loop(lines) as line:
                        ahead = (turn * lines + line) * (CACHE_LINE_BYTES // DOT_BYTES)
                        code.prefetch(packed, (number + 1) * size + ahead)
                place = (0, code.let(block * length + turn), number)
                for cover, initial, finish in self._cases(code, _TILE, store, place):
                    rows = self._covered_rows(code, _TILE, place, cover)
                    _reorder_rows(code, replace(operands, row_offsets=rows), panel.orders, held)
                    finish(self._multiply(code, panel, held, [initial] * cover.most))

    def _reorder_panel(self, code: CpuBuilder, packed: Buffer, number: Expr) -> _Panel:
        depth, blocks, lanes = self.depth, self.depth // _STEPS, _TILE.lanes
        orders = code.workspace("uint8", depth * DOT_BYTES)
        weights, steps = (code.workspace("int32", 3 * depth * n) for n in (PANEL, 1))
        table = depth * round_up(fixed(self.columns), PANEL) + number * self._table_words
        table, start = code.let(table), code.let(number * (depth * PANEL))
        joined_end, end = code.variable(as_index(0)), code.variable(as_index(depth))
        with code.loop(blocks) as block:
            nibbles = code.let(as_type(code.load(packed, table + 2 * block, 2), "uint8"))
            halves = [nibbles & constant_like(nibbles, 15), nibbles >> constant_like(nibbles, 4)]
            order = code.let(shuffle([code.let(half) for half in halves], range(BLOCK)))
            code.store(orders, block * BLOCK, order)
            order = code.let(shuffle([order], [*range(BLOCK)] * 2))
            kinds = code.load(packed, table + 2 * blocks + (block >> 2)) >> (block & 3) * 8
            joined, split = code.opaque(kinds & 3), code.opaque(kinds >> 2 & 63)
            places = []
            for half in range(2):
                is_joined = code.let(joined > half)
                at = code.opaque(tirx.Select(is_joined, joined_end.get(), end.get()))
                joined_end.set(joined_end.get() + 2 * cast(is_joined, "int32"))
                end.set(end.get() + 2 - 2 * cast(is_joined, "int32"))
                places += [at, at + 1]
            for step, at in enumerate(places):
                code.store(steps, at, as_index(block * _STEPS + step))
            for column in range(0, PANEL, lanes):
                first = start + block * (_STEPS * PANEL) + column
                given = [
                    code.let(code.load(packed, first + s * PANEL, lanes)) for s in range(_STEPS)
                ]
                by_column = [shuffle_bytes(code, each, order) for each in _transposed(code, given)]
                for at, vector in zip(places, _transposed(code, by_column), strict=True):
                    code.store(weights, at * PANEL + column, vector)
            with code.loop(split) as done:
                whole, rest = code.opaque(end.get() - 1 - 2 * done), code.opaque(end.get())
                code.store(steps, rest, code.load(steps, whole))
                for column in range(0, PANEL, lanes):
                    vector = code.let(code.load(weights, whole * PANEL + column, lanes))
                    even = code.let(vector & constant_like(vector, 0x00FF00FF))
                    code.store(weights, whole * PANEL + column, even)
                    code.store(weights, rest * PANEL + column, vector ^ even)
                end.set(rest + 1)
        return _Panel(
            orders, weights, steps, code.opaque(joined_end.get() >> 1), code.opaque(end.get())
        )

    def _multiply(self, code: CpuBuilder, panel: _Panel, rows: Buffer, initial: Sums) -> Sums:
        sums = [[code.variable(vector) for vector in row] for row in initial]
        lanes, pitch = _TILE.lanes, odd_lines(self.depth)

        def add(place: Expr, count: int) -> None:
            first = code.opaque(code.load(panel.steps, place))
            weights = [
                [
                    code.let(code.load(panel.weights, (place + step) * PANEL + v * lanes, lanes))
                    for v in range(len(sums[0]))
                ]
                for step in range(count)
            ]
            for row, totals in enumerate(sums):
                words: list[Expr] = []
                for step, vectors in enumerate(weights):
                    left = code.let(spread(code.load(rows, first + (row * pitch + step)), lanes))
                    new = [code.let(byte_pair_products(code, left, each)) for each in vectors]
                    words = (
                        [code.let(a + b) for a, b in zip(words, new, strict=True)] if step else new
                    )
                for total, each in zip(totals, words, strict=True):
                    ones = constant(1, "int16", 2 * lanes)
                    total.set(add_word_pairs(code.machine, total.get(), each, ones))

        with code.loop(panel.joined) as pair:
            add(2 * pair, 2)
        with code.loop(panel.end, self.depth) as place:
            add(place, 1)
        return [[code.let(total.get()) for total in totals] for totals in sums]


def _reorder_rows(code: CpuBuilder, operands: TileOperands, orders: Buffer, held: Buffer) -> None:
    *outer, (run, _) = operands.depth.dims
    pitch = odd_lines(fixed(operands.depth.size) // DOT_BYTES)
    with ExitStack() as loops:
        offset: Expr = 0
        done: Expr = 0
        for length, stride in outer:
            counter = loops.enter_context(code.loop(length))
            offset, done = offset + counter * stride, done * length + counter
        for start, count in code.chunks(run, 2 * BLOCK):
            order = code.let(code.load(orders, done * run + start, count))
            step = done * (run // DOT_BYTES) + quotient(start, DOT_BYTES)
            for row, first in enumerate(operands.row_offsets):
                given = code.load(operands.left, first + offset + start, count)
                code.store(held, row * pitch + step, shuffle_bytes(code, given, order))


def _transposed(code: CpuBuilder, vectors: list[Expr]) -> list[Expr]:
    """Of four vectors, each half of four lanes by itself."""

    def interleaved(first: int, second: int, picks: tuple[int, ...]) -> Iterator[Expr]:
        for side in (0, 2):
            lanes = [half + side + pick for half in (0, 4) for pick in picks]
            yield code.let(shuffle([vectors[first], vectors[second]], lanes))

    vectors = [each for at in (0, 2) for each in interleaved(at, at + 1, (0, 8, 1, 9))]
    return [each for at in (0, 1) for each in interleaved(at, at + 2, (0, 1, 8, 9))]
