"""Fetches the pixels of Winograd's transforms during its products, when memory would idle."""

from dataclasses import dataclass

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, quotient, remainder
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.backends.tir.winograd_patches import Patches
from tvmdeploy.sizes import Size, ceil_div, fixed, typical
from tvmdeploy.workloads.winograd import Winograd

# Of each pixel, for one panel. A longer burst would stall the products.
_MAX_LINES = 4

_FLOAT_BYTES = 4


@dataclass(frozen=True)
class PatchPrefetch:
    code: CpuBuilder
    work: Winograd
    patches: Patches
    panels: Panels
    source: Buffer | None  # None if all of it has been transformed
    store: Store

    def emit(self, first: Expr, length: Size, panel: Expr, turn: Expr) -> None:
        """The share of one turn, which is a tile at a position. The block has `length` patches
        from `first` on. Its own outputs are fetched, and the next block's inputs."""
        code, patches = self.code, self.patches
        inputs = self.source is not None and self._is_distant(self.work.channels)
        outputs = self._is_distant(self.work.filters)
        lines = patches.y.transforms.span
        share = ceil_div(self.panels.shape.rows * lines, patches.positions)
        for n in range(share if inputs or outputs else 0):
            unit = code.let(as_index(turn * share + n))
            row, line = code.let(quotient(unit, lines)), code.let(remainder(unit, lines))
            with code.when(row < length):
                if inputs:
                    self._input_line(first + length + row, line, panel)
                if outputs:
                    with code.when(as_index(line) < patches.y.step):
                        self._output_line(first + row, line, panel)

    def _is_distant(self, channels: int) -> bool:
        work, machine = self.work, self.code.machine
        size = typical(work.batch * work.y.outputs * work.x.outputs) * channels
        return machine.prefetches_outputs and size * _FLOAT_BYTES > machine.l2_bytes // 2

    def _input_line(self, patch: Expr, line: Expr, panel: Expr) -> None:
        """The pixels that the patch before does not read. Each panel takes a part of them."""
        code, (y, x), strides = self.code, (self.patches.y, self.patches.x), self.work.strides
        image, down, across = code.unravel(code.let(patch), self.patches.grid)
        each = CACHE_LINE_BYTES // _FLOAT_BYTES
        lines = min(ceil_div(self.work.channels, each * fixed(self.panels.count)), _MAX_LINES)
        start = image * strides[0] + y.input(down, line) * strides[1] + panel * (lines * each)
        start = code.let(start + x.input(across, 0) * strides[2])
        for pixel in range(x.transforms.span)[-x.step * x.window.stride :]:
            for at in range(0, lines * each, each):
                code.prefetch(self.source, start + pixel * x.window.dilation * strides[2] + at)

    def _output_line(self, patch: Expr, line: Expr, panel: Expr) -> None:
        code, (y, x), columns = (
            self.code,
            (self.patches.y, self.patches.x),
            self.panels.shape.columns,
        )
        image, down, across = code.unravel(code.let(patch), self.patches.grid)
        for pixel in range(x.step):
            index = (image, y.output(down, line), x.output(across, pixel), panel * columns)
            self.store.prefetch(index, columns, code.machine.l2_bytes)
