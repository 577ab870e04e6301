"""The register tile of a matrix product in half arithmetic.

A half has 11 bits, so a long sum stops growing. Short runs of products are added up in half, and
each run's sum is then added to a float.
"""

import math
from collections.abc import Iterator, Sequence

from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.builder import Variable
from tvmdeploy.kernels.cpu.tile import TileOperands
from tvmdeploy.kernels.expressions import Expr, cast, constant, multiply_add, shuffle, spread
from tvmdeploy.kernels.opencl.builder import OpenClBuilder

_MAX_HALF_TERMS = 32
_UNROLL = 4


def multiply_half_tile(
    code: OpenClBuilder, operands: TileOperands, vectors: int, lanes: int
) -> list[list[Expr]]:
    """The products of some rows with one packed panel, as float32 [row][vector]."""
    code.computes_in_half = True

    def zeros(dtype: str) -> list[list[Variable]]:
        zero = constant(0, dtype, lanes)
        return [[code.variable(zero) for _ in range(vectors)] for _ in operands.row_offsets]

    totals = zeros("float32")
    for offset, done, run in _runs(code, operands.depth):
        partials = zeros("float16")
        _add_run(code, operands, partials, lanes, (offset, done), run)
        for row_totals, row_partials in zip(totals, partials, strict=True):
            for total, partial in zip(row_totals, row_partials, strict=True):
                total.set(total.get() + cast(partial.get(), "float32"))
    return [[code.let(total.get()) for total in row] for row in totals]


def _runs(
    code: OpenClBuilder, depth: Access
) -> Iterator[tuple[Expr, Expr, Sequence[tuple[int, int]]]]:
    """Yield (offset in the row, terms before, dimensions) inside loops over the short runs."""
    dims = depth.dims or ((1, 1),)
    sizes = [length for length, _ in dims]
    cut = next(at for at in range(len(dims)) if math.prod(sizes[at + 1 :]) <= _MAX_HALF_TERMS)
    outer, (length, stride), inner = Access(dims[:cut]), dims[cut], dims[cut + 1 :]
    terms = math.prod(sizes[cut + 1 :])
    with code.loop(outer.size) as turn:
        for start, count in code.chunks(length, _MAX_HALF_TERMS // terms):
            offset = code.let(outer.offset(turn) + start * stride)
            yield offset, code.let((turn * length + start) * terms), [(count, stride), *inner]


def _add_run(
    code: OpenClBuilder,
    operands: TileOperands,
    sums: list[list[Variable]],
    lanes: int,
    corner: tuple[Expr, Expr],
    run: Sequence[tuple[int, int]],
) -> None:
    outer, (length, stride) = Access.of(run[:-1]), run[-1]
    with code.loop(outer.size) as turn:
        for start, steps in code.chunks(length, _UNROLL):
            offset = code.let(corner[0] + outer.offset(turn) + start * stride)
            lefts = [
                code.let(code.load_stored(operands.left, row + offset, steps, stride))
                for row in operands.row_offsets
            ]
            depth = corner[1] + turn * length + start
            panel = code.let(operands.panel_offset + depth * operands.pitch)
            for step in range(steps):
                for v, column in enumerate(zip(*sums, strict=True)):
                    place = panel + (step * operands.pitch + v * lanes)
                    right = code.let(code.load_stored(operands.packed, place, lanes))
                    for left, total in zip(lefts, column, strict=True):
                        factor = spread(shuffle([left], [step]), lanes)
                        total.set(multiply_add(factor, right, total.get()))
