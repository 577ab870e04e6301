"""Attention, with one part of a head's queries as a thread's unit of work."""

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.size_range import fastest_over_range
from tvmdeploy.backends.tir.attention import AttentionConfig, TiledAttention
from tvmdeploy.backends.tir.attention_loops import AttentionLoops
from tvmdeploy.backends.tir.attention_products import LoopStyle
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import as_index, constant
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import tile_shapes
from tvmdeploy.sizes import is_open, lower, typical

# Up to so many open queries go one at a time and pack no keys, as a decoder's steps should.
_FEW_QUERIES = 3
_ROW_COST_IN_KEYS = 16


class CpuAttention(TiledAttention, CpuTemplate):
    def configs(self, machine: Machine) -> list[AttentionConfig]:
        return self.tiled_configs(machine, machine.l2_bytes, is_tuned=True)

    def estimated_configs(self, machine: Machine) -> list[AttentionConfig]:
        return self.tiled_configs(machine, machine.l2_bytes, is_tuned=False)

    def estimate(self, config: AttentionConfig, machine: Machine) -> float:
        is_few = is_open(self.rows) and typical(self.rows) <= _FEW_QUERIES
        return self.tiled_cycles(self._for_few(config, machine) if is_few else config, machine)

    def default_config(self, machine: Machine) -> AttentionConfig:
        return fastest_over_range(self, machine)

    def _for_few(self, config: AttentionConfig, machine: Machine) -> AttentionConfig:
        for_keys, for_values = (
            max(tile.vectors for tile in tile_shapes(machine, "float32", 1, columns))
            for columns in (config.block_keys, self.width)
        )
        key_vectors = 0 if self.has_dense_keys else for_keys
        return AttentionConfig(1, key_vectors, for_values, config.block_keys, 1)

    def emit(
        self, code: CpuBuilder, config: AttentionConfig, buffers: list[Buffer], store: Store
    ) -> None:
        rows, length = as_index(self.rows), as_index(self.length)
        may_be_few = is_open(self.rows) and lower(self.rows) <= _FEW_QUERIES
        for has_keys in code.either(lower(self.length) > 0 or length > 0):
            if has_keys:
                for is_few in code.either(may_be_few and rows <= _FEW_QUERIES):
                    own = self._for_few(config, code.machine) if is_few else config
                    self._emit_tiles(code, own, buffers, store)
                continue
            with code.loop(self.heads) as head, code.loop(rows) as row:
                for at, lanes in code.chunks(self.width, code.machine.lanes("float32")):
                    store(constant(0, "float32", lanes), (head, row, at))

    def _emit_tiles(
        self, code: CpuBuilder, config: AttentionConfig, buffers: list[Buffer], store: Store
    ) -> None:
        machine = code.machine
        # The exponential's constants take about ten registers, which only x86 can leave in memory.
        exponentials = 1 if machine.arch == "armv7" else min(4, machine.registers // 8)
        style = LoopStyle(4, exponentials, transposes=True, prefetches=True)
        grid, cycles = (self.heads, self.parts(config)), self.tiled_cycles(config, machine)
        work = self.heads * self.rows * (self.length + _ROW_COST_IN_KEYS)
        with code.parallel(grid, cycles, work) as (head, part):
            AttentionLoops(code, self, config, buffers, head, style).emit_part(part, store)
