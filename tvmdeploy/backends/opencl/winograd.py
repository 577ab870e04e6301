"""Winograd convolution in three launches, which pass float32 through global memory.

The first transforms the patches, the second is a matrix product for each position of a patch, and
the third transforms the products back and runs the epilogue.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate
from tvmdeploy.backends.opencl.device import VECTOR_WIDTHS, Gpu
from tvmdeploy.backends.opencl.elementwise import vector_at
from tvmdeploy.backends.opencl.gemm import OpenClGemm, OpenClGemmConfig
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import odd_lines
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.backends.tir.winograd_patches import PatchedWinograd, Patches
from tvmdeploy.sizes import Size, Span, ceil_div, maximum, minimum, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import Matrices

_FLOAT_BYTES = 4
# A work-item holds a whole patch in its registers.
_MAX_POSITIONS = 36
# Above this much scratch memory, bands of the patches take turns. Each has kernels of its own.
_BAND_BYTES = 16 << 20
_MAX_BANDS = 4
# Larger weights also cost storage, memory and start-up time, so their added bytes count more.
_ADDED_BYTE_WEIGHT = 1.5


@dataclass(frozen=True)
class OpenClWinogradConfig:
    step: int  # the outputs per side of a patch
    product: OpenClGemmConfig
    transform_lanes: int  # the channels that a work-item transforms


@dataclass(frozen=True)
class _Bands:
    """A band's factors are [position, patch, channel], and its products likewise by filter."""

    patches: Patches
    channels: int
    filters: int

    @property
    def total_bytes(self) -> int:
        """At the typical sizes."""
        floats = self.patches.positions * self.patches.count * (self.channels + self.filters)
        return typical(floats) * _FLOAT_BYTES

    @cached_property
    def count(self) -> int:
        """The last ones may be empty."""
        return min(ceil_div(self.total_bytes, _BAND_BYTES), _MAX_BANDS)

    @cached_property
    def rows(self) -> Size:
        """The patches in a band."""
        return ceil_div(self.patches.count, self.count)

    def __iter__(self) -> Iterator[Span]:
        for first in (band * self.rows for band in range(self.count)):
            if length := maximum(minimum(self.rows, self.patches.count - first), 0):
                yield Span(first, length)

    def plane(self, width: int) -> Size:
        """Floats between the positions."""
        return odd_lines(self.rows * width)

    def product(self, rows: Size) -> OpenClGemm:
        positions = self.patches.positions
        left = Matrices(
            Access.of([(positions, self.plane(self.channels))]),
            Access.of([(rows, self.channels)]),
            Access.of([(self.channels, 1)]),
        )
        return OpenClGemm("float32", left, self.filters, Access.of([(positions, 1)]))


class OpenClWinograd(PatchedWinograd, OpenClTemplate):
    @property
    def steps(self) -> range:
        """A stride saves too few multiplications to pay for the memory traffic."""
        if any(axis.stride > 1 and axis.taps > 1 for axis in (self.y, self.x)):
            return range(0)
        steps = super().steps
        return steps[: sum(self.patches(step).positions <= _MAX_POSITIONS for step in steps)]

    def _bands(self, step: int) -> _Bands:
        return _Bands(self.patches(step), self.channels, self.filters)

    def product(self, step: int) -> OpenClGemm:
        """The matrix product of a whole band."""
        bands = self._bands(step)
        return bands.product(bands.rows)

    def configs(self, machine: Gpu) -> list[Any]:
        widths = VECTOR_WIDTHS if machine.is_cpu else (1, 2, 4)
        return [
            OpenClWinogradConfig(step, product, lanes)
            for step in self.steps
            for product in self.product(step).configs(machine)
            for lanes in widths
        ]

    def estimated_configs(self, machine: Gpu) -> list[Any]:
        return [
            OpenClWinogradConfig(
                step, self.product(step).default_config(machine), self._lanes(step, machine)
            )
            for step in self.steps
        ]

    def _lanes(self, step: int, gpu: Gpu) -> int:
        if gpu.is_cpu:
            return gpu.lanes("float32")
        # A patch may take a little over twice the registers of a product's accumulators.
        fitting = 9 * gpu.registers // self.patches(step).positions
        return min(1 << max(fitting, 1).bit_length() - 1, gpu.lanes("float32"))

    def estimate(self, config: Any, machine: Gpu) -> float:
        bands = self._bands(config.step)
        count = ceil_div(typical(bands.patches.count), typical(bands.rows))
        products = count * bands.product(bands.rows).estimate(config.product, machine)
        added = self.added_weight_bytes(config) * machine.weight_price
        traffic = 2 * bands.total_bytes + _ADDED_BYTE_WEIGHT * added
        return float(products + traffic * machine.byte_cost + (3 * count - 1) * machine.launch_cost)

    def pack(self, config: Any, weight: np.ndarray) -> Packed:
        """[position, panel, channel, columns of the panel]."""
        panels = Panels(self.filters, config.product.panel)
        layout = panels.layout(1, self.y.taps * self.x.taps * self.depth)
        return self.packed(config.step, weight, replace(layout, by_runs=True))

    def scratch(self, config: Any) -> list[Argument]:
        bands = self._bands(config.step)
        planes = map(bands.plane, (self.channels, self.filters))
        return [("float32", bands.patches.positions * plane) for plane in planes]

    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        source, weights, factors, products = buffers
        bands, lanes = self._bands(config.step), config.transform_lanes
        patches = bands.patches
        if not code.gpu.is_cpu:
            # A loop around a costly epilogue would index an array, which a GPU keeps in memory.
            store = copy.copy(store)
            store.cycles = 0

        def hold(value: Expr, index: tuple[Expr, Expr, Expr]) -> None:
            position, row, column = index
            place = position * bands.plane(self.filters) + row * self.filters + column
            code.store(products, place, value)

        for band in bands:
            for row, channel, width in _each_vector(code, band.length, self.channels, lanes):
                where = code.unravel(band.start + row, patches.grid)
                rows = patches.rows(code, where, self.strides)
                load = partial(_vector, code, source, channel, 1, width)
                place = code.let(row * self.channels + channel)
                for position, factor in patches.factors(code, load, rows, where, self.strides):
                    code.store(factors, place + position * bands.plane(self.channels), factor)
            bands.product(band.length).multiply_all(code, config.product, factors, weights, hold)
            for row, column, width in _each_vector(code, band.length, self.filters, lanes):
                where = code.unravel(band.start + row, patches.grid)
                place = code.let(row * self.filters + column)
                load = partial(_vector, code, products, place, bands.plane(self.filters), width)
                patches.write(code, load, store, (*where, column))


def _each_vector(
    code: OpenClBuilder, rows: Size, columns: int, lanes: int
) -> Iterator[tuple[Expr, Expr, int]]:
    """Yield (row, first column, lanes) in a launch whose neighbours take neighbouring vectors."""
    with code.items((rows, ceil_div(columns, lanes)), code.gpu.group_size) as (row, vector):
        for start, width in vector_at(code, vector, columns, lanes):
            yield row, start, width


def _vector(
    code: OpenClBuilder, buffer: Buffer, start: Expr, pitch: Size, lanes: int, number: Expr
) -> Expr:
    return code.load(buffer, start + number * pitch, lanes)
