"""Kernels that pick as many things as the data decide, into a result of bounded size."""

from functools import reduce
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.heap import Heap, outranks
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, cast, constant, constant_like, spread
from tvmdeploy.backends.tir.reductions import across_lanes
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, typical
from tvmdeploy.workloads.sequential import Compact, Suppress

_BOXES_PER_TEST = 64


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

            heap, kept = Heap(code, self.boxes, is_worse), _Kept(code, self.bound)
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
                own = box(best)
                with code.when(kept.is_clear_of(own, count.get(), code.load(overlap, 0))):
                    kept.put(count.get(), own)
                    store(best, (image, label, count.get()))
                    count.set(count.get() + 1)
            with code.loop(self.bound, count.get()) as at:
                store(as_index(-1), (image, label, at))


class _Kept:
    """The boxes kept so far, with each of their four sides along the vectors."""

    def __init__(self, code: CpuBuilder, bound: Size) -> None:
        self._code, self._bound = code, bound
        self._sides = code.workspace("float32", 4 * bound)

    def put(self, number: Expr, box: list[Expr]) -> None:
        for side, value in enumerate(box):
            self._code.store(self._sides, number + side * self._bound, value)

    def is_clear_of(self, box: list[Expr], count: Expr, threshold: Expr) -> Expr:
        """Whether none of the first `count` overlaps `box` by more than the threshold."""
        code, lanes = self._code, self._code.machine.lanes("float32")
        own, limit = [spread(side, lanes) for side in box], spread(code.let(threshold), lanes)
        found = code.variable(as_index(0))
        for first, length in code.pieces(count, _BOXES_PER_TEST):
            with code.when(found.get() <= 0):
                hits = code.variable(constant(0, "int32", lanes))
                for at, _ in code.vectors(length, lanes):
                    places = (first + at + side * self._bound for side in range(4))
                    others = [code.let(code.load(self._sides, place, lanes)) for place in places]
                    hit = cast(_overlaps(code, own, others, limit), "int32")
                    hits.set(hits.get() + code.filled(hit, as_index(0)))
                found.set(across_lanes(code, "max", hits.get()))
        return found.get() <= 0


def _overlaps(code: CpuBuilder, a: list[Expr], b: list[Expr], threshold: Expr) -> Expr:
    """Rounded step by step as ONNX Runtime does, so that borderline boxes go the same way."""

    def area(height: Expr, width: Expr) -> Expr:
        return functions.apply(code, "multiply", [height, width], "float32")

    sides = [code.let(tirx.min(a[s + 2], b[s + 2]) - tirx.max(a[s], b[s])) for s in range(2)]
    shared = area(*sides)
    areas = [area(each[2] - each[0], each[3] - each[1]) for each in (a, b)]
    union = code.let(areas[0] + areas[1] - shared)
    positive = (value > constant_like(value, 0) for value in (*sides, shared, *areas, union))
    return reduce(tirx.And, positive, shared / union > threshold)
