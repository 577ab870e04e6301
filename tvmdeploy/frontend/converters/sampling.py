"""Operators that read an image between its pixels, at positions that the data decide."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tvmdeploy.frontend.converters.checked_imports import checked_indices, roi_average
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.converters.windows import sliding_window, with_bias
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value

_CUBIC_A = -0.75
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


class _Tap(NamedTuple):
    """One neighbour on one axis. Its pixel is valid even where it is not `inside`."""

    pixel: Term
    inside: Term
    weight: Term | None


def _tap(position: Term, length: int, weight: Term | None) -> _Tap:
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


def _weighted_pixels(
    graph: GraphBuilder,
    x: Value,
    taps: Sequence[Sequence[_Tap]],
    images: Term | None = None,
) -> list[Term]:
    """A term for each corner. The last axes of `x` are the image, and `images` picks on axis 0."""
    first, terms = x.rank - len(taps), []
    rank = taps[0][0].pixel.value.rank
    flat = graph.reshape(x, (*x.shape[:first], *[1] * (rank - first - 1), -1))
    for corner in itertools.product(*taps):
        index = corner[0].pixel
        for tap, length in zip(corner[1:], x.shape[first + 1 :], strict=True):
            index = index * length + tap.pixel
        picks = {0: images.value} if images else {}
        pixels = Term(graph, graph.take(flat, picks | {rank - 1: index.value}))
        if weights := [tap.weight for tap in corner if tap.weight]:
            pixels *= reduce(operator.mul, weights)
        terms.append(pixels.where(reduce(operator.and_, (tap.inside for tap in corner)), 0))
    return terms


def _padded(position: Term, length: int, padding: str, *, align_corners: bool) -> Term:
    if padding == "zeros":
        return position
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        distance = (position - low).map("abs")
        distance -= (distance / (2 * span)).map("floor") * (2 * span)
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
    if rank < 1 or (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, x.shape[0], rank):
        raise ValueError(f"a grid of {list(grid.shape)} does not fit an input of {list(x.shape)}")
    dtype = x.dtype if x.dtype.startswith("float") or mode == "nearest" else grid.dtype
    points = Term(graph, grid).reshape(x.shape[0], 1, math.prod(grid.shape[1:-1]), rank)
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
    result = reduce(operator.add, _weighted_pixels(graph, graph.cast(x, dtype), taps))
    return result.cast(x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1]).value


def _deform_conv(graph: GraphBuilder, node: OnnxNode) -> Value:
    """Sample what each tap sees, then multiply by the weights."""
    x, weight, mask = node[0], node[1], node.optional(4)
    groups, offset_groups = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    window, _ = sliding_window(node, weight.shape[2:])
    batch, outputs = x.shape[0], [axis.outputs for axis in window]
    count, places = math.prod(weight.shape[2:]), math.prod(outputs)
    if groups < 1 or node[2].shape != (batch, offset_groups * count * len(window), *outputs):
        raise ValueError(f"offsets of {list(node[2].shape)} do not fit its window and its groups")
    offsets = Term(graph, node[2]).reshape(batch, offset_groups, count, len(window), places)
    kernel_at = np.indices(weight.shape[2:]).reshape(-1, count, 1)
    output_at = np.indices(outputs).reshape(-1, 1, places)
    taps = []
    for i, axis in enumerate(window):
        position = offsets.part(3, i).reshape(batch, offset_groups, 1, count, places)
        position += axis.position(output_at[i], kernel_at[i])
        taps.append([_tap(at, axis.inputs, w) for at, w in _neighbours(position, "linear")])
    x = graph.reshape(x, (batch, offset_groups, -1, *x.shape[2:]))
    columns = reduce(operator.add, _weighted_pixels(graph, x, taps))
    if mask:
        columns *= graph.reshape(mask, (batch, offset_groups, 1, count, places))
    rows = columns.reshape(batch, groups, -1, places).transpose(0, 1, 3, 2)
    filters = Term(graph, weight).reshape(groups, weight.shape[0] // groups, -1).transpose(0, 2, 1)
    result = Term(graph, graph.matmul(rows.value, filters.value)).transpose(0, 1, 3, 2)
    return with_bias(graph, result.reshape(batch, -1, *outputs).value, node.optional(3))


def _roi_align(graph: GraphBuilder, node: OnnxNode) -> Value | Sequence[Value | None]:
    if node.attrs.get("mode", "avg") != "max":
        return roi_average(graph, node)
    x, count, samples = node[0], node[1].shape[0], node.attrs.get("sampling_ratio", 0)
    if samples < 1:
        raise ValueError("in mode 'max' it needs a sampling_ratio above 0")
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centred = node.attrs.get("coordinate_transformation_mode", default) == "half_pixel"
    regions = Term(graph, node[1]) * node.attrs.get("spatial_scale", 1.0) - 0.5 * centred
    bins, taps = [node.attrs.get(f"output_{side}", 1) for side in ("height", "width")], []
    for axis, length in enumerate(x.shape[2:]):
        start = regions.part(1, 1 - axis)
        extent = regions.part(1, 3 - axis) - start
        steps = bins[axis] * samples
        at = start + (extent if centred else extent.map("max", 1)) * (np.r_[0.5:steps] / steps)
        at = at.reshape(count, 1, *((steps, 1) if axis == 0 else (1, steps)))
        inside = (at >= -1) & (at <= length)
        around = _neighbours(at.clamp(0, length - 1), "linear")
        taps.append(
            [_tap(p.map("min", length - 1).where(inside, -1), length, w) for p, w in around]
        )
    images = Term(graph, checked_indices(graph, node[2], x.shape[0])).reshape(count, 1, 1, 1)
    # ONNX takes the largest of the four weighted corners, not their sum.
    best = reduce(lambda a, b: a.map("max", b), _weighted_pixels(graph, x, taps, images))
    best = best.reshape(count, x.shape[1], bins[0], samples, bins[1], samples)
    return graph.reshape(graph.reduce(best.value, (3, 5), "max"), (count, x.shape[1], *bins))


CONVERTERS: dict[str, Converter] = {
    "GridSample": _grid_sample,
    "DeformConv": _deform_conv,
    "RoiAlign": _roi_align,
}
