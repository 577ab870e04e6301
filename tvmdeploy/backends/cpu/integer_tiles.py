"""Walks and stores the register tiles of a product of bytes, whatever multiplies them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.gemm_tiles import Place
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    lanes_of,
    narrow,
    offset_at,
    quotient,
    remainder,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, hold_tile
from tvmdeploy.backends.tir.tiling import Cover, Panels, RowTiles
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import Size, at_most, fixed, product
from tvmdeploy.workloads.products import IntegerGemm, TileShape

# A costlier epilogue runs in a loop over the tile's rows, to keep the code small.
_MAX_UNROLLED_EPILOGUE_CYCLES = 6
# So does that of a height which at most one of this many tiles has.
_RARE = 16

Sums = list[list[Expr]]


class TiledIntegerGemm(IntegerGemm, CpuGemm):
    """A step of its depth is four bytes, so it is blocked like a float32 product of that depth."""

    @property
    def flops(self) -> Size:
        return super().flops // self.depth * self.left.columns.size

    def _each_tile(
        self, code: CpuBuilder, config: GemmConfig, tiles: Size, panels: Size
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """A short tile takes few cycles, so the innermost axis is a loop that divides nothing."""
        grid = self._grid(config, code.machine, tiles, panels)
        parts, length = max(config.column_parts, 1), grid[-1]
        axis = max((at for at, n in enumerate(grid) if n != 1), default=0)
        inner, outer = grid[axis], [1 if at == axis else n for at, n in enumerate(grid)]
        cycles = self.estimate(config, code.machine) if config.column_parts else 0
        with code.shares(product(grid), cycles, self.flops) as bounds:
            start, stop = (code.let(as_index(each)) for each in bounds)
            lines = quotient(stop - 1, inner) + 1, quotient(start, inner)
            with code.when(start < stop), code.loop(*lines) as line:
                place = code.unravel(line, outer)
                first = tirx.max(start - line * inner, 0)
                last = tirx.min(stop - line * inner, as_index(inner))
                if axis == len(grid) - 1:
                    last = tirx.min(last, as_index(tiles - place[2] * length))
                with code.loop(code.let(last), first) as counter:
                    place[axis] = counter
                    batch, part, block, group, panel, turn = place
                    tile, panel = block * length + turn, part * (panels // parts) + panel
                    yield batch + group, code.let(tile), code.let(panel), turn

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
        for cover, initial, finish in self._cases(code, shape, store, place):
            rows = [operands.left_origin + n for n in self._covered_rows(code, shape, place, cover)]
            own = replace(operands, row_offsets=rows, initial=initial)
            finish(self.multiply(code, own, len(initial), shape.lanes))

    def _covered_rows(
        self, code: CpuBuilder, shape: TileShape, place: Place, cover: Cover
    ) -> list[Expr]:
        (batch, tile, _), tiles = place, self.row_tiles(shape)
        first = code.let(tiles.first_row(tile))
        return cover.rows(code, self._row_offsets(code, tiles, batch, first, cover.most))

    def _row_offsets(
        self, code: CpuBuilder, tiles: RowTiles, batch: Expr, first_row: Expr, height: int
    ) -> list[Expr]:
        """Only the first row's takes divisions, if a tile passes the end of a line at most once."""
        rows = self.left.rows
        if self._rows_are_evenly_spaced(tiles) or not at_most(height, rows.dims[-1][0]):
            return super()._row_offsets(code, tiles, batch, first_row, height)
        first = code.let(offset_at(self.left.batch, batch) + offset_at(rows, first_row))
        offsets = [first + row * rows.inner_stride for row in range(height)]
        size: Size = 1
        for (length, stride), (_, outer_stride) in itertools.pairwise(reversed(rows.dims)):
            size *= length
            left = code.let(as_index(size - remainder(first_row, size)))
            jump = as_index(outer_stride - length * stride)
            for row in range(1, height):
                offsets[row] += tirx.Select(left <= row, jump, as_index(0))
        return list(map(code.let, offsets))

    def _cases(
        self, code: CpuBuilder, shape: TileShape, store: Store, place: Place
    ) -> Iterator[tuple[Cover, list[Expr], Callable[[Sums], None]]]:
        """Branch on a tile's size. Yield its rows, its first sums, and what stores the last."""
        (batch, tile, panel), lanes = place, shape.lanes
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        first_row, column = code.let(tiles.first_row(tile)), panel * shape.columns
        for columns in code.cases(panel, panels.runs):
            widths = panels.widths(columns)
            last = panels.last_lanes(columns) if self.narrows_last_vector else lanes
            registers = [*[lanes] * (len(widths) - 1), last]
            for cover in tiles.covers(code, tile, single=True):
                initial = [
                    widen(store.start((batch, first_row, column + at * lanes), width), register)
                    for at, (width, register) in enumerate(zip(widths, registers, strict=True))
                ]
                is_usual = cover.most == tiles.possible_heights[0] or (
                    tiles.is_fixed and _RARE * tiles.runs[-1][0] > fixed(tiles.count)
                )
                corner = (batch, first_row, column)
                if is_usual and not code.machine.is_arm:
                    for row in range(cover.most):
                        index = (batch, first_row + row, column)
                        store.prefetch(index, columns, code.machine.l2_bytes)
                yield cover, initial, partial(_finish, code, store, cover, corner, widths, is_usual)


def _finish(
    code: CpuBuilder,
    store: Store,
    cover: Cover,
    corner: Place,
    widths: Sequence[int],
    is_usual: bool,
    sums: Sums,
) -> None:
    """From the registers, or else row by row from the stack, in less code."""
    is_direct = is_usual and store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES
    is_whole = cover.least == cover.most or cover.height == cover.most
    for from_registers in code.either(is_direct and is_whole):
        if from_registers:
            _store_rows(store, sums, corner, widths)
            continue
        lanes = lanes_of(sums[0][0])
        pitch = len(widths) * lanes
        held = code.stack_array("int32", cover.most * pitch)
        hold_tile(code, held, 0, pitch, sums)
        with code.loop(cover.height) as row:
            loads = (code.load(held, row * pitch + at * lanes, n) for at, n in enumerate(widths))
            index = (corner[0], corner[1] + row, corner[2])
            _store_rows(store, [list(map(code.let, loads))], index, widths)


def _store_rows(store: Store, sums: Sums, corner: Place, widths: Sequence[int]) -> None:
    batch, first_row, column = corner
    rows = [[narrow(*each) for each in zip(row, widths, strict=True)] for row in sums]
    store.tile(rows, [(batch, first_row + row, column) for row in range(len(rows))], started=True)
