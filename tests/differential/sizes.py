"""Motifs that compute with sizes, or whose sizes depend on the data. They need an `OpenBuilder`."""

import numpy as np
from onnx import TensorProto

from tests.differential import operators as ops
from tests.differential.builder import require
from tests.differential.open_builder import SIZE_COUNT, Length, Resized, at_each_size


def _along(b, vector, x, axis):
    return b.op("Reshape", vector, [-1, *[1] * (len(b.shape(x)) - 1 - axis)])


def positions(b, length):
    return b.op("Range", 0, b.scalar(length), 1)


def count(b, most, least=0):
    """A length between these two, which an input holds."""
    require(b.shortest(most) >= least)
    drawn = (b.pick(least, n, b.random.randint(least, n)) for n in at_each_size(most))
    values = [max(n, 1) if at == 0 else n for at, n in enumerate(drawn)]
    name = b.input(Resized.of([[n] for n in values]))
    return Length(values, lambda _: name)


def _chosen(b, x, axis):
    """A mask along the axis, so far from its threshold that no rounding changes it."""
    others = [each for each in range(len(b.shape(x))) if each != axis]
    if not others or b.chance():
        return b.op("Greater", b.input(b.normal(b.shape(x)[axis])), b.pick(-1.0, 0.0, 1.0))
    means = b.op("ReduceMean", x, others, keepdims=0)
    seen = np.sort(np.concatenate(b.everywhere(means)))
    require(len(seen) > 1 and np.isfinite(seen).all())
    gap = int(np.diff(seen).argmax())
    require(seen[gap + 1] - seen[gap] > 0.02 * (1 + np.abs(b.values[x]).max()))
    return b.op(b.pick("Greater", "Less"), means, float(seen[gap : gap + 2].mean()))


def selection(b, x):
    axis = b.open_axis(x)
    mask = _chosen(b, x, axis)
    if b.chance():
        return b.op("Compress", x, mask, axis=axis)
    return b.op("Gather", x, b.op("Squeeze", b.op("NonZero", mask), [0]), axis=axis)


def computed_slice(b, x):
    axis = b.open_axis(x)
    length = b.shape(x)[axis]
    start = b.pick(0, 1, -1, -3, length // 2, count(b, length // 2))
    end = b.pick(2**62, -1, 5, length - 1, count(b, length + 2))
    step = b.pick(1, 1, 1, 2, 3)
    if b.chance(0.2):
        start, end, step = b.pick(-1, length // 2), -(2**62), -step
    return b.op("Slice", x, [start], [end], [axis], [step])


def computed_top_k(b, x):
    axis = b.open_axis(x)
    length = b.shape(x)[axis]
    k = [count(b, length, 1)] if b.chance() else b.op("Min", [length], [b.pick(1, 3, 20)])
    return b.op("TopK", x, k, axis=axis, largest=b.pick(0, 1), outputs=2)[0]


def computed_shape(b, x):
    shape, axis = b.shape(x), b.open_axis(x)
    match b.pick("Reshape", "Expand", "Tile"):
        case "Reshape":
            given = b.input(Resized.of([[n] for n in at_each_size(shape[axis])]))
            length = Length(at_each_size(shape[axis]), lambda _: given)
            return b.reshape(x, *b.pick([length, -1], [*shape[:axis], length, *shape[axis + 1 :]]))
        case "Expand":
            wider = [*shape[:axis], count(b, 3), *shape[axis:]]
            return b.op("Expand", b.op("Unsqueeze", x, [axis]), wider)
    return b.op("Tile", x, [count(b, 3) if at == axis else 1 for at in range(len(shape))])


def length_mask(b, x):
    """As speech models hide their padding. Some of these masks hide nothing."""
    axis = b.open_axis(x)
    length = b.shape(x)[axis]
    limit = b.pick(length, length - 1, length // 2, count(b, length))
    mask = _along(b, b.op("Less", positions(b, length), [limit]), x, axis)
    mask = b.op("Expand", mask, b.shape(x)) if b.chance(0.3) else mask
    if b.chance():
        return b.op("Where", mask, x, b.pick(0.0, -3.0))
    return b.op("Mul", x, b.op("Cast", mask, to=TensorProto.FLOAT))


def position_table(b, x):
    axis = b.open_axis(x)
    length = b.shape(x)[axis]
    table = b.normal(max(at_each_size(length)) + b.pick(0, 9))
    match b.pick("Slice", "Gather", "Range"):
        case "Slice":
            vector = b.op("Slice", table, [0], [length])
        case "Gather":
            vector = b.op("Gather", table, positions(b, length))
        case "Range":
            vector = b.op("Mul", b.op("Cast", positions(b, length), to=TensorProto.FLOAT), 0.1)
    return b.op(b.pick("Add", "Mul"), x, _along(b, vector, x, axis))


def filled(b, x):
    shape, axis = b.shape(x), b.open_axis(x)
    if b.chance(0.3):
        divisor = b.op("Cast", b.sizes([shape[axis] + 1]), to=TensorProto.FLOAT)
        return b.op("Div", x, b.op("Sqrt", divisor))
    constant = b.op("Expand", b.normal(*b.broadcast_shape(x)), shape)
    constant = b.pick(constant, b.op("Add", b.op("ConstantOfShape", shape), 1.0))
    constant = ops.affine(b, constant) if b.chance() else constant
    if b.chance(0.3):
        return b.op("Concat", *b.shuffled([x, constant]), axis=axis)
    return b.op(b.pick("Add", "Mul", "Max"), x, constant)


def one_position(b, x):
    require(len(b.shape(x)) > 1)
    x = ops.epilogue(b, x)
    return b.op("Gather", x, b.pick(0, -1, [0], [-1], [0, -1]), axis=b.open_axis(x))


def same_padding(b, x):
    x = b.image(x)
    _, channels, *sides = b.shape(x)
    kernel, strides = [b.pick(1, 2, 3, 5) for _ in sides], [b.pick(1, 2, 2) for _ in sides]
    pads = [b.pick(0, 1, (side + 1) // 2 * 2 - side) for side in sides for _ in range(2)]
    if b.chance(0.3):
        x = b.op("Pad", x, [0, 0, *pads[::2], 0, 0, *pads[1::2]])
    weight = b.normal(b.channels(), channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5)
    rule = b.pick("SAME_UPPER", "SAME_LOWER")
    return ops.epilogue(b, b.op("Conv", x, weight, strides=strides, auto_pad=rule))


def rescale(b, x):
    x = b.image(x, ranks=[4])
    scales = np.float32([1, 1, b.pick(0.5, 1, 1.5, 2, 3), b.pick(1.25, 2, 2)])
    require(b.shortest(b.shape(x)[2]) * scales[2] >= 1 <= b.shortest(b.shape(x)[3]))
    mode, rule = b.pick("nearest", "linear"), b.pick("half_pixel", "asymmetric")
    y = b.op("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=rule)
    return ops.pointwise(b, y) if b.chance() else y


def pyramid(b, x):
    """Two levels that only fit at even sizes, unless one is resized or cropped to the other."""
    x = b.image(x, ranks=[4])
    _, channels, *sides = b.shape(x)
    how = b.pick("double", "crop", "resize")
    if how == "double":
        x = ops.upsample(b, x, [2, 2]) if b.chance(0.3) else _made_even(b, x)
    weight = b.normal(channels, channels, 3, 3, scale=(9 * channels) ** -0.5)
    y = ops.epilogue(b, b.op("Conv", x, weight, strides=[2, 2], pads=[1] * 4, kernel_shape=[3, 3]))
    if how == "resize":
        y = b.op("Resize", y, "", "", b.shape(x), mode="linear")
    else:
        y = ops.upsample(b, y, [2, 2])
        y = b.op("Slice", y, [0, 0], sides, [2, 3]) if how == "crop" else y
    y = ops.pointwise(b, y, channels) if b.chance(0.3) else y
    if b.chance(0.4):
        return b.op("Add", x, y)
    return ops.conv(b, b.op("Concat", *b.shuffled([x, y]), axis=1), size=b.pick(1, 3), same=True)


def _made_even(b, x):
    """A new input, whose sides are even although nothing says so."""
    batch, channels, *sides = b.shape(x)
    return b.input(b.normal(batch, channels, *((side + 1) // 2 * 2 for side in sides)))


def flag(b):
    """A condition that holds at some of the sizes."""
    return b.input(Resized.of([b.chance() for _ in range(SIZE_COUNT)]))


MOTIFS = (
    *(selection, computed_slice, computed_top_k, computed_shape, length_mask),
    *(position_table, filled, one_position, same_padding, rescale, pyramid),
)
