"""The positions of the k largest or smallest elements of each row, best first."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.builder import Buffer, KernelBuilder
from tvmdeploy.kernels.epilogue import Epilogue, Store
from tvmdeploy.kernels.expressions import Expr, as_index, cast
from tvmdeploy.kernels.template import Template


@dataclass(frozen=True)
class TopK(Template):
    """Keeps a heap of the best k with the worst of them on top. Ties go to the lower position."""

    name = "top_k"

    rows: Access
    row: Access
    k: int
    largest: bool

    def domain(self, epilogue: Epilogue) -> tuple[int, ...]:
        return (self.rows.size, self.k)

    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((self.rows.size,), 4 * self.rows.size * self.row.size) as (row,):
            start = code.let(self.rows.offset(row))
            heap = code.workspace("int32", self.k)

            def held(slot: Expr) -> Expr:
                return code.let(code.load(heap, slot))

            def beats(first: Expr, second: Expr) -> Expr:
                a, b = (
                    code.let(code.load(buffers[0], start + self.row.offset(at)))
                    for at in (first, second)
                )
                a, b = (a, b) if self.largest else (b, a)
                # NaN ranks above every number, so that the order is total.
                above, below = (
                    tirx.any(x > y, tirx.all(tirx.Not(tirx.EQ(x, x)), tirx.EQ(y, y)))
                    for x, y in ((a, b), (b, a))
                )
                return tirx.any(above, tirx.all(tirx.Not(below), as_index(first) < second))

            def sink(position: Expr, top: Expr, size: Expr) -> None:
                """Put `position` into the heap below `top`, whose own entry it replaces."""
                slot = code.variable(as_index(top))
                with code.loop(self.k.bit_length() - 1):
                    left = code.let(slot.get() * 2 + 1)
                    with code.when(left < size):
                        right = code.let(tirx.min(left + 1, as_index(size - 1)))
                        worse = code.let(tirx.Select(beats(held(left), held(right)), right, left))
                        with code.when(beats(position, held(worse))):
                            code.store(heap, slot.get(), held(worse))
                            slot.set(worse)
                code.store(heap, slot.get(), as_index(position))

            with code.loop(self.k) as done:
                sink(self.k - 1 - done, self.k - 1 - done, self.k)
            with code.loop(self.row.size, self.k) as position, code.when(beats(position, held(0))):
                sink(position, 0, self.k)
            with code.loop(self.k) as done:
                last = self.k - 1 - done
                store(cast(held(0), "int64"), (row, last))
                sink(held(last), 0, last)
