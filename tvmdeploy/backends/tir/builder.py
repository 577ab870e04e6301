"""Writes one kernel as low-level TIR, with explicit loops, vectors and registers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES, Processor
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    element_type,
    kernel_divider,
    lanes_of,
    piece_size,
    quotient,
    remainder,
    shuffle,
    spread,
    vector_type,
)
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Atom, OpenSize, Size, kernel_reader, round_up, upper

Buffer = Any
Case = TypeVar("Case")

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


class KernelBuilder(ABC):
    # Whether the code meets TVM's passes and LLVM, or is printed as source for a driver.
    targets_llvm: ClassVar[bool]

    def __init__(self, machine: Processor) -> None:
        self.machine = machine
        self.workspace_bytes: Size = 0
        self.parameters: list[Buffer] = []
        # The atoms of the open sizes that the code uses. The runner passes their values.
        self.sizes: dict[Atom, Expr] = {}
        # Inside `partial`: how many of each vector's lanes count.
        self.active: Expr | None = None
        self._statements: list[Any] = []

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

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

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
        """Evaluate `value` here, once, however often the result is used."""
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

    @contextmanager
    def partial(self, count: Expr | None) -> Iterator[None]:
        """Inside, loads and stores touch only a vector's first `count` lanes: one or more, or all
        for None. The other lanes hold anything. Arrays of whole vectors are not affected."""
        outer, self.active = self.active, count
        try:
            yield
        finally:
            self.active = outer

    def lane(self, lane: int) -> Expr:
        """The lane itself if it is active, and otherwise one that is."""
        return lane if self.active is None or not lane else tirx.min(self.active - 1, lane)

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

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        """Start to load a line into the second-level cache. The index may be out of bounds."""
        address = tirx.address_of(self.load(buffer, index))
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))

    def fail_if(self, condition: Expr) -> None:
        """End the kernel with an error status."""
        with self.when(condition):
            self.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))

    @contextmanager
    def _nested(self) -> Iterator[list[Any]]:
        outer, self._statements = self._statements, []
        try:
            yield self._statements
        finally:
            self._statements = outer

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition is True:
            self._statements += body
        else:
            self.emit(tirx.IfThenElse(condition, sequence(body), None))

    @contextmanager
    def loop(self, stop: Expr, start: Expr = 0) -> Iterator[Expr]:
        if all(isinstance(n, int | OpenSize) for n in (start, stop)) and stop == start + 1:
            yield start
            return
        counter = tirx.Var("i", "int32")
        start = self.let(start)
        start = as_index(start) if isinstance(start, OpenSize) else start
        with self._nested() as body:
            yield counter + start
        extent = as_index(stop - start)
        self.emit(tirx.For(counter, 0, extent, tirx.ForKind.SERIAL, sequence(body)))

    @abstractmethod
    def parallel(
        self, shape: Sequence[Size], cycles: float, work: Size | None = None
    ) -> AbstractContextManager[list[Expr]]:
        """Loop over `shape` in parallel. `cycles` is a rough estimate of the whole loop at the
        typical sizes. At others it is in proportion to `work`, or else to the number of units."""

    def unravel(self, index: Expr, shape: Sequence[Size]) -> list[Expr]:
        coordinates: list[Expr] = []
        for length in reversed(shape[1:]):
            coordinates.append(0 if length == 1 else self.let(remainder(index, length)))
            index = self.let(quotient(index, length))
        return [0 if shape[0] == 1 else index, *reversed(coordinates)]

    def cases(self, index: Expr, runs: Sequence[tuple[Size, Case]]) -> Iterator[Case]:
        """Branch on which of the (count, case) runs `index` falls in, and yield each case."""
        runs = [run for run in runs if run[0]]
        start: Size = 0
        for count, case in runs:
            if len(runs) == 1:
                yield case
            else:
                with self.when(tirx.all(as_index(index) >= start, as_index(index) < start + count)):
                    yield case
            start += count

    def piece_length(self, piece: Expr, count: Size, size: Size) -> Iterator[Any]:
        """Branch on whether the numbered piece of `count` is `size` long or the shorter rest.

        Where only a run knows, there is one case, whose length is an expression.
        """
        if isinstance(size, int) and isinstance(rest := count % size, int):
            return self.cases(piece, [(count // size, size), (min(rest, 1), rest)])
        return iter([self.let(piece_size(piece, count, size))])

    def pieces(self, count: Size | Expr, size: int) -> Iterator[tuple[Expr, Any]]:
        """Like `chunks`, but an open count gets one loop, in which the length is an expression."""
        if isinstance(count, int):
            yield from self.chunks(count, size)
        elif isinstance(count, OpenSize) and upper(count) <= size:
            yield 0, count
        else:
            count = self.let(as_index(count))
            with self.loop(quotient(count + (size - 1), size)) as piece:
                yield piece * size, self.let(piece_size(piece, count, size))

    def vectors(self, count: Size | Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
        """Like `chunks`, but the rest of an open count is one `partial` vector."""
        with self.partial(None):
            if isinstance(count, int):
                yield from self.chunks(count, lanes)
                return
            if isinstance(count, OpenSize) and isinstance(rest := count % lanes, int):
                with self.loop(count // lanes) as vector:
                    yield vector * lanes, lanes
                if rest:
                    yield count - rest, rest
                return
            is_short = isinstance(count, OpenSize) and upper(count) < lanes
            count = self.let(as_index(count))
            if not is_short:
                with self.loop(quotient(count, lanes)) as vector:
                    yield vector * lanes, lanes
            left = self.let(remainder(count, lanes))
            with self.when(left > 0), self.partial(left):
                yield self.let(count - left), lanes

    def vector_groups(
        self, count: int | Expr, lanes: int, together: int
    ) -> Iterator[list[tuple[Expr, int]]]:
        """The (start, lanes) of up to `together` vectors, all at once unless an open `count` turns
        out to be too short for that."""
        if isinstance(count, int):
            yield [(at, min(lanes, count - at)) for at in range(0, count, lanes)]
            return
        with self.when(count >= together * lanes):
            yield [(at * lanes, lanes) for at in range(together)]
        with self.when(count < together * lanes):
            yield from ([vector] for vector in self.vectors(count, lanes))

    def chunks(self, count: Size | Expr, size: int) -> Iterator[tuple[Expr, int]]:
        """Yield (start, length) inside a loop over the whole chunks, then for the shorter rest.

        Where only a run knows the count, the rest comes in powers of two, each behind a test.
        """
        if isinstance(count, int):
            whole, rest = divmod(count, size)
            if whole > 0:
                with self.loop(whole) as chunk:
                    yield chunk * size, size
            if rest:
                yield count - rest, rest
            return
        count = self.let(count)
        if not isinstance(count, OpenSize) or upper(count) >= size:
            with self.loop(quotient(as_index(count), size)) as chunk:
                yield chunk * size, size
        # Every possible rest is a multiple of this.
        unit = math.gcd(size, *count.terms.values()) if isinstance(count, OpenSize) else 1
        left = self.let(remainder(as_index(count), size))
        for bit in reversed(range((size // unit - 1).bit_length())):
            length = unit << bit
            own = self.let(remainder(left, 2 * length))
            with self.when(own >= length):
                yield self.let(as_index(count) - own), length


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(as_index(0))
