"""Kernels that read no tensor: positions, and the values of sizes."""

from typing import Any

from tvm import tirx

from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import as_index, constant
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import typical
from tvmdeploy.workloads.elementwise import Positions, Sizes


class PositionsTemplate(Positions, Template[Any, KernelBuilder]):
    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((self.count,), typical(self.count) * (1 + store.cycles)) as (position,):
            store(as_index(position), (position,))


class SizesTemplate(Sizes, Template[Any, KernelBuilder]):
    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        with code.parallel((len(self.values),), 0) as (position,):
            value = constant(self.values[0], "int64")
            for at, size in enumerate(self.values[1:], 1):
                value = tirx.Select(tirx.EQ(position, at), constant(size, "int64"), value)
            store(code.opaque(value), (position, 0))
