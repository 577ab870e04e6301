"""Blocks of memory and strided views of them.

As in numpy, a transpose, slice or broadcast only changes a view, and so do most reshapes.
An open stride is never negative, since its sign could not be told.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.backends.packing import Packed
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Shape, Size, Span, is_open, product, typical
from tvmdeploy.workloads.access import Access, pitch
from tvmdeploy.workloads.epilogue import Operand

_LONG_RUN = 8


@dataclass(eq=False)
class Block:
    """The memory of one tensor. `shape` is in memory order; a stored weight has `data`."""

    dtype: str
    shape: Shape
    data: np.ndarray | None = field(default=None, repr=False)
    device: str = "cpu"
    # How a weight is packed. Without `data`, its reader's `derivations` fill it at load.
    packed: Packed | None = field(default=None, repr=False)

    @staticmethod
    def holding(data: np.ndarray) -> "Block":
        return Block(data.dtype.name, data.shape, data)

    @staticmethod
    def to_hold(packed: Packed) -> "Block":
        return Block(packed.dtype, (packed.size,), packed=packed)

    @property
    def is_weight(self) -> bool:
        return self.data is not None or self.packed is not None

    @property
    def is_derived(self) -> bool:
        return self.data is None and self.packed is not None

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def whole(self) -> "Region":
        return Region(self, 0, self.size)


@dataclass(frozen=True)
class Region:
    """The run of elements that a kernel receives as one argument."""

    block: Block
    start: Size
    count: Size

    @property
    def argument(self) -> tuple[str, Size]:
        return (self.block.dtype, self.count)


@dataclass(frozen=True)
class View:
    block: Block
    shape: Shape
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def new(dtype: str, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """A view of a new block whose axes lie in `order`, outermost first."""
        check_tensor(shape, dtype)
        order = range(len(shape)) if order is None else order
        block = Block(dtype, tuple(shape[axis] for axis in order))
        return View.of(block).transpose(np.argsort(order).tolist())

    @staticmethod
    def of(block: Block) -> "View":
        strides = tuple(product(block.shape[axis + 1 :]) for axis in range(len(block.shape)))
        return View(block, block.shape, strides)

    @property
    def dtype(self) -> str:
        return self.block.dtype

    @property
    def axes(self) -> range:
        return range(len(self.shape))

    @property
    def region(self) -> Region:
        start: Size = self.offset
        count: Size = 1
        for length, stride in zip(self.shape, self.strides, strict=True):
            reach = (length - 1) * stride
            if _is_backward(stride):
                start, count = start + reach, count - reach
            else:
                count += reach
        return Region(self.block, start, count)

    @property
    def runs_forward(self) -> bool:
        return self.region.start == self.offset

    @property
    def is_row_major(self) -> bool:
        return self.access(self.axes).is_contiguous

    def is_contiguous_on(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def access(self, axes: Sequence[int]) -> Access:
        return Access.of((self.shape[axis], self.strides[axis]) for axis in axes)

    def operand(self, order: Sequence[int]) -> Operand:
        region = self.region
        return Operand(self.dtype, region.count, self.access(order), self.offset - region.start)

    def memory_order(self) -> list[int]:
        """The axes, outermost first. One that takes no memory follows the axis before it."""
        moving = [a for a in self.axes if self.shape[a] not in (0, 1) and self.strides[a]]
        order = sorted(moving, key=lambda axis: -pitch(self.strides[axis]))
        for axis in self.axes:
            if axis not in moving:
                order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return order

    def transpose(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(each[a] for a in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> "View":
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def slice(self, axis: int, picks: range | Span) -> "View":
        shape, strides, picks = list(self.shape), list(self.strides), Span.of(picks)
        shape[axis] = picks.length
        assert picks.step > 0 or not is_open(strides[axis])
        strides[axis] *= picks.step
        offset = self.offset + picks.start * self.strides[axis]
        return View(self.block, tuple(shape), tuple(strides), offset)

    def reshape(self, shape: Shape) -> "View | None":
        """None if the elements are not evenly spaced on each of the new axes."""
        if product(shape) != product(self.shape):
            return self._respelled(shape)
        axes = self.access(self.axes).split(shape)
        if axes is None or not all(axis.is_linear for axis in axes):
            return None
        strides = tuple(axis.inner_stride for axis in axes)
        if any(map(_is_backward, self.strides)) and is_open(strides):
            return None
        return replace(self, shape=shape, strides=strides)

    def _respelled(self, shape: Shape) -> "View | None":
        """For a shape with as many elements by a run's checks, but not by arithmetic."""
        if self.is_row_major:
            return replace(View.of(Block(self.dtype, shape)), block=self.block, offset=self.offset)
        return None

    def equated(self, shape: Shape) -> "View":
        """For a shape whose every axis equals this view's, by a run's checks."""
        order = self.memory_order()
        if not self.access(order).is_contiguous:
            return replace(self, shape=shape)
        return replace(View.new(self.dtype, shape, order), block=self.block, offset=self.offset)

    def order_for_reshape(self, shape: Shape) -> list[int]:
        """The memory order nearest to this view's own in which `reshape` succeeds."""
        if product(shape) != product(self.shape):
            return list(self.axes)
        cuts = {product(shape[:axis]) for axis in range(len(shape) + 1)}
        groups: list[list[int]] = []
        for axis in self.axes:
            if product(self.shape[:axis]) in cuts:
                groups.append([])
            groups[-1].append(axis)

        def widest_stride(group: list[int]) -> float:
            return (
                max((pitch(self.strides[a]) for a in group if self.shape[a] != 1), default=0)
                or math.inf
            )

        def rank(group: list[int]) -> tuple[bool, float]:
            # A long contiguous run stays innermost, so that its producer can make the copy.
            ends_in_run = (
                self.strides[group[-1]] == 1 and typical(self.shape[group[-1]]) >= _LONG_RUN
            )
            return ends_in_run, -widest_stride(group)

        return [axis for group in sorted(groups, key=rank) for axis in group]


def _is_backward(stride: Size) -> bool:
    return isinstance(stride, int) and stride < 0
