"""Writes one step as a series of OpenCL launches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder, sequence
from tvmdeploy.backends.tir.expressions import Expr, cast, spread
from tvmdeploy.backends.tir.halves import HALF_DTYPES, widened
from tvmdeploy.sizes import ceil_div, round_up

_LOCAL_MEMORY_FENCE = 1


def computed_type(dtype: str) -> str:
    """The type in which `OpenClBuilder.load` gives a tensor's elements."""
    return "float32" if dtype in HALF_DTYPES else dtype


@dataclass(frozen=True)
class Stage:
    """The code and the sizes of one launch."""

    body: Any
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]


class OpenClBuilder(KernelBuilder):
    targets_llvm = False

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.gpu = gpu
        self.stages: list[Stage] = []
        self.computes_in_half = False
        self._narrow_tensors: set[Buffer] = set()

    def parameter(self, dtype: str, count: int) -> Buffer:
        buffer = super().parameter(dtype, count)
        if dtype in HALF_DTYPES:
            self._narrow_tensors.add(buffer)
        return buffer

    def load(self, buffer: Buffer, index: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        """A tensor of 16-bit floats is read as float32."""
        value = super().load(buffer, index, lanes, stride)
        return widened(self, value) if buffer in self._narrow_tensors else value

    def load_stored(self, buffer: Buffer, index: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        if stride == 0:
            return spread(super().load(buffer, index), lanes)
        return super().load(buffer, index, lanes, stride)

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: int = 1) -> None:
        if str(buffer.ty.dtype.dtype) == "float16":
            value = cast(value, "float16")
        super().store(buffer, index, value, stride)

    def fitted_group(self, grid: Sequence[int], group: Sequence[int]) -> list[int]:
        """A work-group that is no larger than the grid needs and the device allows."""
        local = [min(size, 1 << (n - 1).bit_length()) for n, size in zip(grid, group, strict=True)]
        while math.prod(local) > self.gpu.max_work_group:
            largest = local.index(max(local))
            local[largest] = ceil_div(local[largest], 2)
        return local

    @contextmanager
    def launch(self, grid: Sequence[int], group: Sequence[int]) -> Iterator[list[Expr]]:
        """One work-item per point of `grid`, whose first axis runs through neighbouring items."""
        local = self.fitted_group(grid, group)
        padded = [round_up(n, size) for n, size in zip(grid, local, strict=True)]
        with self._nested() as body:
            ids = [
                0 if n == 1 else self.let(tirx.call_pure_extern("int32", "get_global_id", axis))
                for axis, n in enumerate(padded)
            ]
            inside = [at < n for at, n, total in zip(ids, grid, padded, strict=True) if n < total]
            if inside:
                with self.when(tirx.all(*inside)):
                    yield ids
            else:
                yield ids
        rest = [1] * (3 - len(grid))
        self.stages.append(Stage(sequence(body), (*padded, *rest), (*local, *rest)))

    @contextmanager
    def items(self, shape: Sequence[int], group: int) -> Iterator[list[Expr]]:
        """One work-item per index of `shape`, whose last axis runs through neighbouring items."""
        with self.launch([math.prod(shape)], [group]) as (item,):
            yield self.unravel(item, shape)

    @contextmanager
    def parallel(
        self, shape: Sequence[int], cycles: float, work: int | None = None
    ) -> Iterator[list[Expr]]:
        with self.items(shape, self.gpu.group_size) as index:
            yield index

    def shared_array(self, dtype: str, count: int) -> Buffer:
        buffer = tirx.decl_buffer((count,), dtype, "shared", scope="shared", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", "barrier", _LOCAL_MEMORY_FENCE)))


OpenClTemplate = Template[Gpu, OpenClBuilder]
