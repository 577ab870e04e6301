"""Writes one CPU kernel, for TVM's passes and LLVM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.template import Template
from tvmdeploy.backends.tir.builder import KernelBuilder, sequence
from tvmdeploy.backends.tir.expressions import Expr, as_index, cast, constant, quotient
from tvmdeploy.sizes import Size, product

PARALLEL_TASKS = 64
# Below this many cycles, waking other threads costs more than they save.
MIN_PARALLEL_CYCLES = 6000


class CpuBuilder(KernelBuilder):
    machine: Machine
    targets_llvm = True

    def _run(self, index: Expr, lanes: int, stride: Size) -> Expr:
        if self.machine.arch != "armv7":
            index = _as_address(as_index(index))
        return super()._run(index, lanes, stride)

    def finish(self) -> Any:
        """The values of any open sizes come as a last argument."""
        reads = []
        if self.sizes:
            given = self.parameter("int32", len(self.sizes))
            reads = [tirx.Bind(v, self.load(given, at)) for at, v in enumerate(self.sizes.values())]
        return tirx.PrimFunc(self.parameters, sequence(reads + self._statements))

    @contextmanager
    def parallel(self, shape: Sequence[Size], cycles: float) -> Iterator[list[Expr]]:
        """Each thread takes a contiguous share."""
        units = product(shape)
        if units == 1 or (isinstance(units, int) and cycles < MIN_PARALLEL_CYCLES):
            with self.loop(units) as unit:
                yield self.unravel(unit, shape)
            return
        # A fixed number of even tasks stays balanced however the runner groups them.
        task = tirx.Var("task", "int32")
        with self._nested() as body:
            start, stop = (
                cast(
                    quotient(cast(edge, "int64") * constant(units, "int64"), PARALLEL_TASKS),
                    "int32",
                )
                for edge in (task, task + 1)
            )
            with self.loop(stop, start) as unit:
                yield self.unravel(unit, shape)
        self.emit(tirx.For(task, 0, PARALLEL_TASKS, tirx.ForKind.PARALLEL, sequence(body)))


CpuTemplate = Template[Machine, CpuBuilder]


def _as_address(index: Expr) -> Expr:
    """The sum in 64 bits, so that constant terms become displacements. LLVM often cannot prove
    that a 32-bit sum does not wrap, and then works out every address on its own."""
    if isinstance(index, tirx.IntImm):
        return tirx.IntImm("int64", index.value)
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_as_address(index.a), _as_address(index.b))
    return cast(index, "int64")
