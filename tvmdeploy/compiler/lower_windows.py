"""Chooses the template, and the layout, for convolutions and pooling."""

import math
from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.emitter import Emitter, Tensor
from tvmdeploy.compiler.image_layout import channels_last, outer_strides, with_channels_last
from tvmdeploy.compiler.lower_products import product_with
from tvmdeploy.compiler.lower_reductions import lower_reduce
from tvmdeploy.compiler.lower_winograd import lower_winograd, suits_winograd
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.ir import Shape
from tvmdeploy.graph.window import Window
from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.cpu.gemm import Gemm, Matrices
from tvmdeploy.kernels.cpu.integer import IntegerDepthwise, IntegerGemm
from tvmdeploy.kernels.cpu.integer_dots import GROUP
from tvmdeploy.kernels.cpu.sliding import Depthwise, Pool

# An image with this few channels is read as it comes, as transposing it would cost more.
_MAX_PLANAR_CHANNELS = 8
_MIN_VECTOR_CHANNELS = 4


def lower_pool(emitter: Emitter, x: Tensor, window: Window, function: str, shape: Shape) -> View:
    x = emitter.forward(x)
    if (
        shape[1] < _MIN_VECTOR_CHANNELS
        and window[-1].stride == 1
        and x.dtype in ("float32", "float64")
    ):
        return _pool_along_rows(emitter, x, window, function)
    x = with_channels_last(emitter, x)
    order = channels_last(len(shape))
    template = Pool(x.dtype, shape[0], window, shape[1], outer_strides(x), function)
    return emitter.run(template, [x], View.new(x.dtype, shape, order), order)


def _pool_along_rows(emitter: Emitter, x: View, window: Window, function: str) -> View:
    """One axis at a time, with the vectors along the rows, for too few channels to fill one."""
    x = emitter.pad(x, _pad_widths(window), -math.inf if function == "max" else 0, x.axes)
    for at, axis in enumerate(window, 2):
        shape, strides = list(x.shape), list(x.strides)
        shape[at], strides[at] = axis.outputs, x.strides[at] * axis.stride
        windows = View(x.block, (*shape, axis.taps), (*strides, x.strides[at] * axis.dilation))
        x = emitter.reshape(lower_reduce(emitter, windows, [len(shape)], function), tuple(shape))
    return x


def _pad_widths(window: Window) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), *((axis.pad_before, max(axis.pad_after, 0)) for axis in window)]


def lower_conv(
    emitter: Emitter, x: Tensor, weight: Tensor, window: Window, groups: int, shape: Shape
) -> View:
    x = emitter.forward(x)
    output = View.new(x.dtype, shape, channels_last(len(shape)))
    if groups > 1 and weight.shape[1] == 1:
        return _depthwise(emitter, x, weight, window, output)
    if (
        groups == 1
        and isinstance(weight, np.ndarray)
        and suits_winograd(emitter, x, weight, window)
    ):
        return lower_winograd(emitter, x, weight, window, output)
    return _direct(emitter, x, weight, window, groups, output)


def lower_integer_conv(
    emitter: Emitter, x: View, weight: Tensor, shape: Shape, window: Window, groups: int, zero: int
) -> View:
    assert isinstance(weight, np.ndarray)
    output = View.new("int32", shape, channels_last(len(shape)))
    if weight.dtype == np.int16:
        return _depthwise(emitter, x, weight, window, output, zero)
    last = window[-1]
    is_planar = x.shape[1] <= _MAX_PLANAR_CHANNELS and x.memory_order()[-1] != 1
    if is_planar and last.dilation == 1:
        # Taps of weight 0 round each row of the window up to whole groups of bytes.
        weight = np.pad(weight, [*[(0, 0)] * (weight.ndim - 1), (0, -last.taps % GROUP)])
        window = (*window[:-1], replace(last, taps=weight.shape[-1]))
    return _direct(emitter, x, weight, window, groups, output, zero)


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
    template = Depthwise(x.dtype, batch, window, filters, outer_strides(x))
    if zero is not None:
        template = IntegerDepthwise("int32", batch, window, filters, outer_strides(x), zero=zero)
    taps_first = weight.transpose([*range(1, len(weight.shape)), 0])
    if isinstance(taps_first, np.ndarray):
        return emitter.run(template, [x], output, order, taps_first)
    return emitter.run(template, [x, emitter.row_major(taps_first)], output, order)


def _padded(emitter: Emitter, x: View, window: Window, fill: int) -> View:
    """The input with real zeros around it, which its producer usually writes in place."""
    planar = x.shape[1] <= _MAX_PLANAR_CHANNELS
    widths = _pad_widths(window)
    if not any(before or after for before, after in widths):
        return x if planar else with_channels_last(emitter, x)
    return emitter.pad(x, widths, fill, x.memory_order() if planar else channels_last(len(x.shape)))


def _direct(
    emitter: Emitter,
    x: View,
    weight: Tensor,
    window: Window,
    groups: int,
    output: View,
    zero: int | None = None,
) -> View:
    """A `zero` makes it a product of integers."""
    x = _padded(emitter, x, window, zero or 0)
    batch, filters, *spatial = output.shape
    channels, columns = weight.shape[1], filters // groups
    along = list(zip(window, x.strides[2:], strict=True))
    rows = [(batch, x.strides[0]), *((axis.outputs, axis.stride * s) for axis, s in along)]
    depth = [(channels, x.strides[1]), *((axis.taps, axis.dilation * s) for axis, s in along)]
    # The sum runs through the input in memory order, and the weights are arranged to match.
    order = sorted(range(len(depth)), key=lambda dim: -depth[dim][1])
    left = Matrices(
        Access.of([(groups, channels * x.strides[1])]),
        Access.of(rows),
        Access.of(depth[dim] for dim in order),
    )
    grouped_shape = (groups, columns, *weight.shape[1:])
    depth_axes = [2 + dim for dim in order]
    by_group = emitter.reshape(output, (batch, groups, columns, *spatial))
    walk = [1, 0, *by_group.axes[3:], 2]
    which = Access.of([(groups, 1)])
    if isinstance(weight, np.ndarray):
        matrices = weight.reshape(grouped_shape).transpose(0, *depth_axes, 1)
        matrices = matrices.reshape(groups, -1, columns)
        if zero is None:
            template = product_with(emitter, x.dtype, left, which, matrices, "conv")
        else:
            template = IntegerGemm.of(emitter.machine, left, which, matrices, "conv")
        emitter.run(template, [x], by_group, walk, matrices)
    else:
        weight = emitter.reshape(emitter.forward(weight), grouped_shape)
        right = Matrices(weight.access([0]), weight.access(depth_axes), weight.access([1]))
        template = Gemm(x.dtype, left, columns, which, right, name="conv")
        emitter.run(template, [x, weight], by_group, walk)
    return output
