"""Element-wise work and padding, with one vector for each work-item."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.kernels.builder import Buffer
from tvmdeploy.kernels.cpu.border import Border
from tvmdeploy.kernels.cpu.elementwise import Elementwise
from tvmdeploy.kernels.epilogue import Store
from tvmdeploy.kernels.expressions import Expr, as_index, ceil_div
from tvmdeploy.kernels.opencl.builder import OpenClBuilder


class SizedByWorkGroup:
    """For templates whose one knob is the size of the work-group."""

    knob = "work_group"

    def configs(self, machine: Any) -> Sequence[int]:
        return list(machine.group_sizes)

    def default_config(self, machine: Any) -> int:
        return int(machine.group_size)


def vector_at(
    code: OpenClBuilder, vector: Expr, count: int, lanes: int | None = None
) -> Iterator[tuple[Expr, int]]:
    """Yield (start, lanes) of the numbered vector of a run, whose last vector may be short."""
    lanes = lanes or code.gpu.lanes("float32")
    for width in code.piece_length(vector, count, lanes):
        yield code.let(vector * lanes), width


@dataclass(frozen=True)
class OpenClElementwise(SizedByWorkGroup, Elementwise):
    def emit(self, code: Any, config: int, buffers: list[Buffer], store: Store) -> None:
        *outer, columns = (axis.size for axis in store.axes[-1])
        vectors = ceil_div(columns, code.gpu.lanes("float32"))
        with code.items((*outer, vectors), config) as (*index, vector):
            for start, lanes in vector_at(code, vector, columns):
                store(None, (*index, start), lanes)


@dataclass(frozen=True)
class OpenClBorder(SizedByWorkGroup, Border):
    def emit(self, code: Any, config: int, buffers: list[Buffer], store: Store) -> None:
        """One launch over the whole tensor, in which the work-items of the inside do nothing."""
        padded = max(axis for axis, width in enumerate(self.widths) if any(width)) + 1
        run = math.prod(self.shape[padded:])
        with code.items((math.prod(self.shape[:padded]),), config) as (place,):
            outside = [
                tirx.any(as_index(at) < before, as_index(at) >= length - after)
                for at, length, (before, after) in zip(
                    code.unravel(place, self.shape[:padded]), self.shape, self.widths, strict=False
                )
            ]
            with code.when(tirx.any(*outside)):
                for at, lanes in code.chunks(run, code.gpu.lanes("float32")):
                    store(None, (place * run + at,), lanes)
