"""Follows a chain of reshapes and transposes to its end, so that it takes one copy at most.

Cutting an image into patches often merges its channels with its rows on the way. A copy there
would also leave the channels outermost for every step that follows.
"""

from tvmdeploy.compiler.lowering.emitter import Emitter
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node
from tvmdeploy.sizes import Shape
from tvmdeploy.workloads.access import Access

_REGROUPING = ops.Reshape | ops.Transpose


class Regrouping:
    def __init__(self, graph: Graph, emitter: Emitter) -> None:
        self._emitter = emitter
        self._passing = {
            value
            for value, (reader, *others) in graph.readers().items()
            if reader and isinstance(reader.op, _REGROUPING) and not others
        }

    def lower(self, node: Node, x: View) -> View:
        """Inside a chain, a view has its value's elements in order, but perhaps on finer axes."""
        source, result = node.inputs[0], node.output
        if isinstance(node.op, ops.Respell):
            return self._reshape(x, source.shape).equated(result.shape)
        if isinstance(node.op, ops.Transpose):
            if x.shape != source.shape and (axes := x.access(x.axes).split(source.shape)):
                x = _along(x, [axes[axis] for axis in node.op.order])
            else:
                x = self._reshape(x, source.shape).transpose(node.op.order)
        if result in self._passing and source.size == result.size:
            return x.reshape(result.shape) or x
        return self._reshape(x, result.shape)

    def _reshape(self, x: View, shape: Shape) -> View:
        return x if x.shape == shape else self._emitter.reshape(x, shape)


def _along(x: View, axes: list[Access]) -> View:
    shape, strides = zip(*(dim for axis in axes for dim in axis.dims or [(1, 0)]), strict=True)
    return View(x.block, shape, strides, x.offset)
