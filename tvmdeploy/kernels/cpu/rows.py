"""Softmax and layer norm over contiguous rows, each of which stays in cache between passes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvmdeploy.kernels import functions, vector_math
from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.builder import Buffer, KernelBuilder
from tvmdeploy.kernels.cpu.reductions import reduce_run
from tvmdeploy.kernels.epilogue import Epilogue, Store
from tvmdeploy.kernels.expressions import Expr, constant, intrinsic, spread
from tvmdeploy.kernels.template import Template

Vectors = Callable[[Expr, int], Expr]  # some lanes of a row, from a position on


@dataclass(frozen=True)
class _RowTemplate(Template):
    rows: Access
    length: int

    def domain(self, epilogue: Epilogue) -> tuple[int, ...]:
        return (self.rows.size, self.length)

    def reader(self, code: KernelBuilder, source: Buffer, row: Expr) -> Vectors:
        start = code.let(self.rows.offset(row))
        return lambda at, lanes: code.load(source, start + at, lanes)

    def _cycles(self, code: KernelBuilder, per_vector: float) -> float:
        return self.rows.size * (60 + per_vector * self.length / code.machine.lanes("float32"))


@dataclass(frozen=True)
class Softmax(_RowTemplate):
    name = "softmax"

    log: bool

    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((self.rows.size,), self._cycles(code, 12)) as (row,):
            read = self.reader(code, buffers[0], row)
            # Short rows go on the stack, which costs nothing to allocate.
            allocate = code.stack_array if self.length <= 2048 else code.workspace
            held = allocate("float32", self.length)
            peak = reduce_run(code, "max", "float32", self.length, read)

            def exponential(at: Expr, lanes: int) -> Expr:
                shifted = code.let(read(at, lanes) - spread(peak, lanes))
                value = vector_math.exp_nonpositive(code, shifted)
                code.store(held, at, shifted if self.log else value)
                return value

            total = reduce_run(code, "sum", "float32", self.length, exponential)
            factor = (
                functions.apply(code, "log", [total], "float32")
                if self.log
                else code.let(1 / total)
            )
            for at, lanes in code.chunks(self.length, code.machine.lanes("float32")):
                value, by = code.load(held, at, lanes), spread(factor, lanes)
                store(value - by if self.log else value * by, (row, at))


@dataclass(frozen=True)
class LayerNorm(_RowTemplate):
    """The scale and the bias are left to the epilogue."""

    name = "layer_norm"

    epsilon: float
    centred: bool = True  # RMS norm is not

    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((self.rows.size,), self._cycles(code, 4)) as (row,):
            read = self.reader(code, buffers[0], row)
            normalized = self.normalizer(code, read, partial(reduce_run, code))
            for at, lanes in code.chunks(self.length, code.machine.lanes("float32")):
                store(normalized(at, lanes), (row, at))

    def normalizer(
        self, code: KernelBuilder, read: Vectors, reduce: Callable[[str, str, int, Vectors], Expr]
    ) -> Vectors:
        count = constant(self.length, "float32")
        mean = (
            code.let(reduce("sum", "float32", self.length, read) / count) if self.centred else None
        )

        def deviation(at: Expr, lanes: int) -> Expr:
            value = read(at, lanes)
            return code.let(value if mean is None else value - spread(mean, lanes))

        # A second pass: the mean of squares less the squared mean cancels badly.
        def squared_deviation(at: Expr, lanes: int) -> Expr:
            value = deviation(at, lanes)
            return value * value

        variance = reduce("sum", "float32", self.length, squared_deviation) / count
        scale = code.let(1 / intrinsic("sqrt", variance + constant(self.epsilon, "float32")))
        return lambda at, lanes: deviation(at, lanes) * spread(scale, lanes)
