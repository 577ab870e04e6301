"""Writes one kernel as low-level TIR, with explicit loops, vectors and registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES, Processor
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    element_type,
    kernel_divider,
    lanes_of,
    shuffle,
    spread,
    vector_type,
)
from tvmdeploy.backends.tir.loops import LoopWriter
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Atom, OpenSize, Size, kernel_reader, round_up

Buffer = Any

_ON_STACK = {"disable_lower_builtin": tirx.IntImm("int32", 1)}


def _stored_type(dtype: str) -> str:
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def _declare(name: str, dtype: str, count: Expr, alignment: int) -> Buffer:
    return tirx.decl_buffer((count,), dtype, name, data_alignment=alignment, layout=None)


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, builder: "KernelBuilder", initial: Expr) -> None:
        self._builder = builder
        self._cell = builder.stack_array(str(initial.ty.dtype), 1)
        self.set(initial)

    def get(self) -> Expr:
        return self._builder.load(self._cell, 0)

    def set(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._cell, value, [as_index(0)]))


class KernelBuilder(LoopWriter):
    # Whether the code meets TVM's passes and LLVM, or is printed as source for a driver.
    targets_llvm: ClassVar[bool]

    def __init__(self, machine: Processor) -> None:
        super().__init__()
        self.machine = machine
        self.workspace_bytes: Size = 0
        self.parameters: list[Buffer] = []
        self.modest: frozenset[int] = frozenset()  # see `Kernel.modest`
        # The atoms of the open sizes that the code uses. The runner passes their values.
        self.sizes: dict[Atom, Expr] = {}

    @contextmanager
    def reading_sizes(self) -> Iterator[None]:
        """Inside, an open size can stand wherever TIR takes a number."""
        reader, divider = kernel_reader.set(self._size), kernel_divider.set(self._divide)
        try:
            yield
        finally:
            kernel_reader.reset(reader)
            kernel_divider.reset(divider)

    def _divide(self, index: Expr, divisor: OpenSize) -> Expr:
        return tirx.truncdiv(index, tirx.max(as_index(divisor), 1))

    def _size(self, size: OpenSize) -> Expr:
        total: Expr = 0
        for atoms, factor in size.terms.items():
            term: Expr = 1
            for atom in atoms:
                if atom not in self.sizes:
                    self.sizes[atom] = tirx.Var(f"size{len(self.sizes)}", "int32")
                term = term * self.sizes[atom]
            total = total + term * factor
        return total

    def parameter(self, dtype: str, count: Size) -> Buffer:
        """The next argument. It may be a view at any offset, so only its elements are aligned."""
        stored = _stored_type(dtype)
        name = f"arg{len(self.parameters)}"
        # Nothing checks or uses the length, which may be more than int32 sizes can spell.
        length = MAX_ELEMENTS if isinstance(count, OpenSize) else count
        self.parameters.append(_declare(name, stored, length, np.dtype(stored).itemsize))
        return self.parameters[-1]

    def stack_array(self, dtype: str, count: int, lanes: int = 1) -> Buffer:
        buffer = _declare("local", vector_type(dtype, lanes), count, 1)
        self.emit(tirx.AllocBuffer(buffer, _ON_STACK))
        return buffer

    def workspace(self, dtype: str, count: Size) -> Buffer:
        """Memory that belongs to the running thread until the enclosing loop body ends."""
        buffer = _declare("workspace", dtype, as_index(count), np.dtype(dtype).itemsize)
        self.workspace_bytes += round_up(count * np.dtype(dtype).itemsize, CACHE_LINE_BYTES)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | OpenSize | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        dtype = element_type(value)
        if lanes_of(value) > 1 and not dtype.startswith("float"):
            # TVM's integer analysis fails on some named vectors.
            return self.opaque(value)
        if self.sizes and self.targets_llvm:
            # TVM expands a name into each use, to simplify it. Open indices make that take minutes.
            value = self.opaque(value)
        name = tirx.Var("v", str(value.ty.dtype))
        self.emit(tirx.Bind(name, value))
        return name

    def opaque(self, value: Expr) -> Expr:
        """The value by way of memory, which TVM's analysis does not look into and LLVM removes."""
        dtype = element_type(value)
        return cast(self.variable(cast(value, _stored_type(dtype))).get(), dtype)

    def variable(self, initial: Expr) -> Variable:
        return Variable(self, initial)

    def load(self, buffer: Buffer, index: Expr, lanes: int = 1, stride: Size = 1) -> Expr:
        if stride == 0:
            return spread(self.load(buffer, index), lanes)
        if self.active is not None and lanes > 1:
            return self._load_partly(buffer, index, lanes, stride)
        return tirx.BufferLoad(buffer, [self._run(index, lanes, stride)])

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: Size = 1) -> None:
        lanes = lanes_of(value) // int(buffer.ty.dtype.dtype.lanes)
        if self.active is not None and lanes > 1:
            self._store_partly(buffer, index, value, stride)
        else:
            self.emit(tirx.BufferStore(buffer, value, [self._run(index, lanes, stride)]))

    def filled(self, vector: Expr, filler: Expr) -> Expr:
        """The vector with `filler` in the lanes that are not active."""
        lanes = lanes_of(vector)
        if self.active is None or lanes == 1:
            return vector
        return tirx.Select(self._mask(lanes), vector, spread(filler, lanes))

    def _mask(self, lanes: int) -> Expr:
        return tirx.Ramp(as_index(0), as_index(1), lanes) < spread(self.active, lanes)

    def _load_partly(self, buffer: Buffer, index: Expr, lanes: int, stride: Size) -> Expr:
        index = self.let(index)
        elements = [self.load(buffer, index + self.lane(lane) * stride) for lane in range(lanes)]
        return shuffle(elements, range(lanes))

    def _store_partly(self, buffer: Buffer, index: Expr, value: Expr, stride: Size) -> None:
        index, value = self.let(index), self.let(value)
        for lane in range(lanes_of(value)):
            with self.when(self.active > lane if lane else True):
                self.store(buffer, index + lane * stride, shuffle([value], [lane]))

    def _run(self, index: Expr, lanes: int, stride: Size) -> Expr:
        index = as_index(index)
        dtype = str(index.ty.dtype)
        step = tirx.IntImm(dtype, stride) if isinstance(stride, int) else constant(stride, dtype)
        return index if lanes == 1 else tirx.Ramp(index, step, lanes)

    def saturated(self, x: Expr, dtype: str) -> Expr:
        """The nearest integers of a narrower type."""
        low, high = (constant_like(x, end) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return cast(tirx.Min(tirx.Max(x, low), high), dtype)

    def look_up(self, table: Buffer, picks: Expr) -> Expr:
        """The entry for each of the uint8 `picks`, in a table of 256 bytes."""
        lanes = range(lanes_of(picks))
        places = (cast(shuffle([picks], [lane]), "int32") for lane in lanes)
        return shuffle([self.let(self.load(table, place)) for place in places], lanes)

    def prefetch(self, buffer: Buffer, index: Expr, level: int = 2) -> None:
        """Start to load a line into the cache of this level. The index may be out of bounds."""
        address, locality = tirx.address_of(self.load(buffer, index)), 4 - level
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, locality, 1)
        self.emit(tirx.Evaluate(call))

    def fail_if(self, condition: Expr) -> None:
        """End the kernel with an error status."""
        with self.when(condition):
            self.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))
