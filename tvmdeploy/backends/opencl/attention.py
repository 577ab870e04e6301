"""Attention in one launch, with no score tensor in global memory.

On a GPU, a subgroup of work-items takes a few queries through the keys, one block at a time. Each
member scores one vector of the block's keys and keeps one vector of the results' columns, so it
needs few registers whatever the head's size. Only the block's weights pass through local memory.
With a driver for a CPU, each work-item runs the tiled loops of one thread.
"""

from dataclasses import replace
from typing import Any

from tvmdeploy.backends.opencl.attention_subgroup import AttentionSubgroup, SubgroupConfig
from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.tir.attention import AttentionConfig, TiledAttention
from tvmdeploy.backends.tir.attention_loops import AttentionLoops
from tvmdeploy.backends.tir.attention_products import LoopStyle
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import ceil_div, typical

_MAX_ROWS = 8
# A work-item keeps a block of keys and values on its stack.
_CPU_CACHE_BYTES = 512 << 10


def _with_all_registers(gpu: Gpu) -> Gpu:
    """`Gpu.registers` counts accumulators, but tiles are sized by all of a CPU's registers."""
    return replace(gpu, registers=gpu.registers * 4 // 3)


class OpenClAttention(TiledAttention, OpenClTemplate):
    def configs(self, machine: Gpu) -> list[Any]:
        if machine.is_cpu:
            return self.tiled_configs(_with_all_registers(machine), _CPU_CACHE_BYTES, is_tuned=True)
        rows = range(1, capped(self.rows, _MAX_ROWS) + 1)
        sizes = [size for size in machine.group_sizes if size >= min(16, machine.max_work_group)]
        return [SubgroupConfig(n, size) for n in rows for size in sizes]

    def estimated_configs(self, machine: Gpu) -> list[Any]:
        return self.tiled_configs(_with_all_registers(machine), _CPU_CACHE_BYTES, is_tuned=False)

    def estimate(self, config: Any, machine: Gpu) -> float:
        return self.tiled_cycles(config, machine) if machine.is_cpu else 0.0

    def default_config(self, machine: Gpu) -> Any:
        if machine.is_cpu:
            return super().default_config(machine)
        # Each row takes two vectors of accumulators, which a phone's GPU has few of.
        limit = _MAX_ROWS if machine.family == "generic" else _MAX_ROWS // 2
        rows = typical(self.rows)
        return SubgroupConfig(ceil_div(rows, ceil_div(rows, limit)), machine.group_size)

    def emit(self, code: OpenClBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        if isinstance(config, AttentionConfig):
            with code.items((self.heads, self.parts(config)), 1) as (head, part):
                AttentionLoops(code, self, config, buffers, head, LoopStyle()).emit_part(
                    part, store
                )
        else:
            AttentionSubgroup(code, self, config, buffers).emit(store)
