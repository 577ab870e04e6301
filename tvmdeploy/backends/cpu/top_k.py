"""The positions of the k largest or smallest elements of each row, best first."""

from typing import Any

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.heap import Heap, outranks
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, cast, offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import typical
from tvmdeploy.workloads.reductions import TopK


class CpuTopK(TopK, CpuTemplate):
    """Keeps a heap of the best k, with the worst of them on top."""

    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        size = self.rows.size * self.row.size
        with code.parallel((self.rows.size,), 4 * typical(size), size) as (row,):
            start = code.let(offset_at(self.rows, row))

            def beats(first: Expr, second: Expr) -> Expr:
                a, b = (
                    code.let(code.load(buffers[0], start + offset_at(self.row, at)))
                    for at in (first, second)
                )
                return (
                    outranks(first, a, second, b) if self.largest else outranks(first, b, second, a)
                )

            heap = Heap(code, self.k, beats)
            with code.loop(self.k) as done:
                heap.sink(self.k - 1 - done, self.k - 1 - done, self.k)
            with code.loop(self.row.size, self.k) as position, code.when(beats(position, heap[0])):
                heap.sink(position, 0, self.k)
            with code.loop(self.k) as done:
                last = self.k - 1 - done
                store(cast(heap[0], "int64"), (row, last))
                heap.sink(heap[last], 0, last)
