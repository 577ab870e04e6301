"""Chooses the workload for a direct convolution: the product of a view of windows with weights."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.lowering.image_layout import (
    channels_last,
    outer_strides,
    with_channels_last,
)
from tvmdeploy.compiler.lowering.products import (
    MAX_DOT_SIDE,
    can_use,
    integer_product,
    prefers,
    product_with,
)
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.window import Window, WindowAxis
from tvmdeploy.sizes import Size, at_most, fixed, is_open, maximum, product, typical, upper
from tvmdeploy.workloads.access import Access, pitch
from tvmdeploy.workloads.boxes import run_count
from tvmdeploy.workloads.integer_winograd import TAPS, IntegerWinograd, largest_patch
from tvmdeploy.workloads.products import (
    DOT_BYTES,
    ClippedConv,
    Dots,
    Gemm,
    Matrices,
    NarrowGroups,
    PlanarConv,
    narrower,
)
from tvmdeploy.workloads.windows import spans

# An image with this few channels is read as it comes, as transposing it would cost more.
MAX_PLANAR_CHANNELS = 8
# This few filters give a planar result, so that its vectors are full.
_MAX_PLANAR_FILTERS = 4
# A clipped convolution cuts its outputs into boxes, within each of which the same taps are read.
_MAX_BOXES = 27


@dataclass(frozen=True)
class _Windows:
    """The windows over an input that needs no more padding, as one matrix for each group."""

    x: View
    window: Window
    groups: int

    @property
    def channels(self) -> Size:
        return self.x.shape[1] // self.groups

    @property
    def images(self) -> tuple[Size, Size]:
        return (self.x.shape[0], self.x.strides[0])

    @property
    def pixels(self) -> list[tuple[Size, Size]]:
        along = zip(self.window, self.x.strides[2:], strict=True)
        return [(axis.outputs, axis.stride * stride) for axis, stride in along]

    @property
    def depth(self) -> list[tuple[Size, Size]]:
        """The channels, then the taps."""
        along = zip(self.window, self.x.strides[2:], strict=True)
        return [(self.channels, self.x.strides[1]), *((a.taps, a.dilation * s) for a, s in along)]

    @property
    def order(self) -> list[int]:
        """The sum runs through the input in memory order, and the weights are arranged to match."""
        return sorted(range(len(self.depth)), key=lambda dim: -pitch(self.depth[dim][1]))

    @property
    def left(self) -> Matrices:
        return Matrices(
            Access.of([(self.groups, self.channels * self.x.strides[1])]),
            Access.of([self.images, *self.pixels]),
            Access.of(self.depth[dim] for dim in self.order),
        )

    def matrices(self, weight: np.ndarray) -> np.ndarray:
        """[group, depth, filter]."""
        grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
        arranged = grouped.transpose(0, *(2 + dim for dim in self.order), 1)
        return arranged.reshape(self.groups, -1, grouped.shape[1])


def pad_widths(window: Window) -> list[tuple[Size, Size]]:
    """Where the padding at the end depends on the input's length, the most that it can be."""

    def after(axis: WindowAxis) -> Size:
        most = upper(axis.pad_after)
        return maximum(int(most) if math.isfinite(most) else axis.pad_after, 0)

    return [(0, 0), (0, 0), *((axis.pad_before, after(axis)) for axis in window)]


def lower_direct(
    emitter: Emitter,
    x: View,
    weight: Tensor,
    window: Window,
    groups: int,
    output: View,
    zero: int | None = None,
) -> View:
    """With `zero`, the input's zero point, it is a convolution of 8-bit integers."""
    # Padding times an infinite weight is NaN, so only finite weights may skip it.
    is_padded = any(map(any, pad_widths(window)))
    if zero is None and is_padded and isinstance(weight, np.ndarray) and np.isfinite(weight).all():
        x, weight, window = _without_idle_taps(x, weight, window)
        if _run_clipped(emitter, _Windows(x, window, groups), weight, output):
            return output
    planar, last = at_most(x.shape[1], MAX_PLANAR_CHANNELS), window[-1]
    # Bytes are multiplied in groups, which a line of pixels fills better than a line of a plane.
    if zero is not None and (last.taps % DOT_BYTES or last.dilation > 1):
        planar = False
        if groups == 1 and isinstance(weight, np.ndarray):
            weight, window = _with_whole_dots(weight, window)
    windows = _Windows(_padded(emitter, x, window, zero or 0, planar=planar), window, groups)
    x, left, which = windows.x, windows.left, Access.of([(groups, 1)])
    if not isinstance(weight, np.ndarray):
        weight = emitter.forward(weight)
        weight = emitter.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
        depth_axes = [2 + dim for dim in windows.order]
        right = Matrices(weight.access([0]), weight.access(depth_axes), weight.access([1]))
        workload = Gemm(x.dtype, left, weight.shape[1], which, right, name="conv")
        return _run_by_group(emitter, workload, [x, weight], output)
    matrices = windows.matrices(weight)
    if zero is not None:
        workload = integer_product(emitter, left, which, matrices, "conv")
        if emitter.backend.gains_from_integer_winograd:
            workload = replace(workload, winograd=_integer_winograd(windows, matrices))
        return _run_by_group(emitter, workload, [x], output, matrices)
    workload = product_with(emitter, x.dtype, left, which, matrices, "conv")
    return (
        _narrow_groups(emitter, windows, weight, output)
        or _few_filters(emitter, windows, matrices, workload, output)
        or _run_by_group(emitter, workload, [x], output, matrices)
    )


def _run_by_group(
    emitter: Emitter,
    workload: Gemm | Dots,
    inputs: list[View],
    output: View,
    weight: np.ndarray | None = None,
) -> View:
    batch, _, *spatial = output.shape
    shape = (batch, workload.left.batch.size, workload.columns, *spatial)
    by_group = emitter.reshape(output, shape)
    emitter.run(workload, inputs, by_group, [1, 0, *by_group.axes[3:], 2], weight)
    return output


def _padded(emitter: Emitter, x: View, window: Window, fill: int, *, planar: bool) -> View:
    """The input with real zeros around it, which its producer usually writes in place."""
    widths = pad_widths(window)
    if not any(before or after for before, after in widths):
        return x if planar else with_channels_last(emitter, x)
    return emitter.pad(x, widths, fill, x.memory_order() if planar else channels_last(len(x.shape)))


def _with_whole_dots(weight: np.ndarray, window: Window) -> tuple[np.ndarray, Window]:
    """Add taps of zeros, where they exactly fill the last group of a line's bytes."""
    (*outer, last), channels = window, weight.shape[1]
    spare, rest = divmod(-last.taps * channels % DOT_BYTES, channels)
    if rest or not spare or last.dilation > 1 or last.taps == 1:
        return weight, window
    weight = np.pad(weight, [*[(0, 0)] * (weight.ndim - 1), (0, spare)])
    return weight, (*outer, replace(last, taps=last.taps + spare))


def _without_idle_taps(
    x: View, weight: np.ndarray, window: Window
) -> tuple[View, np.ndarray, Window]:
    """Drop the outer taps that fall on padding for every output."""
    axes = []
    for at, axis in enumerate(window, 2):
        used = [] if is_open(axis) else [taps for _, taps in spans(axis) if taps]
        if used:
            first, stop = min(taps.start for taps in used), max(taps.stop for taps in used)
            weight = weight[(*[slice(None)] * at, slice(first, stop))]
            before = axis.pad_before - first * axis.dilation
            x = x.slice(at, range(max(-before, 0), fixed(axis.inputs)))
            axis = replace(axis, inputs=x.shape[at], taps=stop - first, pad_before=max(before, 0))
        axes.append(axis)
    return x, weight, tuple(axes)


def _run_clipped(emitter: Emitter, windows: _Windows, weight: np.ndarray, output: View) -> bool:
    """Fill `output` without padding the input, if that is faster."""
    x, window, groups = windows.x, windows.window, windows.groups
    if (
        not can_use(emitter, ClippedConv, x.dtype)
        or min(weight.shape[1], len(weight) // groups) <= MAX_DOT_SIDE
        or not 1 < math.prod(map(run_count, window)) <= _MAX_BOXES
    ):
        return False
    order = channels_last(len(x.shape))
    read = x if x.is_contiguous_on(1) else View.new(x.dtype, x.shape, order)
    windows = _Windows(read, window, groups)
    channels, *taps = windows.depth
    left = replace(windows.left, columns=Access.of([*taps, channels]))
    filters, which = len(weight) // groups, Access.of([(groups, 1)])
    clipped = ClippedConv(
        x.dtype,
        left,
        filters,
        which,
        name="conv",
        stored_as=narrower(weight, x.dtype),
        window=window,
        images=x.shape[0],
        strides=outer_strides(read),
    )
    if not prefers(emitter, clipped, Gemm(x.dtype, left, filters, which)):
        return False
    matrices = weight.transpose(order).reshape(groups, filters, -1).swapaxes(1, 2)
    _run_by_group(emitter, clipped, [with_channels_last(emitter, x)], output, matrices)
    return True


def _integer_winograd(windows: _Windows, matrices: np.ndarray) -> IntegerWinograd | None:
    x, channels, filters = windows.x, fixed(windows.channels), matrices.shape[2]
    if not (
        [(a.taps, a.stride, a.dilation) for a in windows.window] == [(TAPS, 1, 1)] * 2
        and windows.groups == 1
        and channels % 2 == 0
        and windows.order == [1, 2, 0]
        and x.is_contiguous_on(1)
        and (patch := largest_patch(matrices[0]))
    ):
        return None
    height, width = (axis.outputs for axis in windows.window)
    return IntegerWinograd(x.shape[0], height, width, channels, filters, outer_strides(x), patch)


def _narrow_groups(
    emitter: Emitter, windows: _Windows, weight: np.ndarray, output: View
) -> View | None:
    x, group, filters = windows.x, weight.shape[1], len(weight)
    if not can_use(emitter, NarrowGroups, x.dtype) or not x.is_contiguous_on(1):
        return None
    lanes = emitter.backend.processor.lanes(x.dtype)
    if not group == filters // windows.groups < lanes <= filters or lanes % group:
        return None
    left = Matrices(Access(), windows.left.rows, Access.of(windows.depth[1:]))
    stored_as = narrower(weight, x.dtype)
    workload = NarrowGroups(
        x.dtype, left, filters, Access(), name="conv", stored_as=stored_as, group=group
    )
    order = channels_last(len(x.shape))
    return emitter.run(workload, [x], output, order, NarrowGroups.arrange(weight))


def _few_filters(
    emitter: Emitter, windows: _Windows, matrices: np.ndarray, usual: Gemm, output: View
) -> View | None:
    groups, _, filters = matrices.shape
    if filters > MAX_DOT_SIDE or not can_use(emitter, Dots, usual.dtype):
        return None
    weights = emitter.view(matrices, [0, 2, 1])
    few = Matrices(weights.access([0]), weights.access([2]), weights.access([1]))
    pixels = typical(product(output.shape[2:]))
    if groups > 1 or filters > _MAX_PLANAR_FILTERS or pixels < MAX_DOT_SIDE:
        dots = Dots(usual.left, few, "conv", usual.stored_as)
        if dots.is_possible and prefers(emitter, dots, usual):
            return _run_by_group(emitter, dots, [windows.x, weights], output)
        return None
    planar = View.new(output.dtype, output.shape)
    *lines, (width, step) = windows.pixels
    if step == 1 and width != 1 and emitter.backend.supports(PlanarConv):
        batch = Access.of([windows.images, *lines])
        left = replace(few, batch=Access.of([(batch.size, 0)]))
        right = Matrices(batch, usual.left.columns, Access.of([(width, 1)]))
        along_lines = PlanarConv(
            "float32", left, width, Access.of([(batch.size, 1)]), right, "conv"
        )
        if prefers(emitter, along_lines, usual):
            weights = emitter.view(matrices.astype(np.float32), [0, 2, 1])
            walk = [0, *planar.axes[2:-1], 1, planar.axes[-1]]
            return emitter.run(along_lines, [weights, windows.x], planar, walk)
    few = replace(few, batch=Access.of([(output.shape[0], 0)]))
    many = Matrices(Access.of([windows.images]), Access.of(windows.pixels), usual.left.columns)
    dots = Dots(few, many, "conv", usual.stored_as)
    if dots.is_possible and prefers(emitter, dots, usual):
        return emitter.run(dots, [weights, windows.x], planar, planar.axes)
    return None
