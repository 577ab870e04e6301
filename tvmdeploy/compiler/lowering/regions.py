"""Lowers RoiAlign, which reads and writes channels-last memory."""

from collections.abc import Sequence

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.sizes import Shape, fixed
from tvmdeploy.workloads.regions import RoiAlign

_CHANNELS_LAST = (0, 2, 3, 1)


def lower_roi_align(
    emitter: Emitter, op: ops.RoiAlign, operands: Sequence[Tensor], shape: Shape
) -> View:
    x, *others = (each if isinstance(each, View) else each.copy() for each in operands)
    x = emitter.view(x, _CHANNELS_LAST)
    if not x.transpose(_CHANNELS_LAST).is_row_major:
        x = emitter.copy_in_order(x, _CHANNELS_LAST)
    pixels, bins = x.transpose(_CHANNELS_LAST), (fixed(shape[2]), fixed(shape[3]))
    workload = RoiAlign(x.dtype, pixels.shape, shape[0], bins, op.samples, op.is_max)
    output = View.new(x.dtype, shape, _CHANNELS_LAST)
    return emitter.run(workload, [pixels, *map(emitter.row_major, others)], output, _CHANNELS_LAST)
