"""Direct convolution that skips the taps which fall on padding, and reads no padded copy.

The outputs are cut into boxes within which the same taps fall inside the input, and no tile
crosses a box. One body of code serves them all, with its loops' bounds looked up for each tile.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.gemm_tiles import Place
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.size_range import at_typical_sizes
from tvmdeploy.backends.tir.expressions import Expr, as_index, offset_at, quotient, remainder
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.backends.tir.tiling import Panels, RowTiles
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Size, ceil_div, fixed, fixed_shape, is_open, product
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.boxes import cuts
from tvmdeploy.workloads.products import ClippedConv, TileShape
from tvmdeploy.workloads.windows import spans


class CpuClippedConv(ClippedConv, CpuGemm):
    @cached_property
    def _boxes(self) -> list[tuple[tuple[Size, Size], ...]]:
        """The start and the length on each axis. The images are the first."""
        runs = ([(a, b - a) for a, b in itertools.pairwise(cuts(axis))] for axis in self.window)
        return list(itertools.product([(0, self.images)], *runs))

    def _tile_counts(self, tile: TileShape) -> list[Size]:
        return [ceil_div(product(n for _, n in box), tile.rows) for box in self._boxes]

    def row_tiles(self, tile: TileShape) -> RowTiles:
        if tile.rows not in self._row_tiles:
            count = sum(self._tile_counts(tile))
            self._row_tiles[tile.rows] = RowTiles(count * tile.rows, tile.rows)
        return self._row_tiles[tile.rows]

    @cached_property
    def _row_tiles(self) -> dict[int, RowTiles]:
        """By height, since arithmetic on open boxes is slow."""
        return {}

    @cached_property
    def _at_typical(self) -> "CpuClippedConv":
        return at_typical_sizes(self)

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        if self._at_typical != self:
            return self._at_typical.estimate(config, machine)
        counts = fixed_shape(self._tile_counts(config.tile))
        boxes = itertools.product(*map(spans, self.window))
        taps = [math.prod(len(span[1]) for span in box) for box in boxes]
        used = sum(count * n for count, n in zip(counts, taps, strict=True))
        share = used / sum(counts) / math.prod(axis.taps for axis in self.window)
        overhead = used * 10 + sum(counts) * 20 * config.tile.rows
        panels = fixed(self.left.batch.size * Panels(self.columns, config.tile).count)
        return super().estimate(config, machine) * share + overhead * panels

    def emit_tile(
        self,
        code: CpuBuilder,
        shape: TileShape,
        operands: TileOperands,
        store: Store,
        place: Place,
        *,
        unpacked: bool = False,
    ) -> None:
        batch, tile, panel = place
        panels = Panels(self.columns, shape)
        starts = list(itertools.accumulate(self._tile_counts(shape), initial=0))

        def of_box(values: Sequence[Size]) -> Expr:
            value: Expr = values[0]
            for start, (before, own) in zip(starts[1:], itertools.pairwise(values), strict=False):
                if own != before:
                    value = tirx.Select(as_index(tile) >= start, as_index(own), as_index(value))
            return code.variable(as_index(value)).get()

        def pair_of_box(pairs: Sequence[tuple[Size, Size]]) -> tuple[Expr, Expr]:
            return of_box([start for start, _ in pairs]), of_box([length for _, length in pairs])

        def taps_of_box(at: int, axis: WindowAxis) -> tuple[Expr, Expr]:
            if is_open(axis):
                return _taps_inside(code, axis, outputs[at][0])
            inside = {own.start: (taps.start, len(taps)) for own, taps in spans(axis)}
            return pair_of_box([inside[fixed(box[at][0])] for box in self._boxes])

        outputs = [pair_of_box(pairs) for pairs in zip(*self._boxes, strict=True)]
        taps = [taps_of_box(at, axis) for at, axis in enumerate(self.window, 1)]
        first = code.let((tile - of_box(starts[:-1])) * shape.rows)
        height = code.let(tirx.min(math.prod(n for _, n in outputs) - first, shape.rows))
        # A box's last tile repeats its last pixel, but stores it once.
        pixels = code.stack_array("int32", shape.rows)
        with code.loop(shape.rows) as row:
            code.store(pixels, row, self._pixel(code, outputs, first + tirx.min(row, height - 1)))
        origin = sum(a.pad_before * s for a, s in zip(self.window, self.strides[1:], strict=True))
        base = offset_at(self.left.batch, batch) - origin
        rows = [
            code.let(base + offset_at(self.left.rows, code.let(code.load(pixels, row))))
            for row in range(shape.rows)
        ]
        channels = fixed(self.depth) // math.prod(axis.taps for axis in self.window)
        for columns in code.cases(panel, panels.runs):
            widths = panels.widths(columns)
            own = replace(
                operands,
                row_offsets=rows,
                depth=Access.of([(channels, 1)]),
                last_lanes=panels.last_lanes(columns),
                parts=self._taps(code, taps, channels * len(widths) * shape.lanes),
            )
            sums = self.multiply(code, own, len(widths), shape.lanes)
            held = code.stack_array(self.dtype, shape.rows * len(widths), shape.lanes)
            for position, vector in enumerate(itertools.chain(*sums)):
                code.store(held, position, widen(vector, shape.lanes))
            with code.loop(height) as row:
                vectors = [code.load(held, row * len(widths) + v) for v in range(len(widths))]
                corner = (batch, code.let(code.load(pixels, row)), panel * shape.columns)
                self._store_tile(code, store, [vectors], corner, widths, shape.lanes)

    def _pixel(self, code: CpuBuilder, box: list[tuple[Expr, Expr]], position: Expr) -> Expr:
        """The row of the product at a position within a box."""
        pixel: Expr = 0
        size: Size = 1
        for axis, (start, length) in zip(self.window[::-1], box[::-1], strict=False):
            pixel += (start + remainder(position, length)) * size
            position, size = code.let(quotient(position, length)), size * axis.outputs
        return pixel + position * size

    def _taps(
        self, code: CpuBuilder, taps: list[tuple[Expr, Expr]], tap_size: int
    ) -> Iterator[tuple[Expr, Expr]]:
        """Yield the offsets in the input and in the panel, inside loops over the taps."""

        def walk(at: int, offset: Expr, number: Expr) -> Iterator[tuple[Expr, Expr]]:
            if at == len(taps):
                yield code.let(offset), code.let(number * tap_size)
                return
            axis, (first, count) = self.window[at], taps[at]
            step = axis.dilation * self.strides[1 + at]
            with code.loop(first + count, first) as tap:
                yield from walk(at + 1, offset + tap * step, number * axis.taps + tap)

        return walk(0, 0, 0)


def _taps_inside(code: CpuBuilder, axis: WindowAxis, output: Expr) -> tuple[Expr, Expr]:
    """The first tap of an output that is not padding, and how many are not."""

    def before(edge: Size) -> Expr:
        distance = tirx.max(edge - axis.position(output, 0), 0)
        return code.let(tirx.min(quotient(distance + axis.dilation - 1, axis.dilation), axis.taps))

    first = before(0)
    return first, code.let(before(axis.inputs) - first)
