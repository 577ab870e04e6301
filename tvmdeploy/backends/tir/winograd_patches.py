"""Cuts images into patches, and takes each to Winograd's domain and back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from tvm import tirx

from tvmdeploy.backends.packing import Combined, Layout, Packed
from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    lanes_of,
    masked,
    narrow,
    quotient,
    remainder,
    when_true,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.backends.tir.winograd_transforms import MAX_POINTS, Transforms
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Shape, Size, at_most, ceil_div, minimum, product, typical
from tvmdeploy.workloads.winograd import MIN_WINOGRAD_CHANNELS, Winograd

# A larger patch does not fit in the registers anyway, so its transforms are loops.
_MAX_UNROLLED = 36
_MAX_UNROLLED_EPILOGUE_CYCLES = 6
# Limits the size of a 2-D patch, since the rounding errors of its two axes multiply.
_MAX_POINTS_ON_BOTH_AXES = 8


@dataclass(frozen=True)
class PatchAxis:
    """With a dilation, the outputs of one patch lie that far apart, and patches interleave."""

    window: WindowAxis
    step: int

    @cached_property
    def transforms(self) -> Transforms:
        return Transforms.of(self.step, self.window.taps, self.window.stride)

    @cached_property
    def count(self) -> Size:
        gap = self.window.dilation
        if gap == 1:
            return ceil_div(self.window.outputs, self.step)
        whole, rest = divmod(self.window.outputs, self.step * gap)
        return whole * gap + minimum(rest, gap)

    def output(self, patch: Expr, number: Expr) -> Expr:
        gap = self.window.dilation
        return (quotient(patch, gap) * self.step + number) * gap + remainder(patch, gap)

    def input(self, patch: Expr, number: Expr) -> Expr:
        return self.window.position(self.output(patch, 0), number)

    def clamped_input(self, code: KernelBuilder, patch: Expr, number: Expr) -> tuple[Expr, Expr]:
        """A position that is safe to read, and a mask if the true one may be padding."""
        low, high = (number, number) if isinstance(number, int) else (0, self.transforms.span - 1)
        position, inputs = code.let(as_index(self.input(patch, number))), self.window.inputs
        if self.input(0, low) >= 0 and at_most(self.input(self.count - 1, high) + 1, inputs):
            return position, None
        return clamped(code, position, inputs)

    def bounds(self, patch: Expr, number: Expr) -> list[Expr]:
        """The test that an output exists, unless it always does."""
        last = number if isinstance(number, int) else self.step - 1
        if at_most(self.output(self.count - 1, last) + 1, self.window.outputs):
            return []
        return [as_index(self.output(patch, number)) < self.window.outputs]


@dataclass(frozen=True)
class Patches:
    batch: Size
    y: PatchAxis
    x: PatchAxis

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(batch: Size, y: WindowAxis, x: WindowAxis, step: int) -> "Patches":
        return Patches(batch, *(PatchAxis(a, step if a.taps > 1 else 1) for a in (y, x)))

    @property
    def grid(self) -> Shape:
        return (self.batch, self.y.count, self.x.count)

    @cached_property
    def count(self) -> Size:
        return product(self.grid)

    @cached_property
    def typical_count(self) -> int:
        return typical(self.count)

    @cached_property
    def positions(self) -> int:
        """The products for each patch, channel and filter."""
        return self.y.transforms.size * self.x.transforms.size

    @property
    def weights(self) -> int:
        """How many of the positions have weights of their own."""
        return len(self.y.transforms.weight) * len(self.x.transforms.weight)

    def weight_at(self, position: Expr) -> Expr:
        if self.weights == self.positions:
            return position
        down, across = (len(axis.transforms.weight) for axis in (self.y, self.x))
        i, j = (part(as_index(position), self.x.transforms.size) for part in (quotient, remainder))
        return tirx.min(i, down - 1) * across + tirx.min(j, across - 1)

    def rows(
        self, code: KernelBuilder, where: Sequence[Expr], strides: Shape
    ) -> list[tuple[Expr, Expr]]:
        """The offset and the mask of each input row of the patch at `where` in the grid."""
        image, down, _ = where
        rows = (self.y.clamped_input(code, down, n) for n in range(self.y.transforms.span))
        return [(code.let(image * strides[0] + at * strides[1]), mask) for at, mask in rows]

    def factors(
        self,
        code: KernelBuilder,
        load: Callable[[Expr], Expr],
        rows: Sequence[tuple[Expr, Expr]],
        where: Sequence[Expr],
        strides: Shape,
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each position and its factor, from the vectors that `load` finds at offsets."""
        y, x = self.y.transforms, self.x.transforms

        def column(number: Expr) -> list[Expr]:
            at, inside = self.x.clamped_input(code, where[2], number)
            line = [masked(load(start + at * strides[2]), mask) for start, mask in rows]
            return [masked(value, inside) for value in y.forward(code, line)]

        for i, line in _rows_of(code, column, x.span, y.size, self.positions <= _MAX_UNROLLED):
            yield from ((i * x.size + j, each) for j, each in enumerate(x.forward(code, line)))

    def write(
        self, code: KernelBuilder, load: Callable[[Expr], Expr], store: Store, where: Sequence[Expr]
    ) -> None:
        """Store the results of the products that `load` finds at positions. `where` is the place
        in the grid, and the first filter."""
        image, down, across, first_filter = (code.let(each) for each in where)
        y, x = self.y.transforms, self.x.transforms

        def column(j: Expr) -> list[Expr]:
            return y.backward(code, [load(i * x.size + j) for i in range(y.size)])

        is_short = self.positions <= _MAX_UNROLLED and store.cycles <= _MAX_UNROLLED_EPILOGUE_CYCLES
        for i, line in _rows_of(code, column, x.size, y.step, is_short):
            values, steps = x.backward(code, line), range(x.step)
            row = (image, self.y.output(down, i))
            places = [(*row, self.x.output(across, j), first_filter) for j in steps]
            sure = sum(not self.x.bounds(across, j) for j in steps) if store.together > 1 else 0
            for run in filter(None, [steps[:sure], *(steps[j : j + 1] for j in steps[sure:])]):
                inside = self.y.bounds(down, i) + self.x.bounds(across, run[-1])
                with code.when(tirx.all(*inside) if inside else True):
                    store.several([values[j] for j in run], [places[j] for j in run])


def clamped(code: KernelBuilder, position: Expr, length: Size) -> tuple[Expr, Expr]:
    """The nearest position inside an axis, and a mask that clears values unless it is the same."""
    position = as_index(position)
    mask = code.let(when_true(tirx.all(position >= 0, position < length)))
    return code.let(tirx.max(tirx.min(position, length - 1), 0)), mask


def _rows_of(
    code: KernelBuilder, column: Callable[[Expr], list[Expr]], columns: int, rows: int, unroll: bool
) -> Iterator[tuple[Expr, list[Expr]]]:
    """Compute a matrix by columns, and yield it by rows. Loops pass it through the stack."""
    if unroll or rows == 1 or columns == 1:
        yield from enumerate(map(list, zip(*map(column, range(columns)), strict=True)))
        return
    lanes = code.machine.lanes("float32")
    held = code.stack_array("float32", rows * columns, lanes)
    with code.loop(columns) as j:
        values = column(j)
        for i, value in enumerate(values):
            code.store(held, i * columns + j, widen(value, lanes))
    with code.loop(rows) as at:
        line = (code.load(held, at * columns + j) for j in range(columns))
        yield at, [narrow(value, lanes_of(values[0])) for value in line]


class PatchedWinograd(Winograd):
    """What the Winograd templates of all back ends are built from."""

    @property
    def steps(self) -> range:
        """The outputs per side that a patch may have; none if the window is unsuitable."""
        axes = [axis for axis in (self.y, self.x) if axis.taps > 1]
        if not axes or any(
            axis.taps < 2 * axis.stride - 1 or min(axis.stride, axis.dilation) > 1 for axis in axes
        ):
            return range(0)
        if self.stored_as:  # more points would magnify the rounding of 16-bit weights
            return range(2, 3 if all((a.taps, a.stride) == (3, 1) for a in axes) else 2)
        points = MAX_POINTS if len(axes) == 1 else _MAX_POINTS_ON_BOTH_AXES
        return range(2, points + 2 - max(ceil_div(axis.taps, axis.stride) for axis in axes))

    @property
    def is_possible(self) -> bool:
        return bool(self.steps) and min(self.filters, self.depth) >= MIN_WINOGRAD_CHANNELS

    def patches(self, step: int) -> Patches:
        return Patches.of(self.batch, self.y, self.x, step)

    def added_weight_bytes(self, config: Any) -> int:
        """How much larger the transformed weights are."""
        more = self.patches(config.step).weights - self.y.taps * self.x.taps
        return more * self.depth * self.filters * np.dtype("float32").itemsize

    def packed(self, step: int, weight: np.ndarray, panels: Layout) -> Packed:
        """The weights in Winograd's domain. The depth of `panels` is [y, x, channel]."""
        patches, batch = self.patches(step), panels.shape[0]
        factors = np.kron(patches.y.transforms.weight, patches.x.transforms.weight)
        matrices = weight.reshape(batch, -1, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)
        rows = tuple(map(tuple, factors.tolist()))
        return Packed.of(
            matrices, Combined(replace(panels, run=self.depth), rows, weight.dtype.name)
        )
