"""Element-wise work on short rows and at short strides, in whole vectors that are shuffled.

This covers images with a few interleaved channels, pixel shuffles, flips and every-other slices.
"""

import bisect
from collections.abc import Sequence

from tvmdeploy.kernels.builder import KernelBuilder
from tvmdeploy.kernels.cpu.transpose import widen
from tvmdeploy.kernels.epilogue import Store
from tvmdeploy.kernels.expressions import Expr, ceil_div, shuffle

_MAX_SHORT = 8
_UNIT_ELEMENTS = 1024


def _strides(store: Store, operand: int) -> list[int]:
    return [axis.inner_stride for axis in store.axes[operand]]


def has_short_rows(store: Store, shape: Sequence[int], lanes: int) -> bool:
    """Whether several rows fit a vector, and each operand runs along or nearly along them."""
    if len(shape) < 2 or store.has_lookups or _strides(store, -1)[-2:] != [shape[-1], 1]:
        return False
    rows, columns = shape[-2:]
    return (
        columns < min(lanes, _MAX_SHORT + 1)
        and rows >= lanes
        and all(abs(_strides(store, operand)[-2]) <= lanes for operand in store.loaded_operands)
    )


def has_short_strides(store: Store, shape: Sequence[int], lanes: int) -> bool:
    """Whether some operand skips elements, and none skips so many that a transposition wins."""
    strides = {_strides(store, operand)[-1] for operand in store.loaded_operands} - {0, 1}
    longest = min(lanes, _MAX_SHORT)
    return bool(strides) and shape[-1] >= lanes and all(abs(each) <= longest for each in strides)


def emit_short_rows(code: KernelBuilder, store: Store, shape: Sequence[int], cycles: float) -> None:
    """Vectors run on from each row into the next."""
    lanes = code.machine.lanes("float32")
    *outer, rows, columns = shape
    unit_rows = _UNIT_ELEMENTS // _MAX_SHORT
    with code.parallel((*outer, ceil_div(rows, unit_rows)), cycles) as (*index, unit):
        for height in code.piece_length(unit, rows, unit_rows):
            for row, count in code.chunks(height, lanes):
                first = code.let(unit * unit_rows + row)
                places = [divmod(at, columns) for at in range(count * columns)]
                for start in range(0, len(places), lanes):
                    own, given = places[start : start + lanes], {}
                    for operand in store.loaded_operands:
                        down, across = _strides(store, operand)[-2:]
                        offsets = [r * down + c * across for r, c in own]
                        given[operand] = _gather(code, store, operand, (*index, first, 0), offsets)
                    store(None, (*index, first + own[0][0], own[0][1]), len(own), given)


def emit_short_strides(
    code: KernelBuilder, store: Store, shape: Sequence[int], cycles: float
) -> None:
    lanes = code.machine.lanes("float32")
    steps = {operand: _strides(store, operand)[-1] for operand in store.loaded_operands}
    steps = {operand: step for operand, step in steps.items() if step not in (0, 1)}
    grid = [*shape[:-1], ceil_div(shape[-1], _UNIT_ELEMENTS)]
    # In the strided operand's order, so that the elements it skips are used while they are cached.
    reach = [abs(stride) for stride in _strides(store, next(iter(steps)))]
    reach[-1] *= min(shape[-1], _UNIT_ELEMENTS)
    order = sorted(range(len(grid)), key=lambda axis: -reach[axis])
    with code.parallel([grid[axis] for axis in order], cycles) as unit:
        *index, piece = (unit[order.index(axis)] for axis in range(len(grid)))
        for length in code.piece_length(piece, shape[-1], _UNIT_ELEMENTS):
            for column, width in code.chunks(length, lanes):
                place = (*index, piece * _UNIT_ELEMENTS + column)
                given = {
                    operand: _gather(code, store, operand, place, range(0, width * step, step))
                    for operand, step in steps.items()
                }
                store(None, place, width, given)


def _gather(
    code: KernelBuilder, store: Store, operand: int, index: Sequence[Expr], offsets: Sequence[int]
) -> Expr:
    """The elements at `offsets` from the one at `index`, by loads that stay between them."""
    low, high = min(offsets), max(offsets)
    if low == high:
        return store.load(operand, index, 1, low)
    lanes = code.machine.lanes("float32")
    width = min(lanes, high - low + 1)
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, high + 1 - width))
    vectors = [
        code.let(widen(code.let(store.load(operand, index, width, s)), lanes)) for s in starts
    ]
    sources = [bisect.bisect(starts, offset) - 1 for offset in offsets]
    picks = [at * lanes + offset - starts[at] for at, offset in zip(sources, offsets, strict=True)]
    return code.let(shuffle(vectors, picks))
