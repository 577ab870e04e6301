"""Boxes: the part of a tensor that has some evenly spaced, rising positions on each axis."""

import math

import numpy as np

from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import (
    Shape,
    Size,
    Span,
    at_most,
    exact_quotient,
    fixed_shape,
    is_open,
    maximum,
    minimum,
    product,
)

Box = tuple[Span, ...]

# Mapping a box through a reshape lists its positions on the merged or split axes, up to this many.
_MAX_LISTED_POSITIONS = 1 << 16


def whole(shape: Shape) -> Box:
    return tuple(Span(0, length) for length in shape)


def shape_of(box: Box) -> Shape:
    return tuple(picks.length for picks in box)


def rising(picks: Span) -> Span:
    return Span.of(picks if picks.step > 0 else Span(picks.last, picks.length, -picks.step))


def hull(first: Box, second: Box, shape: Shape) -> Box:
    return tuple(_hull(*each) for each in zip(first, second, shape, strict=True))


def _hull(a: Span, b: Span, length: Size) -> Span:
    if a == b:
        return a
    if Span(0, length) in (a, b) or not (at_most(1, a.length) and at_most(1, b.length)):
        return Span(0, length)
    start = minimum(a.start, b.start)
    return Span(start, maximum(a.last, b.last) + 1 - start)


def broadcast_from(box: Box, shape: Shape) -> Box:
    """The part of an operand of `shape` that a box of the result reads."""
    own = box[len(box) - len(shape) :]
    return tuple(Span(0, 1) if n == 1 else picks for n, picks in zip(shape, own, strict=True))


def cut(graph: GraphBuilder, value: Value, held: Box, wanted: Box) -> Value:
    """Slice the box `wanted` out of `value`, which holds the larger box `held` of some tensor."""
    for axis, (outer, inner) in enumerate(zip(held, wanted, strict=True)):
        start = (inner.start - outer.start) // outer.step
        value = graph.slice(value, axis, Span(start, inner.length, inner.step // outer.step))
    return value


def across_reshape(box: Box, shape: Shape, other: Shape) -> tuple[Box, Box]:
    """A box of `shape` that includes `box`, and the same elements as a box of `other`."""
    if product(shape) != product(other):
        return whole(shape), whole(other)
    own: list[Span] = []
    theirs: list[Span] = []
    while len(own) < len(shape) or len(theirs) < len(other):
        start, other_start = len(own), len(theirs)
        stop, other_stop = min(start + 1, len(shape)), min(other_start + 1, len(other))
        while (size := product(shape[:stop])) != (other_size := product(other[:other_stop])):
            if exact_quotient(size, other_size) is None:
                stop += 1
            else:
                other_stop += 1
        dims, other_dims = shape[start:stop], other[other_start:other_stop]
        moved = _regrouped(box[start:stop], dims, other_dims)
        own += whole(dims) if moved is None else box[start:stop]
        theirs += whole(other_dims) if moved is None else moved
    return tuple(own), tuple(theirs)


def _regrouped(box: Box, dims: Shape, other: Shape) -> Box | None:
    if box == whole(dims):
        return whole(other)
    long = [picks for picks, n in zip(box, dims, strict=True) if n != 1]
    if len(long) == 1 == sum(n != 1 for n in other):
        return tuple(long[0] if n != 1 else Span(0, 1) for n in other)
    if is_open((box, dims)) or math.prod(fixed_shape(shape_of(box))) > _MAX_LISTED_POSITIONS:
        return None
    positions = np.ix_(*(picks.as_range() or () for picks in box))
    flat = np.ravel_multi_index(positions, fixed_shape(dims)).ravel()
    result = []
    for coordinates in np.unravel_index(flat, fixed_shape(other)):
        first, *rest = seen = np.unique(coordinates).tolist()
        result.append(range(first, seen[-1] + 1, rest[0] - first if rest else 1))
        if list(result[-1]) != seen:
            return None
    return tuple(map(Span.of, result)) if math.prod(map(len, result)) == flat.size else None
