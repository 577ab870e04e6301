"""Exact Winograd convolution of bytes, for x86 CPUs that multiply them as words anyway.

Transformed weights would be up to eight times as large, and slower to fetch than to make. So a
thread transforms them as it goes, a line of points at a time, into the first-level cache.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.blocks import block_knob, prepared_panels
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.integer import IntegerConfig
from tvmdeploy.backends.cpu.integer_dots import DOTS, add_word_pairs, as_type
from tvmdeploy.backends.cpu.integer_transforms import (
    descaled,
    transform_inputs,
    transform_products,
    transform_weights,
)
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    narrow,
    piece_size,
    quotient,
    reinterpret,
    remainder,
    spread,
    when_true,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import odd_lines
from tvmdeploy.sizes import Shape, Size, ceil_div, exact_quotient, product, round_up, typical
from tvmdeploy.workloads.integer_winograd import SCALE_BITS, TAPS, IntegerWinograd
from tvmdeploy.workloads.products import TileShape

_VECTORS = 2
_ROWS = (6, 5, 4)
_BLOCK_PATCHES = (56, 24, 112)  # the default first


@dataclass(frozen=True)
class _Plan:
    patch: int  # results along each side
    rows: int  # patches in a register tile
    block_tiles: int  # that share each transformation of the weights
    lanes: int

    @staticmethod
    def of(config: IntegerConfig) -> "_Plan":
        return _Plan(config.patch, config.tile.rows, config.block_tiles, config.tile.lanes)

    @property
    def points(self) -> int:
        return self.patch + TAPS - 1

    @property
    def columns(self) -> int:
        return _VECTORS * self.lanes

    @property
    def block(self) -> int:
        return self.rows * self.block_tiles


class CpuIntegerWinograd(IntegerWinograd, CpuTemplate):
    def patches(self, patch: int) -> Shape:
        return (self.images, ceil_div(self.height, patch), ceil_div(self.width, patch))

    def _configs(self, machine: Machine, blocks: tuple[int, ...]) -> list[IntegerConfig]:
        configs = (
            IntegerConfig(
                TileShape(rows, _VECTORS, machine.integer_lanes), tiles, True, patch=patch
            )
            for patch in SCALE_BITS
            if patch <= self.largest_patch
            for rows in _ROWS
            for block in blocks
            for tiles in [block_knob(ceil_div(product(self.patches(patch)), rows), block // rows)]
        )
        return list(dict.fromkeys(configs))

    def configs(self, machine: Machine) -> list[IntegerConfig]:
        return self._configs(machine, _BLOCK_PATCHES)

    def estimated_configs(self, machine: Machine) -> list[IntegerConfig]:
        return self._configs(machine, _BLOCK_PATCHES[:1])

    def estimate(self, config: IntegerConfig, machine: Machine) -> float:
        plan = _Plan.of(config)
        tiles = ceil_div(typical(product(self.patches(plan.patch))), plan.rows)
        patches, blocks = tiles * plan.rows, ceil_div(tiles, plan.block_tiles)
        # For each point and panel. The units are those of the direct product's estimate.
        products = tiles * (self.channels / 4 * (plan.rows + 0.5) * DOTS["words"].cost + 20)
        panel = products + 2 * blocks * self.channels + 4 * patches
        inputs = 3 * patches * ceil_div(self.channels, plan.columns)
        results = typical(self.images * self.height * self.width) * self.filters
        panels = ceil_div(self.filters, plan.columns)
        return plan.points**2 * (panels * panel + inputs) + 4 * results / plan.lanes

    def pack(self, config: IntegerConfig, weight: np.ndarray) -> Packed:
        shape = (1, TAPS**2 * self.channels, self.filters)
        return Packed.of(weight, Layout(shape, config.tile.columns, config.tile.columns, group=2))

    def emit(
        self, code: CpuBuilder, config: IntegerConfig, buffers: list[Buffer], store: Store
    ) -> None:
        plan = _Plan.of(config)
        loops, (image, weights) = _Loops(self, plan, code), buffers
        grid = (ceil_div(loops.patches, plan.block), ceil_div(self.filters, plan.columns))
        cost = (self.estimate(config, code.machine), self.flops)
        floats = loops.chunks * plan.points**2 * loops.input_pitch
        prepare = partial(loops.prepare_inputs, image)
        for block, panel, inputs in prepared_panels(code, grid, cost, floats, prepare):
            products = loops.multiply(inputs, weights, block, panel)
            loops.finish(products, store, block, panel)


class _Loops:
    """The buffers hold, in 32-bit elements:

    inputs    [chunk of channels, point, patch of the block, pair of channels]
    weights   [point of one line, pair of channels, filter]
    products  [patch of the block, point, filter]
    """

    def __init__(self, work: CpuIntegerWinograd, plan: _Plan, code: CpuBuilder) -> None:
        self._work, self._plan, self._code = work, plan, code
        self.patches: Size = product(work.patches(plan.patch))
        # A line of points has two bytes for each channel of a chunk and each filter of a panel.
        most = 3 * code.machine.l1_bytes // 4 // (plan.points * 2 * plan.columns)
        share = ceil_div(work.channels, ceil_div(work.channels, most))
        self._chunk = round_up(share, plan.columns)
        self.chunks = ceil_div(work.channels, self._chunk)
        self.input_pitch = odd_lines(plan.block * self._chunk // 2)
        self._weight_pitch = odd_lines(self._chunk // 2 * plan.columns)
        self._product_pitch = odd_lines(plan.points**2 * plan.columns)

    def _count(self, block: Expr) -> Expr:
        code = self._code
        return code.let(piece_size(block, self.patches, code.rolled(self._plan.block)))

    def _tiles(self, block: Expr) -> Expr:
        rows = self._plan.rows
        return self._code.let(quotient(self._count(block) + (rows - 1), rows))

    def _corner(self, block: Expr, patch: Expr) -> tuple[Expr, Expr, Expr]:
        code, side = self._code, self._plan.patch
        number = code.let(block * self._plan.block + patch)
        image, y, x = code.unravel(number, self._work.patches(side))
        return image, code.let(y * side), code.let(x * side)

    def prepare_inputs(self, source: Buffer, block: Expr, inputs: Buffer) -> None:
        """A patch that hangs over the edge repeats the last pixel, which changes no result that is
        kept. The rows of a tile that have no patch are left as they are, and ignored too."""
        code, work, points = self._code, self._work, self._plan.points

        def offset(start: Expr, point: Expr, outputs: Size, stride: Size) -> Expr:
            return code.let(tirx.min(as_index(start + point), as_index(outputs + 1)) * stride)

        with code.loop(self._count(block)) as patch:
            image, top, left = self._corner(block, patch)
            lines = [offset(top, y, work.height, work.strides[1]) for y in range(points)]
            for channel, count in code.chunks(work.channels, self._plan.columns):
                half = code.stack_array("int16", points**2, count)
                with code.loop(code.rolled(points)) as x:
                    pixel = offset(left, x, work.width, work.strides[2])
                    at = code.let(image * work.strides[0] + pixel + channel)
                    given = [
                        code.let(cast(code.load(source, at + y, count), "int16")) for y in lines
                    ]
                    for y, value in enumerate(transform_inputs(code, given)):
                        code.store(half, y * points + x, value)
                chunk, within = quotient(channel, self._chunk), remainder(channel, self._chunk)
                first = chunk * (points**2 * self.input_pitch) + patch * (self._chunk // 2)
                first = code.let(first + quotient(within, 2))
                with code.loop(code.rolled(points)) as y:
                    given = [code.let(code.load(half, y * points + x)) for x in range(points)]
                    for x, value in enumerate(transform_inputs(code, given)):
                        at = first + (y * points + x) * self.input_pitch
                        code.store(inputs, at, as_type(code.let(value), "float32"))

    def multiply(self, inputs: Buffer, packed: Buffer, block: Expr, panel: Expr) -> Buffer:
        code, plan, channels = self._code, self._plan, self._work.channels
        points, tiles = plan.points, self._tiles(block)
        weights = code.workspace("int32", points * self._weight_pitch)
        products = code.workspace("int32", plan.block * self._product_pitch)
        panel_bytes = TAPS**2 * channels * plan.columns
        share = round_up(ceil_div(panel_bytes, self.chunks * points**2), CACHE_LINE_BYTES)
        with code.loop(self.chunks) as chunk, code.loop(points) as y:
            is_even = self.chunks == 1 or channels % self._chunk == 0
            length = (
                channels // self.chunks if is_even else piece_size(chunk, channels, self._chunk)
            )
            start = code.let(panel * panel_bytes + chunk * (self._chunk * plan.columns))
            self._prepare_weights(packed, start, length, y, weights)
            with code.loop(code.rolled(points)) as x:
                turn = code.let((chunk * points + y) * points + x)
                for ahead in range(0, share, CACHE_LINE_BYTES):
                    code.prefetch(packed, (panel + 1) * panel_bytes + turn * share + ahead)
                with code.loop(tiles) as tile:
                    patch = code.let(tile * plan.rows)
                    left = code.let(turn * self.input_pitch + patch * (self._chunk // 2))
                    right = code.let(x * self._weight_pitch)
                    at = code.let(patch * self._product_pitch + (y * points + x) * plan.columns)
                    self._tile((inputs, left), (weights, right), (products, at), length, chunk)
        return products

    def _prepare_weights(
        self, packed: Buffer, start: Expr, channels: Expr, line: Expr, weights: Buffer
    ) -> None:
        code, plan = self._code, self._plan
        tap_bytes = self._work.channels * plan.columns
        for y in code.cases(line, [(1, y) for y in range(plan.points)]):
            with code.loop(code.rolled(channels * (_VECTORS // 2))) as vector:
                at = code.let(start + vector * (2 * plan.lanes))
                taps = [
                    code.let(cast(code.load(packed, at + tap * tap_bytes, 2 * plan.lanes), "int16"))
                    for tap in range(TAPS**2)
                ]
                down = [transform_weights(code, taps[x::TAPS], plan.patch)[y] for x in range(TAPS)]
                for x, value in enumerate(transform_weights(code, down, plan.patch)):
                    place = x * self._weight_pitch + vector * plan.lanes
                    code.store(weights, place, as_type(value, "int32"))

    def _tile(
        self,
        left: tuple[Buffer, Expr],
        right: tuple[Buffer, Expr],
        products: tuple[Buffer, Expr],
        channels: Expr,
        chunk: Expr,
    ) -> None:
        code, plan, lanes = self._code, self._plan, self._plan.lanes
        places = [
            [products[1] + (row * self._product_pitch + v * lanes) for v in range(_VECTORS)]
            for row in range(plan.rows)
        ]

        def first(at: Expr) -> Expr:
            if self.chunks == 1:
                return constant(0, "int32", lanes)
            return code.load(products[0], at, lanes) & spread(when_true(chunk > 0), lanes)

        sums = [[code.variable(first(at)) for at in row] for row in places]
        with code.loop(code.rolled(quotient(channels, 2))) as pair:
            at = code.let(right[1] + pair * plan.columns)
            weights = [
                code.let(code.load(right[0], at + v * lanes, lanes)) for v in range(_VECTORS)
            ]
            at = code.let(left[1] + pair)
            for row, totals in enumerate(sums):
                words = reinterpret(code.load(left[0], at + row * (self._chunk // 2)), "int32")
                words = code.let(spread(words, lanes))
                for total, each in zip(totals, weights, strict=True):
                    total.set(add_word_pairs(code.machine, total.get(), words, each))
        for row_places, totals in zip(places, sums, strict=True):
            for at, total in zip(row_places, totals, strict=True):
                code.store(products[0], at, total.get())

    def finish(self, products: Buffer, store: Store, block: Expr, panel: Expr) -> None:
        code, work, plan = self._code, self._work, self._plan
        side, lanes = plan.patch, plan.lanes
        with code.loop(self._count(block)) as patch:
            image, top, left = self._corner(block, patch)
            sums = self._sums(products, code.let(patch * self._product_pitch))
            # A whole line of the patch at once lets the epilogue fill its vectors of bytes.
            run = next(n for n in (side, 2, 1) if exact_quotient(work.width, n) is not None)
            height = code.let(tirx.min(as_index(work.height - top), side))
            runs = code.let(quotient(tirx.min(as_index(work.width - left), side), run))
            for columns in code.piece_length(panel, work.filters, plan.columns):
                widths = [min(lanes, columns - at) for at in range(0, columns, lanes)]
                with code.loop(height) as y, code.loop(runs) as step:
                    pixels = [step * run + x for x in range(run)]
                    rows = [
                        [
                            narrow(code.let(code.load(sums, (y * side + x) * _VECTORS + v)), width)
                            for v, width in enumerate(widths)
                        ]
                        for x in pixels
                    ]
                    first = panel * plan.columns
                    pixel = code.let((image * work.height + top + y) * work.width + left)
                    store.tile(rows, [(0, pixel + x, first) for x in pixels])

    def _sums(self, products: Buffer, start: Expr) -> Buffer:
        """One patch's results, as vectors of [line, pixel, vector]."""
        code, plan = self._code, self._plan
        side, lanes, line = plan.patch, plan.lanes, plan.points * _VECTORS
        half = code.stack_array("int32", side * line, lanes)
        sums = code.stack_array("int32", side**2 * _VECTORS, lanes)
        with code.loop(code.rolled(line)) as vector:
            places = (start + (y * line + vector) * lanes for y in range(plan.points))
            given = [code.let(code.load(products, at, lanes)) for at in places]
            for y, value in enumerate(transform_products(code, given)):
                code.store(half, y * line + vector, value)
        with code.loop(code.rolled(side)) as y, code.loop(_VECTORS) as v:
            given = [code.let(code.load(half, y * line + x + v)) for x in range(0, line, _VECTORS)]
            for x, value in enumerate(transform_products(code, given)):
                code.store(sums, (y * side + x) * _VECTORS + v, descaled(code, value, side))
        return sums
