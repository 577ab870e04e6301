"""Work-items that share a tile of sums, each adding up a part of the terms."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.opencl.builder import OpenClBuilder
from tvmdeploy.backends.tir.expressions import Expr, as_index, remainder
from tvmdeploy.sizes import Size, ceil_div, round_up


@dataclass(frozen=True)
class TileShare:
    code: OpenClBuilder
    parts: int = 1
    part: Expr = 0
    tiles: int = 1  # in a work-group
    tile: Expr = 0
    stores: Expr = True

    @staticmethod
    @contextmanager
    def for_each(
        code: OpenClBuilder, grid: Sequence[Size], group: Sequence[int], parts: int
    ) -> Iterator[tuple["TileShare", list[Expr]]]:
        """Up to `parts` work-items for each tile of `grid`, which is (across, down, batch).

        Neighbouring items take the same part of neighbouring tiles.
        """
        if parts == 1:
            with code.launch(grid, (*group, 1)) as place:
                yield TileShare(code), place
            return
        across, down, batches = grid
        columns, rows, parts = code.fitted_group((across, down, parts), (*group, parts))
        # Every item has to reach the barrier, so those beyond the edge repeat the last tile.
        padded = (round_up(across, columns), ceil_div(down, rows) * rows * parts, batches)
        with code.launch(padded, (columns, rows * parts, 1)) as (x, y, batch):
            block, part, row = code.unravel(y, (ceil_div(down, rows), parts, rows))
            x, y = as_index(x), as_index(code.let(block * rows + row))
            tile = code.let(row * columns + remainder(x, columns))
            stores = tirx.all(as_index(part) < 1, x < across, y < down)
            place = [code.let(tirx.min(x, across - 1)), code.let(tirx.min(y, down - 1)), batch]
            yield TileShare(code, parts, part, rows * columns, tile, stores), place

    def total_for_all(self, own: Expr) -> Expr:
        """The sum of all the parts, which is the same in each of their work-items."""
        if self.parts == 1:
            return own
        code = self.code
        held = code.shared_array(str(own.ty.dtype), self.parts * self.tiles)
        code.store(held, self.part * self.tiles + self.tile, own)
        code.barrier()
        total = code.variable(code.load(held, self.tile))
        with code.loop(self.parts, 1) as part:
            total.set(total.get() + code.load(held, part * self.tiles + self.tile))
        return total.get()

    @contextmanager
    def totals(self, sums: list[list[Expr]]) -> Iterator[list[list[Expr]]]:
        """The sums of all the parts, in the one work-item that is to store them."""
        code = self.code
        if self.parts == 1:
            with code.when(self.stores):
                yield sums
            return
        vectors = [vector for row in sums for vector in row]
        items = self.parts * self.tiles
        held = code.shared_array(str(vectors[0].ty.dtype), len(vectors) * items)
        for number, vector in enumerate(vectors):
            code.store(held, number * items + self.part * self.tiles + self.tile, vector)
        code.barrier()
        with code.when(self.stores):
            totals = [code.variable(vector) for vector in vectors]
            with code.loop(self.parts, 1) as part:
                for number, total in enumerate(totals):
                    other = code.load(held, number * items + part * self.tiles + self.tile)
                    total.set(total.get() + other)
            each = iter(totals)
            yield [[code.let(next(each).get()) for _ in row] for row in sums]
