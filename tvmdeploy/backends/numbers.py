"""Kernels that read no tensor: positions, and the values of sizes."""

from typing import Any

from tvm import tirx

from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import as_index, constant
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, typical
from tvmdeploy.workloads.elementwise import Positions, Sizes

_VECTORS_PER_UNIT = 32


class PositionsTemplate(Positions, Template[Any, KernelBuilder]):
    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        lanes = code.machine.lanes("float32")
        size = lanes * (_VECTORS_PER_UNIT if code.targets_llvm else 1)
        cycles = typical(self.count) * (1 + store.cycles) / lanes
        with code.parallel((ceil_div(self.count, size),), cycles, self.count) as (unit,):
            for length in code.piece_length(unit, self.count, size):
                for at, width in code.vectors(length, lanes):
                    first = code.let(as_index(unit * size + at))
                    store(tirx.Ramp(first, as_index(1), width) if width > 1 else first, (first,))


class SizesTemplate(Sizes, Template[Any, KernelBuilder]):
    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((len(self.values),), 0) as (position,):
            value = constant(self.values[0], "int64")
            for at, size in enumerate(self.values[1:], 1):
                value = tirx.Select(tirx.EQ(position, at), constant(size, "int64"), value)
            store(code.opaque(value), (position, 0))
