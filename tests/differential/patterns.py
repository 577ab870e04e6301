"""Motifs that the compiler rewrites or fuses as a whole, and near misses that it must not."""

import math

import numpy as np

from tests.differential import operators as ops
from tests.differential import sizes
from tests.differential.builder import require


def spelled_activation(b, x):
    gated = b.earlier(x) if b.chance(0.15) else x
    match b.pick("silu", "gelu", "hard_swish", "hard_sigmoid"):
        case "silu":
            gate = b.op("Sigmoid", b.op("Mul", x, b.pick(1.702, -1.5)) if b.chance() else x)
        case "gelu":
            gate = b.op("Add", b.op("Erf", b.op("Div", x, math.sqrt(2))), b.pick(1.0, 1.0, 2.0))
            return b.op("Mul", b.op("Mul", gated, gate), b.pick(0.5, 0.5, -1.5))
        case "hard_swish":
            gate = b.op("Clip", b.op("Add", x, 3.0), 0.0, b.pick(6.0, 6.0, 4.0))
            return b.op("Div", b.op("Mul", gated, gate), b.pick(6.0, 6.0, -2.0))
        case "hard_sigmoid":
            gate = b.op("HardSigmoid", x, alpha=b.pick(1 / 6, 0.2))
    return b.op("Mul", gated, gate)


def spelled_norm(b, x):
    """Layer norm, or RMS norm without the centring."""
    axes = [b.inner_axis(x)] if b.chance(0.7) else sorted({b.axis(x), b.axis(x)})
    centred = b.op("Sub", x, b.op("ReduceMean", x, axes)) if b.chance(0.7) else x
    square = b.op("Pow", centred, 2.0) if b.chance() else b.op("Mul", centred, centred)
    variance = b.op("ReduceMean", square, [b.axis(x)] if b.chance(0.1) else axes)
    deviation = b.op("Sqrt", b.op("Add", variance, b.pick(1e-5, 0.05)))
    top = x if b.chance(0.1) else centred
    if b.chance():
        return ops.affine(b, b.op("Div", top, deviation))
    return b.op("Mul", top, b.op("Reciprocal", deviation))


def group_norm(b, x):
    x = b.image(x)
    shape = b.shape(x)
    groups = b.divisor(shape[1])
    factors = b.normal(2, groups) if b.chance() else (np.ones(groups), np.zeros(groups))
    y = b.op("InstanceNormalization", b.reshape(x, shape[0], groups, -1), *factors, epsilon=1e-3)
    return ops.epilogue(b, b.reshape(y, *shape))


def linear_chain(b, x):
    x = ops.affine(b, x) if b.chance() else x
    if b.chance():
        return ops.linear(b, ops.epilogue(b, ops.linear(b, x)))
    y = ops.conv(b, b.image(x), size=b.pick(1, 3))
    return ops.pointwise(b, b.pick(ops.epilogue, ops.pool)(b, y))


def inverted_residual(b, x):
    x = b.image(x, ranks=[4])
    wide = b.channels() * b.pick(2, 3)
    y = ops.epilogue(b, ops.pointwise(b, x, wide))
    y = ops.epilogue(b, ops.conv(b, y, wide, b.pick(3, 3, 5), groups=wide))
    y = ops.pointwise(b, y, b.shape(x)[1])
    return b.op("Add", x, y) if b.shape(x) == b.shape(y) else y


def residual(b, x):
    """Wide enough for Winograd's algorithm. The sum may overwrite an operand."""
    width = b.pick(16, 24, 33)
    x = ops.pointwise(b, b.image(x, ranks=[4]), width)
    b.shared += [x] if b.chance() else []
    y = ops.epilogue(b, ops.conv(b, x, width, 3, same=True))
    return ops.activation(b, b.op("Add", x, y))


def squeeze_and_excite(b, x):
    x = b.image(x)
    squeezed = b.op("Relu", ops.pointwise(b, b.op("GlobalAveragePool", x)))
    return b.op("Mul", x, b.op("Sigmoid", ops.pointwise(b, squeezed, b.shape(x)[1])))


def skip_connection(b, x):
    x = b.image(x, ranks=[4])
    _, channels, *sides = b.shape(x)
    factors = [b.pick(*(n for n in (1, 2, 4) if side % n == 0)) for side in sides]
    coarse = b.op("MaxPool", x, kernel_shape=factors, strides=factors)
    y = ops.upsample(b, ops.epilogue(b, ops.conv(b, coarse, channels, 3, same=True)), factors)
    if b.chance(0.4):
        return b.op(b.pick("Add", "Mul"), x, y)
    return ops.conv(b, b.op("Concat", *b.shuffled([x, y]), axis=1), size=b.pick(1, 3), same=True)


def dense_block(b, x):
    x = b.image(x)
    parts, nested = [x], b.chance()
    for _ in range(b.pick(2, 3)):
        grown = ops.conv(b, ops.epilogue(b, x), size=b.pick(1, 3), same=True)
        parts = [x] if nested else parts
        parts = [*parts, grown] if b.chance(0.8) else [grown, *parts]
        x = b.op("Concat", *parts, axis=1)
    return x


def detection_heads(b, x):
    x, fields = b.image(x, ranks=[4]), b.pick(1, 4)
    heads = [ops.conv(b, x, fields * b.pick(1, 3, 6), b.pick(1, 3)) for _ in range(2)]
    rows = [b.reshape(b.transpose(y, 0, 2, 3, 1), b.shape(x)[0], -1, fields) for y in heads]
    return b.op("Concat", *rows, axis=1)


def shuffle_units(b, x):
    half = b.pick(2, 6, 8, 13)
    x = ops.pointwise(b, b.image(x, ranks=[4]), 2 * half)
    batch, _, *sides = b.shape(x)
    for _ in range(b.pick(1, 2)):
        kept, changed = ops.halves(b, x, 1)
        changed = ops.epilogue(b, ops.pointwise(b, changed, b.shape(changed)[1]))
        groups = b.pick(2, 2, half)
        x = b.reshape(b.op("Concat", kept, changed, axis=1), batch, groups, -1, *sides)
        x = b.reshape(b.transpose(x, 0, 2, 1, 3, 4), batch, -1, *sides)
    return ops.pointwise(b, x, groups=b.pick(1, 1, 2))


def attention(b, x):
    x = b.image(x, ranks=[4])
    batch, channels, *_ = b.shape(x)
    x = b.transpose(b.reshape(x, batch, channels, -1), 0, 2, 1)
    most = 150 if b.large else 37
    x = b.op("Slice", x, [0], [most], [1]) if b.shape(x)[1] > most or b.varies(x) else x
    heads, width = b.pick(1, 2, 3), b.pick(1, 5, 8, 16, 20, 32)
    memory = x if b.chance(0.7) else b.input(b.normal(batch, b.pick(1, 18, 67), 6))

    def project(source, *order):
        y = ops.linear(b, source, heads * width)
        return b.transpose(b.reshape(y, batch, -1, heads, width), *order)

    scores = b.op("MatMul", project(x, 0, 2, 1, 3), project(memory, 0, 2, 3, 1))
    weights = b.op("Softmax", _masked(b, b.op("Div", scores, math.sqrt(width))), axis=-1)
    mixed = b.op("MatMul", weights, project(memory, 0, 2, 1, 3))
    return b.reshape(b.transpose(mixed, 0, 2, 1, 3), batch, -1, heads * width)


def _masked(b, scores):
    batch, _, queries, keys = b.shape(scores)
    if b.varies(scores):
        return _masked_by_sizes(b, scores)
    visible = b.pick(np.tri(queries, keys, dtype=bool), b.rng.random((batch, 1, 1, keys)) < 0.6)
    visible[..., b.pick(0, -1)] = True
    fill = b.pick(-np.inf, -1e9, -1e4)
    match b.pick("add", "select", "none"):
        case "add":
            return b.op("Add", scores, b.input_or_constant(np.float32(np.where(visible, 0, fill))))
        case "select":
            return b.op("Where", b.input_or_constant(visible), scores, fill)
    return scores


def _masked_by_sizes(b, scores):
    batch, _, queries, keys = b.shape(scores)
    if b.chance(0.3):
        return scores
    columns = sizes.positions(b, keys)
    if b.chance():
        hidden = b.op("Greater", columns, b.op("Unsqueeze", sizes.positions(b, queries), [1]))
    else:
        hidden = b.op("GreaterOrEqual", columns, [sizes.count(b, keys, 1)])
    hidden = b.op("Expand", hidden, [batch, 1, queries, keys]) if b.chance() else hidden
    fill = b.pick(-np.inf, -1e9, -1e4)
    if b.chance():
        return b.op("Where", hidden, fill, scores)
    return b.op("Add", scores, b.op("Where", hidden, fill, 0.0))


def _quantization(b, x):
    """A scale and zero point, with which x sometimes saturates."""
    scale = max(float(np.abs(b.values[x]).max()), 1e-3) / b.random.uniform(30, 170)
    zero = b.pick(0, 128, b.random.randrange(256))
    return b.constant(scale), b.constant(np.uint8(zero) if b.chance() else np.int8(zero - 128))


def _requantized(b, x, quantization):
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *quantization), *quantization)


def quantized_view(b, x):
    quantization = _quantization(b, x)
    view = b.pick(ops.transpose, ops.crop, ops.reshape, ops.pool, ops.concat, ops.binary)
    y = view(b, _requantized(b, x, quantization))
    return _requantized(b, y, quantization if b.chance() else _quantization(b, y))


def quantized_layer(b, x):
    x = b.image(x, ranks=[4])
    x = _requantized(b, x, _quantization(b, x))
    _, channels, *sides = b.shape(x)

    def weight(shape, axis):
        require(math.prod(shape) < 500_000)
        count = b.pick([], [shape[axis]])
        scale = b.rng.uniform(0.005, 0.02, count) * (shape[axis] / math.prod(shape)) ** 0.5
        dtype, zero = b.pick((np.int8, 0), (np.int8, 0), (np.uint8, 121))
        stored = b.rng.integers(0, 256, shape).astype(dtype)
        return b.op("DequantizeLinear", stored, scale, np.full(count, zero, dtype), axis=axis)

    if b.chance(0.3):
        y = b.op("MatMul", x, weight([sides[-1], b.channels()], 1))
    else:
        groups, attributes = b.pick(1, 1, channels), ops.window(b, sides, b.pick(1, 3))
        filters = b.channels() if groups == 1 else groups
        kernel = weight([filters, channels // groups, *attributes["kernel_shape"]], 0)
        y = b.op("Conv", x, kernel, b.normal(filters), group=groups, **attributes)
    y = ops.epilogue(b, y)
    y = b.op("Add", x, y) if b.shape(x) == b.shape(y) else y
    return _requantized(b, y, _quantization(b, y)) if b.chance(0.7) else y


MOTIFS = (
    *(spelled_activation, spelled_norm, group_norm, linear_chain, inverted_residual, residual),
    *(squeeze_and_excite, skip_connection, dense_block, detection_heads, shuffle_units),
    *(attention, quantized_view, quantized_layer),
)
