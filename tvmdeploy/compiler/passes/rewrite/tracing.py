"""Follows a tensor's elements through views, whatever the sizes are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node
from tvmdeploy.sizes import Shape, Size, fixed, product
from tvmdeploy.workloads.access import Access


@dataclass(frozen=True)
class Trace:
    """Each element has a number: `offset`, plus what each axis adds at the element's position."""

    axes: tuple[Access, ...]
    offset: Size = 0

    @staticmethod
    def of(shape: Shape, strides: Sequence[Size]) -> "Trace":
        return Trace(tuple(Access.of([dim]) for dim in zip(shape, strides, strict=True)))

    @staticmethod
    def row_major(shape: Shape) -> "Trace":
        return Trace.of(shape, [product(shape[axis + 1 :]) for axis in range(len(shape))])

    def through(self, views: Iterable[Node]) -> "Trace | None":
        """None if the numbers no longer have this form."""
        trace: Trace | None = self
        for view in views:
            trace = trace and trace._viewed(view)
        return trace

    def _viewed(self, node: Node) -> "Trace | None":
        match node.op:
            case ops.Transpose(order):
                return Trace(tuple(self.axes[axis] for axis in order), self.offset)
            case ops.Broadcast():
                axes = [Access()] * (node.output.rank - len(self.axes)) + list(self.axes)
                pairs = zip(axes, node.output.shape, strict=True)
                repeated = (own if own.dims else Access.of([(n, 0)]) for own, n in pairs)
                return Trace(tuple(repeated), self.offset)
            case ops.Slice(axis, picks):
                if not self.axes[axis].is_linear:
                    return None
                stride, axes = self.axes[axis].inner_stride, list(self.axes)
                axes[axis] = Access.of([(picks.length, stride * picks.step)])
                return Trace(tuple(axes), self.offset + picks.start * stride)
        if node.inputs[0].size != node.output.size:
            return None
        parts = Access.concat(self.axes).split(node.output.shape)
        return None if parts is None else Trace(tuple(parts), self.offset)


def listed(dims: Iterable[tuple[Size, Size]]) -> np.ndarray:
    """What these fixed lengths and strides add at each position."""
    numbers = np.zeros(1, np.int64)
    for length, stride in dims:
        numbers = np.add.outer(numbers, np.arange(fixed(length)) * fixed(stride)).ravel()
    return numbers
