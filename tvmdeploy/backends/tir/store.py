"""Writes the code of an epilogue, through which every kernel stores its results."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from typing import Self

import numpy as np

from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.byte_groups import Piece, byte_groups, cut, joined, single_vectors
from tvmdeploy.backends.tir.evaluator import Evaluator, Lanes
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    element_type,
    lanes_of,
    spread,
)
from tvmdeploy.backends.tir.halves import HALF_DTYPES, rounded
from tvmdeploy.sizes import Size, ceil_div, typical
from tvmdeploy.workloads.epilogue import Instruction

# What may follow a float bias that sums start from. Others can magnify the change in rounding.
_SMOOTH_FUNCTIONS = (
    *("result", "load", "constant", "add", "multiply", "multiply_add", "max", "min", "cast"),
    *("sigmoid", "tanh", "silu", "quick_gelu", "tanh_gelu", "gelu", "mish"),
)
_MAX_INTERLEAVED_CYCLES = 30

_Rows = Sequence[Sequence[Expr]]


def _moved(indices: _Rows, piece: Piece) -> list[Expr]:
    *outer, column = indices[piece.row]
    return [*outer, column + piece.start]


class Store(Evaluator):
    """The callback through which a template hands over each vector of results."""

    @property
    def loaded_operands(self) -> list[int]:
        """The operands that are read at the result's own index, and never looked up."""
        reads = [(each.operand, each.function) for each in self._instructions]
        return [
            o
            for o in range(len(self._operands))
            if (o, "load") in reads and (o, "take") not in reads
        ]

    @property
    def has_lookups(self) -> bool:
        return any(each.function == "take" for each in self._instructions)

    def load(self, operand: int, index: Sequence[Expr], count: int, skip: Size = 0) -> Expr:
        """Consecutive elements of an operand, from `skip` after the one at `index` on."""
        return self._code.load(self._buffers[operand], self._place(operand, index)[0] + skip, count)

    def prefetch_line(self, operand: int, index: Sequence[Expr]) -> None:
        """Start to load the line at `index`, which may be out of bounds. The output is -1."""
        self._code.prefetch(self._buffers[operand], self._place(operand, index)[0])

    def prefetch(self, index: Sequence[Expr], count: int, cache_bytes: int) -> None:
        """Start to load `count` elements from `index` on, of the operands that crowd the cache."""
        output = [-1] * (self._has_output and self._code.machine.prefetches_outputs)
        for position in self.loaded_operands + output:
            operand, (offset, stride) = self._operands[position], self._place(position, index)
            size = np.dtype(operand.dtype).itemsize
            if stride == 1 and typical(operand.count) * size > cache_bytes // 2:
                for ahead in range(0, count, CACHE_LINE_BYTES // size):
                    self._code.prefetch(self._buffers[position], offset + ahead)

    def __call__(
        self,
        result: Expr,
        index: Sequence[Expr],
        lanes: int | None = None,
        given: Mapping[int, Expr] | None = None,
    ) -> None:
        """Finish and store `result`, which lies along the last axis, starting at `index`.

        `given` holds the values of any operands that the template has loaded itself.
        """
        lanes = lanes or lanes_of(result)
        self._write(self.evaluate(result, index, lanes, given), index, lanes)

    @property
    def together(self) -> int:
        """How many vectors `several` works on at a time, so that their long chains overlap."""
        is_long = any(functions.is_long_chain(each) for each in self._instructions)
        is_plain = all(each.dtype == "float32" for each in self._instructions)
        is_short_code = self.cycles <= _MAX_INTERLEAVED_CYCLES and not self.has_lookups
        return (
            self._code.machine.interleaved_chains if is_long and is_plain and is_short_code else 1
        )

    def several(self, results: Sequence[Expr], indices: _Rows) -> None:
        """Finish and store each vector at its index."""
        lanes, groups = lanes_of(results[0]), ceil_div(len(results), self.together)
        is_even = self._code.active is None and all(lanes_of(each) == lanes for each in results)
        if groups == len(results) or not is_even:
            for result, index in zip(results, indices, strict=True):
                self(result, index)
            return
        # LLVM splits each operation on a long vector into neighbouring instructions.
        for start, stop in pairwise(len(results) * n // groups for n in range(groups + 1)):
            whole, values = joined(results[start:stop]), list[Expr]()
            own = Lanes(whole, indices[start:stop], lanes, {})
            self._extend(values, len(self._instructions), own)
            for at, index in enumerate(own.indices):
                self._write(
                    cut([spread(values[-1], lanes_of(whole))], at * lanes, lanes), index, lanes
                )

    def _write(self, value: Expr, index: Sequence[Expr], lanes: int) -> None:
        code, dtype = self._code, self._operands[-1].dtype
        if dtype == "bool":
            value = cast(value, "uint8")
        elif dtype in HALF_DTYPES and element_type(value) == "float32":
            value = rounded(code, value, dtype)
        offset, stride = self._place(-1, index)
        code.store(self._buffers[-1], offset, spread(value, lanes), stride)

    def start(self, index: Sequence[Expr], lanes: int) -> Expr:
        """What the sums from `index` on start from, for a `tile` that is `started`.

        It depends on the last coordinate alone. Integer sums have to wrap around.
        """
        if self._bias is None:
            return constant(0, "int32", lanes)
        addend = self._instructions[self._instructions[self._bias].arguments[1]]
        return spread(self._value(addend, [], Lanes(None, [index], lanes, {})), lanes)

    def from_bias(self) -> Self:
        """For float sums that begin at `start` if the result `is_started`, which saves an add."""
        if self._bias is None or not self._code.machine.starts_from_bias:
            return self
        own, steps = copy.copy(self), self._instructions

        def varies(position: int, axes: slice) -> bool:
            if (operand := steps[position].operand) is None:
                return steps[position].function != "constant"
            return any(stride for axis in self.axes[operand][axes] for _, stride in axis.dims)

        # A model may round by adding a huge number, and taking it away again.
        sums = [each for each in steps[self._bias + 1 :] if each.function == "add"]
        shifts = [at for each in sums if self._bias in each.arguments for at in each.arguments]
        own.is_started = (
            steps[0].dtype == "float32"  # float16 would lose the terms beside a large bias
            and all(each.function in _SMOOTH_FUNCTIONS and "float" in each.dtype for each in steps)
            and varies(steps[self._bias].arguments[1], slice(-1, None))
            and self._is_modest(steps[steps[self._bias].arguments[1]].operand)
            and all(varies(at, slice(-1)) for at in shifts)
        )
        return own

    def _is_modest(self, operand: int | None) -> bool:
        known = (self._code.parameters[at] for at in self._code.modest)
        return operand is not None and any(each is self._buffers[operand] for each in known)

    def tile(self, rows: _Rows, indices: _Rows, *, started: bool = False) -> None:
        """Finish and store rows of vectors. Each row lies along the last axis, from its index."""
        for piece, value in self._finished(rows, indices, started):
            self._write(value, _moved(indices, piece), piece.lanes)

    def evaluate_tile(
        self, rows: _Rows, indices: _Rows, *, started: bool = False
    ) -> list[list[Expr]]:
        """What `tile` would store: for each row, vectors of any lengths, laid end to end."""
        results: list[list[Expr]] = [[] for _ in rows]
        for piece, value in sorted(self._finished(rows, indices, started), key=itemgetter(0)):
            results[piece.row].append(value)
        return results

    def around_table(self) -> "tuple[Store, Store] | None":
        """If it ends in a table: one that evaluates the picks, and one that looks them up."""
        table = self._instructions[-1]
        if table.function != "table" or not self.fills_byte_vectors:
            return None
        before, after = copy.copy(self), copy.copy(self)
        before._instructions = self._instructions[: table.arguments[0] + 1]
        after._instructions = (Instruction("result", "uint8"), replace(table, arguments=(0,)))
        return before, after

    @property
    def stores_bytes(self) -> bool:
        return self._operands[-1].dtype in ("int8", "uint8")

    @property
    def fills_byte_vectors(self) -> bool:
        """Whether it is cheapest to hand it as many results at once as a vector has bytes."""
        return self.stores_bytes and self._is_streamed

    @property
    def is_light(self) -> bool:
        """Whether it is float arithmetic that is short enough to repeat for several vectors."""
        is_float = all(each.dtype in ("float32", "float16") for each in self._instructions)
        return is_float and self._is_streamed and self.cycles <= _MAX_INTERLEAVED_CYCLES

    @property
    def _is_streamed(self) -> bool:
        is_linear = all(
            axes[-1].is_linear and axes[-1].inner_stride in (0, 1) for axes in self.axes
        )
        return is_linear and self._code.targets_llvm and not self.has_lookups

    def _finished(self, rows: _Rows, indices: _Rows, started: bool) -> Iterator[tuple[Piece, Expr]]:
        code = self._code
        is_grouped = self.fills_byte_vectors and code.active is None
        groups = byte_groups(rows, code.machine.byte_lanes) if is_grouped else single_vectors(rows)
        states: list[tuple[Lanes, list[Expr]]] = []
        for group in groups:
            result = joined([cut(rows[piece.row], piece.start, piece.lanes) for piece in group])
            places = [_moved(indices, piece) for piece in group]
            states.append((Lanes(result, places, group[0].lanes, {}, started), []))
        # Narrowing all groups first frees the registers that a table or a second sum takes.
        names = [each.function for each in self._instructions]
        for lanes, values in states if "saturate" in names else ():
            self._extend(values, names.index("saturate") + 1, lanes)
        for group, (lanes, values) in zip(groups, states, strict=True):
            self._extend(values, len(self._instructions), lanes)
            value = spread(values[-1], lanes_of(lanes.result))
            for at, piece in enumerate(group):
                yield piece, cut([value], at * piece.lanes, piece.lanes)
