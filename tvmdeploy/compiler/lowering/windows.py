"""Chooses the workload, and the layout, for convolutions and pooling."""

import math

import numpy as np

from tvmdeploy.compiler.lowering.direct import lower_direct, pad_widths
from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.lowering.image_layout import (
    channels_last,
    outer_strides,
    with_channels_last,
)
from tvmdeploy.compiler.lowering.reductions import lower_reduce
from tvmdeploy.compiler.lowering.winograd import lower_winograd, pick_winograd
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Shape, at_most
from tvmdeploy.workloads.windows import BytePool, Depthwise, IntegerDepthwise, Pool

_MIN_VECTOR_CHANNELS = 4


def lower_pool(emitter: Emitter, x: Tensor, window: Window, function: str, shape: Shape) -> View:
    x = emitter.forward(x)
    if (
        at_most(shape[1], _MIN_VECTOR_CHANNELS - 1)
        and window[-1].stride == 1
        and x.dtype in ("float32", "float64")
    ):
        return _pool_along_rows(emitter, x, window, function)
    x = with_channels_last(emitter, x)
    order = channels_last(len(shape))
    workload = Pool(x.dtype, shape[0], window, shape[1], outer_strides(x), function)
    return emitter.run(workload, [x], View.new(x.dtype, shape, order), order)


def lower_byte_pool(emitter: Emitter, x: View, op: ops.BytePool, shape: Shape, dtype: str) -> View:
    x, order = with_channels_last(emitter, x), channels_last(len(shape))
    workload = BytePool(dtype, shape[0], op.window, shape[1], outer_strides(x), "sum", op.zero)
    return emitter.run(workload, [x], View.new(dtype, shape, order), order)


def _pool_along_rows(emitter: Emitter, x: View, window: Window, function: str) -> View:
    """One axis at a time, with the vectors along the rows, for too few channels to fill one."""
    x = emitter.pad(x, pad_widths(window), -math.inf if function == "max" else 0, x.axes)
    for at, axis in enumerate(window, 2):
        shape, strides = list(x.shape), list(x.strides)
        shape[at], strides[at] = axis.outputs, x.strides[at] * axis.stride
        windows = View(x.block, (*shape, axis.taps), (*strides, x.strides[at] * axis.dilation))
        x = emitter.reshape(lower_reduce(emitter, windows, [len(shape)], function), tuple(shape))
    return x


def lower_conv(
    emitter: Emitter, x: Tensor, weight: Tensor, window: Window, groups: int, shape: Shape
) -> View:
    x = emitter.forward(x)
    output = View.new(x.dtype, shape, channels_last(len(shape)))
    if groups > 1 and weight.shape[1] == 1:
        return _depthwise(emitter, x, weight, window, output)
    if isinstance(weight, np.ndarray) and (fast := pick_winograd(emitter, x, weight, window)):
        return lower_winograd(emitter, fast, x, weight, output)
    return lower_direct(emitter, x, weight, window, groups, output)


def lower_integer_conv(
    emitter: Emitter, x: View, weight: Tensor, shape: Shape, window: Window, groups: int, zero: int
) -> View:
    assert isinstance(weight, np.ndarray)
    output = View.new("int32", shape, channels_last(len(shape)))
    if weight.dtype == np.int16:
        weight = emitter.backend.integer_taps(weight)
        return _depthwise(emitter, x, weight, window, output, zero)
    return lower_direct(emitter, x, weight, window, groups, output, zero)


def _depthwise(
    emitter: Emitter, x: View, weight: Tensor, window: Window, output: View, zero: int | None = None
) -> View:
    batch, channels, *spatial = x.shape
    filters, order = output.shape[1], channels_last(len(x.shape))
    if filters != channels:  # each channel feeds several filters
        repeated = emitter.reshape(x, (batch, channels, 1, *spatial))
        repeated = repeated.broadcast((batch, channels, filters // channels, *spatial))
        repeated = emitter.copy_in_order(repeated, [0, *repeated.axes[3:], 1, 2])
        x = emitter.reshape(repeated, (batch, filters, *spatial))
    x = with_channels_last(emitter, x)
    workload = Depthwise(x.dtype, batch, window, filters, outer_strides(x))
    if zero is not None:
        workload = IntegerDepthwise("int32", batch, window, filters, outer_strides(x), zero=zero)
    taps_first = weight.transpose([*range(1, len(weight.shape)), 0])
    if isinstance(taps_first, np.ndarray):
        return emitter.run(workload, [x], output, order, taps_first)
    return emitter.run(workload, [x, emitter.row_major(taps_first)], output, order)
