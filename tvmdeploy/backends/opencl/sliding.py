"""Depthwise convolution and pooling, with a few neighbouring outputs for each work-item."""

from dataclasses import dataclass, replace
from typing import Any

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate, computed_type
from tvmdeploy.backends.opencl.device import VECTOR_WIDTHS, Gpu
from tvmdeploy.backends.opencl.elementwise import vector_at
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.sliding import DepthwiseLoops, PoolLoops, SlidingLoops
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import ceil_div, product, typical


@dataclass(frozen=True)
class SlidingConfig:
    outputs: int
    # A work-item per vector of channels, which makes neighbours read consecutive memory.
    # Otherwise a work-item loops over all the channels.
    splits_channels: bool
    work_group: int
    lanes: int


class _OpenClSliding(SlidingLoops, OpenClTemplate):
    def configs(self, machine: Gpu) -> list[Any]:
        widths = [n for n in (1, 2, 4, 7, 8) if n <= capped(self.window[-1].outputs, n)]
        return [
            SlidingConfig(n, s, g, lanes)
            for n in widths
            for s in (False, True)
            for g in machine.group_sizes
            for lanes in VECTOR_WIDTHS
        ]

    def estimate(self, config: Any, machine: Gpu) -> float:
        return self.tiled_cycles(config.outputs, machine) * machine.lanes(self.dtype) / config.lanes

    def default_config(self, machine: Gpu) -> SlidingConfig:
        outputs, lanes = typical(self.window[-1].outputs), machine.lanes(self.dtype)
        if machine.is_cpu:
            return SlidingConfig(ceil_div(outputs, ceil_div(outputs, 8)), False, 1, lanes)
        vectors = typical(product(self.domain())) // lanes
        width = min(max(vectors // machine.busy_items, 1), 4, outputs)
        return SlidingConfig(width, True, machine.group_size, lanes)

    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        lanes = config.lanes
        vectors = ceil_div(self.channels, lanes) if config.splits_channels else 1
        with code.items((*self.tile_grid(config.outputs), vectors), config.work_group) as (
            *tile,
            vector,
        ):

            def channels() -> Any:
                if config.splits_channels:
                    return vector_at(code, vector, self.channels, lanes)
                return code.chunks(self.channels, lanes)

            # Memory bounds these kernels, so half arithmetic would only lose digits.
            wide = replace(self, dtype=computed_type(self.dtype))
            wide.emit_tile(code, config.outputs, tile, channels, buffers, store)


class OpenClDepthwise(DepthwiseLoops, _OpenClSliding):
    pass


class OpenClPool(PoolLoops, _OpenClSliding):
    pass
