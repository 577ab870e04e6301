"""Fills the padding around a tensor, whose inside another kernel writes."""

from typing import Any

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.elementwise import stored_vectors
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import offset_at
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, product, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.elementwise import Border


class CpuBorder(Border, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        lanes = code.machine.lanes("float32")
        inside: list[tuple[Size, Size]] = []
        corner: Size = 0
        for axis, (before, after) in enumerate(self.widths):
            length, stride = self.shape[axis], product(self.shape[axis + 1 :])
            # Outer axes have already filled their own padding, so only their inside is left.
            runs = Access.of(inside)
            if before or after:
                size = runs.size * (before + after) * stride
                with code.parallel((runs.size,), typical(size) / lanes, size) as (run,):
                    start = code.let(corner + offset_at(runs, run))
                    for first, count in ((0, before), (length - after, after)):
                        for at, width in stored_vectors(code, store, count * stride):
                            store(None, (start + first * stride + at,), width)
            inside.append((length - before - after, stride))
            corner += before * stride
