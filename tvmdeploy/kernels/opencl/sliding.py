"""Depthwise convolution and pooling, with a few neighbouring outputs for each work-item."""

import math
from dataclasses import dataclass
from typing import Any

from tvmdeploy.kernels.builder import Buffer
from tvmdeploy.kernels.cpu.sliding import Depthwise, Pool, Sliding
from tvmdeploy.kernels.epilogue import Store
from tvmdeploy.kernels.expressions import ceil_div
from tvmdeploy.kernels.opencl.elementwise import vector_at


@dataclass(frozen=True)
class SlidingConfig:
    outputs: int
    # A work-item per vector of channels, which makes neighbours read consecutive memory.
    # Otherwise a work-item loops over all the channels.
    splits_channels: bool
    work_group: int


@dataclass(frozen=True)
class _OpenClSliding(Sliding):
    def configs(self, machine: Any) -> list[Any]:
        widths = [n for n in (1, 2, 4, 7, 8) if n <= self.window[-1].outputs]
        return [
            SlidingConfig(n, s, g)
            for n in widths
            for s in (False, True)
            for g in machine.group_sizes
        ]

    def default_config(self, machine: Any) -> SlidingConfig:
        outputs = self.window[-1].outputs
        if machine.is_cpu:
            return SlidingConfig(ceil_div(outputs, ceil_div(outputs, 8)), False, 1)
        vectors = math.prod(self.domain()) // machine.lanes(self.dtype)
        width = min(max(vectors // machine.busy_items, 1), 4, outputs)
        return SlidingConfig(width, True, machine.group_size)

    def emit(self, code: Any, config: Any, buffers: list[Buffer], store: Store) -> None:
        lanes = code.gpu.lanes(self.dtype)
        vectors = ceil_div(self.channels, lanes) if config.splits_channels else 1
        with code.items((*self.tile_grid(config.outputs), vectors), config.work_group) as (
            *tile,
            vector,
        ):

            def channels() -> Any:
                if config.splits_channels:
                    return vector_at(code, vector, self.channels)
                return code.chunks(self.channels, lanes)

            self.emit_tile(code, config.outputs, tile, channels, buffers, store)


@dataclass(frozen=True)
class OpenClDepthwise(_OpenClSliding, Depthwise):
    pass


@dataclass(frozen=True)
class OpenClPool(_OpenClSliding, Pool):
    pass
