"""Products of bytes by AVX2's pmaddubsw, made exact by reordering the depth for each panel.

The package holds the plain weights, and a small table of orders. A thread reorders a panel into
the cache for a block of rows, and each tile reorders its own rows to match.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvmdeploy.backends.cpu.blocks import block_knob, prepared_panels
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.byte_orders import BLOCK, PANEL, order_table, sampled_orders
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer import CpuIntegerGemm, IntegerConfig
from tvmdeploy.backends.cpu.integer_dots import DOTS
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.reordered_panel import BLOCK_STEPS, TILE, PanelPlaces, ReorderedPanel
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.size_range import at_typical_sizes
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, piece_size
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, ceil_div, fixed, is_open, lower, product, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES, IntegerGemm, TileShape

# A thread's workspace has about 56 bytes for each of the depth.
_MAX_DEPTH = 1 << 14
# Relative to `DOTS["byte_pairs"]`: a step that shares its widening, and the reordering of a row.
_JOINED_COST, _ROW_COST = 0.84, 0.04
_PANEL_CYCLES = 12  # to reorder one step of a panel
_BLOCK_ROWS = (256, 64, 1024)  # the default first
_UNIT_TILES = 8
_CLEAR_GAIN = 0.97
# Few rows do not repay the reordering of a panel, so open ones count as this many times fewer.
_SPREAD = 4


def can_reorder(work: IntegerGemm, machine: Machine) -> bool:
    run, stride = work.left.columns.dims[-1] if work.left.columns.dims else (1, 1)
    return (
        (machine.integer_dot, machine.integer_lanes) == ("byte_pairs", TILE.lanes)
        and work.left.batch.size == 1
        and (fixed(run) % BLOCK, stride) == (0, 1)
        and fixed(work.left.columns.size) <= _MAX_DEPTH
    )


def gains_from_reordering(work: IntegerGemm, weight: np.ndarray, machine: Machine) -> bool:
    if not can_reorder(work, machine):
        return False
    count = work.left.rows.size
    work = at_typical_sizes(work)
    if is_open(count):
        few = Access.of([(int(max(lower(count), typical(count) // _SPREAD, 1)), weight.shape[1])])
        work = replace(work, left=replace(work.left, rows=few))
    own = CpuReorderedGemm.implementing(work)
    config = own.default_config(machine)
    limit = _CLEAR_GAIN * CpuIntegerGemm.implementing(work).default_cycles(machine)
    if own.cycles(config, joined=1, split=0) >= limit:
        return False
    orders = sampled_orders(weight[0])
    return own.cycles(config, orders.joined.mean() / 2, orders.split.mean() / BLOCK_STEPS) < limit


class CpuReorderedGemm(CpuIntegerGemm):
    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        yield TILE

    def _config(self, rows: int, machine: Machine) -> GemmConfig:
        most = min(rows, max(machine.l2_bytes // 2 // (self.depth * DOT_BYTES), min(_BLOCK_ROWS)))
        tiles = block_knob(self.row_tiles(TILE).count, most // TILE.rows)
        return IntegerConfig(TILE, tiles, True, reordered=True)

    def configs(self, machine: Machine) -> list[GemmConfig]:
        return list(dict.fromkeys(self._config(rows, machine) for rows in _BLOCK_ROWS))

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        return self.configs(machine)[:1]

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        return self.cycles(config, joined=0.5, split=0)

    def cycles(self, config: GemmConfig, joined: float, split: float) -> float:
        """If these shares of the steps are joined and split."""
        rows, tiles = typical(self.left.rows.size), typical(self.row_tiles(TILE).count)
        step = DOTS["byte_pairs"].cost * (1 + (_JOINED_COST - 1) * joined + split + _ROW_COST)
        preparing = _PANEL_CYCLES * ceil_div(tiles, config.block_tiles)
        panel = self.depth * (1.1 * rows * step + preparing) + 25 * tiles + 8 * rows
        return ceil_div(fixed(self.columns), PANEL) * panel

    def pack(self, config: GemmConfig, weight: np.ndarray) -> Packed:
        (_, depth, columns), table = weight.shape, order_table(weight[0]).reshape(1, -1, 1)
        panels = Packed.of(weight, Layout((1, depth, columns), PANEL, PANEL, DOT_BYTES), "int32")
        return panels + Packed.of(table, Layout((1, table.size, 1), 1, 1))

    def scratch(self, config: GemmConfig) -> list[Argument]:
        return []

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        (left, packed), tiles, length = buffers, self.row_tiles(TILE).count, self._block(config)
        columns, places = fixed(self.columns), PanelPlaces(self.depth)
        meetings = (ceil_div(tiles, config.block_tiles), ceil_div(columns, PANEL))

        def fill(meeting: Expr, workspace: Buffer) -> None:
            _, number = code.unravel(meeting, meetings)
            ReorderedPanel(code, workspace, places).fill(packed, columns, number)

        # A narrow product has few panels, so threads may share the tiles that meet one.
        grid = (product(meetings), ceil_div(length, _UNIT_TILES))
        cost = (self.estimate(config, code.machine), self.flops)
        for meeting, unit, workspace in prepared_panels(code, grid, cost, places.size, fill):
            panel = ReorderedPanel(code, workspace, places)
            block, number = code.unravel(meeting, meetings)
            count = code.let(piece_size(unit, piece_size(block, tiles, length), _UNIT_TILES))
            with code.loop(count) as done:
                turn = code.let(unit * _UNIT_TILES + done)
                if self.depth * DOT_BYTES * columns > code.machine.l1_bytes:
                    self._prefetch_share(code, packed, number + 1, turn, length)
                place = (0, code.let(block * length + turn), number)
                for cover, first, finish in self._cases(code, TILE, store, place):
                    rows = self._covered_rows(code, TILE, place, cover)
                    finish(panel.multiply(left, rows, self.left.columns, first))

    def _prefetch_share(
        self, code: CpuBuilder, packed: Buffer, panel: Expr, turn: Expr, turns: Size
    ) -> None:
        """Each step of a panel fills a cache line."""
        share = (self.depth + turns - 1) // turns
        with code.loop(share) as step:
            code.prefetch(packed, (panel * self.depth + turn * share + step) * PANEL)
