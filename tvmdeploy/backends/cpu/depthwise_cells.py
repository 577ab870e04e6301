"""How an integer depthwise convolution uses dot products, which sum within a lane.

A cell is a small block of one channel's pixels that fills a 32-bit lane. Each is interleaved once,
and serves every window that covers it. Output lines whose windows start at different heights in
the same cells are the phases of one step, and differ only in their weights.
"""

import itertools
from dataclasses import dataclass

from tvmdeploy.backends.tir.expressions import Expr
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Size, ceil_div, typical

# The cost of interleaving one vector of cells, in dot products.
_INTERLEAVING = 3


@dataclass(frozen=True)
class Cells:
    y: WindowAxis
    x: WindowAxis
    height: int
    width: int  # it divides the stride, so all windows of a line start at the edge of a cell
    pitch: int  # in taps, from one row of cells to the next; rows overlap if it is under `height`
    phases: int

    @staticmethod
    def best(y: WindowAxis, x: WindowAxis, size: int) -> "Cells":
        """The cheapest arrangement of cells of `size` pixels."""
        widths = (1, 2) if x.stride % 2 == 0 and x.dilation == 1 else (1,)
        options = [
            Cells(y, x, size // width, width, pitch, phases)
            for width, phases in itertools.product(widths, (1, 2, 4) if y.dilation == 1 else (1,))
            for pitch in range(1, size // width + 1)
        ]
        return min(options, key=lambda cells: (cells.cost, not cells.is_regular))

    @property
    def steps(self) -> Size:
        return ceil_div(self.y.outputs, self.phases)

    @property
    def rows(self) -> int:
        """The rows of cells that one step reads."""
        lines = (self.phases - 1) * self.y.stride + self.y.taps
        return 1 + max(ceil_div(lines - self.height, self.pitch), 0)

    @property
    def new_rows(self) -> int:
        """Those of them that the step before it did not."""
        moved, rest = divmod(self.phases * self.y.stride, self.pitch)
        return self.rows if rest or self.y.dilation > 1 else min(moved, self.rows)

    @property
    def is_regular(self) -> bool:
        """Whether the rows of all steps are evenly spaced."""
        return self.y.dilation == 1 and self.new_rows * self.pitch == self.phases * self.y.stride

    def stay_in_registers(self, vectors: int, registers: int) -> bool:
        """Whether all the weights of a tile that is `vectors` deep do, from tile to tile."""
        return self.rows * self.columns * vectors <= registers * 3 // 10

    def rows_of(self, steps: Expr) -> Expr:
        return self.rows + (steps - 1) * self.new_rows

    @property
    def lines(self) -> int:
        """The input lines that one step's cells span."""
        return ((self.rows - 1) * self.pitch + self.height - 1) * self.y.dilation + 1

    @property
    def shared_lines(self) -> int:
        """Those of them that the step before it spans too."""
        return max(self.lines - self.phases * self.y.stride, 0)

    @property
    def columns(self) -> int:
        """The cells of a row that one window reads."""
        return ceil_div(self.x.taps, self.width)

    @property
    def cost(self) -> float:
        """For one vector of channels of one image, in dot products."""
        steps, outputs = typical(self.steps), typical(self.x.outputs)
        inputs = self.rows_of(steps) * typical(self.x.reach) / self.width
        weights = self.phases * self.rows * self.columns
        products = typical(self.y.outputs) * outputs * self.rows * self.columns
        return products + _INTERLEAVING * (inputs + weights)

    def members(self) -> list[tuple[int, int]]:
        """The line and the pixel of each element of a cell."""
        return list(itertools.product(range(self.height), range(self.width)))

    def tap(self, phase: int, row: int, line: int) -> int | None:
        """The vertical tap that weighs this line of a cell. The last row to hold a line has it."""
        tap = row * self.pitch + line - phase * self.y.stride
        is_own = line < self.pitch or row == self.rows - 1
        return tap if is_own and 0 <= tap < self.y.taps else None
