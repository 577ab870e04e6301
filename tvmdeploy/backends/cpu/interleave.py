"""Element-wise work on short rows and at short strides, in whole vectors that are shuffled.

This covers images with a few interleaved channels, pixel shuffles, flips and every-other slices.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.expressions import Expr, quotient, shuffle, spread
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import Size, ceil_div, fixed, fixed_shape, is_open, product, typical, upper
from tvmdeploy.workloads.access import pitch

_MAX_SHORT = 8
_MAX_ROW = 48
_UNIT_ELEMENTS = 1024
# Byte shuffles do not cross 128 bits.
_SHUFFLED_BYTES = 16


def _strides(store: Store, operand: int) -> list[Size]:
    return [axis.inner_stride for axis in store.axes[operand]]


def _lanes(code: CpuBuilder, store: Store) -> int:
    lanes = code.machine.lanes("float32")
    return max(lanes, _SHUFFLED_BYTES) if store.stores_bytes else lanes


def axis_of_short_rows(store: Store, shape: Sequence[Size], lanes: int) -> int | None:
    """An axis along or nearly along which each operand runs, with a few results at each step.

    Those may span several axes, as the pixels and channels of space to depth do.
    """
    written = _strides(store, -1)
    if store.has_lookups or written[-1] != 1 or typical(shape[-1]) >= min(lanes, _MAX_SHORT + 1):
        return None
    for axis in reversed(range(len(shape) - 1)):
        columns = product(shape[axis + 1 :])
        if not isinstance(columns, int) or columns > _MAX_ROW or written[axis] != columns:
            return None
        steps = [_strides(store, operand)[axis] for operand in store.loaded_operands]
        if _may_fill(shape[axis], lanes) and all(_is_within(step, lanes) for step in steps):
            return axis
    return None


def _may_fill(length: Size, lanes: int) -> bool:
    return upper(length) >= lanes


def _is_within(stride: Size, longest: int) -> bool:
    return isinstance(stride, int) and abs(stride) <= longest


def has_short_strides(store: Store, shape: Sequence[Size], lanes: int) -> bool:
    """Whether some operand skips elements, and none skips so many that a transposition wins."""
    strides = {_strides(store, operand)[-1] for operand in store.loaded_operands} - {0, 1}
    longest = min(lanes, _MAX_SHORT)
    is_short = bool(strides) and all(_is_within(each, longest) for each in strides)
    return is_short and _may_fill(shape[-1], lanes)


def emit_short_rows(
    code: CpuBuilder, store: Store, shape: Sequence[Size], axis: int, cycles: float
) -> None:
    """Vectors run on from each row into the next."""
    lanes, rows, inner = _lanes(code, store), shape[axis], fixed_shape(shape[axis + 1 :])
    unit_rows = _UNIT_ELEMENTS // _MAX_SHORT
    # Longer rows take only as many at once as end on a whole vector, to bound the code.
    together = (
        lanes if math.prod(inner) <= _MAX_SHORT else lanes // math.gcd(lanes, math.prod(inner))
    )
    grid = (*shape[:axis], ceil_div(rows, unit_rows))
    with code.parallel(grid, cycles, product(shape)) as (*index, unit):
        for height in code.piece_length(unit, rows, unit_rows):
            for row, count in _runs_of_rows(code, height, together):
                first = code.let(unit * unit_rows + row)
                corner = (*index, first, *(0 for _ in inner))
                places = list(itertools.product(range(count), *map(range, inner)))
                for start in range(0, len(places), lanes):
                    own, given = places[start : start + lanes], {}
                    for operand in store.loaded_operands:
                        strides = _strides(store, operand)[axis:]
                        offsets = [sum(map(operator.mul, place, strides)) for place in own]
                        given[operand] = _gather_runs(code, store, operand, corner, offsets)
                    store(None, (*index, first + own[0][0], *own[0][1:]), len(own), given)


def _runs_of_rows(code: CpuBuilder, height: Expr, together: int) -> Iterator[tuple[Expr, int]]:
    """The rest of an open height comes one row at a time, to bound the code."""
    if isinstance(height, int):
        yield from code.chunks(height, together)
        return
    whole = code.let(quotient(height, together))
    with code.loop(whole) as run:
        yield run * together, together
    with code.loop(height, whole * together) as row:
        yield row, 1


def emit_short_strides(
    code: CpuBuilder, store: Store, shape: Sequence[Size], cycles: float
) -> None:
    lanes = _lanes(code, store)
    steps = {operand: fixed(_strides(store, operand)[-1]) for operand in store.loaded_operands}
    steps = {operand: step for operand, step in steps.items() if step not in (0, 1)}
    grid = [*shape[:-1], ceil_div(shape[-1], _UNIT_ELEMENTS)]
    # In the strided operand's order, so that the elements it skips are used while they are cached.
    reach = [pitch(stride) for stride in _strides(store, next(iter(steps)))]
    reach[-1] *= min(typical(shape[-1]), _UNIT_ELEMENTS)
    order = sorted(range(len(grid)), key=lambda axis: -reach[axis])
    with code.parallel([grid[axis] for axis in order], cycles, product(shape)) as unit:
        *index, piece = (unit[order.index(axis)] for axis in range(len(grid)))
        for length in code.piece_length(piece, shape[-1], _UNIT_ELEMENTS):
            for column, width in code.vectors(length, lanes):
                place = (*index, piece * _UNIT_ELEMENTS + column)
                given = {
                    operand: _gather(code, store, operand, place, range(0, width * step, step))
                    for operand, step in steps.items()
                    if code.active is None
                }
                store(None, place, width, given)


def _gather_runs(
    code: CpuBuilder, store: Store, operand: int, index: Sequence[Expr], offsets: Sequence[Size]
) -> Expr:
    """`_gather`, once for each group of offsets at fixed distances, such as those in one plane."""
    if not is_open(offsets):
        return _gather(code, store, operand, index, fixed_shape(offsets))
    runs: dict[Size, list[int]] = {}
    places = []
    for offset in offsets:
        base = next((base for base in runs if isinstance(offset - base, int)), offset)
        places.append((base, len(runs.setdefault(base, []))))
        runs[base].append(fixed(offset - base))
    lanes, vectors = _lanes(code, store), []
    for base, own in runs.items():
        vector = code.let(_gather(code, store, operand, index, own, base))
        vectors.append(code.let(widen(spread(vector, len(own)), lanes)))
    return code.let(shuffle(vectors, [list(runs).index(base) * lanes + at for base, at in places]))


def _gather(
    code: CpuBuilder,
    store: Store,
    operand: int,
    index: Sequence[Expr],
    offsets: Sequence[int],
    base: Size = 0,
) -> Expr:
    """The elements at `base + offsets` from the one at `index`, by loads that stay between them."""
    low, high = min(offsets), max(offsets)
    if low == high:
        return store.load(operand, index, 1, base + low)
    lanes = _lanes(code, store)
    width = min(lanes, high - low + 1)
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, high + 1 - width))
    vectors = [
        code.let(widen(code.let(store.load(operand, index, width, base + start)), lanes))
        for start in starts
    ]
    sources = [bisect.bisect(starts, offset) - 1 for offset in offsets]
    picks = [at * lanes + offset - starts[at] for at, offset in zip(sources, offsets, strict=True)]
    return code.let(shuffle(vectors, picks))
