"""What Resize does to each axis: its new length, and where in the input each output lies.

The arithmetic is float32, as in other runtimes, so that ties round the same way.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.onnx_node import OnnxNode, normalize_axis
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, function_of, is_op
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Size, exact_quotient, fixed, maximum, minimum, typical, upper

# A scale counts as a fraction if both give the same length for all inputs up to this one.
_LONGEST_COMPARED = 1 << 20
_LARGEST_DENOMINATOR = 4096
# As in ONNX Runtime, a position this close to the middle of two pixels counts as a tie.
_TIE = 1e-6
_NO_SCALES = "it needs either sizes or positive scales"


@dataclass(frozen=True, eq=False)
class ResizedAxis:
    axis: int
    inputs: Size
    outputs: Size
    scale: Table
    region: tuple[Table, Table] | None = None  # None for the whole axis

    @property
    def known_scale(self) -> float | None:
        return self.scale.value.scalar


def _is_legacy(node: OnnxNode) -> bool:
    return node.op == "Upsample" or node.opset < 11


def coordinate_mode(node: OnnxNode) -> str:
    default = "asymmetric" if _is_legacy(node) else "half_pixel"
    return node.attrs.get("coordinate_transformation_mode", default)


def _elements(graph: GraphBuilder, x: Value) -> list[Table]:
    """As float32 scalars. Those that were constants before they were concatenated stay so."""
    is_widened = function_of(x.producer) == "cast" and x.dtype in ("float32", "float64")
    if x.producer and (is_widened or (is_op(x.producer, ops.Concat) and x.rank == 1)):
        return [each for part in x.producer.inputs for each in _elements(graph, part)]
    flat = Table(graph, x).reshape(count := fixed(x.size, "the length of a list of scales"))
    return [flat.part(0, at).reshape().cast("float32") for at in range(count)]


def _numbers(graph: GraphBuilder, node: OnnxNode, position: int, name: str) -> list[Table]:
    given = Value.constant(node.attrs[name]) if name in node.attrs else node.optional(position)
    return _elements(graph, given) if given else []


@functools.cache
def _as_fraction(scale: float) -> Fraction | None:
    fraction = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    if fraction == scale:
        return fraction
    lengths = np.arange(int(_LONGEST_COMPARED / max(scale, 1)) + 2)
    rounded = np.floor(lengths.astype(np.float32) * np.float32(scale))
    agrees = (rounded == lengths * fraction.numerator // fraction.denominator).all()
    return fraction if agrees else None


def _rounded_down(graph: GraphBuilder, length: Table, limit: Size | None, usual: float) -> Size:
    if length.value.data is not None:
        return int(np.floor(length.value.data))
    # NaN becomes a length that is refused.
    whole = length.where(length >= 0, -1).map("min", 2.0**62)
    return graph.read_size(whole.value, 0, limit, max(round(usual), 1))


def _scaled(graph: GraphBuilder, inputs: Size, scale: Table) -> Size:
    known = scale.value.scalar
    if known is None:
        return _rounded_down(graph, scale * inputs, None, typical(inputs))
    if not 0 < known < math.inf:
        raise ValueError(_NO_SCALES)
    if not isinstance(inputs, int) and (fraction := _as_fraction(known)) is not None:
        return inputs * fraction.numerator // fraction.denominator
    bound = upper(inputs) * known
    limit = math.ceil(bound * (1 + 2**-22)) if bound < 2**31 else None
    return _rounded_down(graph, scale * inputs, limit, typical(inputs) * known)


def _ratio(graph: GraphBuilder, outputs: Size, inputs: Size) -> Table:
    if isinstance(factor := exact_quotient(outputs, inputs), int):
        return Table.of(graph, factor, "float32")
    return Table.of(graph, outputs, "float32") / inputs


def _lengths_and_scales(
    graph: GraphBuilder, node: OnnxNode, inputs: list[Size]
) -> tuple[list[Size], list[Table]]:
    sizes = node.sizes(graph, 3, "sizes", [])
    scales = [] if sizes else _numbers(graph, node, 1 if _is_legacy(node) else 2, "scales")
    if len(sizes or scales) != len(inputs):
        raise ValueError(f"{_NO_SCALES}, one for each of {len(inputs)} axes")
    if not sizes:
        return [_scaled(graph, *pair) for pair in zip(inputs, scales, strict=True)], scales
    scales = [_ratio(graph, *pair) for pair in zip(sizes, inputs, strict=True)]
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return sizes, scales
    is_inside = policy == "not_larger"
    scale = functools.reduce(lambda a, b: a.map("min" if is_inside else "max", b), scales)
    return [
        _rounded_down(graph, scale * n + 0.5, size if is_inside else None, typical(size))
        for n, size in zip(inputs, sizes, strict=True)
    ], [scale] * len(inputs)


def resized_axes(graph: GraphBuilder, node: OnnxNode) -> list[ResizedAxis]:
    """Without those that are known to stay as they are."""
    x = node[0]
    axes = [normalize_axis(axis, x.rank) for axis in node.attrs.get("axes", range(x.rank))]
    lengths, scales = _lengths_and_scales(graph, node, [x.shape[axis] for axis in axes])
    check_tensor(tuple(lengths), x.dtype)
    regions: list[tuple[Table, Table] | None] = [None] * len(axes)
    if coordinate_mode(node) == "tf_crop_and_resize" and (roi := _numbers(graph, node, 1, "roi")):
        pairs = zip(roi[: len(axes)], roi[len(axes) :], strict=True)
        regions = [None if (a.value.scalar, b.value.scalar) == (0, 1) else (a, b) for a, b in pairs]
    resized = [
        ResizedAxis(axis, x.shape[axis], length, scale, region)
        for axis, length, scale, region in zip(axes, lengths, scales, regions, strict=True)
        if length != x.shape[axis] or scale.value.scalar != 1 or region
    ]
    for axis in (each for each in resized if exact_quotient(each.outputs, each.inputs) is None):
        graph.require(minimum(axis.outputs, 1), "<=", axis.inputs, "it enlarges an empty axis")
    return resized


def source_positions(graph: GraphBuilder, node: OnnxNode, axis: ResizedAxis) -> Table:
    output, scale = Table.positions(graph, axis.outputs, "float32"), axis.scale
    inputs, outputs = (Table.of(graph, n, "float32") for n in (axis.inputs, axis.outputs))
    last, steps = axis.inputs - 1, maximum(axis.outputs - 1, 1)
    centred = (output + 0.5) / scale - 0.5
    match mode := coordinate_mode(node):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred.where(outputs > 1, 0)
        case "half_pixel_symmetric":
            return inputs / 2 * (1 - outputs / (scale * inputs)) + centred
        case "asymmetric":
            return output / scale
        case "tf_half_pixel_for_nn":
            return (output + 0.5) / scale
        case "align_corners":
            return output * last / steps
        case "tf_crop_and_resize":
            start, end = axis.region or (Table.of(graph, n, "float32") for n in (0, 1))
            spread = start * last + output * (end - start) * last / steps
            return spread.where(outputs > 1, (start + end) / 2 * last)
    raise ValueError(f"the coordinate mode {mode!r} is unknown")


def nearest(node: OnnxNode, axis: ResizedAxis, positions: Table) -> Value:
    """The input that each output repeats."""
    down, up = positions.map("floor"), positions.map("ceil")
    match node.attrs.get("nearest_mode", "legacy" if _is_legacy(node) else "round_prefer_floor"):
        case "round_prefer_floor":
            rounded = up.where(positions - down - 0.5 > _TIE, down)
        case "round_prefer_ceil":
            rounded = up.where(positions - down - 0.5 >= -_TIE, down)
        case "floor":
            rounded = down
        case "ceil":
            rounded = up
        case "legacy" if _is_legacy(node):
            rounded = up.where(axis.scale < 1, down)
        case mode:
            raise ValueError(f"the rounding mode {mode!r} is unknown")
    return rounded.index(axis.inputs)
