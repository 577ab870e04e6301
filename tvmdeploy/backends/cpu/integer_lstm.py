"""An LSTM with 8-bit weights, whose state is quantized anew at each step, as in ONNX Runtime.

A register tile holds the four gates of one vector of hidden units, for a few sequences.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.cells import CellCode
from tvmdeploy.backends.cpu.integer_dots import DOTS, as_type
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed, order_of
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    intrinsic,
    narrow,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, product, round_up, typical, upper
from tvmdeploy.workloads.products import DOT_BYTES
from tvmdeploy.workloads.sequential import IntegerLstm

_GATES = 4
_UNROLLED_BYTES = 16
_LEVELS = 255


@dataclass(frozen=True)
class LstmConfig:
    lanes: int
    splits_steps: bool  # threads share each step, and not only the directions


class CpuIntegerLstm(IntegerLstm, CpuTemplate):
    @property
    def depth(self) -> int:
        return round_up(self.hidden, DOT_BYTES)

    def extensions(self, config: LstmConfig) -> frozenset[str]:
        return frozenset({"dotprod"})

    def configs(self, machine: Machine) -> list[LstmConfig]:
        return [LstmConfig(machine.integer_lanes, splits) for splits in (False, True)]

    def default_config(self, machine: Machine) -> LstmConfig:
        work = _GATES * self.hidden**2 * typical(self.batch)
        is_alone = len(self.cell.directions) == 1
        return self.configs(machine)[is_alone and work > machine.l2_bytes // 2]

    def pack(self, config: LstmConfig, weight: np.ndarray) -> Packed:
        """[direction, gate, unit, depth] to [direction, panel, group of the depth, gate, lane]."""
        dot, lanes = DOTS[self.dot], config.lanes
        if self.depth > self.hidden:
            weight = np.pad(weight, [(0, 0), (0, 0), (0, 0), (0, self.depth - self.hidden)])
        # The gates count as part of the depth, so a group has some bytes of each.
        group = dot.group * _GATES
        places = np.arange(lanes * group, dtype=np.uint8).reshape(lanes, dot.group, _GATES)
        words = places.transpose(2, 0, 1).flatten().view(np.int32)
        order = order_of(dot.arrange(words, lanes).view(np.uint8))
        sides = (len(weight), self.depth * _GATES, self.hidden)
        layout = Layout(sides, lanes, lanes, group, order=order)
        return Packed.of(weight.transpose(0, 3, 1, 2), layout, "int32")

    def scratch(self, config: LstmConfig) -> list[Argument]:
        """The states; the quantized state; and each row's scale, zero point and sum."""
        rows = self.batch * len(self.cell.directions)
        return [
            ("float32", 2 * rows * self.hidden),
            ("uint8", rows * self.depth),
            ("float32", 3 * rows),
        ]

    def emit(
        self, code: CpuBuilder, config: LstmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        layer = _Layer(self, code, config.lanes, buffers, store)
        directions, panels = len(self.cell.directions), ceil_div(self.hidden, config.lanes)
        cycles = typical(self.flops) / (DOT_BYTES * config.lanes)
        layer.begin()
        if config.splits_steps:
            with code.loop(self.steps) as step, code.loop(directions) as direction:
                layer.quantize(step, direction)
                share = cycles / typical(self.steps) / directions
                with code.parallel((panels,), share, self.batch) as (panel,):
                    layer.advance(step, direction, panel)
        else:
            threads = code.parallel((directions,), cycles, self.steps * self.batch)
            with threads as (direction,), code.loop(self.steps) as step:
                layer.quantize(step, direction)
                with code.loop(panels) as panel:
                    # Back and forth, so that a step starts on the weights still in cache.
                    back = (as_index(step) & 1) * (panels - 1 - 2 * panel)
                    layer.advance(step, direction, code.let(panel + back))
        layer.end()


class _Layer:
    def __init__(
        self,
        shape: CpuIntegerLstm,
        code: CpuBuilder,
        lanes: int,
        buffers: list[Buffer],
        store: Store,
    ) -> None:
        self._shape, self._code, self._lanes, self._store = shape, code, lanes, store
        self._given, self._first, self._factors, *optional = buffers[:-4]
        self._weights, self._states, self._bytes, self._ranges = buffers[-4:]
        self._lengths = optional.pop() if shape.has_lengths else None
        self._peepholes = optional.pop() if shape.has_peepholes else None

    def _row(self, row: Expr, direction: Expr) -> Expr:
        return direction * self._shape.batch + row  # directions are apart, as their threads are

    def _held(self, state: int, row: Expr, direction: Expr, unit: Expr) -> Expr:
        return (2 * self._row(row, direction) + state) * self._shape.hidden + unit

    def _length(self, row: Expr) -> Expr:
        if self._lengths is None:
            return as_index(self._shape.steps)
        return self._code.let(self._code.load(self._lengths, row))

    def begin(self) -> None:
        code, (batch, directions, hidden) = self._code, self._shape.plane
        with code.loop(batch) as row:
            if self._lengths is not None:
                length = self._length(row)
                code.fail_if(tirx.any(length < 0, length > as_index(self._shape.steps)))
            with code.loop(directions) as direction:
                for unit, lanes in code.chunks(hidden, self._lanes):
                    for state in range(2):
                        at = state * product(self._shape.plane) + unit
                        value = code.load(
                            self._first, at + (row * directions + direction) * hidden, lanes
                        )
                        code.store(self._states, self._held(state, row, direction, unit), value)

    def end(self) -> None:
        code, (batch, directions, hidden) = self._code, self._shape.plane
        for state in range(2):
            with code.loop(batch) as row, code.loop(directions) as direction:
                has_steps = self._length(row) > 0
                for unit, lanes in code.chunks(hidden, self._lanes):
                    value = code.load(self._states, self._held(state, row, direction, unit), lanes)
                    value = tirx.Select(has_steps, value, constant_like(value, 0))
                    self._store(value, (self._shape.steps + state, row, direction, unit))

    def _across(self, function: str, vector: Expr) -> Expr:
        """Of all the lanes."""
        combine = {"min": tirx.Min, "max": tirx.Max, "add": tirx.Add}[function]
        while (half := vector.ty.dtype.lanes // 2) > 0:
            vector = self._code.let(vector)
            vector = combine(narrow(vector, half), shuffle([vector], range(half, 2 * half)))
        return self._code.let(vector)

    def quantize(self, step: Expr, direction: Expr) -> None:
        """With one range for the whole batch, to which sequences that have ended add nothing."""
        code, shape, lanes = self._code, self._shape, self._lanes
        zeros = constant(0, "float32", lanes)

        def state(row: Expr, unit: Expr, width: int) -> Expr:
            return code.let(code.load(self._states, self._held(0, row, direction, unit), width))

        def filled(part: Expr, width: int) -> Expr:
            blank = constant_like(part, 0)
            return (
                shuffle([part, blank], [min(lane, width) for lane in range(lanes)])
                if width < lanes
                else part
            )

        lows, highs = code.variable(zeros), code.variable(zeros)
        with code.loop(shape.batch) as row, code.when(self._length(row) >= step):
            for unit, width in code.chunks(shape.hidden, lanes):
                value = code.let(filled(state(row, unit, width), width))
                lows.set(tirx.Min(lows.get(), value))
                highs.set(tirx.Max(highs.get(), value))
        low, high = self._across("min", lows.get()), self._across("max", highs.get())
        one = constant(1, "float32")
        scale = code.let(tirx.Select(high > low, (high - low) / constant_like(one, _LEVELS), one))
        zero = self._level(intrinsic("nearbyint", intrinsic("fabs", low) / scale))
        # ARM's products take signed bytes.
        shift = constant(0 if code.machine.byte_dtype == "uint8" else 128, "float32")
        with code.loop(shape.batch) as row:
            total, own = code.variable(zeros), code.let(self._row(row, direction))
            for unit, width in code.chunks(shape.hidden, lanes):
                steps = intrinsic("nearbyint", state(row, unit, width) / spread(scale, width))
                level = code.let(self._level(steps + spread(zero, width)) - spread(shift, width))
                code.store(
                    self._bytes, own * shape.depth + unit, cast(cast(level, "int32"), "uint8")
                )
                total.set(total.get() + filled(level, width))
            for at, value in enumerate((scale, zero - shift, self._across("add", total.get()))):
                code.store(self._ranges, 3 * own + at, value)

    def _level(self, x: Expr) -> Expr:
        """Clamped, with NaN as 0."""
        x, low, high = self._code.let(x), constant_like(x, 0), constant_like(x, _LEVELS)
        return self._code.let(tirx.Select(x > low, tirx.Min(x, high), low))

    def advance(self, step: Expr, direction: Expr, panel: Expr) -> None:
        """One step of every sequence, for one vector of hidden units."""
        code, shape, lanes = self._code, self._shape, self._lanes
        spare = code.machine.registers - DOTS[shape.dot].spare_registers(4, _GATES)
        tallest = int(min(4 if spare >= 4 * _GATES else 2, upper(shape.batch)))
        kinds = list(dict.fromkeys(each.activations for each in shape.cell.directions))
        held = code.stack_array("int32", tallest * _GATES, lanes)
        for first, height in code.pieces(shape.batch, tallest):
            for start, rows in code.chunks(height, tallest):
                for at, total in enumerate(self._sums(first + start, rows, direction, panel)):
                    code.store(held, start * _GATES + at, total)
            for width in code.piece_length(panel, shape.hidden, lanes):
                for activations in code.cases(direction, [(1, kind) for kind in kinds]):
                    with code.loop(height) as row:
                        sums = [code.load(held, row * _GATES + gate) for gate in range(_GATES)]
                        place = (code.let(first + row), direction, code.let(panel * lanes))
                        cell = CellCode(code, shape.cell, activations)
                        self._finish(
                            cell, step, place, [narrow(each, width) for each in sums], width
                        )

    def _sums(self, first: Expr, rows: int, direction: Expr, panel: Expr) -> list[Expr]:
        """For each row, those of each gate."""
        code, shape, lanes, dot = self._code, self._shape, self._lanes, DOTS[self._shape.dot]
        totals = [code.variable(constant(0, "int32", lanes)) for _ in range(rows * _GATES)]
        starts = [code.let(self._row(first + row, direction) * shape.depth) for row in range(rows)]
        per_byte, pitch = _GATES * lanes // DOT_BYTES, lanes * dot.group // DOT_BYTES
        origin = code.let(
            (direction * ceil_div(shape.hidden, lanes) + panel) * shape.depth * per_byte
        )
        for begin, count in code.chunks(shape.depth, _UNROLLED_BYTES):
            for byte in (begin + extra for extra in range(0, count, dot.group)):
                places = (origin + byte * per_byte + gate * pitch for gate in range(_GATES))
                loaded = (code.let(code.load(self._weights, at, pitch)) for at in places)
                weights = [dot.prepare_weights(code, each) for each in loaded]
                for row, start in enumerate(starts):
                    group = as_type(
                        code.load(self._bytes, start + byte, dot.group), f"int{8 * dot.group}"
                    )
                    left = dot.prepare_row(code, code.let(group), 0, lanes)
                    for total, right in zip(totals[row * _GATES :], weights, strict=False):
                        total.set(dot.add(code, total.get(), left, right))
        return [total.get() for total in totals]

    def _finish(
        self,
        cell: CellCode,
        step: Expr,
        place: tuple[Expr, Expr, Expr],
        sums: list[Expr],
        width: int,
    ) -> None:
        code, shape = self._code, self._shape
        (row, direction, unit), (batch, directions, hidden) = place, shape.plane
        length = self._length(row)

        def by_unit(buffer: Buffer, start: Expr, count: int) -> list[Expr]:
            return [code.load(buffer, (start + n) * hidden + unit, width) for n in range(count)]

        with code.when(self._lengths is None or length > step):
            # As in ONNX Runtime, each sequence of a reversed batch starts at its own end.
            times = [length - 1 - step if each.reverse else step for each in shape.cell.directions]
            time = code.let(times[0] + direction * (times[-1] - times[0]))
            scale, zero, total = (
                spread(code.load(self._ranges, 3 * self._row(row, direction) + at), width)
                for at in range(3)
            )
            products = []
            for gate, own in enumerate(sums):
                factor, weight_zero, weight_total = by_unit(
                    self._factors, (direction * _GATES + gate) * 3, 3
                )
                for pair in ((zero, weight_total), (total, weight_zero)):
                    own -= tirx.Mul(*(cast(each, "int32") for each in pair))
                products.append(code.let(cast(own, "float32") * (scale * factor)))
            given = by_unit(
                self._given, ((time * batch + row) * directions + direction) * _GATES, _GATES
            )
            peepholes = by_unit(self._peepholes, direction * 3, 3 * shape.has_peepholes)
            memory = code.let(code.load(self._states, self._held(1, *place), width))
            states = [code.let(each) for each in cell.lstm(given, products, memory, peepholes)]
            for state, value in enumerate(states):
                code.store(self._states, self._held(state, *place), value)
            self._store(states[0], (time, *place))
        if self._lengths is not None:
            with code.when(length <= step):
                self._store(constant(0, "float32", width), (step, *place))
