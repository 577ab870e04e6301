"""How attention reads keys and values: packed into panels, or in place for a few queries."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.attention import TiledAttention, stack_start
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    multiply_add,
    offset_at,
    quotient,
    remainder,
    shuffle,
)
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.backends.tir.transpose import transpose, widen
from tvmdeploy.sizes import Size, ceil_div, fixed, round_up, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import TileShape

_MAX_PREFETCHED_KEYS = 4


class Source(NamedTuple):
    """A matrix from `start` on, whose columns lie `stride` apart."""

    buffer: Buffer
    start: Expr
    rows: Access
    stride: Size
    may_transpose: bool

    @property
    def is_transposed(self) -> bool:
        return self.may_transpose and self.stride not in (0, 1) and self.rows.is_contiguous


def pack_panels(code: KernelBuilder, matrix: Source, panels: Panels, packed: Buffer) -> None:
    """Pack one matrix into the layout of `Panels.packed`."""
    source, start, rows, stride, _ = matrix
    lanes, depth = panels.shape.lanes, rows.size
    for first, columns in code.chunks(panels.columns, panels.shape.columns):
        pitch = round_up(columns, lanes)
        if not matrix.is_transposed:
            with code.loop(depth) as row:
                line = code.let(start + offset_at(rows, row) + first * stride)
                for at, width in code.chunks(columns, lanes):
                    vector = widen(code.load(source, line + at * stride, width, stride), lanes)
                    code.store(packed, first * depth + row * pitch + at, vector)
            continue
        for at, width in code.chunks(columns, lanes):
            for row, count in code.chunks(depth, lanes):
                corner = code.let(start + row + (first + at) * stride)
                lines = [code.load(source, corner + c * stride, count) for c in range(width)]
                for step, vector in enumerate(transpose(code, lines, lanes)):
                    code.store(packed, first * depth + (row + step) * pitch + at, vector)


def pack_open_panels(
    code: KernelBuilder, matrix: Source, columns: Expr, shape: TileShape, packed: Buffer
) -> None:
    """The same for a number of `columns` that only a run knows. The last one fills its panel."""
    source, start, rows, stride, _ = matrix
    lanes, depth = shape.lanes, rows.size
    panels = quotient(columns + (shape.columns - 1), shape.columns)
    with code.loop(panels * shape.vectors) as vector:
        panel, at = quotient(vector, shape.vectors), remainder(vector, shape.vectors) * lanes
        corner = code.let(panel * (shape.columns * depth) + at)
        first = code.let(tirx.min(vector * lanes, columns - 1))
        line, left = code.let(start + first * stride), code.let(tirx.min(columns - first, lanes))
        if matrix.is_transposed:
            with code.partial(left):
                starts = [code.let(line + code.lane(lane) * stride) for lane in range(lanes)]
            for row, count in code.chunks(depth, lanes):
                lines = [code.load(source, each + row, count) for each in starts]
                for step, value in enumerate(transpose(code, lines, lanes)):
                    code.store(packed, corner + (row + step) * shape.columns, value)
        else:
            for _ in code.vectors(left, lanes):
                with code.loop(depth) as row:
                    value = code.load(source, line + offset_at(rows, row), lanes, stride)
                    with code.partial(None):
                        code.store(packed, corner + row * shape.columns, value)


def prefetch_head(
    code: KernelBuilder, work: TiledAttention, buffers: list[Buffer], head: Expr, row: Expr
) -> None:
    """Fetch one query's share of a head. Its short, distant rows defeat the hardware's guesses."""
    queries, share = work.queries, typical(ceil_div(work.length, work.rows))
    if work.heads == 1 or share > _MAX_PREFETCHED_KEYS:
        return
    start = offset_at(queries.batch, head) + offset_at(queries.rows, row)
    _prefetch_features(code, buffers[0], start, queries.columns)
    prefetch_keys(code, work, buffers, head, [row * share + step for step in range(share)])


def prefetch_keys(
    code: KernelBuilder, work: TiledAttention, buffers: list[Buffer], head: Expr, keys: list[Expr]
) -> None:
    """Fetch the numbered keys of a head, and their values."""
    of_keys, of_values = work.keys.matrices, work.values.matrices
    for key in keys:
        start = stack_start(work.keys, head) + offset_at(of_keys.columns, key)
        _prefetch_features(code, buffers[1], start, of_keys.rows)
        start = stack_start(work.values, head) + offset_at(of_values.rows, key)
        _prefetch_features(code, buffers[2], start, of_values.columns)


def _prefetch_features(code: KernelBuilder, buffer: Buffer, start: Expr, features: Access) -> None:
    if features.is_contiguous:
        start = code.let(start)
        for at in range(0, fixed(features.size), CACHE_LINE_BYTES // 4):
            code.prefetch(buffer, start + at)


def dot_products(
    code: KernelBuilder,
    left: Buffer,
    start: Expr,
    right: Buffer,
    starts: Sequence[Expr],
    depth: int,
    lanes: int,
) -> Expr:
    """A vector of one contiguous row's products with up to `lanes` others."""
    zero = constant(0, "float32", lanes)
    totals = [code.variable(zero) for _ in starts]
    for at, count in code.chunks(depth, lanes):
        row = code.let(widen(code.load(left, start + at, count), lanes))
        for total, other in zip(totals, starts, strict=True):
            column = widen(code.load(right, other + at, count), lanes)
            total.set(multiply_add(row, column, total.get()))
    # Adding neighbouring lanes halves the vectors, until each lane holds one whole sum.
    vectors = [total.get() for total in totals] + [zero] * (lanes - len(totals))
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.let(shuffle(pair, evens) + shuffle(pair, odds)) for pair in pairs]
    return vectors[0]
