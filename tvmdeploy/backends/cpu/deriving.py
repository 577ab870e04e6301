"""Kernels that derive one packing of a weight from another, when a package is loaded.

Their sizes are all arguments, so one kernel serves every layer.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import MIN_PARALLEL_CYCLES, CpuBuilder, CpuTemplate
from tvmdeploy.backends.packing import Layout
from tvmdeploy.backends.template import Argument, Kernel
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    multiply_add,
    piece_size,
    quotient,
    shuffle,
)
from tvmdeploy.backends.tir.halves import HALF_DTYPES, widened
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Shape, Size, Symbol, ceil_div
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Operand

# `Combine` works on this many elements at once, so no run may be shorter.
COMBINED_LANES = 32
_COMBINED_PIECE = 512
# The steps of the depth that `Rearrange` takes before the next columns, which share their lines.
_REARRANGED_STEPS = 32


def argument(name: str) -> Size:
    return Symbol(name).size


class Derivation(NamedTuple):
    """A call of a deriving kernel. Its inputs are the source, then the `constants`."""

    template: "Deriving"
    values: Mapping[str, int]  # of its arguments, but for `source` and `target`, which are offsets
    constants: tuple[np.ndarray, ...] = ()


class Deriving(CpuTemplate):
    @property
    @abstractmethod
    def dtypes(self) -> tuple[str, ...]:
        """Those of the inputs, then of the result."""

    @property
    def kernel(self) -> Kernel:
        *inputs, output = self.dtypes
        count = argument("count")
        result = Instruction("result", "float32" if output in HALF_DTYPES else output)
        arguments: list[Argument] = [(dtype, count) for dtype in inputs]
        epilogue = Epilogue((result,), (), Operand(output, count, Access.of([(count, 1)])))
        return Kernel(self, None, tuple(arguments), epilogue)

    def domain(self, epilogue: Epilogue) -> Shape:
        return (epilogue.output.count,)

    @staticmethod
    def each_unit(code: CpuBuilder, grid: Shape) -> AbstractContextManager[list[Expr]]:
        return code.parallel(grid, MIN_PARALLEL_CYCLES, 1)


class _Vectors(NamedTuple):
    """The part of a `Layout` that shapes the code."""

    lanes: int
    group: int
    order: tuple[int, ...]
    by_runs: bool

    def members(self) -> list[tuple[int, int]]:
        """The (column, step of the depth) at each place of a vector."""
        return [divmod(n, self.group) for n in self.order or range(self.lanes * self.group)]


class _Strip:
    """One vector's columns of a layout, through one run of the depth."""

    def __init__(self, code: CpuBuilder, side: str, form: _Vectors, place: list[Expr]) -> None:
        batch, run, column = place
        width, columns, self.groups = (
            argument(f"{side}_{name}") for name in ("width", "columns", "groups")
        )
        self.exists = code.let(as_index(column) < columns)
        column = code.let(tirx.min(as_index(column), as_index(columns - form.lanes)))
        first = code.let(quotient(column, width) * width)
        own = code.let(tirx.min(as_index(width), as_index(columns) - first))
        runs = argument("runs")
        if form.by_runs:
            before = (batch * runs + run) * columns + first
        else:
            before = (batch * columns + first) * runs + run * own
        start = (before * self.groups + column - first) * form.group
        self._start, self._pitch = code.let(argument(side) + start), code.let(own * form.group)

    def has(self, group: Expr) -> Expr:
        return tirx.all(self.exists, as_index(group) < self.groups)

    def offset(self, group: Expr) -> Expr:
        return self._start + group * self._pitch


@dataclass(frozen=True)
class Rearrange(Deriving):
    """Moves blocks that hold whole vectors of both layouts, each by one shuffle."""

    name = "rearrange"
    item_bytes: int
    source: _Vectors
    target: _Vectors

    @staticmethod
    def between(source: Layout, target: Layout, item_bytes: int) -> Derivation | None:
        """None if they cut the depth into runs that do not match."""
        (batch, depth, _), sides = source.shape, {"source": source, "target": target}
        run = min(each.significant_run for each in sides.values())
        for each in sides.values():
            if each.significant_run != run and (each.has_runs or run % each.group):
                return None
        values = {"batch": batch, "runs": depth // run}
        for side, each in sides.items():
            values[f"{side}_width"], values[f"{side}_columns"] = each.width, each.padded_columns
            values[f"{side}_groups"] = ceil_div(run, each.group)
        forms = (_Vectors(x.lanes, x.group, x.order, x.by_runs) for x in sides.values())
        return Derivation(Rearrange(item_bytes, *forms), values)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (f"int{8 * self.item_bytes}",) * 2

    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        source, target = self.source, self.target
        lanes, depth = math.lcm(source.lanes, target.lanes), math.lcm(source.group, target.group)
        steps = ceil_div(argument("target_groups"), depth // target.group)
        across = ceil_div(argument("target_columns"), lanes)
        grid = (argument("batch"), argument("runs"), ceil_div(steps, _REARRANGED_STEPS), across)
        with self.each_unit(code, grid) as (batch, run, piece, block):
            read, written = (
                {
                    column: _Strip(code, side, form, [batch, run, block * lanes + column])
                    for column in range(0, lanes, form.lanes)
                }
                for side, form in (("source", source), ("target", target))
            )
            with code.loop(piece_size(piece, steps, _REARRANGED_STEPS)) as step:
                step = code.let(piece * _REARRANGED_STEPS + step)
                vectors: list[Expr] = []
                places: dict[tuple[int, int], int] = {}  # among their lanes, by column and row
                for column, row in itertools.product(read, range(0, depth, source.group)):
                    group = step * (depth // source.group) + row // source.group
                    vectors.append(self._load(code, buffers[0], read[column], code.let(group)))
                    for c, k in source.members():
                        places[column + c, row + k] = len(places)
                for column, row in itertools.product(written, range(0, depth, target.group)):
                    group = code.let(step * (depth // target.group) + row // target.group)
                    picks = [places[column + c, row + k] for c, k in target.members()]
                    with code.when(written[column].has(group)):
                        store(shuffle(vectors, picks), (written[column].offset(group),))

    def _load(self, code: CpuBuilder, buffer: Buffer, strip: _Strip, group: Expr) -> Expr:
        """Zeros where the target has more padding than the source."""
        count = self.source.lanes * self.source.group
        vector = code.variable(constant(0, self.dtypes[0], count))
        with code.when(strip.has(group)):
            vector.set(code.load(buffer, strip.offset(group), count))
        return vector.get()


@dataclass(frozen=True)
class Combine(Deriving):
    """What `packing.Combined` does to panels."""

    name = "combine"
    source: str
    target: str

    @staticmethod
    def of(panels: Layout, factors: np.ndarray, source: str, target: str) -> Derivation | None:
        """None if the runs are too short."""
        (outputs, runs), columns = factors.shape, panels.padded_columns
        width, pitch = columns if panels.by_runs else panels.width, panels.padded_depth // runs
        if pitch * (columns % width or width) < COMBINED_LANES:
            return None
        values = {"batch": panels.shape[0], "width": width, "columns": columns, "pitch": pitch}
        values |= {"panels": ceil_div(columns, width), "outputs": outputs, "runs": runs}
        return Derivation(Combine(source, target), values, (factors.reshape(-1),))

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.source, "float32", self.target)

    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        batches, width, columns, pitch, outputs, runs = map(
            argument, ("batch", "width", "columns", "pitch", "outputs", "runs")
        )
        grid = (batches, argument("panels"), ceil_div(pitch * width, _COMBINED_PIECE))
        with self.each_unit(code, grid) as (batch, panel, piece):
            length = code.let(piece_size(panel, columns, width) * pitch)
            before = code.let((batch * columns + panel * width) * pitch)
            own = tirx.max(piece_size(piece, length, _COMBINED_PIECE), 0)
            vectors = code.let(quotient(own + (COMBINED_LANES - 1), COMBINED_LANES))
            with code.loop(outputs) as output, code.loop(vectors) as vector:
                # The last vector overlaps the one before it.
                at = piece * _COMBINED_PIECE + vector * COMBINED_LANES
                at = code.let(tirx.min(at, length - COMBINED_LANES))
                total = code.variable(constant(0, "float32", COMBINED_LANES))
                with code.loop(runs) as run:
                    start = argument("source") + before * runs + run * length + at
                    value = code.load(buffers[0], start, COMBINED_LANES)
                    factor = code.load(buffers[1], output * runs + run, COMBINED_LANES, 0)
                    total.set(multiply_add(widened(code, value), factor, total.get()))
                result = (
                    total.get() if self.target in HALF_DTYPES else cast(total.get(), self.target)
                )
                store(result, (argument("target") + before * outputs + output * length + at,))
