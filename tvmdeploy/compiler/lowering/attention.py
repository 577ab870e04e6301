"""Lowers attention over a cache, whose keys and values are read where they lie."""

from collections.abc import Sequence

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.sizes import Shape
from tvmdeploy.workloads.grouped_attention import GroupedAttention
from tvmdeploy.workloads.products import Matrices


def lower_attend(
    emitter: Emitter, op: ops.Attend, operands: Sequence[Tensor], shape: Shape
) -> View:
    views = [emitter.forward(each) for each in operands]
    views[:3] = [x if x.is_contiguous_on(2) else emitter.row_major(x) for x in views[:3]]
    heads, rows, _ = shape
    bias, range_stride = None, views[4].broadcast((rows,)).strides[0] if views[3:] else 0
    if views[3:]:
        bias = _matrices(views[3].broadcast((heads, rows, views[1].shape[1])))
    queries, keys, values = map(_matrices, views[:3])
    workload = GroupedAttention(
        queries, keys, values, op.scale, op.cap, op.zeroes_nan, bias, range_stride
    )
    # Models join the heads of each row next.
    return emitter.run(workload, views, View.new("float32", shape, (1, 0, 2)), range(3))


def _matrices(view: View) -> Matrices:
    return Matrices(*(view.access([axis]) for axis in view.axes))
