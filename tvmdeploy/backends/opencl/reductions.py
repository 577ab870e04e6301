"""Reductions, softmax and layer norm, with a work-group for each result or row."""

from tvmdeploy.backends.opencl.builder import (
    OpenClBuilder,
    OpenClTemplate,
    computed_type,
    dividing_lanes,
)
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.opencl.elementwise import SizedByWorkGroup
from tvmdeploy.backends.opencl.work_group import WorkGroup
from tvmdeploy.backends.tir import functions, vector_math
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, offset_at, spread
from tvmdeploy.backends.tir.reductions import across_lanes, finish_reduction, identity
from tvmdeploy.backends.tir.rows import deviations_from, row_mean, row_reader, row_scale
from tvmdeploy.backends.tir.scan import emit_scan
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, ceil_div, typical
from tvmdeploy.workloads.reductions import LayerNorm, Reduce, Scan, Softmax

_MIN_TERMS_PER_MEMBER = 4
_MIN_GROUP = 8


def _group_size(gpu: Gpu, units: Size, terms: Size) -> int:
    """Just enough work-items to occupy the device. A tiny group would waste most of a wave."""
    useful = typical(terms) // _MIN_TERMS_PER_MEMBER
    limit = min(ceil_div(gpu.busy_items, typical(units)) * 2, useful, gpu.group_size)
    return 1 << limit.bit_length() - 1 if limit >= _MIN_GROUP else 1


class OpenClReduce(Reduce, SizedByWorkGroup):
    def _lanes(self, gpu: Gpu) -> int:
        """A width that divides the run which the vectors lie on, so that none has a tail."""
        run = self.columns if self.columns != 1 else (self.reduced.dims or ((1, 1),))[-1][0]
        return dividing_lanes(run, gpu.lanes(self.dtype))

    def default_config(self, machine: Gpu) -> int:
        lanes = self._lanes(machine)
        if self.columns != 1:
            return _group_size(machine, self.kept.size // lanes, self.reduced.size)
        return _group_size(machine, self.kept.size, self.reduced.size // lanes)

    def emit(self, code: OpenClBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        lanes, side_by_side = self._lanes(code.gpu), self.columns != 1
        shape = (self.kept.size // self.columns, ceil_div(self.columns, lanes))
        step, stride = (1, 1) if side_by_side else (lanes, self.reduced.inner_stride)
        with WorkGroup.for_each(code, shape, config) as (group, (row, vector)):
            start = code.let(offset_at(self.kept, row * self.columns) + vector * lanes)
            total = group.reduce(
                self.function,
                identity(self.function, computed_type(self.dtype), lanes),
                self.reduced.size // step,
                lambda at: code.load(
                    buffers[0], start + offset_at(self.reduced, at * step), lanes, stride
                ),
            )
            with group.leader():
                total = total if side_by_side else across_lanes(code, self.function, total)
                store(finish_reduction(self, total), (row, vector * lanes))


class OpenClSoftmax(Softmax, SizedByWorkGroup):
    def default_config(self, machine: Gpu) -> int:
        return _group_size(machine, self.rows.size, self.length // machine.lanes("float32"))

    def emit(self, code: OpenClBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        with WorkGroup.for_each(code, (self.rows.size,), config) as (group, (row,)):
            read = row_reader(self, code, buffers[0], row)
            peak = group.reduce_run("max", "float32", self.length, read)

            def shifted(at: Expr, lanes: int) -> Expr:
                return code.let(read(at, lanes) - spread(peak, lanes))

            # Computed twice, which costs a GPU less than keeping the row in memory.
            def exponential(at: Expr, lanes: int) -> Expr:
                return vector_math.exp_nonpositive(code, shifted(at, lanes))

            total = group.reduce_run("sum", "float32", self.length, exponential)
            factor = (
                functions.apply(code, "log", [total], "float32")
                if self.log
                else code.let(1 / total)
            )
            for at, lanes in group.vectors(self.length):
                by = spread(factor, lanes)
                store(
                    shifted(at, lanes) - by if self.log else exponential(at, lanes) * by, (row, at)
                )


class OpenClLayerNorm(LayerNorm, SizedByWorkGroup):
    def default_config(self, machine: Gpu) -> int:
        return _group_size(machine, self.rows.size, self.length // machine.lanes("float32"))

    def emit(self, code: OpenClBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        with WorkGroup.for_each(code, (self.rows.size,), config) as (group, (row,)):
            read = row_reader(self, code, buffers[0], row)
            if self.centred:
                read = deviations_from(code, read, code.let(row_mean(self, read, group.reduce_run)))
            scale = code.let(row_scale(self, code, read, group.reduce_run))
            for at, lanes in group.vectors(self.length):
                store(read(at, lanes) * spread(scale, lanes), (row, at))


class OpenClScan(Scan, OpenClTemplate):
    def emit(self, code: OpenClBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        emit_scan(self, code, buffers[0], store)
