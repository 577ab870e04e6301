"""Writes one CPU kernel, for TVM's passes and LLVM."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from tvmdeploy.backends.cpu import byte_packs, byte_tables
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    bit_length,
    cast,
    constant,
    element_type,
    intrinsic,
    lanes_of,
    narrow,
    quotient,
    shuffle,
    size_as,
    vector_type,
)
from tvmdeploy.backends.tir.loops import sequence
from tvmdeploy.sizes import OpenSize, Size, lower, product, typical, upper

PARALLEL_TASKS = 64
# Below this many cycles, waking other threads costs more than they save.
MIN_PARALLEL_CYCLES = 6000


class CpuBuilder(KernelBuilder):
    machine: Machine
    targets_llvm = True

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.subroutines: dict[Any, Any] = {}  # the kernel's private functions, by their names
        self._reciprocals: dict[OpenSize, tuple[Expr, Expr]] = {}
        self._prologue: list[Any] = []

    def _divide(self, index: Expr, divisor: OpenSize) -> Expr:
        """By a reciprocal, which is quicker, and which LLVM may move out of loops and branches.

        It is exact for 31 bits: see Granlund and Montgomery, "Division by invariant integers".
        """
        if divisor not in self._reciprocals:
            with self._nested() as statements:
                number = self.let(tirx.max(as_index(divisor), 1))
                shift = self.let(cast(31 + bit_length(number - 1), "uint64"))
                one = constant(1, "uint64")
                factor = tirx.Div(tirx.LShift(one, shift), cast(number, "uint64")) + one
                self._reciprocals[divisor] = self.let(factor), shift
            self._prologue += statements
        factor, shift = self._reciprocals[divisor]
        return cast(tirx.RShift(cast(index, "uint64") * factor, shift), element_type(index))

    def _load_partly(self, buffer: Buffer, index: Expr, lanes: int, stride: Size) -> Expr:
        if stride != 1:
            return super()._load_partly(buffer, index, lanes, stride)
        dtype, run = element_type(self.load(buffer, 0)), self._run(index, lanes, 1)
        value = tirx.op.masked_load(vector_type(dtype, lanes), buffer, run, self._mask(lanes))
        return self.filled(value, constant(0, dtype))  # LLVM would take those lanes for poison

    def _store_partly(self, buffer: Buffer, index: Expr, value: Expr, stride: Size) -> None:
        """In halves, quarters and so on. Masked stores are slow on AMD, and NEON has none."""
        lanes = lanes_of(value)
        if stride != 1 or lanes & (lanes - 1):
            super()._store_partly(buffer, index, value, stride)
            return
        count, index, done = self.active, self.let(index), self.variable(as_index(0))
        with self.partial(None):
            while (lanes := lanes // 2) > 0:
                value = self.let(value)
                rest = self.variable(narrow(value, lanes))
                with self.when(count > done.get() + lanes):
                    self.store(buffer, index + done.get(), rest.get())
                    rest.set(shuffle([value], range(lanes, 2 * lanes)))
                    done.set(done.get() + lanes)
                value = rest.get()
            self.store(buffer, index + done.get(), value)

    def saturated(self, x: Expr, dtype: str) -> Expr:
        has_packs = self.machine.arch == "x86_64" and not self.machine.is_emulated
        if has_packs and element_type(x) == "int32" and lanes_of(x) > 1:
            return byte_packs.packed(self, x, dtype)
        return super().saturated(x, dtype)

    def look_up(self, table: Buffer, picks: Expr) -> Expr:
        if lanes_of(picks) == 1:
            return super().look_up(table, picks)
        return byte_tables.look_up(self, self.machine, table, picks)

    def _run(self, index: Expr, lanes: int, stride: Size) -> Expr:
        if self.machine.arch != "armv7":
            index = _as_address(as_index(index))
        if self.machine.arch == "aarch64":
            index = _displaced(index)
        return super()._run(index, lanes, stride)

    def rolled(self, turns: Size) -> Size | Expr:
        """A loop's length of at least 1, which LLVM cannot see, so that it keeps the loop."""
        if not isinstance(turns, int):
            return turns
        hidden = intrinsic("arithmetic.fence", constant(turns, "float64"))
        return tirx.max(cast(hidden, "int32"), 1)

    def finish(self) -> Any:
        """The values of any open sizes come as a last argument."""
        reads = []
        if self.sizes:
            given = self.parameter("int32", len(self.sizes))
            reads = [tirx.Bind(v, self.load(given, at)) for at, v in enumerate(self.sizes.values())]
        return tirx.PrimFunc(self.parameters, sequence(reads + self._prologue + self._statements))

    @contextmanager
    def parallel(
        self, shape: Sequence[Size], cycles: float, work: Size | None = None
    ) -> Iterator[list[Expr]]:
        """Each thread takes a contiguous share. Open sizes decide at run time if any are woken."""
        with (
            self.shares(product(shape), cycles, work) as (start, stop),
            self.loop(stop, start) as unit,
        ):
            yield self.unravel(unit, shape)

    @contextmanager
    def shares(
        self, units: Size, cycles: float, work: Size | None = None, *, joined: bool = False
    ) -> Iterator[tuple[Expr, Expr]]:
        """The (start, stop) of each share of `parallel`'s units. A share may be empty.

        If `joined`, the shares that a thread takes together are one.
        """
        work = units if work is None else work
        enough = MIN_PARALLEL_CYCLES * max(typical(work), 1) / cycles if cycles > 0 else math.inf
        if upper(units) <= 1 or upper(work) < enough or math.isinf(enough):
            yield 0, units
        elif isinstance(units, int) and lower(work) >= enough and not joined:
            with self._tasks() as task:
                yield _first_unit(task, units), _first_unit(task + 1, units)
        else:
            start, stop = (tirx.Var(name, "int32") for name in ("start", "stop"))
            with self._nested() as body:
                yield start, stop
            is_long = lower(work) >= enough
            if isinstance(work, OpenSize) and not is_long:
                is_long = size_as(work, "float32") >= constant(enough, "float32")
            self._share(self._subroutine(body, [start, stop]), units, is_long)

    @contextmanager
    def _tasks(self) -> Iterator[Expr]:
        """A fixed number of even tasks stays balanced however the runner groups them."""
        task = tirx.Var("task", "int32")
        with self._nested() as body:
            yield task
        self.emit(tirx.For(task, 0, PARALLEL_TASKS, tirx.ForKind.PARALLEL, sequence(body)))

    def _share(self, call: Callable[[Expr, Expr], None], units: Size, is_long: Expr) -> None:
        """Call it on this thread for all units, or else once for each run of tasks."""
        with self._nested() as alone:
            call(as_index(0), as_index(units))
        with self._nested() as shared:
            count, end = self.variable(as_index(0)), self.variable(as_index(0))
            with self._tasks() as task:
                count.set(count.get() + 1)
                end.set(task + 1)
            edges = (end.get() - count.get(), end.get())
            start, stop = (self.let(_first_unit(edge, units)) for edge in edges)
            with self.when(start < stop):
                call(start, stop)
        launch = tirx.AttrStmt(0, "pragma_parallel_launch_point", as_index(1), sequence(shared))
        self.emit(tirx.IfThenElse(tirx.all(is_long, as_index(units) > 1), launch, sequence(alone)))

    def _subroutine(self, body: list[Any], bounds: list[Expr]) -> Callable[[Expr, Expr], None]:
        """Make `body` a function, so that two callers share its code. Gives what emits a call."""
        parameters, arguments, views = list(bounds), [], []
        for outer in tirx.analysis.undefined_vars(sequence(body), bounds):
            if isinstance(outer.ty, ir.PrimType):
                parameters.append(outer)
                arguments.append(outer)
            else:
                parameters.append(tirx.Var("data", outer.data.ty))
                arguments.append(outer.data)
                views.append(tirx.DeclBuffer(outer, data=parameters[-1]))
        name, status = ir.GlobalVar(f"units{len(self.subroutines)}"), ir.PrimType("int32")
        code = sequence(views + body)
        for key, value in (("device_id", 0), ("device_type", 1)):  # the CPU, for workspaces
            code = tirx.AttrStmt("default", key, as_index(value), code)
        self.subroutines[name] = tirx.PrimFunc(parameters, code, status)

        def call(start: Expr, stop: Expr) -> None:
            result = self.let(ir.Call(name, [start, stop, *arguments], ret_ty=status))
            self.fail_if(tirx.NE(result, as_index(0)))

        return call


CpuTemplate = Template[Machine, CpuBuilder]


def _first_unit(task: Expr, units: Size) -> Expr:
    return cast(quotient(cast(task, "int64") * constant(units, "int64"), PARALLEL_TASKS), "int32")


def _displaced(index: Expr) -> Expr:
    """The sum with its constant terms last. Neighbouring accesses then share one base register,
    where LLVM would keep a register for each row and each column."""
    rest, number = _without_constant(index)
    return index if rest is None or not number else tirx.Add(rest, tirx.IntImm("int64", number))


def _without_constant(index: Expr) -> tuple[Expr | None, int]:
    if isinstance(index, tirx.IntImm):
        return None, index.value
    if isinstance(index, tirx.Add):
        (left, first), (right, second) = _without_constant(index.a), _without_constant(index.b)
        if left is None or right is None:
            return right if left is None else left, first + second
        return left + right, first + second
    if isinstance(index, tirx.Mul) and isinstance(factor := index.b, tirx.IntImm):
        rest, number = _without_constant(index.a)
        return None if rest is None else rest * factor, number * factor.value
    return index, 0


def _as_address(index: Expr) -> Expr:
    """The sum in 64 bits, so that constant terms become displacements. LLVM often cannot prove
    that a 32-bit sum does not wrap, and then works out every address on its own."""
    if isinstance(index, tirx.IntImm):
        return tirx.IntImm("int64", index.value)
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_as_address(index.a), _as_address(index.b))
    return cast(index, "int64")
