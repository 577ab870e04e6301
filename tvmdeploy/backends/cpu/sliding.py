"""Depthwise convolution and pooling, with a tile of neighbouring outputs as the unit of work."""

from collections.abc import Sequence
from functools import partial

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.size_range import fastest_over_range
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.sliding import DepthwiseLoops, PoolLoops, SlidingLoops
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped


class _CpuSliding(SlidingLoops, CpuTemplate):
    knob = "outputs"

    def configs(self, machine: Machine) -> Sequence[int]:
        """The outputs in a tile."""
        return range(1, capped(self.window[-1].outputs, 14 if machine.registers > 16 else 8) + 1)

    def estimate(self, config: int, machine: Machine) -> float:
        x = self.window[-1]
        inputs = min((config - 1) * x.stride + x.span, config * x.taps)
        # For in-order cores, LLVM loads all of a row's inputs first.
        spills = machine.arch == "aarch64" and config + inputs > machine.registers
        return self.tiled_cycles(config, machine) * (1.3 if spills else 1)

    def default_config(self, machine: Machine) -> int:
        return fastest_over_range(self, machine)

    def emit(self, code: CpuBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        channels = partial(code.vectors, self.channels, code.machine.lanes(self.dtype))
        cycles = 2 * self.estimate(config, code.machine)
        with code.parallel(self.tile_grid(config), cycles, self.flops) as tile:
            self.emit_tile(code, config, tile, channels, buffers, store)


class CpuDepthwise(DepthwiseLoops, _CpuSliding):
    pass


class CpuPool(PoolLoops, _CpuSliding):
    pass
