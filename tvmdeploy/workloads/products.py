"""Matrix products: GEMM, batched matmul, and direct, 1x1 and grouped convolution.

The left matrix is read in place through any strides. A convolution is therefore the product of a
sliding-window view of its input with its weights, and needs no im2col copy.
"""

from dataclasses import dataclass, field

import numpy as np

from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Shape, Size, is_open
from tvmdeploy.workloads.access import Access, SharedAxis, shared_axes
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.integer_winograd import IntegerWinograd
from tvmdeploy.workloads.workload import HINT, Workload

DOT_BYTES = 4  # the 8-bit products that one 32-bit lane sums at a time
_MIN_DOT_RUN = 4


@dataclass(frozen=True)
class Matrices:
    """A strided stack of matrices."""

    batch: Access
    rows: Access
    columns: Access


@dataclass(frozen=True)
class TileShape:
    """Accumulators: `rows` by `vectors` registers of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def narrower(weight: np.ndarray, dtype: str) -> str | None:
    """The weight's type, if it is stored narrower than the arithmetic in `dtype`."""
    return None if weight.dtype.name == dtype else weight.dtype.name


@dataclass(frozen=True)
class Gemm(Workload):
    """result[batch, row, column] = sum of left[batch, row, k] * right[which[batch], k, column]."""

    dtype: str
    left: Matrices
    columns: Size
    which: Access
    right: Matrices | None = None  # None for a constant [count, depth, columns], packed ahead
    name: str = "gemm"
    # The type of a constant right matrix that has 16 bits, and is widened as it is loaded.
    stored_as: str | None = field(default=None, kw_only=True)

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.left.batch.size, self.left.rows.size, self.columns)

    @property
    def depth(self) -> Size:
        return self.left.columns.size

    @property
    def flops(self) -> Size:
        return 2 * self.left.batch.size * self.left.rows.size * self.columns * self.depth

    @property
    def details(self) -> str:
        return f"depth {self.depth}"


class DenseGemm(Gemm):
    """A float32 product with one dense, constant matrix, which Strassen's algorithm may compute."""


class PlanarConv(Gemm):
    """A convolution with its vectors along the lines of a planar input.

    The weights are the left matrix, and each line of windows a right one, which is never packed.
    """


@dataclass(frozen=True)
class IntegerGemm(Gemm):
    """A product of 8-bit tensors and constant int8 weights, summed exactly in int32."""

    dot: str = ""  # the back end's name for instructions that are exact with these weights
    # Whether they suit an order of the depth in which faster instructions are exact too.
    reordered: bool = field(default=False, metadata=HINT)
    winograd: IntegerWinograd | None = field(default=None, metadata=HINT)  # gives the same sums


@dataclass(frozen=True)
class ClippedConv(Gemm):
    """A convolution that skips the taps which fall on padding, and so reads no padded copy.

    `left` is as if the input were padded: its depth is the taps, then contiguous channels.
    """

    window: Window = ()
    images: Size = 1
    strides: Shape = ()  # of the input's images, and of its spatial axes


@dataclass(frozen=True)
class NarrowGroups(Gemm):
    """A convolution whose groups each have `group` channels and as many filters.

    Several groups share a vector. `left.columns` holds only the taps.
    """

    group: int = 1

    @staticmethod
    def arrange(weight: np.ndarray) -> np.ndarray:
        """[filter, channel of the group, taps...] to [1, tap and accumulator, input channel]."""
        filters, group = weight.shape[:2]
        lane = np.arange(filters)
        diagonals = weight.reshape(filters, group, -1)[
            lane ^ np.arange(group)[:, None], lane % group
        ]
        return diagonals.transpose(2, 0, 1).reshape(1, -1, filters)

    @property
    def depth(self) -> Size:
        return self.left.columns.size * self.group


@dataclass(frozen=True)
class Dots(Workload):
    """result[batch, row, column] = sum of left[batch, row, k] * right[batch, column, k].

    In float32. Both are read in place, and either may hold 16-bit weights.
    """

    left: Matrices
    right: Matrices
    name: str = "gemm"
    stored_as: str | None = None

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.left.batch.size, self.left.rows.size, self.columns)

    @property
    def columns(self) -> Size:
        return self.right.rows.size

    @property
    def depth(self) -> Size:
        return self.left.columns.size

    @property
    def flops(self) -> Size:
        return 2 * self.left.batch.size * self.left.rows.size * self.columns * self.depth

    @property
    def depth_axes(self) -> list[SharedAxis]:
        return shared_axes(self.left.columns, self.right.columns) or [(1, 0, 0)]

    @property
    def is_possible(self) -> bool:
        run, *strides = self.depth_axes[-1]
        # Each open side multiplies the code by the number of its tails.
        is_plain = not (is_open(self.left.rows.size) and is_open(self.columns))
        return is_plain and isinstance(run, int) and run >= _MIN_DOT_RUN and strides == [1, 1]
