"""The positions of the k largest or smallest elements of each row, best first."""

from collections.abc import Iterator
from typing import Any

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.heap import Heap, outranks
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, cast, offset_at
from tvmdeploy.backends.tir.reductions import across_lanes
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import is_open, typical
from tvmdeploy.workloads.reductions import TopK

_RUN = 16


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
            for position in self._candidates(code, buffers[0], start, heap):
                with code.when(beats(position, heap[0])):
                    heap.sink(position, 0, self.k)
            with code.loop(self.k) as done:
                last = self.k - 1 - done
                store(cast(heap[0], "int64"), (row, last))
                heap.sink(heap[last], 0, last)

    def _candidates(
        self, code: CpuBuilder, source: Buffer, start: Expr, heap: Heap
    ) -> Iterator[Expr]:
        """The positions after the first k. An open row, which may be long, skips each run that has
        nothing better than the heap's worst."""
        if not (is_open(self.row.size) and self.row.is_contiguous):
            with code.loop(self.row.size, self.k) as position:
                yield position
            return
        for skipped, length in code.pieces(self.row.size - self.k, _RUN):
            first, has_better = code.let(as_index(skipped + self.k)), code.variable(as_index(1))
            with code.when(as_index(length) >= _RUN):
                values = code.load(source, start + first, _RUN)
                worst = code.load(source, start + heap[0], _RUN, stride=0)
                is_worse = values <= worst if self.largest else values >= worst
                has_better.set(1 - across_lanes(code, "min", cast(is_worse, "int32")))
            with code.when(has_better.get() > 0), code.loop(length) as at:
                yield first + at
