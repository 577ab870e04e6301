"""LSTM, GRU and plain recurrent layers, as one loop over the steps.

The input's share of every step is one large product beforehand. What is left for a step is the
state's product, whose register tile holds all the gates of a few hidden units.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.cells import CellCode
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, constant_like, narrow, remainder
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, multiply_tile
from tvmdeploy.backends.tir.tiling import Panels, RowTiles, capped
from tvmdeploy.graph.cell import Cell
from tvmdeploy.sizes import Size, ceil_div, lower, product, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import TileShape
from tvmdeploy.workloads.sequential import Recurrent

# Sums that do not wait for each other, to hide the latency of a multiply-add.
_ACCUMULATORS = 8
# Planes of the scratch buffer. The state takes 0 and 1 in turn, since a step reads all of it.
_MEMORY = _UPDATE = 2
_RESET_STATE = 3


def recurrent_tile(machine: Machine, dtype: str, cell: Cell, batch: Size, hidden: int) -> TileShape:
    """The register tile of the state's product. Its `vectors` count those of one gate.

    For an open batch, it has the rows of a large batch and the vectors of the smallest.
    """
    gates = len(cell.phases[0])
    lanes = min(machine.lanes(dtype), 1 << (hidden - 1).bit_length())
    fitting = (machine.registers - gates - 1) // (gates + machine.multiplies_by_lane)
    rows = capped(batch, min(6, fitting))
    fewest = int(min(max(lower(batch), 1), rows))
    vectors = min(ceil_div(_ACCUMULATORS, gates * fewest), ceil_div(hidden, lanes))
    return TileShape(rows, vectors, lanes)


class CpuRecurrent(Recurrent, CpuTemplate):
    knob = "split_steps"

    def configs(self, machine: Machine) -> list[int]:
        """1 if threads share each step; 0 if they only share directions and sequences."""
        return [0, 1]

    def default_config(self, machine: Machine) -> int:
        weight_bytes = self.cell.gates * self.hidden**2 * np.dtype(self.dtype).itemsize
        alone = len(self.cell.directions) * ceil_div(typical(self.batch), self.tile.rows) == 1
        return int(weight_bytes > (machine.l2_bytes // 2 if alone else 2 * machine.l2_bytes))

    def scratch(self, config: Any) -> list[Argument]:
        return [(self.dtype, (_RESET_STATE + 1) * product(self.plane))]

    def emit(self, code: CpuBuilder, config: int, buffers: list[Buffer], store: Store) -> None:
        layer = _Layer(self, code, buffers, store)
        grid = (len(self.cell.directions), layer.tiles.count)
        cycles = typical(self.flops) / code.machine.lanes(self.dtype)
        phases = range(len(self.cell.phases))
        layer.begin()
        if config:
            each = 2 * cycles / max(typical(self.steps), 1)
            with code.loop(self.steps) as step:
                for phase in phases:
                    with code.parallel((*grid, layer.panels.count), each, self.batch) as at:
                        layer.advance(step, phase, *at)
        else:
            with code.parallel(grid, cycles, self.flops) as at, code.loop(self.steps) as step:
                for phase in phases:
                    with code.loop(layer.panels.count) as panel:
                        # Back and forth, so that a step starts on the weights still in cache.
                        back = remainder(as_index(step), 2) * (layer.panels.count - 1 - 2 * panel)
                        layer.advance(step, phase, at[0], at[1], code.let(panel + back))
        layer.end()


class _Layer:
    def __init__(
        self, shape: Recurrent, code: CpuBuilder, buffers: list[Buffer], store: Store
    ) -> None:
        self.tiles = RowTiles(shape.batch, shape.tile.rows)
        self.panels = Panels(shape.hidden, shape.tile)
        self._shape, self._cell, self._code, self._store = shape, shape.cell, code, store
        self._given, self._first, *self._weights, self._scratch = buffers
        self._lengths = self._weights.pop() if shape.has_lengths else None
        self._extras = self._weights.pop() if shape.extras else None

    def _at(self, plane: Expr, row: Expr, direction: Expr, unit: Expr) -> Expr:
        batch, directions, hidden = self._shape.plane
        return ((plane * batch + row) * directions + direction) * hidden + unit

    def begin(self) -> None:
        code, size = self._code, product(self._shape.plane)
        for state, plane in zip(range(self._cell.states), (0, _MEMORY), strict=False):
            for at, lanes in code.vectors(size, self._shape.tile.lanes):
                value = code.load(self._first, state * size + at, lanes)
                code.store(self._scratch, plane * size + at, value)
        if self._lengths is not None:
            with code.loop(self._shape.batch) as row:
                length = code.let(code.load(self._lengths, row))
                code.fail_if(tirx.any(length < 0, length > self._shape.steps))

    def end(self) -> None:
        code, steps = self._code, self._shape.steps
        batch, directions, hidden = self._shape.plane
        for state, plane in zip(range(self._cell.states), (steps % 2, _MEMORY), strict=False):
            with code.loop(batch) as row, code.loop(directions) as direction:
                for unit, lanes in code.chunks(hidden, self._shape.tile.lanes):
                    value = code.load(self._scratch, self._at(plane, row, direction, unit), lanes)
                    # As in ONNX Runtime, an empty sequence ends at 0, not at its first state.
                    value = self._if_within(0, row, value, constant_like(value, 0))
                    self._store(value, (steps + state, row, direction, unit))

    def _if_within(self, time: Expr, row: Expr, value: Expr, otherwise: Expr) -> Expr:
        if self._lengths is None:
            return value
        return tirx.Select(self._code.load(self._lengths, row) > time, value, otherwise)

    def advance(self, step: Expr, phase: int, direction: Expr, tile: Expr, panel: Expr) -> None:
        """One phase of one step, for a tile of sequences and a panel of hidden units."""
        code, shape = self._code, self._shape
        gates, lanes = len(self._cell.phases[phase]), shape.tile.lanes
        pitch = gates * shape.tile.columns
        first_row = code.let(self.tiles.first_row(tile))
        start = code.let((direction * self.panels.count + panel) * (shape.hidden * pitch))
        plane = _RESET_STATE if phase else remainder(step, 2)
        depth = Access.of([(shape.hidden, 1)])
        kinds = [each.activations for each in self._cell.directions]
        kinds = kinds[: len(set(kinds))]
        for columns in code.cases(panel, self.panels.runs):
            widths = self.panels.widths(columns)
            count = gates * len(widths)
            held = code.stack_array(shape.dtype, shape.tile.rows * count, lanes)
            for height in self.tiles.heights(code, tile):
                rows = [
                    code.let(self._at(plane, first_row + r, direction, 0)) for r in range(height)
                ]
                operands = TileOperands(
                    shape.dtype,
                    self._scratch,
                    rows,
                    depth,
                    self._weights[phase],
                    start,
                    None,
                    pitch,
                )
                # The registers hold only a part of a panel that is wide enough for fewer rows.
                together = count if self.tiles.is_fixed else ceil_div(_ACCUMULATORS, height)
                for first, vectors in code.chunks(count, together):
                    own = replace(operands, panel_offset=start + first * lanes)
                    for row, sums in enumerate(multiply_tile(code, own, vectors, lanes)):
                        for position, total in enumerate(sums):
                            code.store(held, first + (row * count + position), total)
            for activations in code.cases(direction, [(1, kind) for kind in kinds]):
                cell = CellCode(code, self._cell, activations)
                with code.loop(self.tiles.first_row(tile + 1) - first_row) as row:
                    for vector, width in enumerate(widths):
                        at = row * count + vector * gates
                        sums = [narrow(code.load(held, at + g), width) for g in range(gates)]
                        unit = panel * shape.tile.columns + vector * lanes
                        place = (code.let(first_row + row), direction, code.let(unit))
                        self._finish(cell, step, phase, place, sums, width)

    def _time(self, step: Expr, direction: Expr) -> Expr:
        times = [self._shape.steps - 1 - step if d.reverse else step for d in self._cell.directions]
        return self._code.let(times[0] + direction * (times[-1] - times[0]))

    def _finish(
        self,
        cell: CellCode,
        step: Expr,
        phase: int,
        place: tuple[Expr, Expr, Expr],
        sums: list[Expr],
        width: int,
    ) -> None:
        code, shape, gates = self._code, self._shape, self._cell.gates
        row, direction, unit = place
        time = self._time(step, direction)

        def held(plane: Expr) -> Expr:
            return code.let(code.load(self._scratch, self._at(plane, *place), width))

        def hold(plane: Expr, value: Expr) -> None:
            code.store(self._scratch, self._at(plane, *place), value)

        def by_unit(buffer: Buffer, start: Expr, count: int) -> list[Expr]:
            return [code.load(buffer, start + n * shape.hidden + unit, width) for n in range(count)]

        given = by_unit(self._given, self._at(time, row, direction, 0) * gates, gates)
        extras = by_unit(self._extras, direction * (shape.extras * shape.hidden), shape.extras)
        old = held(remainder(step, 2))
        if self._cell.kind == "rnn":
            new = cell.rnn(given, sums)
        elif self._cell.kind == "lstm":
            before = held(_MEMORY)
            new, memory = cell.lstm(given, sums, before, extras)
            hold(_MEMORY, self._if_within(time, row, memory, before))
        elif phase:
            new = cell.gru_state(held(_UPDATE), given[2] + sums[0], old)
        else:
            update, reset = cell.gru_gates(given, sums)
            if not self._cell.resets_product:
                hold(_UPDATE, update)
                hold(_RESET_STATE, reset * old)
                return
            product = sums[2] + extras[0] if extras else sums[2]
            new = cell.gru_state(update, given[2] + reset * product, old)
        new = code.let(new)
        hold(remainder(step + 1, 2), self._if_within(time, row, new, old))
        self._store(self._if_within(time, row, new, constant_like(new, 0)), (time, *place))
