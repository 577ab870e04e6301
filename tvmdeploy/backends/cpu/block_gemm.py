"""Products with packed block weights, for any number of rows.

A thread takes one panel of columns for one block of rows. A few rows unpack the weights in
registers as they stream by. Many rows share a part of the panel that is unpacked into the cache.
"""

from dataclasses import replace

from tvmdeploy.backends.cpu.block_arithmetic import Arithmetic, FloatArithmetic, IntegerArithmetic
from tvmdeploy.backends.cpu.block_panel import MIN_SHARING_ROWS, STREAMED_ROWS, BlockConfig, Panel
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import piece_size
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.block_weights import PANEL, WORD_BYTES
from tvmdeploy.sizes import at_most, ceil_div, typical, upper
from tvmdeploy.workloads.block_products import BlockGemm, IntegerBlockGemm

_TILE_ROWS = (2, 4, 6, 8, 12)
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 256
_LEADS = (512, 0, 256, 1024)
# Reading the weights from memory takes as long as multiplying so many rows by them.
_ROWS_PER_READ = 3


class CpuBlockGemm(BlockGemm, CpuTemplate):
    def arithmetic(self, machine: Machine, rows: int) -> Arithmetic:
        return FloatArithmetic(self, machine, rows)

    def configs(self, machine: Machine) -> list[BlockConfig]:
        configs = []
        for config in self.estimated_configs(machine):
            configs += [replace(config, lead=lead) for lead in _LEADS]
            lengths = (self._block_rows(machine, config.tile_rows, share) for share in (0.5, 2))
            configs += [replace(config, block_rows=length) for length in lengths]
        return list(dict.fromkeys(configs))

    def estimated_configs(self, machine: Machine) -> list[BlockConfig]:
        shared = _TILE_ROWS if upper(self.rows) >= MIN_SHARING_ROWS else ()
        tiles = [0, *(rows for rows in shared if self.arithmetic(machine, rows).vectors)]
        return [BlockConfig(rows, self._block_rows(machine, rows), _LEADS[0]) for rows in tiles]

    def default_config(self, machine: Machine) -> BlockConfig:
        """A few rows take the same code in every configuration, so the most rows decide."""
        most = replace(self, rows=int(min(upper(self.rows), _MAX_BLOCK_ROWS)))
        return min(self.estimated_configs(machine), key=lambda each: most.estimate(each, machine))

    def _block_rows(self, machine: Machine, tile_rows: int, share: float = 1) -> int:
        """So many that they stay in the second-level cache, in whole tiles."""
        fitting = machine.l2_bytes // 2 // (self.arithmetic(machine, 1).pitch * WORD_BYTES)
        rows = min(share * min(max(fitting, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS), upper(self.rows))
        return ceil_div(max(int(rows), 1), tile_rows or 1) * (tile_rows or 1)

    def estimate(self, config: BlockConfig, machine: Machine) -> float:
        rows = max(typical(self.rows), 1)
        tile = self.arithmetic(machine, config.tile_rows or min(STREAMED_ROWS, rows))
        if config.tile_rows:
            # Unpacked weights are stored too. Rows that fill no tile unpack them again.
            passes = 2 * ceil_div(rows, config.block_rows) + (rows % tile.rows).bit_count()
        else:
            passes = ceil_div(rows, tile.rows)
        unpacking, multiplying = tile.cycles
        # Each operand that is loaded serves a row or a column of the tile.
        multiplying *= 1 + (1 / tile.rows + 1 / max(tile.vectors * tile.sum_registers, 1)) / 8
        cycles = (rows + _ROWS_PER_READ) * multiplying + passes * unpacking
        return cycles * tile.stretches * self.columns / tile.lanes

    def emit(
        self, code: CpuBuilder, config: BlockConfig, buffers: list[Buffer], store: Store
    ) -> None:
        length = config.block_rows
        blocks = 1 if at_most(self.rows, length) else ceil_div(self.rows, length)
        grid, cycles = (blocks, ceil_div(self.columns, PANEL)), self.estimate(config, code.machine)
        with code.parallel(grid, cycles, self.rows + _ROWS_PER_READ) as (block, number):
            rows = self.rows if blocks == 1 else piece_size(block, self.rows, length)
            rows = rows if isinstance(rows, int) else code.count(rows)
            row = self.arithmetic(code.machine, 1)
            panel = Panel(code, config, row, buffers, store, (block * length, number))
            panel.multiply(rows)
            panel.finish(rows)


class CpuIntegerBlockGemm(IntegerBlockGemm, CpuBlockGemm):
    def extensions(self, config: BlockConfig) -> frozenset[str]:
        return frozenset({"dotprod", "i8mm"})

    def arithmetic(self, machine: Machine, rows: int) -> Arithmetic:
        return IntegerArithmetic(self, machine, rows)
