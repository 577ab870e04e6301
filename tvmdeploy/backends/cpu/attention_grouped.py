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


class CpuGroupedAttention(GroupedAttention, CpuTemplate):
    def default_config(self, machine: Machine) -> GroupedConfig:
        # Rows go one by one for as long as they would leave a third of a tile empty.
        few_rows = max(2 * query_tile(machine).queries // (3 * self.group), 1)
        threads = max(USUAL_THREADS)
        pieces = threads // math.gcd(threads, self.shared_heads)
        return GroupedConfig(capped(self.rows, few_rows), 64, 128, pieces)

    def configs(self, machine: Machine) -> list[GroupedConfig]:
        few_rows = self.default_config(machine).few_rows
        knobs = itertools.product((32, 64, 128), (64, 128, 256), (1, 2, 4, 8))
        return [GroupedConfig(few_rows, *each) for each in knobs]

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
