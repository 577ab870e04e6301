"""Writes one step as a series of OpenCL launches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import Expr, as_index, cast, spread
from tvmdeploy.backends.tir.halves import HALF_DTYPES, widened
from tvmdeploy.backends.tir.loops import sequence
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import OpenSize, Size, ceil_div, product, round_up

_LOCAL_MEMORY_FENCE = 1
_LARGEST_INDEX = 2**31 - 1
# GPUs have no integer divider. With the runner's `_LARGEST_INDEX // divisor` as the reciprocal, the
# product is the quotient or one less.
DIVIDE_FUNCTION = (
    "int divide_index(int index, int divisor, int reciprocal) "
    "{ int q = mul_hi((uint)index << 1, (uint)reciprocal); "
    "return q + (index - q * divisor >= divisor); }\n"
)


def computed_type(dtype: str) -> str:
    """The type in which `OpenClBuilder.load` gives a tensor's elements."""
    return "float32" if dtype in HALF_DTYPES else dtype


def dividing_lanes(count: Size, lanes: int) -> int:
    """The widest part of `lanes`, a power of two, that always divides `count`."""
    return math.gcd(lanes, *(count.terms.values() if isinstance(count, OpenSize) else [count]))


@dataclass(frozen=True)
class Stage:
    """The code and the sizes of one launch."""

    body: Any
    global_size: tuple[Size, ...]
    local_size: tuple[int, ...]


class OpenClBuilder(KernelBuilder):
    targets_llvm = False

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.gpu = gpu
        self.stages: list[Stage] = []
        self.computes_in_half = False
        self._narrow_tensors: set[Buffer] = set()

    def _divide(self, index: Expr, divisor: OpenSize) -> Expr:
        sizes = map(as_index, (divisor, _LARGEST_INDEX // divisor))
        return tirx.call_pure_extern("int32", "divide_index", index, *sizes)

    def parameter(self, dtype: str, count: Size) -> Buffer:
        buffer = super().parameter(dtype, count)
        if dtype in HALF_DTYPES:
            self._narrow_tensors.add(buffer)
        return buffer

    def load(self, buffer: Buffer, index: Expr, lanes: int = 1, stride: Size = 1) -> Expr:
        """A tensor of 16-bit floats is read as float32."""
        value = super().load(buffer, index, lanes, stride)
        return widened(self, value) if buffer in self._narrow_tensors else value

    def load_stored(self, buffer: Buffer, index: Expr, lanes: int = 1, stride: Size = 1) -> Expr:
        if stride == 0:
            return spread(super().load(buffer, index), lanes)
        return super().load(buffer, index, lanes, stride)

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: Size = 1) -> None:
        if str(buffer.ty.dtype.dtype) == "float16":
            value = cast(value, "float16")
        super().store(buffer, index, value, stride)

    def fitted_group(self, grid: Sequence[Size], group: Sequence[int]) -> list[int]:
        """A work-group that is no larger than the grid needs and the device allows."""
        local = [
            min(size, 1 << (capped(n, size) - 1).bit_length())
            for n, size in zip(grid, group, strict=True)
        ]
        while math.prod(local) > self.gpu.max_work_group:
            largest = local.index(max(local))
            local[largest] = ceil_div(local[largest], 2)
        return local

    @contextmanager
    def launch(self, grid: Sequence[Size], group: Sequence[int]) -> Iterator[list[Expr]]:
        """One work-item per point of `grid`, whose first axis runs through neighbouring items."""
        local = self.fitted_group(grid, group)
        padded = [round_up(n, size) for n, size in zip(grid, local, strict=True)]
        with self._nested() as body:
            ids: list[Expr] = [
                0 if n == 1 else self.let(tirx.call_pure_extern("int32", "get_global_id", axis))
                for axis, n in enumerate(padded)
            ]
            inside = [at < n for at, n, total in zip(ids, grid, padded, strict=True) if n != total]
            if inside:
                with self.when(tirx.all(*inside)):
                    yield ids
            else:
                yield ids
        rest = [1] * (3 - len(grid))
        self.stages.append(Stage(sequence(body), (*padded, *rest), (*local, *rest)))

    @contextmanager
    def items(self, shape: Sequence[Size], group: int) -> Iterator[list[Expr]]:
        """One work-item per index of `shape`, whose last axis runs through neighbouring items."""
        with self.launch([product(shape)], [group]) as (item,):
            yield self.unravel(item, shape)

    @contextmanager
    def parallel(
        self, shape: Sequence[Size], cycles: float, work: Size | None = None
    ) -> Iterator[list[Expr]]:
        with self.items(shape, self.gpu.group_size) as index:
            yield index

    def first_lanes(self, count: Expr, lanes: int) -> Iterator[None]:
        """Yield for a whole vector, then for a `partial` one. Neither runs unless `count` > 0."""
        count = self.let(as_index(count))
        with self.when(count >= lanes):
            yield
        if lanes > 1:
            with self.when(tirx.all(count > 0, count < lanes)), self.partial(count):
                yield

    def shared_array(self, dtype: str, count: int) -> Buffer:
        buffer = tirx.decl_buffer((count,), dtype, "shared", scope="shared", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", "barrier", _LOCAL_MEMORY_FENCE)))


OpenClTemplate = Template[Gpu, OpenClBuilder]
