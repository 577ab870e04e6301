"""Workloads whose every step depends on the one before."""

from dataclasses import dataclass

from tvmdeploy.graph.cell import Cell
from tvmdeploy.sizes import Shape, Size, product
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import TileShape
from tvmdeploy.workloads.workload import Workload


@dataclass(frozen=True)
class Recurrent(Workload):
    """Gives [steps + states, batch, direction, unit]: each step's result, then the final states.

    Its inputs are the input's share [step, batch, direction, gate, unit]; the first states
    [state, batch, direction, unit]; for each phase, weights [direction, panel, unit, vector, gate,
    lane]; then any `extras` [direction, extra, unit], and any lengths [batch].
    """

    name = "recurrent"

    dtype: str
    cell: Cell
    steps: Size
    batch: Size
    hidden: int
    tile: TileShape  # for which the weights are packed; its `vectors` count those of one gate
    extras: int  # an LSTM's peepholes, or the bias inside a GRU's reset
    has_lengths: bool

    @property
    def plane(self) -> tuple[Size, int, int]:
        return (self.batch, len(self.cell.directions), self.hidden)

    @property
    def flops(self) -> Size:
        return 2 * self.steps * product(self.plane) * self.cell.gates * self.hidden

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.steps + self.cell.states, *self.plane)


@dataclass(frozen=True)
class IntegerLstm(Workload):
    """Like `Recurrent` in float32, but the state is quantized at each step.

    After the first states come factors [direction, gate, 3, unit]: the weights' scale, their zero
    point, and their sum without it. Then any peepholes, any lengths, and the int8 weights
    [direction, gate, unit, unit of the state].
    """

    name = "int_lstm"

    cell: Cell
    steps: Size
    batch: Size
    hidden: int
    dot: str  # as in `IntegerGemm`
    has_peepholes: bool
    has_lengths: bool

    @property
    def plane(self) -> tuple[Size, int, int]:
        return (self.batch, len(self.cell.directions), self.hidden)

    @property
    def flops(self) -> Size:
        return 2 * self.steps * product(self.plane) * self.cell.gates * self.hidden

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.steps + self.cell.states, *self.plane)


@dataclass(frozen=True)
class Compact(Workload):
    """The positions of a mask's true elements, zeros up to `size`, and then their count."""

    name = "compact"

    size: Size

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.size + 1,)


@dataclass(frozen=True)
class Suppress(Workload):
    """Non-maximum suppression: for each image and class the boxes kept, best first, then -1s.

    Its inputs are corners [image, box, (low y, low x, high y, high x)]; scores, and whether each
    is high enough, both [image, class, box]; the largest overlap allowed; and the most to keep.
    """

    name = "suppress"

    images: Size
    classes: Size
    boxes: Size
    bound: Size

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.images, self.classes, self.bound)


@dataclass(frozen=True)
class Scatter(Workload):
    """A table [row, width], with updates [update, width] applied in order at their rows [update].

    Its inputs are the table, the rows and the updates. Without a `function`, updates replace.
    """

    name = "scatter"

    dtype: str
    rows: Size
    updates: Size
    width: Size
    function: str | None

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.rows, self.width)
