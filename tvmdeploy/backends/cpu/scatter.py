"""Writes rows into a table. Each row of the result is stored once, with its updates applied."""

from typing import Any

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import as_index
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.workloads.sequential import Scatter


class CpuScatter(Scatter, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        table, places, updates = buffers
        # The updates of each row form a list, in their own order, or of only the last to write it.
        counts, firsts = (code.workspace("int32", self.rows) for _ in range(2))
        nexts = code.workspace("int32", self.updates)
        with code.loop(self.rows) as row:
            code.store(counts, row, as_index(0))
            code.store(firsts, row, as_index(0))
        with code.loop(self.updates) as done:
            update = code.let(as_index(self.updates - 1 - done if self.function else done))
            row = code.let(code.load(places, update))
            code.store(nexts, update, code.load(firsts, row))
            code.store(firsts, row, update)
            code.store(counts, row, code.load(counts, row) + 1 if self.function else as_index(1))
        with code.loop(self.rows) as row:
            for column, lanes in code.chunks(self.width, code.machine.lanes(self.dtype)):
                result = code.variable(code.load(table, row * self.width + column, lanes))
                current = code.variable(code.load(firsts, row))
                with code.loop(code.let(code.load(counts, row))):
                    value = code.load(updates, current.get() * self.width + column, lanes)
                    if self.function:
                        value = functions.apply(
                            code, self.function, [result.get(), value], self.dtype
                        )
                    result.set(value)
                    current.set(code.load(nexts, current.get()))
                store(result.get(), (row, column))
