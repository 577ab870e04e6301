"""Operators that read an image between its pixels, at positions that the data decide."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.converters.windows import slides, with_bias, with_fixed_taps
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, fixed_shape, maximum, product

_CUBIC_A = -0.75
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


class _Tap(NamedTuple):
    """One neighbour on one axis. Its pixel is valid even where it is not `inside`."""

    pixel: Term
    inside: Term
    weight: Term | None


def _tap(position: Term, length: Size, weight: Term | None) -> _Tap:
    inside = (position >= 0) & (position <= length - 1)
    return _Tap(position.where(inside, 0).cast("int32"), inside, weight)


def _neighbours(position: Term, mode: str) -> Sequence[tuple[Term, Term | None]]:
    """The whole positions around `position`, and their weights."""
    if mode == "nearest":
        return [(position.map("round"), None)]
    low = position.map("floor")
    t = position - low
    if mode == "linear":
        return [(low, 1 - t), (low + 1, t)]
    near = [((_CUBIC_A + 2) * d - (_CUBIC_A + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC_A * d * (1 - d) * (1 - d) for d in (t, 1 - t)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def _sampled(graph: GraphBuilder, x: Value, taps: Sequence[Sequence[_Tap]]) -> Term:
    """The weighted sum of the corners. The last axes of `x` are the image."""
    first, terms = x.rank - len(taps), []
    rank = taps[0][0].pixel.value.rank
    flat = graph.reshape(x, (*x.shape[:first], *[1] * (rank - first - 1), -1))
    for corner in itertools.product(*taps):
        index = corner[0].pixel
        for tap, length in zip(corner[1:], x.shape[first + 1 :], strict=True):
            index = index * length + tap.pixel
        pixels = Term(graph, graph.take(flat, {rank - 1: index.value}))
        if weights := [tap.weight for tap in corner if tap.weight]:
            pixels *= reduce(operator.mul, weights)
        terms.append(pixels.where(reduce(operator.and_, (tap.inside for tap in corner)), 0))
    return reduce(operator.add, terms)


def _padded(position: Term, length: Size, padding: str, *, align_corners: bool) -> Term:
    if padding == "zeros":
        return position
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        distance = (position - low).map("abs")
        # An open span may turn out to be 0, and the position is then clamped to the one pixel.
        distance -= (distance / (2 * maximum(span, 1))).map("floor") * (2 * span)
        position = distance.map("min", 2 * span - distance) + low
    return position.clamp(0, length - 1)


def _grid_sample(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, grid, align = node[0], node[1], bool(node.attrs.get("align_corners"))
    mode, padding = node.attrs.get("mode", "linear"), node.attrs.get("padding_mode", "zeros")
    mode, rank = _GRID_MODES.get(mode, mode), x.rank - 2
    if mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"the mode {mode!r} is unknown")
    if padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"the padding mode {padding!r} is unknown")
    message = f"a grid of {list(grid.shape)} does not fit an input of {list(x.shape)}"
    if rank < 1 or grid.rank != x.rank:
        raise ValueError(message)
    grid = graph.conform(grid, (x.shape[0], *grid.shape[1:-1], rank), message)
    dtype = x.dtype if x.dtype.startswith("float") or mode == "nearest" else grid.dtype
    points = Term(graph, grid).reshape(x.shape[0], 1, product(grid.shape[1:-1]), rank)
    taps = []
    for axis, length in enumerate(x.shape[2:]):
        unit = points.part(3, rank - 1 - axis).reshape(*points.value.shape[:3]) + 1
        position = unit * 0.5 * (length - 1) if align else (unit * length - 1) * 0.5
        taps.append(
            [
                _tap(_padded(at, length, padding, align_corners=align), length, w and w.cast(dtype))
                for at, w in _neighbours(position, mode)
            ]
        )
    result = _sampled(graph, graph.cast(x, dtype), taps)
    return result.cast(x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1]).value


def _deform_conv(graph: GraphBuilder, node: OnnxNode) -> Value:
    """Sample what each tap sees, then multiply by the weights."""
    x, weight, mask = node[0], with_fixed_taps(graph, node, node[1]), node.optional(4)
    groups, offset_groups = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    kernel = fixed_shape(weight.shape[2:])
    window = slides(graph, node, kernel)
    batch, outputs = x.shape[0], [axis.outputs for axis in window]
    count, places, rank = math.prod(kernel), product(outputs), len(window)
    message = f"offsets of {list(node[2].shape)} do not fit its window and its groups"
    if groups < 1:
        raise ValueError(message)
    given = graph.conform(node[2], (batch, offset_groups * count * rank, *outputs), message)
    offsets = Term(graph, given).reshape(batch, offset_groups, count, rank, places)
    kernel_at = np.indices(kernel).reshape(-1, count, 1)
    taps = []
    for i, axis in enumerate(window):
        starts = graph.broadcast(axis.starts(graph).along(i, rank).value, outputs)
        regular = Table(graph, starts).reshape(1, places) + kernel_at[i] * axis.dilation
        position = offsets.part(3, i).reshape(batch, offset_groups, 1, count, places)
        position += regular.cast(x.dtype)
        taps.append([_tap(at, axis.inputs, w) for at, w in _neighbours(position, "linear")])
    x = graph.reshape(x, (batch, offset_groups, -1, *x.shape[2:]))
    columns = _sampled(graph, x, taps)
    if mask:
        columns *= graph.reshape(mask, (batch, offset_groups, 1, count, places))
    rows = columns.reshape(batch, groups, -1, places).transpose(0, 1, 3, 2)
    filters = Term(graph, weight).reshape(groups, weight.shape[0] // groups, -1).transpose(0, 2, 1)
    result = Term(graph, graph.matmul(rows.value, filters.value)).transpose(0, 1, 3, 2)
    return with_bias(graph, result.reshape(batch, -1, *outputs).value, node.optional(3))


def _roi_align(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, mode, samples = node[0], node.attrs.get("mode", "avg"), node.attrs.get("sampling_ratio", 0)
    bins = [node.attrs.get(f"output_{side}", 1) for side in ("height", "width")]
    if mode not in ("avg", "max") or samples < 0 or min(bins) < 1:
        raise ValueError("its mode, its sampling_ratio or its output size is not valid")
    message = (
        f"boxes of {list(node[1].shape)} do not fit their indices, or images of {list(x.shape)}"
    )
    if x.rank != 4 or node[1].dtype != x.dtype:
        raise ValueError(message)
    for length in x.shape[2:]:
        graph.require(1, "<=", length, message)
    count = graph.same([node[1].shape[0], node[2].size], message)
    images = graph.conform(node[2], (count,), message)
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centred = node.attrs.get("coordinate_transformation_mode", default) == "half_pixel"
    corners = Term(graph, graph.conform(node[1], (count, 4), message))
    corners = corners * node.attrs.get("spatial_scale", 1.0) - 0.5 * centred
    starts = corners.part(1, 0, 2)
    extents = corners.part(1, 2, 4) - starts
    boxes = graph.concat([starts.value, (extents if centred else extents.map("max", 1)).value], 1)
    op = ops.RoiAlign(samples, is_max=mode == "max")
    return graph.add(op, [x, boxes, images], (count, x.shape[1], *bins))


CONVERTERS: dict[str, Converter] = {
    "GridSample": _grid_sample,
    "DeformConv": _deform_conv,
    "RoiAlign": _roi_align,
}
