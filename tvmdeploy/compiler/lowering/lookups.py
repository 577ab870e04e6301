"""Lowers look-ups. One that only pads a tensor leaves the inside to the tensor's producer."""

from typing import NamedTuple

import numpy as np

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.sizes import Shape, fixed, product, typical

# A look-up that only pads becomes copies from this size on. Below it, their calls cost too much.
_MIN_PADDED_SIZE = 1 << 14


class _Padding(NamedTuple):
    """The positions that the elements before and after the inside repeat."""

    before: np.ndarray
    after: np.ndarray


def lower_take(emitter: Emitter, x: Tensor, indices: dict[int, Tensor], shape: Shape) -> View:
    if isinstance(x, View) and emitter.backend.has_cheap_calls:
        found = {a: padding for a, index in indices.items() if (padding := _padding(x, a, index))}
        is_plain = all(n == x.shape[axis] for axis, n in enumerate(shape) if axis not in found)
        is_large = typical(product(x.shape)) >= _MIN_PADDED_SIZE
        if len(found) == len(indices) and is_plain and is_large:
            return _pad(emitter, x, found, shape)
    return emitter.take(x, indices, shape)


def _padding(x: View, axis: int, index: Tensor) -> _Padding | None:
    length = x.shape[axis]
    if isinstance(index, View) or index.ndim != len(x.shape) or not isinstance(length, int):
        return None
    if not length < index.shape[axis] == index.size < 2 * length:
        return None
    picks = index.reshape(-1).astype(np.int64) % length
    (starts,) = np.nonzero((picks[: 1 - length] == 0) & (picks[length - 1 :] == length - 1))
    for start in starts[:2]:
        before, inside, after = np.split(picks, [start, start + length])
        if (inside == np.arange(length)).all() and not any(
            np.diff(side, 2).any() for side in (before, after)
        ):
            return _Padding(before, after)
    return None


def _pad(emitter: Emitter, x: View, paddings: dict[int, _Padding], shape: Shape) -> View:
    output = View.new(x.dtype, shape, x.memory_order())
    # Each view is the previous one, cut down to the inside on one more axis.
    views = [output]
    axes = [axis for axis in x.memory_order() if axis in paddings]
    for axis in axes:
        start = len(paddings[axis].before)
        views.append(views[-1].slice(axis, range(start, start + fixed(x.shape[axis]))))
    emitter.copy(x, views[-1])
    for level, axis in reversed(list(enumerate(axes))):
        padded, inside, (before, after) = views[level], views[level + 1], paddings[axis]
        for start, picks in ((0, before), (fixed(shape[axis]) - len(after), after)):
            if len(picks):
                target = padded.slice(axis, range(start, start + len(picks)))
                first, last = int(picks[0]), int(picks[-1])
                step = int(picks[1]) - first if first != last else 1
                source = inside.slice(axis, range(first, last + step, step))
                emitter.copy(source.broadcast(target.shape), target)
    return output
