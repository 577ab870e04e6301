"""Writes the code that evaluates the instructions of an epilogue, on one vector of results."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.byte_groups import joined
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
from tvmdeploy.sizes import Size
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Lookup

# What a processor with float16 arithmetic does without widening.
_HALF_FUNCTIONS = ("add", "subtract", "multiply", "multiply_add", "max", "min", "abs")


class Lanes(NamedTuple):
    """A vector of results: `width` from each of the `indices` on."""

    result: Expr
    indices: Sequence[Sequence[Expr]]
    width: int
    given: Mapping[int, Expr]
    started: bool = False


class Evaluator:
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

    def evaluate(
        self,
        result: Expr,
        index: Sequence[Expr],
        lanes: int,
        given: Mapping[int, Expr] | None = None,
    ) -> Expr:
        """The value of the last instruction."""
        values: list[Expr] = []
        self._extend(values, len(self._instructions), Lanes(result, [index], lanes, given or {}))
        return values[-1]

    def _extend(self, values: list[Expr], stop: int, lanes: Lanes) -> None:
        """Add the values of the instructions before `stop`."""
        # A value that is the same in every lane stays scalar until it meets a vector.
        # One of a 16-bit float type may be held as float32, and is rounded when it is stored.
        for position, instruction in enumerate(self._instructions[len(values) : stop], len(values)):
            arguments = [values[each] for each in instruction.arguments]
            if (lanes.started or self.is_started) and position == self._bias:
                values.append(arguments[0])
            else:
                values.append(self._code.let(self._value(instruction, arguments, lanes)))

    def _value(self, instruction: Instruction, arguments: list[Expr], lanes: Lanes) -> Expr:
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
            is_scalar = self._operands[operand].count == 1
            count, indices = lanes.width, lanes.indices[:1] if is_scalar else lanes.indices
            parts = [self._read(instruction, operand, arguments, at, count) for at in indices]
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
