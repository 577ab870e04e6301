"""Sums and sum pooling of bytes, less their zero point, with no wider copy of them."""

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.reduce import CpuReduce, Run
from tvmdeploy.backends.cpu.sliding import CpuPool
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    element_type,
    offset_at,
    spread,
)
from tvmdeploy.sizes import Size
from tvmdeploy.workloads.reductions import ByteSum
from tvmdeploy.workloads.windows import BytePool

# So many bytes of either kind add up within int16.
_GROUP_TERMS = 128


class CpuByteSum(ByteSum, CpuReduce):
    def lanes(self, code: CpuBuilder) -> int:
        return code.machine.byte_lanes

    def walk(
        self, code: CpuBuilder, run: Run, first: Expr, vectors: list[tuple[Expr, int]]
    ) -> list[Expr]:
        if element_type(code.load(run.source, 0)) == self.dtype:  # the threads' own totals
            return super().walk(code, run, first, vectors)
        totals = [code.variable(constant(0, self.dtype, width)) for _, width in vectors]
        for group, length in code.pieces(run.length, _GROUP_TERMS):
            partials = [code.variable(constant(0, "int16", width)) for _, width in vectors]
            with code.loop(length) as term:
                start = code.let(run.base + first + offset_at(run.terms, run.first + group + term))
                for partial, (at, width) in zip(partials, vectors, strict=True):
                    value = cast(code.load(run.source, start + at, width), "int16")
                    partial.set(partial.get() + value)
            zeros = code.let(as_index(length) * self.zero)
            for total, partial, (_, width) in zip(totals, partials, vectors, strict=True):
                centred = cast(partial.get(), "int32") - spread(zeros, width)
                total.set(total.get() + cast(centred, self.dtype))
        return [total.get() for total in totals]

    def terms(self, code: CpuBuilder, source: Buffer, at: Expr, lanes: int, stride: Size) -> Expr:
        return _centred(code.load(source, at, lanes, stride), self.zero, self.dtype)


class CpuBytePool(BytePool, CpuPool):
    def tap_input(self, code: KernelBuilder, value: Expr) -> Expr:
        return _centred(value, self.zero, self.dtype)


def _centred(value: Expr, zero: int, dtype: str) -> Expr:
    wide = cast(value, dtype)
    return wide - constant_like(wide, zero)
