"""A convolution, the depthwise one after it and optionally a 1x1 one after that, in one kernel.

The wide tensors between them are never stored. For one panel of channels at a time, the first
convolution fills a ring of as many lines as a window spans, which stays in the first-level cache.
"""

import itertools
from dataclasses import astuple, replace
from typing import Any, Self

import numpy as np

from tvmdeploy.backends.cpu.bottleneck_loops import (
    BottleneckConfig,
    BottleneckLoops,
    BottleneckParts,
)
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.gemm import CpuGemm, GemmConfig
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.sliding import CpuDepthwise
from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.processor import USUAL_THREADS
from tvmdeploy.backends.size_range import at_typical_sizes
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.sizes import ceil_div, fixed, is_open, round_up, typical
from tvmdeploy.workloads.products import TileShape

_TILES_TRIED = 4


class CpuBottleneck(BottleneckParts, CpuTemplate):
    @classmethod
    def implementing(cls, workload: Any) -> Self:
        return replace(
            super().implementing(workload),
            expand=CpuGemm.implementing(workload.expand),
            depthwise=CpuDepthwise.implementing(workload.depthwise),
            project=workload.project and CpuGemm.implementing(workload.project),
        )

    @property
    def _item_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def configs(self, machine: Machine) -> list[BottleneckConfig]:
        return self._configs(machine, is_tuned=True)

    def estimated_configs(self, machine: Machine) -> list[BottleneckConfig]:
        return self._configs(machine, is_tuned=False)

    def _configs(self, machine: Machine, *, is_tuned: bool) -> list[BottleneckConfig]:
        y, x = self.depthwise.window
        height, columns, depth = typical(y.outputs), fixed(self.expand.columns), self.expand.depth
        tiles = _best_tiles(self.expand, machine)
        ranked = _best_tiles(self.project, machine) if self.project else []
        endings = ranked[: 1 + is_tuned]
        if is_tuned and machine.is_arm:  # released tuning records may hold these
            endings += [tile for tile in ranked if tile.vectors == 4]
        line_bytes = self._item_bytes * typical(x.outputs * columns + y.stride * x.inputs * depth)
        is_large = self._item_bytes * fixed(depth) * columns > machine.l1_bytes
        configs = []
        for tile, strips in itertools.product(tiles[:_TILES_TRIED], (1, 2, 3, 4, 6, 8, 16)):
            if strips > height:
                continue
            panels, lines = ceil_div(columns, tile.columns), ceil_div(height, strips)
            for groups in [1] if self.project else sorted({1, min(2, panels), panels}):
                budgets = [machine.l2_bytes // n for n in ((4, 2, 16) if is_tuned else (4,))]
                for budget in budgets:
                    bands = ceil_div(lines, max(budget * groups // line_bytes, 1))
                    configs += [
                        BottleneckConfig(tile, strips, groups, ceil_div(lines, bands), ahead, *end)
                        for ahead in ((is_large, not is_large) if is_tuned else (is_large,))
                        for end in [*map(astuple, endings)] or [()]
                    ]
        return list(dict.fromkeys(configs))

    def estimate(self, config: BottleneckConfig, machine: Machine) -> float:
        if is_open(self):
            return at_typical_sizes(self).estimate(config, machine)
        (y, x), depthwise = self.depthwise.window, self.depthwise
        height, width = fixed(y.inputs), fixed(x.inputs)
        # Each strip works out the lines that it shares with its neighbours again.
        repeats = 1 + (config.strips - 1) * max(y.span - y.stride, 0) / height
        filtering = 2 * depthwise.default_cycles(machine)
        if self._item_bytes * y.span * width * config.tile.columns > machine.l1_bytes:
            filtering *= 1.2
        total = _cycles(self.expand, config.tile, machine) * repeats + filtering
        if self.project:
            total += _cycles(self.project, config.project_tile, machine)
        # Each group reads the whole input, and each band all the weights.
        image_bytes = self._item_bytes * height * width * fixed(self.expand.depth)
        weight_bytes = self._item_bytes * sum(fixed(p.depth * p.columns) for p in self.products)
        traffic = ceil_div(fixed(y.outputs), config.band) * weight_bytes / 8
        traffic += config.groups * image_bytes * (image_bytes > machine.l2_bytes // 2)
        total += fixed(depthwise.batch) * traffic / 16
        return total * self._imbalance(config)

    def _imbalance(self, config: BottleneckConfig) -> float:
        lines = fixed(self.depthwise.window[0].outputs)
        panels = fixed(Panels(self.expand.columns, config.tile).count)
        units = fixed(self.depthwise.batch) * config.strips * config.groups
        largest = round_up(lines, config.strips) / lines * round_up(panels, config.groups) / panels
        shares = [largest * round_up(units, n) / units if n > 1 else 1 for n in USUAL_THREADS]
        return sum(shares) / len(shares)

    def pack(self, config: BottleneckConfig, weight: np.ndarray) -> Packed:
        first = fixed(self.expand.depth * self.expand.columns)
        matrix = weight[:first].reshape(1, fixed(self.expand.depth), -1)
        packed = Panels(self.expand.columns, config.tile).packed(matrix)
        if self.project:
            matrix = weight[first:].reshape(1, fixed(self.project.depth), -1)
            packed += Panels(self.project.columns, config.project_tile).packed(matrix)
        return packed

    def emit(
        self, code: CpuBuilder, config: BottleneckConfig, buffers: list[Buffer], store: Store
    ) -> None:
        BottleneckLoops(self, code, config, buffers, store).emit(
            self.estimate(config, code.machine)
        )


def _cycles(product: CpuGemm, tile: TileShape, machine: Machine) -> float:
    return product.estimate(GemmConfig(tile, 1, False), machine)


def _best_tiles(product: CpuGemm, machine: Machine) -> list[TileShape]:
    """The best tile of each width, the fastest first."""
    tiles = sorted(product.tile_shapes(machine), key=lambda tile: _cycles(product, tile, machine))
    best: dict[int, TileShape] = {}
    for tile in tiles:
        best.setdefault(tile.vectors, tile)
    return list(best.values())
