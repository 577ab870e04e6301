"""The loops of depthwise convolution and pooling.

Channels lie along the vectors, and a tile of neighbouring outputs shares its loads. Padding is
never read: rows of it are left out of the loop, and tiles at the edges get code of their own.
On an open axis, one kind of tile serves both edges, and tests each input that may be outside.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder, Variable
from tvmdeploy.backends.tir.expressions import Expr, as_index, multiply_add, quotient
from tvmdeploy.backends.tir.halves import widened
from tvmdeploy.backends.tir.reductions import combine, identity
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Shape, Size, at_most, ceil_div, fixed, is_open, typical
from tvmdeploy.workloads.windows import Depthwise, Pool, Sliding

# Wider windows, or ones with more kinds of edge tile, loop over their taps instead of unrolling.
_MAX_UNROLLED_TAPS = 16
_MAX_TILE_KINDS = 6
_TAPS_PER_TURN = 4

# For each output of a tile, the taps along the last axis that fall inside the input.
_TileTaps = tuple[tuple[int, ...], ...]


class _Kind(NamedTuple):
    taps: _TileTaps
    is_unrolled: bool
    is_tested: bool = False  # only a run knows which of its inputs and outputs exist


class SlidingLoops(Sliding):
    """The code of one tile. Each back end decides who runs it, and on which channels."""

    @abstractmethod
    def _empty(self, lanes: int) -> Expr:
        """The total of no taps."""

    @abstractmethod
    def _add_tap(self, code: KernelBuilder, total: Expr, value: Expr, weight: Expr) -> Expr:
        """The total with one more tap."""

    def _started(self, store: Store) -> Store:
        return store

    def tap_input(self, code: KernelBuilder, value: Expr) -> Expr:
        """What is done once to a loaded input, however many outputs it serves."""
        return value

    def tap_weight(self, code: KernelBuilder, weight: Expr) -> Expr:
        return widened(code, weight) if self.dtype == "float32" else weight

    def tiled_cycles(self, width: int, machine: Processor) -> float:
        """The cost of the whole workload in tiles of `width` outputs."""
        x = self.window[-1]
        inputs = len({x.position(out, tap) for out in range(width) for tap in range(x.taps)})
        tile = max(width * x.taps, inputs + x.taps, 8 * x.taps) / 2 + (inputs + x.taps) / 4 + 2
        outputs = typical(x.outputs)
        vectors = typical(self.flops) / outputs / x.taps / machine.lanes(self.dtype)
        # The last tile of an open row is half empty on average.
        tiles = (outputs + (width - 1) / 2) / width if is_open(x) else ceil_div(outputs, width)
        return vectors * tiles * tile

    def _tile_kinds(self, width: int) -> list[tuple[int, _TileTaps]] | None:
        """Runs of tiles that share their code, or None if the taps should be a loop."""
        x = self.window[-1]
        if x.taps > _MAX_UNROLLED_TAPS:
            return None
        inputs, outputs = fixed(x.inputs), fixed(x.outputs)
        inside = [
            tuple(tap for tap in range(x.taps) if 0 <= x.position(output, tap) < inputs)
            for output in range(outputs)
        ]
        tiles = (tuple(inside[start : start + width]) for start in range(0, outputs, width))
        runs = [(len(list(run)), taps) for taps, run in itertools.groupby(tiles)]
        return runs if len(runs) <= _MAX_TILE_KINDS else None

    def _tile_cases(self, code: KernelBuilder, width: int, tile: Expr) -> Iterator[_Kind]:
        """Branch on the kind of the numbered tile."""
        x = self.window[-1]
        if not is_open(x):
            unrolled = self._tile_kinds(width)
            whole, rest = divmod(fixed(x.outputs), width)
            kinds = unrolled or [(whole, ((),) * width), (min(rest, 1), ((),) * rest)]
            yield from (_Kind(taps, bool(unrolled)) for taps in code.cases(tile, kinds))
            return
        taps, first = (tuple(range(x.taps)),) * width, as_index(tile * width)
        if x.taps > _MAX_UNROLLED_TAPS:
            yield _Kind(taps, is_unrolled=False, is_tested=True)
            return
        is_inside = tirx.all(
            x.position(first, 0) >= 0,
            x.position(first + (width - 1), x.taps - 1) < as_index(x.inputs),
            first + width <= as_index(x.outputs),
        )
        for inside in code.either(is_inside):
            yield _Kind(taps, is_unrolled=True, is_tested=not inside)

    def tile_grid(self, width: int) -> Shape:
        """The tiles of `width` outputs, by image, outer spatial axes and place in the row."""
        return (*self.domain()[:-2], ceil_div(self.window[-1].outputs, width))

    def emit_tile(
        self,
        code: KernelBuilder,
        width: int,
        index: Sequence[Expr],
        channels: Callable[[], Iterator[tuple[Expr, int]]],
        buffers: list[Buffer],
        store: Store,
        line_offset: Callable[[Expr], Expr] = lambda line: 0,
    ) -> None:
        """One tile of `tile_grid`, for each (first channel, lanes) that `channels` yields.

        `line_offset` moves the inputs at each position on the first spatial axis.
        """
        image, *row, tile = index
        first, store = [*row, code.let(tile * width)], self._started(store)
        ranges = [_taps_inside(code, axis, at) for axis, at in zip(self.window, row, strict=False)]
        corner = image * self.strides[0]
        for axis, at, stride in zip(self.window, first, self.strides[1:], strict=True):
            corner = corner + axis.position(at, 0) * stride
        corner = code.let(corner)
        for taps, is_unrolled, is_tested in self._tile_cases(code, width, tile):
            edge = code.let(as_index(self.window[-1].position(first[-1], 0))) if is_tested else None
            for channel, lanes in channels():
                place = (image, *first, channel)
                empty = store.start(place, lanes) if store.is_started else self._empty(lanes)
                totals = [code.variable(empty) for _ in taps]
                with self._tap_loops(code, ranges) as (offset, tap, outermost):
                    offset = offset + line_offset(self.window[0].position(first[0], outermost))
                    starts = [corner + offset + channel, tap * self.channels + channel]
                    starts = [code.let(start) for start in starts]
                    if is_unrolled:
                        self._add_row(code, buffers, totals, taps, starts, lanes, edge)
                    else:
                        self._add_long_row(code, buffers, totals, first[-1], starts, lanes)
                if store.together > 1 and not is_tested:
                    places = [(image, *row, first[-1] + n, channel) for n in range(len(totals))]
                    store.several([total.get() for total in totals], places)
                    continue
                for output, total in enumerate(totals):
                    column, end = first[-1] + output, self.window[-1].outputs
                    with code.when(not (is_tested and output) or as_index(column) < as_index(end)):
                        store(total.get(), (image, *row, column, channel))

    @contextmanager
    def _tap_loops(
        self, code: KernelBuilder, ranges: Sequence[tuple[Expr, Expr]]
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the leading axes' taps. Gives the input's offset, the number of the tap, and
        its number on the first axis."""
        with ExitStack() as loops:
            taps = [loops.enter_context(code.loop(high, low)) for low, high in ranges]
            offset: Expr = 0
            number = 0
            for axis, stride, tap in zip(self.window, self.strides[1:], [*taps, 0], strict=False):
                offset, number = offset + tap * (axis.dilation * stride), number * axis.taps + tap
            yield offset, number, taps[0] if taps else 0

    def _add_long_row(
        self,
        code: KernelBuilder,
        buffers: list[Buffer],
        totals: list[Variable],
        first: Expr,
        starts: Sequence[Expr],
        lanes: int,
    ) -> None:
        """Loop over the taps that all outputs from `first` on have, then over each one's others."""
        x = self.window[-1]

        def add(outputs: range, start: Expr, stop: Expr, count: int = 1) -> None:
            taps = tuple(tuple(range(count)) if n in outputs else () for n in range(len(totals)))
            start = code.let(as_index(start))
            with code.loop(quotient(tirx.max(stop - start, 0), count)) as turn:
                tap = start + turn * count
                steps = (x.dilation * self.strides[-1], self.channels)
                moved = [code.let(s + tap * step) for s, step in zip(starts, steps, strict=True)]
                self._add_row(code, buffers, totals, taps, moved, lanes)

        # An open row's last tile may reach past the last output.
        is_cut = is_open(x) or not at_most(x.pad_after, 0)
        inside = [_taps_inside(code, x, first + n, is_cut=is_cut) for n in range(len(totals))]
        low = as_index(inside[0][0])
        high = code.let(tirx.max(as_index(inside[-1][1]), low))
        split = code.let(low + quotient(high - low, _TAPS_PER_TURN) * _TAPS_PER_TURN)
        add(range(len(totals)), low, split, _TAPS_PER_TURN)
        add(range(len(totals)), split, high)
        for output, (own_low, own_high) in enumerate(inside if x.pad_before or is_cut else []):
            add(range(output, output + 1), own_low, tirx.min(low, as_index(own_high)))
            add(range(output, output + 1), tirx.max(high, as_index(own_low)), own_high)

    def _add_row(
        self,
        code: KernelBuilder,
        buffers: list[Buffer],
        totals: list[Variable],
        taps: _TileTaps,
        starts: Sequence[Expr],
        lanes: int,
        edge: Expr | None = None,
    ) -> None:
        """Load each input of one row once, and add it to every output that needs it.

        Given the position of the first input as `edge`, it skips those outside the row.
        """
        x = self.window[-1]
        weights = {
            tap: code.let(
                self.tap_weight(code, code.load(buffer, starts[1] + tap * self.channels, lanes))
            )
            for buffer in buffers[1:]
            for tap in sorted(set().union(*taps))
        }
        uses = sorted(
            (output * x.stride + tap * x.dilation, output, tap)
            for output, own in enumerate(taps)
            for tap in own
        )
        for position, group in itertools.groupby(uses, key=lambda use: use[0]):
            with code.when(edge is None or _is_inside(x, edge, position)):
                value = code.load(buffers[0], starts[0] + position * self.strides[-1], lanes)
                value = code.let(self.tap_input(code, value))
                for _, output, tap in group:
                    totals[output].set(
                        self._add_tap(code, totals[output].get(), value, weights.get(tap))
                    )


class DepthwiseLoops(Depthwise, SlidingLoops):
    def pack(self, config: Any, weight: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(weight).reshape(-1)

    def _empty(self, lanes: int) -> Expr:
        return identity("sum", self.dtype, lanes)

    def _started(self, store: Store) -> Store:
        return store.from_bias()

    def _add_tap(self, code: KernelBuilder, total: Expr, value: Expr, weight: Expr) -> Expr:
        return multiply_add(value, weight, total)


class PoolLoops(Pool, SlidingLoops):
    def _empty(self, lanes: int) -> Expr:
        return identity(self.function, self.dtype, lanes)

    def _add_tap(self, code: KernelBuilder, total: Expr, value: Expr, weight: Expr) -> Expr:
        return combine(code, self.function, total, value)


def _is_inside(axis: WindowAxis, edge: Expr, position: int) -> Expr:
    is_before_end = as_index(axis.inputs) - edge > position
    return (
        tirx.all(edge >= -position, is_before_end) if position < axis.pad_before else is_before_end
    )


def _taps_inside(
    code: KernelBuilder, axis: WindowAxis, output: Expr, *, is_cut: bool = False
) -> tuple[Expr, Expr]:
    """The range of taps of one output that are not padding."""
    first = as_index(axis.position(output, 0))

    def taps_before(position: Size) -> Expr:
        distance = tirx.max(position - first, 0)
        return code.let(
            tirx.min(quotient(distance + (axis.dilation - 1), axis.dilation), axis.taps)
        )

    return (
        taps_before(0) if axis.pad_before > 0 else 0,
        taps_before(axis.inputs) if is_cut or not at_most(axis.pad_after, 0) else axis.taps,
    )
