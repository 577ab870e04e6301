"""Element-wise work and padding, with one vector for each work-item."""

from collections.abc import Iterator, Sequence

from tvmdeploy.backends.opencl.builder import OpenClBuilder, OpenClTemplate
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.opencl.transposition import Transposition
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, ceil_div, product
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.elementwise import Border, Elementwise


class SizedByWorkGroup(OpenClTemplate):
    """For templates whose one knob is the size of the work-group."""

    knob = "work_group"

    def configs(self, machine: Gpu) -> Sequence[int]:
        return machine.group_sizes

    def default_config(self, machine: Gpu) -> int:
        return machine.group_size


def vector_at(
    code: OpenClBuilder, vector: Expr, count: Size, lanes: int | None = None
) -> Iterator[tuple[Expr, int]]:
    """Yield (start, lanes) of the numbered vector of a run, whose last vector may be short."""
    lanes = lanes or code.gpu.lanes("float32")
    if isinstance(count % lanes, int):
        for width in code.piece_length(vector, count, lanes):
            yield code.let(vector * lanes), width
    else:
        start = code.let(vector * lanes)
        yield from ((start, lanes) for _ in code.first_lanes(count - start, lanes))


class OpenClElementwise(Elementwise, SizedByWorkGroup):
    def emit(self, code: OpenClBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        if transposition := Transposition.of(store):
            transposition.emit(code, config)
            return
        *outer, columns = (axis.size for axis in store.axes[-1])
        vectors = ceil_div(columns, code.gpu.lanes("float32"))
        with code.items((*outer, vectors), config) as (*index, vector):
            for start, lanes in vector_at(code, vector, columns):
                store(None, (*index, start), lanes)


class OpenClBorder(Border, SizedByWorkGroup):
    def _sides(self) -> Iterator[tuple[Access, Size, Size]]:
        """For each side of the padding: its runs' offsets, the first run's start, their length."""
        inside: list[tuple[Size, Size]] = []
        corner: Size = 0
        for axis, (before, after) in enumerate(self.widths):
            length, stride = self.shape[axis], product(self.shape[axis + 1 :])
            for first, count in ((0, before), (length - after, after)):
                if count:
                    yield Access.of(inside), corner + first * stride, count * stride
            inside.append((length - before - after, stride))
            corner += before * stride

    def emit(self, code: OpenClBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        lanes, sides = code.gpu.lanes("float32"), []
        total: Size = 0
        for runs, start, length in self._sides():
            count = runs.size * ceil_div(length, lanes)
            sides.append((count, (total, runs, start, length)))
            total += count
        with code.items((total,), config) as (item,):
            for first, runs, start, length in code.cases(item, sides):
                run, vector = code.unravel(item - first, (runs.size, ceil_div(length, lanes)))
                for at, width in vector_at(code, vector, length):
                    store(None, (start + offset_at(runs, run) + at,), width)
