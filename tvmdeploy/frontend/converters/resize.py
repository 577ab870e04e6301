"""Resize and Upsample. Positions and weights are tables for each axis, so kernels only look up."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tvmdeploy.frontend.converters.indexing import along, gather
from tvmdeploy.frontend.converters.resize_axes import (
    ResizedAxis,
    coordinate_mode,
    nearest,
    resized_axes,
    source_positions,
)
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_size
from tvmdeploy.sizes import Size, ceil_div, is_open, maximum, product, typical

_MIN_ONE_PASS_CHANNELS = 32
_MAX_ONE_PASS_SCALE = 4
# Each is written out in the kernel, and hundreds of them take minutes to compile.
_MAX_UNROLLED_TAPS = 64

_Taps = list[tuple[Value, Value]]  # each tap's positions and weights


def _repeats(graph: GraphBuilder, node: OnnxNode, axis: ResizedAxis) -> int | None:
    """How often nearest resizing repeats each input, if that is all it does at any length."""
    factor = int(axis.known_scale or 0)
    if factor < 2 or factor != axis.known_scale or axis.outputs != factor * axis.inputs:
        return None
    if coordinate_mode(node) in ("align_corners", "tf_crop_and_resize"):
        return None
    short = replace(axis, inputs=3, outputs=3 * factor)
    picks = nearest(node, short, source_positions(graph, node, short))
    return factor if np.array_equal(np.asarray(picks.data), np.arange(3).repeat(factor)) else None


def _repeated(graph: GraphBuilder, x: Value, factors: dict[int, int]) -> Value:
    def split(lengths: dict[int, int]) -> list[Size]:
        pairs = [(n, lengths[a]) if a in lengths else (n,) for a, n in enumerate(x.shape)]
        return [n for pair in pairs for n in pair]

    copies = graph.broadcast(graph.reshape(x, split(dict.fromkeys(factors, 1))), split(factors))
    return graph.reshape(copies, [n * factors.get(axis, 1) for axis, n in enumerate(x.shape)])


def _resize_nearest(
    graph: GraphBuilder, node: OnnxNode, positions: dict[ResizedAxis, Table]
) -> Value:
    x = node[0]
    if is_open([axis.inputs for axis in positions]):
        factors = {axis.axis: n for axis in positions if (n := _repeats(graph, node, axis))}
        if len(factors) == len(positions):
            return _repeated(graph, x, factors)
    picks = {axis.axis: nearest(node, axis, at) for axis, at in positions.items()}
    return graph.take(x, {axis: along(graph, each, axis, x.rank) for axis, each in picks.items()})


def _reach(node: OnnxNode, axis: ResizedAxis) -> Size:
    """The number of taps on either side of a position."""
    support = 2 if node.attrs["mode"] == "cubic" else 1
    if not node.attrs.get("antialias"):
        return support
    if axis.known_scale is not None:
        return math.ceil(support / min(axis.known_scale, 1))
    # Even if the length was rounded up, the scale is at least (outputs - 1/2) / inputs.
    return maximum(ceil_div(2 * support * axis.inputs, maximum(2 * axis.outputs - 1, 1)), support)


def _filter_taps(
    graph: GraphBuilder, node: OnnxNode, axis: ResizedAxis, positions: Table
) -> tuple[Table, Table]:
    """The inputs and weights of each output, as [tap, output]."""
    dtype, reach = node[0].dtype, _reach(node, axis)
    check_size((2 * reach, axis.outputs))
    positions = positions.cast(dtype)
    offsets = Table.positions(graph, 2 * reach, dtype).along(0, 2) + (1 - reach)
    inputs = positions.map("floor") + offsets
    distance = (inputs - positions).map("abs")
    if node.attrs.get("antialias"):
        distance *= axis.scale.map("min", 1).cast(dtype)
    if node.attrs["mode"] == "cubic":
        a = node.attrs.get("cubic_coeff_a", -0.75)
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = (distance - 1) * (distance - 2) * (distance - 2) * a
        weights = near.where(distance <= 1, far.where(distance < 2, 0))
    else:
        weights = (1 - distance).map("max", 0)
    if node.attrs.get("exclude_outside"):
        weights = weights.where((inputs >= 0) & (inputs < axis.inputs), 0)
    if node.attrs.get("exclude_outside") or node.attrs.get("antialias"):
        totals = weights.total(0)
        weights /= totals.where(totals.map("abs") > 0, 1)
    return Table(graph, inputs.index(axis.inputs)), weights


def _passes(x: Value, taps: dict[ResizedAxis, _Taps]) -> list[list[ResizedAxis]]:
    """The axes that are resized together, in order.

    A pass along the outermost axis works on whole rows, however few the channels, so it takes
    the larger tensor. With vectors full of channels, one pass saves a large intermediate result.
    """
    axes = sorted(taps, key=lambda axis: axis.axis)
    pixels = typical(product(axis.inputs for axis in axes))
    channels = typical(product(x.shape[1:])) // max(pixels, 1)
    scales = {a: a.known_scale or typical(a.outputs) / typical(a.inputs) for a in axes}
    is_bilinear = [len(each) for each in taps.values()] == [2, 2]
    if is_bilinear and channels >= _MIN_ONE_PASS_CHANNELS and scales[axes[0]] < _MAX_ONE_PASS_SCALE:
        return [axes]
    shrinking = [[axis] for axis in axes if scales[axis] < 1]
    return shrinking + [[axis] for axis in reversed(axes) if scales[axis] >= 1]


def _interpolate(
    graph: GraphBuilder, x: Value, axes: list[tuple[int, _Taps]], chosen: dict[int, Value]
) -> Value:
    if not axes:
        return graph.take(x, chosen)
    (axis, taps), *rest = axes
    terms = [
        graph.apply("multiply", _interpolate(graph, x, rest, chosen | {axis: inputs}), weights)
        for inputs, weights in taps
    ]
    return reduce(partial(graph.apply, "add"), terms)


def _sum_taps(graph: GraphBuilder, x: Value, axis: int, inputs: Table, weights: Table) -> Value:
    """The taps get an axis of their own, which a loop sums."""
    before, (taps, outputs), after = x.shape[:axis], inputs.value.shape, x.shape[axis + 1 :]
    picked = graph.reshape(gather(graph, x, inputs.value, axis), (*before, taps, outputs, *after))
    terms = graph.apply("multiply", picked, weights.reshape(taps, outputs, *[1] * len(after)).value)
    return graph.reshape(graph.reduce(terms, [axis], "sum"), (*before, outputs, *after))


def _resize_smoothly(
    graph: GraphBuilder, node: OnnxNode, positions: dict[ResizedAxis, Table]
) -> Value:
    x, taps = node[0], dict[ResizedAxis, _Taps]()
    for axis, at in positions.items():
        inputs, weights = _filter_taps(graph, node, axis, at)
        count = inputs.value.shape[0]
        if not isinstance(count, int) or count > _MAX_UNROLLED_TAPS:
            x = _sum_taps(graph, x, axis.axis, inputs, weights)
            continue
        picks, factors = (
            [table.part(0, tap).along(axis.axis, x.rank).value for tap in range(count)]
            for table in (inputs, weights)
        )
        taps[axis] = list(zip(picks, factors, strict=True))
    for axes in _passes(x, taps):
        x = _interpolate(graph, x, [(axis.axis, taps[axis]) for axis in axes], {})
    return x


def _spreads_one_pixel(node: OnnxNode, axis: ResizedAxis, positions: Table) -> bool:
    """Whether every tap is the one pixel, and their weights add up to 1."""
    if (known := positions.value.data) is None:
        return axis.inputs == 1 and not node.attrs.get("exclude_outside")
    return axis.inputs == 1 and bool((abs(known) < 1).all())


def _resize(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, mode = node[0], node.attrs.get("mode", "nearest")
    if mode not in ("nearest", "linear", "bilinear", "cubic"):
        raise ValueError(f"the mode {mode!r} is unknown")
    if mode != "nearest" and not x.dtype.startswith("float"):
        raise ValueError(f"it interpolates only floating-point tensors, not {x.dtype}")

    resized = resized_axes(graph, node)
    sizes = {axis.axis: axis.outputs for axis in resized}
    shape = tuple(sizes.get(axis, n) for axis, n in enumerate(x.shape))
    if 0 in shape:  # a tiny scale would else make an antialiasing filter of countless taps
        return graph.empty(shape, x.dtype)
    if not resized:
        return x
    positions = {axis: source_positions(graph, node, axis) for axis in resized}
    if mode == "nearest":
        x = _resize_nearest(graph, node, positions)
    elif all(_spreads_one_pixel(node, axis, at) for axis, at in positions.items()):
        x = graph.broadcast(x, shape)
    else:
        x = _resize_smoothly(graph, node, positions)
    for axis, at in positions.items():
        if axis.region:
            inside = ((at >= 0) & (at <= axis.inputs - 1)).along(axis.axis, x.rank)
            x = graph.apply("select", inside.value, x, node.attrs.get("extrapolation_value", 0.0))
    return x


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
