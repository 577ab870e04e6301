"""Motifs of one or a few operators. Each takes a builder and a float tensor, and returns one."""

import math

import numpy as np
from onnx import TensorProto

from tests.differential.builder import require


def activation(b, x):
    if b.chance(0.3):
        return b.op("Relu", x)
    if b.chance(0.2):
        return b.op("Clip", x, b.pick(0.0, -1.0), b.pick(6.0, 0.5))
    if b.chance(0.1):
        return b.op("PRelu", x, b.normal(*b.broadcast_shape(x)))
    smooth = ("Sigmoid", "Tanh", "Gelu", "Elu", "Softplus", "Mish")
    return b.op(b.pick(*smooth, "LeakyRelu", "HardSwish", "Abs", "Neg", "Identity"), x)


def affine(b, x):
    for _ in range(b.pick(1, 2, 3)):
        shape = b.broadcast_shape(x)
        constant = b.rng.uniform(0.4, 2, shape) * b.rng.choice([-1, 1], shape)
        op = b.pick("Add", "Sub", "Mul", "Div")
        x = b.op(op, constant, x) if op == "Sub" and b.chance() else b.op(op, x, constant)
    return x


def batch_norm(b, x):
    require(len(b.shape(x)) > 1)
    count = b.shape(x)[1]
    return b.op("BatchNormalization", x, *b.normal(3, count), b.rng.uniform(0.3, 3, count))


def small_values(b, x):
    """Spreads the magnitudes over six decades, so that the large cannot vouch for the small."""
    return b.op("Mul", x, 10 ** b.rng.uniform(-6, 0, b.broadcast_shape(x)))


def epilogue(b, x):
    """Often nothing, and otherwise something that a kernel or its weights could absorb."""
    if b.chance(0.4):
        return x
    return b.pick(activation, activation, affine, batch_norm, small_values)(b, x)


def binary(b, x):
    other = b.input(b.normal(*b.broadcast_shape(x))) if b.chance(0.3) else b.earlier(x)
    if b.chance(0.3):
        other = b.reshape(transpose(b, other), *b.shape(x)) if other == x else activation(b, other)
    return b.op(b.pick("Add", "Add", "Sub", "Mul", "Max", "Min"), x, other)


def window(b, sides, size=None, same=False):
    """The attributes of a convolution whose window fits an image of these sides."""
    kernel = [size or b.pick(1, 2, 3, 4, 5, 7) for _ in sides]
    dilations = [b.pick(1, 1, 1, 1, 2) for _ in sides]
    reaches = [(taps - 1) * gap for taps, gap in zip(kernel, dilations, strict=True)]
    before = [reach // 2 for reach in reaches]
    after = [reach - reach // 2 for reach in reaches]
    strides = [1 if same else b.pick(1, 1, 2)] * len(sides)
    if not same and b.chance(0.4):
        strides = [b.pick(1, 1, 2, 3) for _ in sides]
        before = [b.pick(0, 0, 1, 3) for _ in sides]
        lacking = np.add(reaches, 1) - [*map(b.shortest, sides)] - before
        after = [max(b.pick(0, 0, 2), int(least)) for least in lacking]
    pads = before + after
    return {"kernel_shape": kernel, "dilations": dilations, "strides": strides, "pads": pads}


def conv(b, x, filters=None, size=None, groups=1, same=False):
    _, channels, *sides = b.shape(x)
    filters = filters or (b.channels() if groups == 1 else groups * b.pick(1, 2, 3, 8))
    attributes = window(b, sides, size, same)
    shape = [filters, channels // groups, *attributes["kernel_shape"]]
    require(math.prod(shape) < 500_000)
    weight = b.normal(*shape, scale=math.prod(shape[1:]) ** -0.5)
    bias = [b.normal(filters)] if b.chance(0.7) else []
    weight = b.input(weight) if b.chance(0.05) else weight
    return b.op("Conv", x, weight, *bias, group=groups, **attributes)


def pointwise(b, x, filters=None, groups=1):
    return conv(b, x, filters, 1, groups, same=True)


def convolution(b, x):
    x = b.image(x)
    groups = b.divisor(b.shape(x)[1]) if b.chance(0.3) else 1
    return epilogue(b, conv(b, x, size=b.pick(1, 3, 3, None), groups=groups))


def depthwise(b, x):
    x = b.image(x)
    channels = b.shape(x)[1]
    return epilogue(b, conv(b, x, channels, b.pick(3, 5, None), channels))


def transposed_convolution(b, x):
    x = b.image(x)
    _, channels, *sides = b.shape(x)
    groups = b.divisor(channels) if b.chance(0.2) else 1
    kernel = [b.pick(1, 2, 3, 4) for _ in sides]
    strides = [b.pick(1, 2, 2, 3) for _ in sides]
    weight = b.normal(channels, b.pick(1, 3, 8), *kernel, scale=(channels / groups) ** -0.5)
    attributes = {
        "pads": [b.pick(0, (taps - 1) // 2) for taps in kernel * 2],
        "output_padding": [b.pick(0, stride - 1) for stride in strides],
        "kernel_shape": kernel,
    }
    return epilogue(
        b, b.op("ConvTranspose", x, weight, group=groups, strides=strides, **attributes)
    )


def pool(b, x):
    x = b.image(x)
    if b.chance(0.25):
        return b.op(b.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    kernel = [min(side, b.pick(2, 3, 3, 5)) for side in b.shape(x)[2:]]
    attributes = {
        "kernel_shape": kernel,
        "strides": [b.pick(1, 2, taps) for taps in kernel],
        "pads": [b.pick(0, taps // 2) for taps in kernel * 2],
        "ceil_mode": b.pick(0, 0, 1),
    }
    if b.chance():
        return b.op("MaxPool", x, **attributes)
    return b.op("AveragePool", x, count_include_pad=b.pick(0, 1), **attributes)


def upsample(b, x, factors):
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.op("Resize", x, "", np.float32([1, 1, *factors]), mode="nearest", **rule)


def resize(b, x):
    x = b.image(x, ranks=[4])
    shape = b.shape(x)
    if b.chance(0.4):
        y = upsample(b, x, [b.pick(1, 2, 2, 4), b.pick(1, 2, 2)])
    else:
        sides = [max(2, int(side * b.pick(0.5, 1.5, 2, 2))) for side in shape[2:]]
        rule = b.pick("half_pixel", "align_corners", "asymmetric")
        attributes = {"mode": b.pick("linear", "linear", "cubic")}
        attributes["coordinate_transformation_mode"] = rule
        y = b.op("Resize", x, "", "", shape[:2] + sides, **attributes)
    return pointwise(b, y) if b.chance() else y


def linear(b, x, width=None):
    depth, width = b.shape(x)[-1], width or b.channels()
    require(depth * width < 500_000)
    y = b.op("MatMul", x, b.normal(depth, width, scale=depth**-0.5))
    return b.op("Add", y, b.normal(width)) if b.chance(0.7) else y


def product(b, x):
    require(len(b.shape(x)) > 1)
    *batch, rows, depth = b.shape(x)
    batch = [b.pick(1, size) for size in batch]
    match b.pick("left", "right", "gram"):
        case "left":
            y = b.op("MatMul", b.normal(*batch, b.channels(), rows, scale=rows**-0.5), x)
        case "right":
            right = b.normal(*batch, depth, b.channels(), scale=depth**-0.5)
            y = b.op("MatMul", x, b.input_or_constant(right))
        case "gram":
            last = len(batch) + 1
            right = b.transpose(b.earlier(x, last - 1), *range(last - 1), last, last - 1)
            y = b.op("Div", b.op("MatMul", x, right), float(depth))
    return epilogue(b, y)


def classifier(b, x):
    x = b.op("Flatten", x, axis=1)
    depth, width, transposed = b.shape(x)[1], b.pick(1, 10, 19), b.pick(0, 1)
    weight = b.normal(*((width, depth) if transposed else (depth, width)), scale=depth**-0.5)
    factors = {"alpha": b.pick(1.0, 0.7), "beta": b.pick(1.0, -2.0)}
    return b.op("Gemm", x, weight, b.normal(width), transB=transposed, **factors)


def reduction(b, x):
    rank = len(b.shape(x))
    axes = b.shuffled(range(rank))[: b.pick(1, 1, 2, 3)]
    keep = len(axes) == rank or b.chance(0.7)
    op = "Reduce" + b.pick("Mean", "Mean", "Sum", "Max", "Min", "L2", "LogSumExp")
    y = b.op(op, x, axes, keepdims=int(keep))
    return b.op("Sub", x, y) if keep and b.chance() else y


def norm(b, x):
    shape, epsilon = b.shape(x), b.pick(1e-5, 1e-3, 0.1)
    if len(shape) > 2 and b.chance():
        return b.op("InstanceNormalization", x, *b.normal(2, shape[1]), epsilon=epsilon)
    axis = b.inner_axis(x)
    return b.op("LayerNormalization", x, *b.normal(2, *shape[axis:]), axis=axis, epsilon=epsilon)


def softmax(b, x):
    if b.chance(0.8):  # The gain gives it a long tail.
        x = b.op("Mul", x, 10 / max(float(b.values[x].std()), 0.01))
    y = b.op("LogSoftmax" if b.chance(0.25) else "Softmax", x, axis=b.inner_axis(x))
    b.observed.add(y)  # A later sum would drown the tail.
    return y


def along_axis(b, x):
    axis = b.axis(x)
    length = b.shape(x)[axis]
    match b.pick("CumSum", "TopK", "Trilu"):
        case "CumSum":
            return b.op("CumSum", x, axis, reverse=b.pick(0, 1), exclusive=b.pick(0, 1))
        case "TopK":
            count = [b.random.randint(1, length)]
            return b.op("TopK", x, count, axis=axis, largest=b.pick(0, 1), outputs=2)[0]
    return b.op("Trilu", b.image(x), b.pick(-1, 0, 1), upper=b.pick(0, 1))


def recurrent(b, x):
    x = b.reshape(x, -1, b.pick(1, b.divisor(math.prod(b.shape(x)[:-1]))), b.shape(x)[-1])
    steps, _, depth = b.shape(x)
    require(steps < 300)
    (op, gates), units = b.pick(("LSTM", 4), ("GRU", 3)), b.pick(2, 8, 19)
    direction = b.pick("forward", "reverse", "bidirectional")
    rows = (2 if direction == "bidirectional" else 1, gates * units)
    weights = [b.normal(*rows, width, scale=0.6 * width**-0.5) for width in (depth, units)]
    bias = b.normal(rows[0], 2 * rows[1], scale=0.3)
    return b.op(op, x, *weights, bias, hidden_size=units, direction=direction)


def transpose(b, x):
    return b.transpose(x, *b.shuffled(range(len(b.shape(x)))))


def reshape(b, x):
    shape, axis = b.shape(x), b.axis(x)
    part = b.divisor(shape[axis])
    divided = [*shape[:axis], part, -1, *shape[axis + 1 :]]
    merged = [*shape[:axis], -1, *shape[axis + 2 :]]
    return b.reshape(x, *b.pick(divided, merged, b.shuffled(shape)))


def crop(b, x):
    ranges = []
    for axis in b.shuffled(range(len(b.shape(x))))[: b.pick(1, 1, 2, 3)]:
        length, step = b.shape(x)[axis], b.pick(1, 1, 1, 2, 3, -1, -2)
        low, high = sorted(b.pick(end, b.random.randrange(length)) for end in (0, length - 1))
        ends = (low, high + 1) if step > 0 else (high, low - 1 - length)
        ranges.append((*ends, axis, step))
    return b.op("Slice", x, *np.transpose(ranges).copy())


def gather(b, x):
    shape, axis = b.shape(x), b.axis(x)
    op, picks = "Gather", b.pick([1], [4], [2, 3], [] if len(shape) > 1 else [2])
    if b.chance(0.3):
        op, picks = "GatherElements", [*shape[:axis], 3, *shape[axis + 1 :]]
    indices = b.rng.integers(-shape[axis], shape[axis], picks)
    return b.op(op, x, b.input_or_constant(indices), axis=axis)


def repeat(b, x):
    shape = b.shape(x)
    if 1 in shape and b.chance(0.7):
        return b.op("Expand", x, [b.pick(1, 2, 5) if size == 1 else size for size in shape])
    return b.op("Tile", x, [b.pick(1, 1, 2) for _ in shape])


def pad(b, x):
    x = b.image(x)
    shape, mode = b.shape(x), b.pick("constant", "constant", "reflect", "edge", "wrap")
    first = b.pick(0, 2, 2, 2)
    widths = [
        min(b.pick(0, 1, 1, 3), size - 1) if axis >= first else 0
        for axis, size in [*enumerate(shape)] * 2
    ]
    y = b.op("Pad", x, widths, b.pick(0.0, 0.0, -0.75), mode=mode)
    return b.pick(convolution, depthwise, pool, epilogue)(b, y)


def halves(b, x, axis):
    length = b.shape(x)[axis]
    require(length > 1)
    cut = b.pick(length // 2, b.random.randrange(1, length))
    return b.op("Split", x, [cut, length - cut], axis=axis, outputs=2)


def split(b, x):
    axis = b.axis(x)
    parts = halves(b, x, axis)
    b.shared += parts[: b.pick(0, 1, 2)]
    parts = [activation(b, part) if b.chance() else part for part in parts]
    return b.op("Concat", *b.shuffled(parts), axis=axis)


def concat(b, x):
    shape = b.shape(x)
    axis = 1 if len(shape) > 2 and b.chance() else b.axis(x)
    shape[axis] = b.pick(1, 3, 16)
    sources = (
        lambda: b.earlier(x, axis),
        lambda: activation(b, x),
        lambda: b.input_or_constant(b.normal(*shape)),
    )
    parts = [x, *(b.pick(*sources)() for _ in range(b.pick(1, 2, 3)))]
    return epilogue(b, b.op("Concat", *b.shuffled(parts), axis=axis))


def pixel_shuffle(b, x):
    block = b.pick(2, 2, 3)
    x = conv(b, b.image(x, ranks=[4]), block * block * b.pick(1, 2, 5), b.pick(1, 3))
    y = b.op("DepthToSpace", x, blocksize=block, mode=b.pick("DCR", "CRD"))
    return b.op("SpaceToDepth", activation(b, y), blocksize=block) if b.chance() else y


def comparison(b, x):
    limit = b.normal(*b.broadcast_shape(x), scale=0.5)
    mask = b.op(b.pick("Greater", "Less", "GreaterOrEqual"), x, limit)
    if b.chance(0.4):
        other = b.op("Less", b.earlier(x), 0.3)
        mask = b.op(b.pick("And", "Or", "Xor"), b.op("Not", mask), other)
    if b.chance(0.3):
        return b.op("Mul", x, b.op("Cast", mask, to=TensorProto.FLOAT))
    return b.op("Where", mask, b.earlier(x), b.normal(*b.broadcast_shape(x)))


def integers(b, x):
    if b.chance(0.25):
        y = b.op("ArgMax", x, axis=b.axis(x))
    else:
        whole = b.op(b.pick("Round", "Floor"), b.op("Clip", b.op("Mul", x, 3.7), -99.0, 99.0))
        y = b.op("Cast", whole, to=b.pick(TensorProto.INT8, TensorProto.INT32, TensorProto.INT64))
    y = b.pick(transpose, crop, gather, repeat)(b, y)
    number = np.array(b.pick(3, -5), b.values[y].dtype)
    y = b.op(b.pick("Add", "Mul", "Div", "Mod", "Max"), y, number)
    return b.op("Mul", b.op("Cast", y, to=TensorProto.FLOAT), 0.1)


MOTIFS = (
    *(activation, affine, batch_norm, small_values, binary, comparison, integers),
    *(convolution, depthwise, transposed_convolution, pool, resize, pixel_shuffle),
    *(product, classifier, reduction, norm, softmax, along_axis, recurrent),
    *(transpose, reshape, crop, gather, repeat, pad, split, concat),
)
