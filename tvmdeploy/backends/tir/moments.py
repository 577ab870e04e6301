"""The mean and variance of each column, for instance and group norm on channels-last memory."""

from collections.abc import Callable

from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    constant_like,
    multiply_add,
    offset_at,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.reductions import GROUP_TERMS, Moments

_VECTORS_PER_UNIT = 4


def emit_moments(work: Moments, code: KernelBuilder, source: Buffer, store: Store) -> None:
    lanes = code.machine.lanes("float32")
    unit = lanes * _VECTORS_PER_UNIT
    grid = (work.batch.size, work.pieces, ceil_div(work.columns, unit))
    cycles = 3 * work.batch.size * work.rows.size * work.columns / lanes
    with code.parallel(grid, cycles) as (batch, piece, part):
        base = code.let(offset_at(work.batch, batch) + part * unit)
        for columns in code.piece_length(part, work.columns, unit):
            spans = [(at, min(lanes, columns - at)) for at in range(0, columns, lanes)]
            moments = _moments(work, code, source, base, piece, spans)
            for moment, vectors in enumerate(moments):
                for vector, (at, _) in zip(vectors, spans, strict=True):
                    store(vector, (moment, batch * work.pieces + piece, part * unit + at))


def _moments(
    work: Moments,
    code: KernelBuilder,
    source: Buffer,
    base: Expr,
    piece: Expr,
    spans: list[tuple[int, int]],
) -> tuple[list[Expr], list[Expr]]:
    height = work.rows.size // work.pieces
    zeros = [constant(0, "float32", width) for _, width in spans]

    def averages(add: Callable[[int, Expr, Expr], Expr]) -> list[Expr]:
        totals = [code.variable(zero) for zero in zeros]
        for group, length in code.chunks(height, GROUP_TERMS):
            partials = [code.variable(zero) for zero in zeros]
            with code.loop(length) as row:
                start = code.let(base + offset_at(work.rows, piece * height + group + row))
                for vector, (at, width) in enumerate(spans):
                    value = code.load(source, start + at, width)
                    partials[vector].set(add(vector, partials[vector].get(), value))
            for total, partial in zip(totals, partials, strict=True):
                total.set(total.get() + partial.get())
        return [code.let(t.get() / constant_like(t.get(), height)) for t in totals]

    def add_square(vector: int, total: Expr, value: Expr) -> Expr:
        deviation = code.let(value - means[vector])
        return multiply_add(deviation, deviation, total)

    means = averages(lambda _, total, value: total + value)
    return means, averages(add_square)
