"""An inverted residual of 8-bit tensors in one kernel, for images too large for the cache.

A line of bytes is small enough to be expanded whole, so the ring holds all the channels.
"""

import itertools
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.arm_integer import ArmIntegerGemm
from tvmdeploy.backends.cpu.arm_tiles import ARM_TILES
from tvmdeploy.backends.cpu.bottleneck_loops import (
    BottleneckConfig,
    BottleneckLoops,
    BottleneckParts,
)
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.depthwise_loops import CellLoops
from tvmdeploy.backends.cpu.depthwise_rings import Lines
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer import CpuIntegerGemm
from tvmdeploy.backends.cpu.integer_depthwise import CpuIntegerDepthwise
from tvmdeploy.backends.cpu.integer_tiles import TiledIntegerGemm
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, remainder
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.sizes import fixed, typical
from tvmdeploy.workloads.products import IntegerGemm, TileShape
from tvmdeploy.workloads.windows import IntegerBottleneck

_TILES_TRIED = 3
_MIN_STRIP_LINES = 7


@dataclass(frozen=True)
class IntegerBottleneckConfig:
    tile: TileShape
    outputs: int  # of the depthwise convolution's tile
    strips: int
    project_rows: int = 0
    project_vectors: int = 0
    project_lanes: int = 0

    @property
    def tiles(self) -> list[TileShape]:
        return [self.tile, TileShape(self.project_rows, self.project_vectors, self.project_lanes)]


class CpuIntegerBottleneck(IntegerBottleneck, BottleneckParts, CpuTemplate):
    expand: TiledIntegerGemm
    depthwise: CpuIntegerDepthwise
    project: TiledIntegerGemm | None

    @classmethod
    def implementing(cls, workload: Any) -> Self:
        return replace(
            super().implementing(workload),
            expand=_in_place(workload.expand),
            depthwise=CpuIntegerDepthwise.implementing(workload.depthwise),
            project=workload.project and _in_place(workload.project),
        )

    def _parts(self, config: IntegerBottleneckConfig) -> list[tuple[TiledIntegerGemm, GemmConfig]]:
        both = zip((self.expand, self.project), config.tiles, strict=True)
        return [(product, _plain(tile)) for product, tile in both if product]

    def extensions(self, config: IntegerBottleneckConfig) -> frozenset[str]:
        own = (product.extensions(plain) for product, plain in self._parts(config))
        return self.depthwise.extensions(config.outputs).union(*own)

    def estimated_configs(self, machine: Machine) -> list[IntegerBottleneckConfig]:
        return self._configs(machine, 1)

    def configs(self, machine: Machine) -> list[IntegerBottleneckConfig]:
        return self._configs(machine, _TILES_TRIED)

    def _configs(self, machine: Machine, tried: int) -> list[IntegerBottleneckConfig]:
        depthwise, lines = self.depthwise, typical(self.depthwise.window[0].outputs)
        outputs = sorted(depthwise.configs(machine), key=lambda n: depthwise.estimate(n, machine))
        strips = [n for n in (8, 4, 2) if n * _MIN_STRIP_LINES <= lines] + [1]
        tiles = _best_tiles(self.expand, machine)
        endings = [*map(astuple, _best_tiles(self.project, machine))] if self.project else [()]
        return [
            IntegerBottleneckConfig(tile, width, count, *ending)
            for tile, width, count, ending in itertools.product(
                tiles[:tried], outputs[:tried], strips[:tried], endings[:tried]
            )
        ]

    def estimate(self, config: IntegerBottleneckConfig, machine: Machine) -> float:
        products = sum(product.estimate(plain, machine) for product, plain in self._parts(config))
        return products + self.depthwise.estimate(config.outputs, machine)

    def pack(self, config: IntegerBottleneckConfig, weight: np.ndarray) -> np.ndarray | Packed:
        matrices = np.split(weight, [fixed(self.expand.left.columns.size * self.expand.columns)])
        first, *last = (
            product.pack(plain, matrix.reshape(1, -1, fixed(product.columns)))
            for (product, plain), matrix in zip(self._parts(config), matrices, strict=False)
        )
        return sum(last, first)

    def scratch(self, config: IntegerBottleneckConfig) -> list[Argument]:
        return self.expand.scratch(_plain(config.tile))

    def emit(
        self, code: CpuBuilder, config: IntegerBottleneckConfig, buffers: list[Buffer], store: Store
    ) -> None:
        if isinstance(self.expand, CpuIntegerGemm) and self.scratch(config):
            image, *others, words = buffers
            self.expand.widen_rows(code, image, words)
            buffers = [words, *others]
        _Loops(self, code, config, buffers, store).emit(self.estimate(config, code.machine))


class _Loops(BottleneckLoops):
    """A band is one step of the depthwise convolution."""

    _template: CpuIntegerBottleneck

    def __init__(
        self,
        template: CpuIntegerBottleneck,
        code: CpuBuilder,
        config: IntegerBottleneckConfig,
        buffers: list[Buffer],
        store: Store,
    ) -> None:
        self._plan = template.depthwise.plan(
            code, config.outputs, code.machine.byte_dtype, buffers[1]
        )
        band, ending = self._plan.cells.phases, astuple(config.tiles[1])
        shared = BottleneckConfig(config.tile, config.strips, 1, band, False, *ending)
        super().__init__(template, code, shared, buffers, store)
        self._band, self._line_pitch = band, self._x.inputs * self._plan.channels

    def emit(self, cycles: float) -> None:
        code, cells, project = self._code, self._plan.cells, self._template.project
        byte = code.machine.byte_dtype
        with self._strips(cycles, cells.steps) as (image, _, top, bottom), code.when(top < bottom):
            ring, held = code.workspace(byte, cells.lines * self._line_pitch), None
            if project:  # pmaddwd takes words
                dtype = "int16" if project.dot == "words" else byte
                held = code.workspace(dtype, self._band * self._held_pitch)
            loops = CellLoops(code, self._plan, 0)
            loops.prepare(self._taps, self._filtered(held, 0))
            source = Lines(ring, self._line_offset, self._plan.channels)
            with code.loop(bottom, top) as step:
                start = code.let(as_index(step * self._band))
                self._expand_lines(ring, image, start, as_index(step) > top)
                loops.step(source, self._filtered(held, start), image, step, (top, bottom))
                if project:
                    stop = code.let(tirx.min(start + self._band, as_index(self._y.outputs)))
                    self._project(project, held, image, (start, stop))

    def _line_offset(self, line: Expr) -> Expr:
        return remainder(as_index(line), self._plan.cells.lines) * self._line_pitch

    def _expand_lines(self, ring: Buffer, image: Expr, line: Expr, follows: Expr) -> None:
        """Add the lines that the step from this output `line` on reads, and the last did not."""
        template, code, cells, y = self._template, self._code, self._plan.cells, self._y
        first, channels = y.position(line, 0), self._plan.channels
        start = tirx.max(first + tirx.Select(follows, cells.shared_lines, 0), 0)
        with code.loop(tirx.min(first + cells.lines, as_index(y.inputs)), start) as row:
            store = self._expanded(ring, code.let(self._line_offset(row)), channels)
            with code.loop(Panels(channels, self._config.tile).count) as panel:
                where = (code.let(image * y.inputs + row), panel)
                self._multiply_line(
                    template.expand, self._config.tile, (self._image, 0), store, where, (0, 1)
                )


def _in_place(product: IntegerGemm) -> TiledIntegerGemm:
    return (ArmIntegerGemm if product.dot in ARM_TILES else CpuIntegerGemm).implementing(product)


def _plain(tile: TileShape) -> GemmConfig:
    return GemmConfig(tile, 1, False)


def _best_tiles(product: TiledIntegerGemm, machine: Machine) -> list[TileShape]:
    """Those that read their rows in place and that it might choose alone, the fastest first."""
    usual = {config.tile for config in product.estimated_configs(machine)}
    tiles = (tile for tile in product.tile_shapes(machine) if tile in usual)
    return sorted(tiles, key=lambda tile: product.estimate(_plain(tile), machine))
