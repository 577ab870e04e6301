"""Convolution, transposed convolution and pooling, in any number of dimensions."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tvmdeploy.frontend.converters.indexing import along, fitted
from tvmdeploy.frontend.converters.reductions import lp_norm
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_size
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import (
    Size,
    Span,
    at_most,
    ceil_div,
    fixed_shape,
    is_open,
    maximum,
    minimum,
    product,
)


class Slide(NamedTuple):
    """A window's way along one axis. Unlike a `WindowAxis`, it may have open padding."""

    inputs: Size
    outputs: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size  # as declared; with `ceil_mode` the last window may reach further

    def starts(self, graph: GraphBuilder) -> Table:
        return Table.positions(graph, self.outputs, "int32") * self.stride - self.before

    def taps_below(self, starts: Table, end: Size) -> Table:
        """How many taps of each window lie before the position `end`."""
        return ((end + self.dilation - 1 - starts) / self.dilation).clamp(0, self.taps)


def _per_axis(node: OnnxNode, name: str, default: int, per_axis: int = 1) -> list[int]:
    count = (node[0].rank - 2) * per_axis
    values = list(node.attrs.get(name, [default] * count))
    if count < 1 or len(values) != count or min(values) < default:
        raise ValueError(f"its {name} {values} do not suit an input of shape {list(node[0].shape)}")
    return values


def _share_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def slides(graph: GraphBuilder, node: OnnxNode, kernel: Sequence[int]) -> list[Slide]:
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    pads, auto_pad = _per_axis(node, "pads", 0, 2), node.attrs.get("auto_pad", "NOTSET")
    message = f"its window {list(kernel)} does not fit into {list(node[0].shape)}"
    result = []
    for i, (inputs, taps) in enumerate(zip(node[0].shape[2:], kernel, strict=True)):
        stride, span = strides[i], (taps - 1) * dilations[i] + 1
        widths: tuple[Size, Size] = (
            (0, 0) if auto_pad == "VALID" else (pads[i], pads[i + len(kernel)])
        )
        room = inputs + sum(widths) - span
        if auto_pad.startswith("SAME"):
            outputs = ceil_div(inputs, stride)
            widths = _share_padding(maximum((outputs - 1) * stride + span - inputs, 0), auto_pad)
        elif node.attrs.get("ceil_mode"):
            # Rounding up adds a last window, unless it would start in the padding.
            outputs = minimum(ceil_div(room, stride) + 1, ceil_div(inputs + widths[0], stride))
        elif isinstance(room, int) and -stride < room < 0 and node.op.endswith("Pool"):
            outputs = 1  # ONNX's shape inference and ONNX Runtime round towards zero
        else:
            outputs = room // stride + 1
        for count in (outputs, taps):
            graph.require(1, "<=", count, message)
        result.append(Slide(inputs, outputs, taps, stride, dilations[i], *widths))
    return result


def _windowed(
    graph: GraphBuilder, x: Value, axes: Sequence[Slide], fill: float
) -> tuple[Value, tuple[WindowAxis, ...]]:
    """The window, and what it slides over. Padding that starts with an open width is stored."""
    befores = [axis.before for axis in axes]
    if is_open(befores):
        x = graph.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)], fill)
        befores = [0] * len(axes)
    return x, tuple(
        WindowAxis(inputs, axis.outputs, axis.taps, axis.stride, axis.dilation, before)
        for axis, inputs, before in zip(axes, x.shape[2:], fixed_shape(befores), strict=True)
    )


def with_fixed_taps(graph: GraphBuilder, node: OnnxNode, weight: Value) -> Value:
    """A computed weight may have open axes where the node's `kernel_shape` has numbers."""
    if not is_open(weight.shape[2:]):
        return weight
    taps = fixed_shape(node.attrs.get("kernel_shape", weight.shape[2:]), "the size of its window")
    message = f"its weight {list(weight.shape)} does not fit its kernel_shape"
    return graph.conform(weight, (*weight.shape[:2], *taps), message)


def with_bias(graph: GraphBuilder, result: Value, bias: Value | None) -> Value:
    return graph.apply("add", result, along(graph, bias, 1, result.rank)) if bias else result


def convolve(graph: GraphBuilder, node: OnnxNode, x: Value, weight: Value) -> Value:
    weight, groups = with_fixed_taps(graph, node, weight), node.attrs.get("group", 1)
    if is_open(weight.shape[1]) and not is_open(x.shape[1]):
        shape = (weight.shape[0], x.shape[1] // groups, *weight.shape[2:])
        weight = graph.conform(weight, shape, "its weight does not fit its input's channels")
    x, window = _windowed(graph, x, slides(graph, node, fixed_shape(weight.shape[2:])), 0)
    return graph.conv(x, weight, window, groups)


def _transposed_extent(node: OnnxNode, i: int, full: Size) -> tuple[Size, Size]:
    """Where the output starts in the uncropped result on spatial axis `i`, and its length."""
    rank, auto_pad = node[0].rank - 2, node.attrs.get("auto_pad", "NOTSET")
    full += _per_axis(node, "output_padding", 0)[i]
    if "output_shape" in node.attrs:
        outputs = node.attrs["output_shape"][-rank:][i]
    elif auto_pad.startswith("SAME"):
        outputs = node[0].shape[2 + i] * _per_axis(node, "strides", 1)[i]
    else:
        pads = [0] * 2 * rank if auto_pad == "VALID" else _per_axis(node, "pads", 0, 2)
        return pads[i], full - pads[i] - pads[i + rank]
    return _share_padding(maximum(full - outputs, 0), auto_pad)[0], outputs


def _conv_transpose(graph: GraphBuilder, node: OnnxNode) -> Value:
    """An ordinary convolution with one filter per output phase, whose results are interleaved.

    Nothing is multiplied by the zeros that a stride would put between the inputs.
    """
    x, weight, groups = node[0], with_fixed_taps(graph, node, node[1]), node.attrs.get("group", 1)
    sizes = fixed_shape(weight.shape[2:])
    strides, rank = _per_axis(node, "strides", 1), x.rank - 2
    window: list[WindowAxis] = []
    crops: list[Span] = []
    # Each spatial axis of the weight becomes (tap, phase), last axis first.
    for i, dilation in reversed(list(enumerate(_per_axis(node, "dilations", 1)))):
        stride, inputs, axis = strides[i], x.shape[2 + i], 2 + i
        span = (sizes[i] - 1) * dilation + 1
        start, outputs = _transposed_extent(node, i, (inputs - 1) * stride + span)
        graph.require(1, "<=", outputs, "its padding leaves no output")
        # An open start is cropped afterwards.
        start, cropped = (start, 0) if isinstance(start, int) else (0, start)
        taps = ceil_div(span, stride)
        # Spare taps of zero go first if the output then starts on a whole pixel, with no crop.
        lead = -start % stride if -start % stride <= taps * stride - span else 0
        start += lead
        weight = _spread_taps(graph, weight, axis, dilation, taps, stride, lead)
        first, last = start // stride, (start + cropped + outputs - 1) // stride
        skipped = max(first - (taps - 1), 0)
        x = graph.slice(x, axis, Span(skipped, inputs - skipped))
        pad = taps - 1 - first + skipped
        window.insert(0, WindowAxis(inputs - skipped, last - first + 1, taps, pad_before=pad))
        crops.insert(0, Span(start % stride + cropped, outputs))

    filters, kernel = weight.shape[1], [axis.taps for axis in window]
    weight = graph.reshape(weight, (groups, -1, *weight.shape[1:]))
    tap_axes, phase_axes = range(3, weight.rank, 2), range(4, weight.rank, 2)
    weight = graph.transpose(weight, (0, *phase_axes, 2, 1, *tap_axes))
    weight = graph.reshape(weight, (-1, node[1].shape[0] // groups, *kernel))
    result = graph.conv(x, weight, tuple(window), groups)

    coarse = result.shape[2:]
    result = graph.reshape(result, (x.shape[0], groups, *strides, filters, *coarse))
    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    result = graph.transpose(result, (0, 1, 2 + rank, *interleaved))
    fine = [n * stride for n, stride in zip(coarse, strides, strict=True)]
    result = graph.reshape(result, (x.shape[0], groups * filters, *fine))
    for i, crop in enumerate(crops):
        result = graph.slice(result, 2 + i, crop)
    return with_bias(graph, result, node.optional(2))


def _spread_taps(
    graph: GraphBuilder, weight: Value, axis: int, dilation: int, taps: int, stride: int, lead: int
) -> Value:
    """Dilate one axis of the weight with zeros, and split it into reversed taps and phases."""
    before, length, after = weight.shape[:axis], weight.shape[axis], weight.shape[axis + 1 :]
    weight = fitted(graph, graph.reshape(weight, (*before, length, 1, *after)), dilation, axis + 1)
    weight = fitted(graph, graph.reshape(weight, (*before, -1, *after)), taps * stride - lead, axis)
    weight = graph.pad(weight, [(lead if a == axis else 0, 0) for a in range(weight.rank)], 0)
    weight = graph.reshape(weight, (*before, taps, stride, *after))
    return graph.slice(weight, axis, range(taps)[::-1])


def _pool(
    graph: GraphBuilder, x: Value, axes: Sequence[Slide], function: ops.PoolFunction
) -> Value:
    lowest = np.iinfo(x.dtype).min if "int" in x.dtype else -np.inf
    return graph.pool(*_windowed(graph, x, axes, lowest if function == "max" else 0), function)


def _max_pool(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    axes = slides(graph, node, node.attribute("kernel_shape"))
    result = _pool(graph, node[0], axes, "max")
    return [result, _positions_of_maxima(graph, node, axes)] if node.wants(1) else [result]


def _positions_of_maxima(graph: GraphBuilder, node: OnnxNode, axes: Sequence[Slide]) -> Value:
    x, rank = node[0], len(axes)
    planes, spatial = x.shape[0] * x.shape[1], x.shape[2:]
    outputs, pixels = product(axis.outputs for axis in axes), product(spatial)
    taps = product(axis.taps for axis in axes)
    check_size([planes, outputs, taps])
    coordinates = []
    for i, axis in enumerate(axes):
        # A tap in the padding repeats the nearest real tap of its window.
        starts = axis.starts(graph).along(i, 2 * rank)
        tap = Table.positions(graph, axis.taps, "int32").along(rank + i, 2 * rank)
        tap = tap.map("max", axis.taps_below(starts, 0))
        tap = tap.map("min", axis.taps_below(starts, axis.inputs) - 1)
        coordinates.append((starts + tap * axis.dilation).clamp(0, axis.inputs - 1))

    def table(*, row_major: bool) -> Table:
        pitches = [product(spatial[i + 1 :] if row_major else spatial[:i]) for i in range(rank)]
        flat = reduce(operator.add, map(operator.mul, coordinates, pitches))
        return flat.reshape(1, outputs, taps)

    picks = table(row_major=True).index(pixels)
    candidates = graph.take(graph.reshape(x, (planes, 1, pixels)), {2: picks})
    best = graph.top_k(candidates, 2, 1, largest=True)
    numbers = table(row_major=not node.attrs.get("storage_order")).cast("int64")
    firsts = Table.positions(graph, planes, "int64").along(0, 3) * pixels
    result = graph.apply("add", graph.take(numbers.value, {2: best}), firsts.value)
    return graph.reshape(result, (*x.shape[:2], *(axis.outputs for axis in axes)))


def _tap_counts(graph: GraphBuilder, axis: Slide, *, with_padding: bool) -> Table:
    """Of each window, or only one if all are alike."""
    low, high = (-axis.before, axis.inputs + axis.after) if with_padding else (0, axis.inputs)
    last = (axis.outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation - axis.before
    if at_most(low, -axis.before) and at_most(last + 1, high):
        return Table.of(graph, axis.taps, "int32")
    starts = axis.starts(graph)
    counts = axis.taps_below(starts, high) - axis.taps_below(starts, low)
    known = counts.value.data
    return counts.part(0, 0) if known is not None and (known == known[0]).all() else counts


def _average_pool(graph: GraphBuilder, node: OnnxNode) -> Value:
    axes = slides(graph, node, node.attribute("kernel_shape"))
    with_padding = bool(node.attrs.get("count_include_pad"))
    counts = [
        _tap_counts(graph, axis, with_padding=with_padding).along(i, len(axes))
        for i, axis in enumerate(axes)
    ]
    divisors = reduce(operator.mul, counts).map("max", 1).cast(node[0].dtype)
    return graph.apply("divide", _pool(graph, node[0], axes, "sum"), divisors.value)


def _lp_pool(graph: GraphBuilder, node: OnnxNode) -> Value:
    axes = slides(graph, node, node.attribute("kernel_shape"))
    return lp_norm(graph, node, lambda terms: _pool(graph, terms, axes, "sum"))


CONVERTERS: dict[str, Converter] = {
    "Conv": lambda g, n: with_bias(g, convolve(g, n, n[0], n[1]), n.optional(2)),
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
}
