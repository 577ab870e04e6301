"""Convolutions whose groups are narrower than a vector, with several groups to each vector.

Input vectors are multiplied as they lie. In accumulator r, lane c holds what input channel c adds
to output channel c ^ r, so lanes are exchanged only once, after the last tap.
"""

from collections.abc import Iterator
from functools import partial

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.gemm_tiles import Place
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.matrices import walk_both
from tvmdeploy.backends.tir.expressions import Expr, constant, lanes_of, multiply_add, shuffle
from tvmdeploy.backends.tir.halves import load_as
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.backends.tir.tiling import MAX_ROWS, Panels, capped
from tvmdeploy.sizes import fixed, typical
from tvmdeploy.workloads.products import NarrowGroups, TileShape


class CpuNarrowGroups(NarrowGroups, CpuGemm):
    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        for rows in range(1, capped(self.left.rows.size, MAX_ROWS) + 1):
            if rows * (self.group + 1) + 1 <= machine.registers:
                yield TileShape(rows, 1, machine.lanes(self.dtype))

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        tiles, total = self.row_tiles(config.tile), 0.0
        start_up = 20 if self._rows_are_evenly_spaced(tiles) else 20 + 4 * config.tile.rows
        for count, height in tiles.at_typical.runs:
            tap = max(height * self.group / 2, (height + self.group) / 2, 4) + 0.1 * self.group
            total += count * (fixed(self.left.columns.size) * tap + height * self.group + start_up)
        return total * typical(Panels(self.columns, config.tile).count)

    def emit_tile(
        self,
        code: CpuBuilder,
        shape: TileShape,
        operands: TileOperands,
        store: Store,
        place: Place,
        *,
        unpacked: bool = False,
    ) -> None:
        batch, tile, panel = place
        tiles, lanes = self.row_tiles(shape), shape.lanes
        first_row, channel = code.let(tiles.first_row(tile)), code.let(panel * lanes)
        corner = (batch, first_row, channel)

        def rows(height: int) -> list[Expr]:
            offsets = self._row_offsets(code, tiles, batch, first_row, height)
            return [row + channel for row in offsets]

        def multiply(rows: list[Expr], width: int) -> list[list[Expr]]:
            sums = self._multiply(code, operands, rows, width, lanes)
            return [[_exchanged_sum(code, each)] for each in sums]

        if tiles.is_fixed:
            for height in tiles.heights(code, tile):
                offsets = rows(height)
                for width in code.piece_length(panel, self.columns, lanes):
                    self._store_tile(code, store, multiply(offsets, width), corner, [width], lanes)
            return
        offsets = rows(shape.rows)
        for width in code.piece_length(panel, self.columns, lanes):
            sums = partial(multiply, width=width)
            self._emit_any_height(code, store, shape, sums, offsets, corner, (tile, width))

    def _multiply(
        self, code: CpuBuilder, operands: TileOperands, rows: list[Expr], width: int, lanes: int
    ) -> list[list[Expr]]:
        zero = constant(0, self.dtype, width)
        sums = [[code.variable(zero) for _ in range(self.group)] for _ in rows]
        axes, size = [], self.depth * lanes
        for length, stride in self.left.columns.dims:
            size //= length
            axes.append((length, stride, size))
        for tap, weights in walk_both(code, axes, 0, operands.panel_offset):
            inputs = [code.let(code.load(operands.left, row + tap, width)) for row in rows]
            for turn in range(self.group):
                weight = load_as(code, self.dtype, operands.packed, weights + turn * lanes, width)
                for totals, vector in zip(sums, inputs, strict=True):
                    totals[turn].set(multiply_add(vector, weight, totals[turn].get()))
        return [[code.let(total.get()) for total in totals] for totals in sums]


def _exchanged_sum(code: CpuBuilder, vectors: list[Expr]) -> Expr:
    """The sum in which lane c of vector r goes to lane c ^ r."""
    while half := len(vectors) // 2:
        partners = [lane ^ half for lane in range(lanes_of(vectors[0]))]
        vectors = [
            code.let(low + shuffle([high], partners))
            for low, high in zip(vectors[:half], vectors[half:], strict=True)
        ]
    return vectors[0]
