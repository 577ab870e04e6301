"""Sums, means, products, maxima and minima over any axes."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.builder import Buffer, KernelBuilder
from tvmdeploy.kernels.cpu.reductions import GROUP_TERMS, combine, identity, reduce_run
from tvmdeploy.kernels.epilogue import Epilogue, Store
from tvmdeploy.kernels.expressions import Expr, ceil_div, constant_like
from tvmdeploy.kernels.template import Template

_VECTORS_PER_UNIT = 4


@dataclass(frozen=True)
class Reduce(Template):
    name = "reduce"

    dtype: str
    function: str
    kept: Access
    reduced: Access

    @property
    def columns(self) -> int:
        """The length of the contiguous run of results, which is 1 if that axis is reduced."""
        return self.kept.dims[-1][0] if self.kept.inner_stride == 1 else 1

    def domain(self, epilogue: Epilogue) -> tuple[int, ...]:
        return (self.kept.size // self.columns, self.columns)

    @property
    def flops(self) -> int:
        return self.kept.size * self.reduced.size

    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        if self.columns > 1:
            self._emit_side_by_side(code, buffers[0], store)
        else:
            self._emit_one_by_one(code, buffers[0], store)

    def finish(self, total: Expr) -> Expr:
        if self.function != "mean":
            return total
        return tirx.Div(total, constant_like(total, self.reduced.size))

    def _emit_side_by_side(self, code: KernelBuilder, source: Buffer, store: Store) -> None:
        """Each lane reduces to a result of its own."""
        lanes = code.machine.lanes(self.dtype)
        unit = lanes * _VECTORS_PER_UNIT
        grid = (self.kept.size // self.columns, ceil_div(self.columns, unit))
        with code.parallel(grid, 2 * self.flops / lanes) as (row, part):
            base = code.let(self.kept.offset(row * self.columns) + part * unit)
            for columns in code.piece_length(part, self.columns, unit):
                vectors = [(at, min(lanes, columns - at)) for at in range(0, columns, lanes)]
                empty = [identity(self.function, self.dtype, width) for _, width in vectors]
                totals = [code.variable(value) for value in empty]
                for group, length in code.chunks(self.reduced.size, GROUP_TERMS):
                    partials = [code.variable(value) for value in empty]
                    with code.loop(length) as term:
                        start = code.let(base + self.reduced.offset(group + term))
                        for partial, (at, width) in zip(partials, vectors, strict=True):
                            value = code.load(source, start + at, width)
                            partial.set(combine(code, self.function, partial.get(), value))
                    for total, partial in zip(totals, partials, strict=True):
                        total.set(combine(code, self.function, total.get(), partial.get()))
                for total, (at, _) in zip(totals, vectors, strict=True):
                    store(self.finish(total.get()), (row, part * unit + at))

    def _emit_one_by_one(self, code: KernelBuilder, source: Buffer, store: Store) -> None:
        """All lanes work on one result."""
        *outer_dims, (length, stride) = self.reduced.dims or ((1, 1),)
        outer = Access(tuple(outer_dims))
        cycles = self.kept.size * 10 + self.flops / code.machine.lanes(self.dtype)
        with code.parallel((self.kept.size,), cycles) as (row,):
            total = code.variable(identity(self.function, self.dtype, 1))
            with code.loop(outer.size) as run:
                start = code.let(self.kept.offset(row) + outer.offset(run))
                partial = reduce_run(
                    code,
                    self.function,
                    self.dtype,
                    length,
                    lambda at, lanes: code.load(source, start + at * stride, lanes, stride),
                )
                total.set(combine(code, self.function, total.get(), partial))
            store(self.finish(total.get()), (row, 0))
