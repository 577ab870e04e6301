"""DFT and STFT as matrix products: one for a short transform, a few for a long one.

In here a signal is [..., parts, samples], where the parts are the real and perhaps the imaginary.
"""

import math

import numpy as np

from tvmdeploy.frontend.converters.indexing import fitted
from tvmdeploy.frontend.converters.open_fourier import transform_of_open_length
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Size, Span, ceil_div, fixed, is_open, minimum, product

_LONGEST_DIRECT = 256
_LONGEST_DIRECT_PRIME = 1024
_MOST_OVERLAPS = 16


def _roots(powers: np.ndarray, length: int, sign: int) -> np.ndarray:
    """Roots of unity, with their rounding errors at the quarter turns left in.

    Otherwise a bin of a constant signal may cancel to exactly 0 in both parts, which ONNX Runtime's
    do not. Vocoders divide the two to get a phase, and one NaN spoils all of their output.
    """
    return np.exp(sign * 2j * np.pi * (powers % length) / length)


def _times(graph: GraphBuilder, x: Value, factors: np.ndarray) -> Value:
    """A complex product with constants of shape [..., samples]."""
    signal, parts = Term(graph, x), x.rank - 2
    result = signal.part(parts, 0) * np.stack([factors.real, factors.imag], -2)
    if x.shape[parts] == 2:
        result += signal.part(parts, 1) * np.stack([-factors.imag, factors.real], -2)
    return result.value


def _transform(graph: GraphBuilder, x: Value, length: Size, bins: Size, sign: int) -> Value:
    """The first `bins` sums, unscaled. Samples that `x` lacks count as zeros."""
    check_tensor((*x.shape[:-2], 2, length), x.dtype)
    if not isinstance(length, int) or not isinstance(bins, int):
        return transform_of_open_length(graph, x, length, bins, sign)
    samples = length if is_open(x.shape[-1]) else min(length, fixed(x.shape[-1]))
    x = fitted(graph, x, samples)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length > _LONGEST_DIRECT and factor > 1:
        return _cooley_tukey(graph, fitted(graph, x, length), factor, bins, sign)
    if length > _LONGEST_DIRECT_PRIME:
        return _bluestein(graph, x, length, bins, sign)
    *batch, parts, _ = x.shape
    roots = _roots(np.outer(np.arange(samples), np.arange(bins)), length, sign)
    matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]])[
        : fixed(parts) * samples
    ]
    rows = graph.reshape(x, (product(batch), parts * samples))
    return graph.reshape(graph.matmul(rows, Value.constant(matrix, x.dtype)), (*batch, 2, bins))


def _cooley_tukey(graph: GraphBuilder, x: Value, inner: int, bins: int, sign: int) -> Value:
    (*batch, parts, _), length = x.shape, fixed(x.shape[-1])
    outer = length // inner
    x = graph.transpose(graph.reshape(x, (product(batch), parts, outer, inner)), (0, 3, 1, 2))
    x = _transform(graph, x, outer, outer, sign)
    x = _times(graph, x, _roots(np.outer(np.arange(inner), np.arange(outer)), length, sign))
    coarse = -(-bins // outer)
    x = _transform(graph, graph.transpose(x, (0, 3, 2, 1)), inner, coarse, sign)
    x = graph.reshape(graph.transpose(x, (0, 2, 3, 1)), (*batch, 2, coarse * outer))
    return fitted(graph, x, bins)


def _bluestein(graph: GraphBuilder, x: Value, length: int, bins: int, sign: int) -> Value:
    """A prime length, as a convolution with a chirp, which a length that factors can do."""
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    x = _transform(graph, _times(graph, x, chirp[: fixed(x.shape[-1])]), padded, padded, -1)
    x = _transform(graph, _times(graph, x, np.fft.fft(kernel) / padded), padded, bins, 1)
    return _times(graph, x, chirp[:bins])


def _signal(graph: GraphBuilder, x: Value, axis: int) -> tuple[Value, list[int]]:
    """ONNX's [..., parts] as a signal, and the order of axes that turns it back."""
    if axis == x.rank - 1 or x.shape[-1] not in (1, 2) or not x.size:
        raise ValueError(f"axis {axis} of {list(x.shape)} is not a real or a complex signal")
    order = [*(a for a in range(x.rank) if a != axis), axis]
    return graph.transpose(x, order), [order.index(a) for a in range(x.rank)]


def _positive(graph: GraphBuilder, node: OnnxNode, position: int, name: str, default: Size) -> Size:
    number = node.sizes(graph, position, name, [default], low=1)[0]
    graph.require(1, "<=", number, f"its {name} is {number}, which is not positive")
    return number


def _forward(graph: GraphBuilder, x: Value, length: Size, *, one_sided: bool) -> Value:
    if one_sided and x.shape[-2] == 2:
        raise ValueError("a one-sided transform needs a real signal")
    return _transform(graph, x, length, length // 2 + 1 if one_sided else length, -1)


def _dft(graph: GraphBuilder, node: OnnxNode) -> Value:
    axis = node.ints(2, "axis", [1 if node.opset < 20 else -2])[0]
    x, order = _signal(graph, node[0], normalize_axis(axis, node[0].rank))
    inverse, one_sided = node.attrs.get("inverse"), bool(node.attrs.get("onesided"))
    samples = x.shape[-1]
    usual = 2 * samples - 2 if inverse and one_sided else samples
    length = _positive(graph, node, 1, "dft_length", usual)
    if not inverse:
        x = _forward(graph, x, length, one_sided=one_sided)
    elif one_sided:
        # Each bin stands for its mirror image too, unless it is its own.
        count = minimum(samples, length // 2 + 1)
        is_paired = (Table.positions(graph, count, "int32") * 2).map("fmod", length) > 0
        weights = (is_paired.cast(x.dtype) + 1) / length
        x = graph.apply("multiply", fitted(graph, x, count), weights.value)
        x = graph.slice(_transform(graph, x, length, length, 1), x.rank - 2, range(1))
    else:
        x = graph.apply("divide", _transform(graph, x, length, length, 1), length)
    return graph.transpose(x, order)


def _frames(graph: GraphBuilder, x: Value, length: Size, step: Size) -> Value:
    """[batch, parts, samples] as [batch, parts, frame, length]."""
    count, overlaps = (x.shape[2] - length) // step + 1, ceil_div(length, step)
    if count == 1:
        return graph.reshape(fitted(graph, x, length), (*x.shape[:2], 1, length))
    if not isinstance(overlaps, int) or overlaps > _MOST_OVERLAPS:
        starts = Table.positions(graph, count, "int32").along(2, 4) * step
        # Each frame lies inside the signal, so the positions need no check.
        positions = graph.apply("add", starts.value, graph.positions(length, "int32"))
        positions = graph.cast(positions, "uint32")
        return graph.take(graph.reshape(x, (*x.shape[:2], 1, -1)), {3: positions})
    hops = fitted(graph, x, (count + overlaps - 1) * step)
    hops = graph.reshape(hops, (*x.shape[:2], -1, step))
    pieces = [
        fitted(graph, graph.slice(hops, 2, Span(i, count)), minimum(step, length - i * step))
        for i in range(overlaps)
    ]
    return graph.concat(pieces, 3)


def _stft(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, window = node[0], node.optional(2)
    if x.rank == 2:  # PyTorch leaves out the axis of parts
        x = graph.reshape(x, (*x.shape, 1))
    x, _ = _signal(graph, x, 1)
    length = _positive(graph, node, 3, "frame_length", window.size if window else x.shape[-1])
    message = f"frames of {length} samples do not fit its signal and its window"
    if x.rank != 3:
        raise ValueError(message)
    if window:
        length = graph.same([length, window.size], message)
        window = graph.conform(window, (length,), message)
    graph.require(length, "<=", x.shape[2], message)
    x = _frames(graph, x, length, _positive(graph, node, 1, "frame_step", 0))
    x = graph.transpose(graph.apply("multiply", x, window) if window else x, (0, 2, 1, 3))
    x = _forward(graph, x, length, one_sided=bool(node.attrs.get("onesided", 1)))
    return graph.transpose(x, (0, 1, 3, 2))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
