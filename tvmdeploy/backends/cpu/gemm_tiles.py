"""Multiplies and stores one register tile of a matrix product."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.streams import in_streams
from tvmdeploy.backends.cpu.unpacked import over_unpacked
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, element_type, narrow, offset_at
from tvmdeploy.backends.tir.half_sums import sums_dtype
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, hold_tile, multiply_tile
from tvmdeploy.backends.tir.tiling import Panels, RowTiles
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import at_most, exact_quotient, is_open
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import Gemm, TileShape

# A costlier epilogue runs in a loop over the tile's rows, to keep the code small.
_MAX_UNROLLED_EPILOGUE_CYCLES = 6
# Each term rounds at the size of a large bias, and a longer sum does not notice one more addition.
_MAX_X86_TERMS_ON_BIAS = 64

Place = tuple[Expr, Expr, Expr]


class TiledGemm(Gemm):
    @property
    def narrows_last_vector(self) -> bool:
        return self.dtype == "float32"

    def row_tiles(self, tile: TileShape) -> RowTiles:
        return _row_tiles(self.left.rows, tile.rows)

    def multiply(
        self, code: CpuBuilder, operands: TileOperands, vectors: int, lanes: int
    ) -> list[list[Expr]]:
        return multiply_tile(code, operands, vectors, lanes)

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
        """Multiply and store the (batch, row tile, panel) at `place`. `operands` lacks its rows."""
        batch, tile, panel = place
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        first_row = code.let(tiles.first_row(tile))
        # A single row's residual would pass for a bias.
        is_layer = self.right is None and self.left.rows.size != 1 and not is_open(self.columns)
        is_layer &= code.machine.is_arm or at_most(self.depth, _MAX_X86_TERMS_ON_BIAS)
        store = store.from_bias() if is_layer else store

        pitch = self.left.rows.inner_stride
        if tiles.is_fixed and isinstance(pitch, int) and self._rows_are_evenly_spaced(tiles):
            operands = replace(operands, row_pitch=pitch)

        def rows(height: int) -> list[Expr]:
            offsets = self._row_offsets(code, tiles, batch, first_row, height)
            return [operands.left_origin + row for row in offsets]

        def multiply(rows: list[Expr], start: Expr, columns: int) -> list[list[Expr]]:
            widths = panels.widths(columns)
            last = panels.last_lanes(columns) if self.narrows_last_vector else None
            own = replace(operands, row_offsets=rows, last_lanes=last)
            if store.is_started:
                column, initial = panel * shape.columns + start, []
                for at, lanes in enumerate(own.widths(len(widths), shape.lanes)):
                    bias = store.start((batch, 0, column + at * shape.lanes), widths[at])
                    initial.append(code.let(widen(bias, lanes)))
                own = replace(own, initial=initial)
            if self.right and unpacked:
                own = replace(own, last_lanes=widths[-1], panel_offset=own.panel_offset + start)
                own = over_unpacked(code, own, self.right)
            is_alone = tiles.count == 1 or (len(rows) == 1 < shape.rows and not tiles.is_fixed)
            if is_alone and self.right is None and self.left.batch.size == 1:
                own = in_streams(code, own, len(widths) * shape.lanes)
            for row in range(len(rows) if tiles.is_fixed or len(rows) == shape.rows else 0):
                index = (batch, first_row + row, panel * shape.columns + start)
                store.prefetch(index, columns, code.machine.l2_bytes)
            return self.multiply(code, own, len(widths), shape.lanes)

        def pieces() -> Iterator[tuple[Expr, int]]:
            """The start within the panel, and the columns."""
            if unpacked and is_open(self.columns):  # there is no padding to read
                return code.chunks(panels.filled(panel), shape.columns)
            return ((0, columns) for columns in code.cases(panel, panels.runs))

        is_padded = is_open(self.columns) and not unpacked
        if tiles.is_fixed and not is_padded:
            for height in tiles.heights(code, tile):
                offsets = rows(height)
                for start, columns in pieces():
                    sums = multiply(offsets, start, columns)
                    corner = (batch, first_row, panel * shape.columns + start)
                    self._store_tile(code, store, sums, corner, panels.widths(columns), shape.lanes)
            return
        offsets = rows(shape.rows)
        for start, columns in pieces():
            sums_of = partial(multiply, start=start, columns=columns)
            corner = (batch, first_row, panel * shape.columns + start)
            extent = (tile, code.let(panels.filled(panel)) if is_padded else columns)
            self._emit_any_height(code, store, shape, sums_of, offsets, corner, extent)

    def _emit_any_height(
        self,
        code: CpuBuilder,
        store: Store,
        shape: TileShape,
        multiply: Callable[[list[Expr]], list[list[Expr]]],
        rows: list[Expr],
        corner: Place,
        extent: tuple[Expr, Expr],
    ) -> None:
        """`extent` holds the row tile and the columns. A whole tile is stored from the registers
        if that is cheap. The others share one epilogue, by way of the stack."""
        (tile, columns), tiles, lanes = extent, self.row_tiles(shape), shape.lanes
        height, (tallest, *others) = code.let(tiles.height(tile)), tiles.possible_heights
        is_direct = isinstance(columns, int) and store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES
        dtype = sums_dtype(self.dtype, self.left.columns.dims or [(1, 1)])
        held = code.stack_array(dtype, tallest * shape.columns)
        for cover in tiles.covers(code, tile, single=True):
            sums = multiply(cover.rows(code, rows))
            if is_direct and cover.most == tallest:
                with code.when(cover.least == tallest or height == tallest):
                    widths = Panels(columns, shape).widths(columns)
                    self._store_tile(code, store, sums, corner, widths, lanes)
                if cover.least < tallest:
                    with code.when(height < tallest):
                        hold_tile(code, held, 0, shape.columns, sums[:-1])
            else:
                hold_tile(code, held, 0, shape.columns, sums)
        if others or not is_direct:
            with code.when(not is_direct or height < tallest), code.loop(height) as row:
                index = (corner[0], code.let(corner[1] + row), corner[2])
                store_held(code, store, (held, row * shape.columns), index, columns, lanes)

    def _rows_are_evenly_spaced(self, tiles: RowTiles) -> bool:
        rows, (height, *others) = self.left.rows, tiles.possible_heights
        if rows.is_linear or others:
            return rows.is_linear
        return exact_quotient(rows.dims[-1][0], height) is not None

    def _row_offsets(
        self, code: CpuBuilder, tiles: RowTiles, batch: Expr, first_row: Expr, height: int
    ) -> list[Expr]:
        rows, base = self.left.rows, offset_at(self.left.batch, batch)
        if self._rows_are_evenly_spaced(tiles):
            first = code.let(base + offset_at(rows, first_row))
            return [first + row * rows.inner_stride for row in range(height)]
        return [code.let(base + offset_at(rows, first_row + row)) for row in range(height)]

    def _store_tile(
        self,
        code: CpuBuilder,
        store: Store,
        sums: list[list[Expr]],
        corner: Place,
        widths: list[int],
        lanes: int,
    ) -> None:
        batch, first_row, first_column = corner

        def store_rows(first: Expr, rows: list[list[Expr]]) -> None:
            results = [narrow(v, n) for row in rows for v, n in zip(row, widths, strict=True)]
            places = itertools.product(range(len(rows)), range(len(widths)))
            indices = [(batch, first + row, first_column + at * lanes) for row, at in places]
            store.several(results, indices)

        if store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES:
            store_rows(first_row, sums)
            return
        held = code.stack_array(element_type(sums[0][0]), len(sums) * len(widths), lanes)
        for position, vector in enumerate(itertools.chain(*sums)):
            code.store(held, position, widen(vector, lanes))
        across = len(widths)
        for first, height in code.chunks(len(sums), max(store.together // across, 1)):
            starts = [(first + row) * across for row in range(height)]
            rows = [[code.load(held, start + v) for v in range(across)] for start in starts]
            store_rows(first_row + first, rows)


@lru_cache(maxsize=256)
def _row_tiles(rows: Access, limit: int) -> RowTiles:
    """Many configurations share a height, and arithmetic on open sizes is slow."""
    return RowTiles(rows.size, limit)


def store_held(
    code: CpuBuilder,
    store: Store,
    held: tuple[Buffer, Expr],
    index: Place,
    columns: Expr,
    lanes: int,
) -> None:
    """Finish one row of results, which lies at an offset in a buffer."""
    (buffer, offset), (batch, row, first_column) = held, index
    for at, width in code.vectors(columns, lanes):
        store(code.let(code.load(buffer, offset + at, width)), (batch, row, first_column + at))
