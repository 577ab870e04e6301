"""How a kernel lays out a left matrix that it computes itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.expressions import Expr, quotient, remainder
from tvmdeploy.backends.tir.tiling import RowTiles
from tvmdeploy.workloads.access import Access


@dataclass(frozen=True)
class LeftPanels:
    """[tile, run of the depth, row, element of the run]. Every tile has room for `rows`.

    With short runs, tile after tile is read as one stream, which the hardware fetches in time.
    Whole rows are several streams, each of which ends just as it has been noticed.
    """

    rows: int
    depth: int
    run: int

    @staticmethod
    def of(machine: Machine, rows: int, depth: int, run: int, part: int) -> "LeftPanels":
        """The depth is written and read in parts, which start at multiples of `part`."""
        is_cut = not machine.multiplies_by_lane and part % run == 0
        return LeftPanels(rows, depth, run if is_cut else depth)

    def row(self, tile: Expr, row: Expr) -> Expr:
        """Where a row of a tile starts."""
        return tile * (self.rows * self.depth) + row * self.run

    def along(self, element: Expr) -> Expr:
        """The offset of an element from the start of its row."""
        if self.run == self.depth:
            return element
        return quotient(element, self.run) * (self.run * self.rows) + remainder(element, self.run)

    def walk(self, length: int) -> Access:
        """So many elements of a row, from the start of a part."""
        if self.run == self.depth:
            return Access.of([(length, 1)])
        return Access.of([(length // self.run, self.run * self.rows), (self.run, 1)])

    def each_row(
        self, code: CpuBuilder, tiles: RowTiles, tile: Expr, first_tile: Expr = 0
    ) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a tile's rows: their numbers, and their starts after that of `first_tile`."""
        first = code.let(tiles.first_row(tile))
        with code.loop(code.let(tiles.height(tile))) as row:
            yield code.let(first + row), code.let(self.row(tile - first_tile, row))
