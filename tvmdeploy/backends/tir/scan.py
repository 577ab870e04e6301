"""Running sums and products along one axis, with a vector of columns for each parallel unit."""

from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import offset_at
from tvmdeploy.backends.tir.reductions import combine, identity
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div, product, typical
from tvmdeploy.workloads.reductions import Scan


def emit_scan(work: Scan, code: KernelBuilder, source: Buffer, store: Store) -> None:
    lanes = code.machine.lanes(work.dtype)
    grid = (work.outer.size, ceil_div(work.columns, lanes))
    steps = product(grid) * work.along.size
    with code.parallel(grid, 4 * typical(steps), steps) as (row, part):
        start = code.let(offset_at(work.outer, row) + part * lanes)
        for columns in code.piece_length(part, work.columns, lanes):
            for _, width in code.vectors(columns, lanes):
                total = code.variable(identity(work.function, work.dtype, width))
                with code.loop(work.along.size) as at:
                    value = code.load(source, start + offset_at(work.along, at), width)
                    total.set(combine(code, work.function, total.get(), value))
                    store(total.get(), (row, at, part * lanes))
