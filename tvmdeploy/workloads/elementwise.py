"""Workloads whose epilogue does all the work."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size, product
from tvmdeploy.workloads.access import common_shape
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload


@dataclass(frozen=True)
class Elementwise(Workload):
    """Element-wise functions, copies and look-ups."""

    name = "elementwise"

    def domain(self, epilogue: Epilogue) -> Shape | None:
        return common_shape(epilogue.accesses)

    def accepts(self, epilogue: Epilogue) -> bool:
        return self.domain(epilogue) is not None and epilogue.output.access.inner_stride in (0, 1)


@dataclass(frozen=True)
class Border(Workload):
    """Fills the padding around a tensor, whose inside another kernel writes.

    `shape` is that of the padded tensor, in memory order. The epilogue supplies the value.
    """

    name = "border"
    shape: Shape
    widths: tuple[tuple[Size, Size], ...]

    def domain(self, epilogue: Epilogue) -> Shape:
        return (product(self.shape),)


@dataclass(frozen=True)
class Positions(Workload):
    """Each result is its own position, as an int32."""

    name = "positions"
    count: Size

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.count,)


@dataclass(frozen=True)
class Sizes(Workload):
    """Writes out a few sizes, as int64."""

    name = "sizes"
    values: tuple[Size, ...]

    def domain(self, epilogue: Epilogue) -> Shape:
        return (len(self.values), 1)
