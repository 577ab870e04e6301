"""The mean and variance of each column, for instance and group norm on channels-last memory."""

from collections.abc import Callable

from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    lanes_of,
    multiply_add,
    offset_at,
    piece_size,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, typical
from tvmdeploy.workloads.reductions import GROUP_TERMS, Moments

_VECTORS_PER_UNIT = 4


def emit_moments(work: Moments, code: KernelBuilder, source: Buffer, store: Store) -> None:
    lanes = code.machine.lanes("float32")
    unit = lanes * _VECTORS_PER_UNIT
    grid = (work.batch.size, work.pieces, ceil_div(work.columns, unit))
    size = work.batch.size * work.rows.size * work.columns
    with code.parallel(grid, 3 * typical(size) / lanes, size) as (batch, piece, part):
        base = code.let(offset_at(work.batch, batch) + part * unit)
        for columns in code.piece_length(part, work.columns, unit):
            for spans in code.vector_groups(columns, lanes, _VECTORS_PER_UNIT):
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
    spans: list[tuple[Expr, int]],
) -> list[list[Expr]]:
    pitch = ceil_div(work.rows.size, work.pieces)
    height = code.let(piece_size(piece, work.rows.size, pitch)) if work.is_weighted else pitch
    count = cast(height, "float32") if work.is_weighted else constant(pitch, "float32")
    zeros = [constant(0, "float32", width) for _, width in spans]

    def averages(add: Callable[[int, Expr, Expr], Expr]) -> list[Expr]:
        totals = [code.variable(zero) for zero in zeros]
        for group, length in code.pieces(height, GROUP_TERMS):
            partials = [code.variable(zero) for zero in zeros]
            with code.loop(length) as row:
                start = code.let(base + offset_at(work.rows, piece * pitch + group + row))
                for vector, (at, width) in enumerate(spans):
                    value = code.load(source, start + at, width)
                    partials[vector].set(add(vector, partials[vector].get(), value))
            for total, partial in zip(totals, partials, strict=True):
                total.set(total.get() + partial.get())
        return [code.let(t.get() / spread(count, lanes_of(t.get()))) for t in totals]

    def add_square(vector: int, total: Expr, value: Expr) -> Expr:
        deviation = code.let(value - means[vector])
        return multiply_add(deviation, deviation, total)

    means = averages(lambda _, total, value: total + value)
    moments = [means, averages(add_square)]
    if work.is_weighted:
        weight = count * constant(work.pieces, "float32") / constant(work.rows.size, "float32")
        moments.append([spread(weight, width) for _, width in spans])
    return moments
