"""Boxes: the part of a tensor that has some evenly spaced, rising positions on each axis."""

import math

import numpy as np

from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape

Box = tuple[range, ...]

# Mapping a box through a reshape lists its positions on the merged or split axes, up to this many.
_MAX_LISTED_POSITIONS = 1 << 16


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def rising(picks: range) -> range:
    if len(picks) == 1:
        return range(picks[0], picks[0] + 1)
    return picks if picks.step > 0 else picks[::-1]


def hull(first: Box, second: Box) -> Box:
    return tuple(
        a if a == b else range(min(a[0], b[0]), max(a[-1], b[-1]) + 1)
        for a, b in zip(first, second, strict=True)
    )


def broadcast_from(box: Box, shape: Shape) -> Box:
    """The part of an operand of `shape` that a box of the result reads."""
    own = box[len(box) - len(shape) :]
    return tuple(range(1) if n == 1 else picks for n, picks in zip(shape, own, strict=True))


def cut(graph: GraphBuilder, value: Value, held: Box, wanted: Box) -> Value:
    """Slice the box `wanted` out of `value`, which holds the larger box `held` of some tensor."""
    for axis, (outer, inner) in enumerate(zip(held, wanted, strict=True)):
        step = inner.step // outer.step if len(inner) > 1 else 1
        value = graph.slice(
            value, axis, range(outer.index(inner[0]), outer.index(inner[-1]) + 1, step)
        )
    return value


def across_reshape(box: Box, shape: Shape, other: Shape) -> tuple[Box, Box]:
    """A box of `shape` that includes `box`, and the same elements as a box of `other`."""
    own: list[range] = []
    theirs: list[range] = []
    while len(own) < len(shape) or len(theirs) < len(other):
        start, other_start = len(own), len(theirs)
        stop, other_stop = min(start + 1, len(shape)), min(other_start + 1, len(other))
        while (size := math.prod(shape[:stop])) != (other_size := math.prod(other[:other_stop])):
            stop, other_stop = stop + (size < other_size), other_stop + (size > other_size)
        dims, other_dims = shape[start:stop], other[other_start:other_stop]
        moved = _regrouped(box[start:stop], dims, other_dims)
        own += whole(dims) if moved is None else box[start:stop]
        theirs += whole(other_dims) if moved is None else moved
    return tuple(own), tuple(theirs)


def _regrouped(box: Box, dims: Shape, other: Shape) -> Box | None:
    if box == whole(dims):
        return whole(other)
    long = [picks for picks, n in zip(box, dims, strict=True) if n > 1]
    if len(long) == 1 and max(other) == max(dims):
        return tuple(long[0] if n > 1 else range(1) for n in other)
    if math.prod(shape_of(box)) > _MAX_LISTED_POSITIONS:
        return None
    flat = np.ravel_multi_index(np.ix_(*box), dims).ravel()
    result = []
    for coordinates in np.unravel_index(flat, other):
        first, *rest = seen = np.unique(coordinates).tolist()
        result.append(range(first, seen[-1] + 1, rest[0] - first if rest else 1))
        if list(result[-1]) != seen:
            return None
    return tuple(result) if math.prod(map(len, result)) == flat.size else None
