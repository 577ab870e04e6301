"""Depthwise convolution of an 8-bit tensor, summed exactly in int32."""

from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.depthwise_cells import Cells
from tvmdeploy.backends.cpu.depthwise_dots import BLOCK, CellType
from tvmdeploy.backends.cpu.depthwise_loops import CellLoops
from tvmdeploy.backends.cpu.depthwise_rings import Filtering, Lines
from tvmdeploy.backends.cpu.integer_dots import add_widened, add_word_pairs, as_type
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.sliding import CpuDepthwise
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant_like,
    element_type,
    lanes_of,
    quotient,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, fixed, is_open, product, round_up, typical
from tvmdeploy.workloads.windows import IntegerDepthwise

_MAX_DEEP_SUMS = 8


class CpuIntegerDepthwise(IntegerDepthwise, CpuDepthwise):
    """Images take dot products over cells. Anything else is multiplied tap by tap."""

    def extensions(self, config: int) -> frozenset[str]:
        return frozenset({"dotprod"} if self.is_image else ())

    def _cells(self, cell_type: CellType) -> Cells:
        y, x = self.window
        return Cells.best(y, x, cell_type.size)

    def estimate(self, config: int, machine: Machine) -> float:
        if not self.is_image:
            return super().estimate(config, machine)
        cell_type, lanes = CellType.of(machine), machine.integer_lanes
        cells, vectors = self._cells(cell_type), self._tile_channels(config, machine) // lanes
        x, most = cells.x, machine.registers / 2 / vectors
        if cell_type.size == 1 and cells.stay_in_registers(1, machine.registers):
            most /= 2  # its products take registers before they are added

        def tile(outputs: int) -> float:
            loads = (outputs - 1) * x.stride / cells.width + 2 * cells.columns
            products = max(outputs, 4 / vectors) * cells.columns
            spills = max(outputs - most, 0)
            return cells.rows * ((products + loads) / 2 + 2 * spills) + 2 * outputs + 4 / vectors

        whole, rest = divmod(typical(x.outputs), config)
        line = whole * tile(config) + (1 + tile(rest) if rest else 0)
        if is_open(x):
            line = typical(x.outputs) / config * tile(config) + (config - 1) / 4 * tile(2)
        lines = typical(self.batch * cells.y.outputs)
        return line * lines * ceil_div(fixed(self.channels), lanes)

    def _tile_channels(self, outputs: int, machine: Machine) -> int:
        """A long tile is half a block deep, so that its weights stay in registers too."""
        lanes = machine.integer_lanes
        is_deep = outputs * BLOCK // lanes <= _MAX_DEEP_SUMS and self.channels % BLOCK == 0
        return BLOCK if is_deep else max(BLOCK // 2, lanes)

    def plan(self, code: CpuBuilder, outputs: int, dtype: str, taps: Buffer) -> Filtering:
        """For one panel of all the channels, and an input of `dtype`."""
        machine, channels = code.machine, fixed(self.channels)
        dtypes = [dtype, element_type(code.load(taps, 0))]
        cell_type = CellType.of(machine, has_bytes=dtypes == [machine.byte_dtype, "int8"])
        panel, deep = round_up(channels, BLOCK), self._tile_channels(outputs, machine)
        cells = self._cells(cell_type)
        return Filtering(cell_type, cells, channels, self.zero, panel, outputs, deep)

    def emit(self, code: CpuBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        if not self.is_image:
            super().emit(code, config, buffers, store)
            return
        machine, (source, taps) = code.machine, buffers
        plan = self.plan(code, config, element_type(code.load(source, 0)), taps)
        cells, is_small = plan.cells, _is_small(plan.cells, machine)
        is_streamed = not is_small and self._is_streamed(cells, machine)
        if not is_streamed and plan.panel >= 2 * CACHE_LINE_BYTES:
            plan = replace(plan, panel=CACHE_LINE_BYTES)
        if is_small:
            plan = replace(plan, band=fixed(cells.steps))
        grid, steps = (self.batch, ceil_div(plan.channels, plan.panel)), cells.steps
        cycles = 2 * self.estimate(config, machine)
        with (
            code.shares(product(grid) * steps, cycles, self.flops, joined=True) as (start, stop),
            code.loop(quotient(stop + (steps - 1), steps), quotient(start, steps)) as unit,
        ):
            image, panel = code.unravel(unit, grid)
            top = code.let(tirx.max(as_index(start - unit * steps), 0))
            bottom = code.let(tirx.min(as_index(stop - unit * steps), as_index(steps)))
            loops = CellLoops(code, plan, code.let(panel * plan.panel))
            loops.prepare(taps, store)
            lines = Lines(source, partial(self._line_offset, image), self.strides[2], is_streamed)
            with code.loop(bottom if plan.band == 1 else top + 1, top) as step:
                loops.step(lines, store, image, step, (top, bottom))

    def _line_offset(self, image: Expr, line: Expr) -> Expr:
        return image * self.strides[0] + line * self.strides[1]

    def _is_streamed(self, cells: Cells, machine: Machine) -> bool:
        """Whether the image is too large for the cache, but a step of all its channels is not."""
        line = cells.x.inputs * self.channels
        step = typical(line) * (cells.lines + 4 * cells.rows // cells.width)
        is_large = typical(line * cells.y.inputs) > machine.l2_bytes
        return is_large and step <= machine.l2_bytes and self.strides[1:] == (line, self.channels)

    # `code` is always a `CpuBuilder` here, which the shared hooks' signatures cannot say.

    def tap_input(self, code: Any, value: Expr) -> Expr:
        wide = cast(value, "int16" if code.machine.is_arm else "int32")
        return wide - constant_like(wide, self.zero) if self.zero else wide

    def tap_weight(self, code: Any, weight: Expr) -> Expr:
        weight = cast(weight, "int16")
        if not _pairs_words(code.machine, lanes_of(weight)):
            return weight
        # With its upper half at zero, a lane's second product vanishes.
        return cast(as_type(weight, "uint16"), "int32")

    def _add_tap(self, code: Any, total: Expr, value: Expr, weight: Expr) -> Expr:
        if _pairs_words(code.machine, lanes_of(total)):
            return add_word_pairs(code.machine, total, value, weight)
        if code.machine.is_arm and lanes_of(total) == 4:
            return add_widened(code.machine, total, value, weight)
        return total + cast(value, "int32") * cast(weight, "int32")


def _is_small(cells: Cells, machine: Machine) -> bool:
    """Whether all the cells of a block stay in the first-level cache."""
    if is_open(cells) or not cells.is_regular:
        return False
    count = cells.rows_of(fixed(cells.steps)) * fixed(cells.x.reach) // cells.width
    return 4 * BLOCK * count <= machine.l1_bytes * 3 // 4


def _pairs_words(machine: Machine, lanes: int) -> bool:
    return not machine.is_arm and lanes in (4, 8, 16) and lanes <= machine.integer_lanes
