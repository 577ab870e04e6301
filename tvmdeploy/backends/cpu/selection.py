"""Kernels that pick as many things as the data decide, into a result of bounded size."""

from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.heap import Heap, outranks
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, cast, constant
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import typical
from tvmdeploy.workloads.sequential import Compact, Suppress


class CpuCompact(Compact, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        count = code.variable(as_index(0))
        with code.loop(self.size) as at, code.when(cast(code.load(buffers[0], at), "bool")):
            store(as_index(at), (count.get(),))
            count.set(count.get() + 1)
        with code.loop(self.size, count.get()) as at:
            store(as_index(0), (at,))
        store(count.get(), (self.size,))


class CpuSuppress(Suppress, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        corners, scores, eligible, overlap, limit = buffers
        grid, work = (self.images, self.classes), self.images * self.classes * self.boxes
        with code.parallel(grid, 8 * typical(work), work) as (image, label):
            start = code.let((image * self.classes + label) * self.boxes)

            def is_worse(first: Expr, second: Expr) -> Expr:
                a, b = (code.let(code.load(scores, start + at)) for at in (first, second))
                return outranks(second, b, first, a)

            def box(number: Expr) -> list[Expr]:
                at = (image * self.boxes + number) * 4
                return [code.let(code.load(corners, at + side)) for side in range(4)]

            heap, kept = Heap(code, self.boxes, is_worse), code.workspace("int32", self.bound)
            found, count = code.variable(as_index(0)), code.variable(as_index(0))
            with (
                code.loop(self.boxes) as at,
                code.when(cast(code.load(eligible, start + at), "bool")),
            ):
                heap[found.get()] = at
                found.set(found.get() + 1)
            size = code.let(found.get())
            with code.loop(size) as done:
                heap.sink(heap[size - 1 - done], size - 1 - done, size)
            with code.loop(size) as done, code.when(count.get() < code.load(limit, 0)):
                best, last = heap[0], size - 1 - done
                heap.sink(heap[last], 0, last)
                own, is_clear = box(best), code.variable(as_index(1))
                with code.loop(code.let(count.get())) as other, code.when(is_clear.get() > 0):
                    earlier = box(code.load(kept, other))
                    with code.when(_overlaps(code, own, earlier, code.load(overlap, 0))):
                        is_clear.set(as_index(0))
                with code.when(is_clear.get() > 0):
                    code.store(kept, count.get(), best)
                    store(best, (image, label, count.get()))
                    count.set(count.get() + 1)
            with code.loop(self.bound, count.get()) as at:
                store(as_index(-1), (image, label, at))


def _overlaps(code: CpuBuilder, a: list[Expr], b: list[Expr], threshold: Expr) -> Expr:
    """Rounded step by step as ONNX Runtime does, so that borderline boxes go the same way."""

    def area(height: Expr, width: Expr) -> Expr:
        return functions.apply(code, "multiply", [height, width], "float32")

    sides = [code.let(tirx.min(a[s + 2], b[s + 2]) - tirx.max(a[s], b[s])) for s in range(2)]
    shared = area(*sides)
    areas = [area(each[2] - each[0], each[3] - each[1]) for each in (a, b)]
    union = code.let(areas[0] + areas[1] - shared)
    positive = (value > constant(0, "float32") for value in (*sides, shared, *areas, union))
    return tirx.all(*positive, shared / union > threshold)
