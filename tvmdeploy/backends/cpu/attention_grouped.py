"""Attention over a cache. A run picks the loops for a few rows, or those for many."""

import itertools
import math

from tvmdeploy.backends.cpu.attention_few import FewRows, partial_floats
from tvmdeploy.backends.cpu.attention_many import ManyRows, query_tile
from tvmdeploy.backends.cpu.attention_parts import GroupedConfig
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.processor import USUAL_THREADS
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import as_index
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import lower, typical, upper
from tvmdeploy.workloads.grouped_attention import GroupedAttention

_READING_IN_QUERIES = 1.5


class CpuGroupedAttention(GroupedAttention, CpuTemplate):
    def _few_rows(self, machine: Machine) -> int:
        """A row alone costs as much as its queries would in a tile, and then its reading."""
        rows = query_tile(machine).queries / (self.group + _READING_IN_QUERIES)
        return capped(self.rows, max(int(rows), 1))

    def default_config(self, machine: Machine) -> GroupedConfig:
        threads = max(USUAL_THREADS)
        pieces = threads // math.gcd(threads, self.shared_heads)
        return GroupedConfig(self._few_rows(machine), 32, 128, pieces)

    def configs(self, machine: Machine) -> list[GroupedConfig]:
        knobs = itertools.product((16, 32, 64), (64, 128, 256), (1, 2, 4, 8))
        return [GroupedConfig(self._few_rows(machine), *each) for each in knobs]

    def estimate(self, config: GroupedConfig, machine: Machine) -> float:
        return typical(self.flops) / (3 * machine.lanes("float32"))

    def scratch(self, config: GroupedConfig) -> list[Argument]:
        if lower(self.rows) > config.few_rows:
            return []
        return [("float32", self.heads * config.few_rows * config.pieces * partial_floats(self))]

    def emit(
        self, code: CpuBuilder, config: GroupedConfig, buffers: list[Buffer], store: Store
    ) -> None:
        cycles, most = self.estimate(config, code.machine), config.few_rows
        are_few = lower(self.rows) <= most and (
            upper(self.rows) <= most or as_index(self.rows) <= most
        )
        for is_few in code.either(are_few):
            (FewRows if is_few else ManyRows)(code, self, config, buffers).emit(store, cycles)
