"""Writes the code of an epilogue, through which every kernel stores its results."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.byte_groups import Piece, byte_groups, cut, joined, single_vectors
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    element_type,
    lanes_of,
    offset_at,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.half_activations import HALF_GATES, gated
from tvmdeploy.backends.tir.halves import HALF_DTYPES, rounded, widened
from tvmdeploy.sizes import Size, ceil_div, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Lookup

# What a processor with float16 arithmetic does without widening.
_HALF_FUNCTIONS = ("add", "subtract", "multiply", "multiply_add", "max", "min", "abs")
# What may follow a float bias that sums start from. Others can magnify the change in rounding.
_SMOOTH_FUNCTIONS = (
    *("result", "load", "constant", "add", "multiply", "multiply_add", "max", "min", "cast"),
    *("sigmoid", "tanh", "silu", "quick_gelu", "tanh_gelu", "gelu", "mish"),
)
_MAX_INTERLEAVED_CYCLES = 30

_Rows = Sequence[Sequence[Expr]]


class _Lanes(NamedTuple):
    """A vector of results: `width` from each of the `indices` on."""

    result: Expr
    indices: _Rows
    width: int
    given: Mapping[int, Expr]
    started: bool = False


def _moved(indices: _Rows, piece: Piece) -> list[Expr]:
    *outer, column = indices[piece.row]
    return [*outer, column + piece.start]


class Store:
    """The callback through which a template hands over each vector of results."""

    is_started = False  # all sums that it gets began at `start`

    def __init__(
        self,
        code: KernelBuilder,
        epilogue: Epilogue,
        domain: Sequence[Size],
        buffers: Sequence[Buffer] | None = None,
    ) -> None:
        """Given the `buffers` of its operands, it declares no arguments and can only `evaluate`."""
        self.cycles = functions.epilogue_cycles(epilogue)
        self._code = code
        self._instructions = epilogue.instructions
        self._operands = (*epilogue.operands, epilogue.output)
        self._has_output = buffers is None
        if buffers is None:
            buffers = [code.parameter(o.dtype, o.count) for o in self._operands]
        self._buffers = buffers
        self.axes: list[list[Access]] = []  # of each operand, then of the output
        for operand in self._operands:
            axes = operand.access.split(domain)
            assert axes is not None, (operand, domain)
            self.axes.append(axes)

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
            own = _Lanes(whole, indices[start:stop], lanes, {})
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
        return spread(self._value(addend, [], _Lanes(None, [index], lanes, {})), lanes)

    def from_bias(self) -> Self:
        """For float sums that begin at `start` if the result `is_started`, which saves an add."""
        own, steps = copy.copy(self), self._instructions
        if self._bias is None or not self._code.machine.starts_from_bias:
            return own

        def varies(position: int, axes: slice) -> bool:
            if (operand := steps[position].operand) is None:
                return steps[position].function != "constant"
            return any(stride for axis in self.axes[operand][axes] for _, stride in axis.dims)

        # A model may round by adding a huge number, and taking it away again.
        sums = [each for each in steps[self._bias + 1 :] if each.function == "add"]
        shifts = [at for each in sums if self._bias in each.arguments for at in each.arguments]
        own.is_started = (
            all(each.function in _SMOOTH_FUNCTIONS and "float" in each.dtype for each in steps)
            and varies(steps[self._bias].arguments[1], slice(-1, None))
            and all(varies(at, slice(-1)) for at in shifts)
        )
        return own

    @cached_property
    def _bias(self) -> int | None:
        """The position of the result's only use, if that adds a number for each column."""
        uses = [at for at, each in enumerate(self._instructions) if 0 in each.arguments]
        if self._instructions[0].function != "result" or len(uses) != 1:
            return None
        use = self._instructions[uses[0]]
        addend = self._instructions[use.arguments[-1]]
        if use.function != "add" or addend.function not in ("constant", "load"):
            return None
        outer = [] if addend.operand is None else self.axes[addend.operand][:-1]
        return None if any(stride for axis in outer for _, stride in axis.dims) else uses[0]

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
        states: list[tuple[_Lanes, list[Expr]]] = []
        for group in groups:
            result = joined([cut(rows[piece.row], piece.start, piece.lanes) for piece in group])
            places = [_moved(indices, piece) for piece in group]
            states.append((_Lanes(result, places, group[0].lanes, {}, started), []))
        # Narrowing all groups first frees the registers that a table or a second sum takes.
        names = [each.function for each in self._instructions]
        for lanes, values in states if "saturate" in names else ():
            self._extend(values, names.index("saturate") + 1, lanes)
        for group, (lanes, values) in zip(groups, states, strict=True):
            self._extend(values, len(self._instructions), lanes)
            value = spread(values[-1], lanes_of(lanes.result))
            for at, piece in enumerate(group):
                yield piece, cut([value], at * piece.lanes, piece.lanes)

    def evaluate(
        self,
        result: Expr,
        index: Sequence[Expr],
        lanes: int,
        given: Mapping[int, Expr] | None = None,
    ) -> Expr:
        """The value of the last instruction."""
        values: list[Expr] = []
        self._extend(values, len(self._instructions), _Lanes(result, [index], lanes, given or {}))
        return values[-1]

    def _extend(self, values: list[Expr], stop: int, lanes: _Lanes) -> None:
        """Add the values of the instructions before `stop`."""
        # A value that is the same in every lane stays scalar until it meets a vector.
        # One of a 16-bit float type may be held as float32, and is rounded when it is stored.
        for position, instruction in enumerate(self._instructions[len(values) : stop], len(values)):
            arguments = [values[each] for each in instruction.arguments]
            if (lanes.started or self.is_started) and position == self._bias:
                values.append(arguments[0])
            else:
                values.append(self._code.let(self._value(instruction, arguments, lanes)))

    def _value(self, instruction: Instruction, arguments: list[Expr], lanes: _Lanes) -> Expr:
        code, operand = self._code, instruction.operand
        if instruction.function == "result":
            return lanes.result
        if instruction.function == "constant":
            number = np.frombuffer(instruction.literal, instruction.dtype).item()
            is_wide = instruction.dtype == "bfloat16" or (
                instruction.dtype == "float16" and not self._has_half
            )
            return constant(number, "float32" if is_wide else instruction.dtype)
        if operand is None:
            value = self._apply(instruction, arguments)
            # TVM's simplifier expands named values into each use, which is exponential along a
            # chain. It does not look into memory.
            return value if instruction.dtype == "bool" else code.variable(value).get()
        if instruction.function == "table":
            return code.look_up(self._buffers[operand], *arguments)
        value = lanes.given.get(operand)
        if value is None:
            count = lanes.width
            parts = [self._read(instruction, operand, arguments, at, count) for at in lanes.indices]
            value = joined([spread(part, count) for part in parts]) if parts[1:] else parts[0]
        return value if instruction.dtype in HALF_DTYPES else cast(value, instruction.dtype)

    @property
    def _has_half(self) -> bool:
        return self._code.machine.has_half_arithmetic

    def _apply(self, instruction: Instruction, arguments: list[Expr]) -> Expr:
        code, function, dtype = self._code, instruction.function, instruction.dtype
        types = [self._instructions[position].dtype for position in instruction.arguments]
        if function == "bit_cast":
            (value,) = arguments
            if types[0] in HALF_DTYPES and element_type(value) == "float32":
                value = rounded(code, value, types[0])
            return functions.apply(code, function, [value], dtype.replace("bfloat", "uint"))
        is_narrow = all(element_type(argument) == "float16" for argument in arguments)
        if is_narrow and self._has_half and function in _HALF_FUNCTIONS:
            return functions.apply(code, function, arguments, dtype)
        if is_narrow and self._has_half and function in HALF_GATES and code.targets_llvm:
            return gated(code, function, *arguments)
        arguments = [
            code.let(widened(code, argument)) if own in HALF_DTYPES else argument
            for argument, own in zip(arguments, types, strict=True)
        ]
        if dtype not in HALF_DTYPES:
            return functions.apply(code, function, arguments, dtype)
        value = functions.apply(code, function, arguments, "float32")
        return rounded(code, value, dtype) if function == "cast" else value

    def _place(self, operand: int, index: Sequence[Expr]) -> tuple[Expr, Size]:
        axes = self.axes[operand]
        offset: Any = self._operands[operand].origin
        for axis, coordinate in zip(axes, index, strict=True):
            offset = offset + offset_at(axis, coordinate)
        return offset, axes[-1].inner_stride

    def _read(
        self,
        instruction: Instruction,
        operand: int,
        picks: list[Expr],
        index: Sequence[Expr],
        lanes: int,
    ) -> Expr:
        offset, stride = self._place(operand, index)
        buffer: Buffer = self._buffers[operand]
        if all(lanes_of(pick) == 1 for pick in picks):
            offset = offset + self._looked_up(instruction.lookups, picks)
            value = self._code.load(buffer, offset, lanes if stride else 1, stride)
        else:
            elements = []
            if self._code.active is not None:  # the other lanes' picks may be out of range
                picks = [self._code.let(self._code.filled(p, shuffle([p], [0]))) for p in picks]
            for lane in range(lanes):
                own = [shuffle([pick], [lane % lanes_of(pick)]) for pick in picks]
                place = offset + self._code.lane(lane) * stride
                place = place + self._looked_up(instruction.lookups, own)
                elements.append(self._code.let(self._code.load(buffer, place)))
            value = shuffle(elements, range(lanes))
        return value

    def _looked_up(self, lookups: Sequence[Lookup], picks: Sequence[Expr]) -> Expr:
        offset: Any = 0
        for lookup, pick in zip(lookups, picks, strict=True):
            if lookup.checked:
                pick = self._code.let(cast(pick, "int64"))
                length = constant(lookup.length, "int64")
                self._code.fail_if(tirx.any(pick < -length, pick >= length))
                pick = tirx.Select(pick < 0, pick + length, pick)
            offset = offset + cast(pick, "int32") * lookup.stride
        return offset
