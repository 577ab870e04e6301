"""What the loops of grouped attention for a few rows and for many have in common."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir import vector_math
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant_like,
    element_type,
    lanes_of,
    multiply_add,
    offset_at,
    spread,
)
from tvmdeploy.backends.tir.halves import load_as
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import round_up
from tvmdeploy.workloads.grouped_attention import GroupedAttention
from tvmdeploy.workloads.products import Matrices

Factors = tuple[Iterable[Expr], Iterable[Expr]]  # each row's weight, and the vectors of a value


@dataclass(frozen=True)
class GroupedConfig:
    few_rows: int  # up to so many rows go one at a time
    few_keys: int  # the keys of a block for those
    many_keys: int  # and for tiles of queries
    pieces: int  # a shared head's work is cut into so many units, or a multiple of that


class Visible(NamedTuple):
    """The keys that a row may see. If it `is_plain`, the bias is 0 for all of them."""

    first: Expr
    stop: Expr
    is_plain: Expr


class Rows(NamedTuple):
    """Keys or values as they are stored."""

    buffer: Buffer
    layout: Matrices

    def start(self, head: Expr, key: Expr) -> Expr:
        return offset_at(self.layout.batch, head) + key * self.layout.rows.inner_stride


class GroupedLoops:
    def __init__(
        self, code: CpuBuilder, work: GroupedAttention, config: GroupedConfig, buffers: list[Buffer]
    ) -> None:
        self.code, self.work, self.config, self.buffers = code, work, config, buffers
        self.keys, self.values = Rows(buffers[1], work.keys), Rows(buffers[2], work.values)
        self.lanes = code.machine.lanes("float32")
        self.padded_width = round_up(work.width, self.lanes)

    def visible(self, row: Expr) -> Visible:
        code, work = self.code, self.work
        if work.bias is None:
            return Visible(as_index(0), as_index(work.length), True)
        first, stop, zeros = (
            code.let(code.load(buffer, row * work.range_stride)) for buffer in self.buffers[4:7]
        )
        return Visible(first, stop, tirx.EQ(zeros, stop - first))

    def start_in(self, matrices: Matrices, head: Expr, row: Expr) -> Expr:
        return self.code.let(offset_at(matrices.batch, head) + offset_at(matrices.rows, row))

    def read(self, buffer: Buffer, index: Expr, count: int) -> Expr:
        """A whole float32 vector, with zeros after `count` elements."""
        return self.code.let(widen(load_as(self.code, "float32", buffer, index, count), self.lanes))

    def prefetch(self, buffer: Buffer, index: Expr, count: int) -> None:
        item_bytes = np.dtype(element_type(self.code.load(buffer, 0))).itemsize
        for at in range(0, count, CACHE_LINE_BYTES // item_bytes):
            self.code.prefetch(buffer, index + at)

    def capped(self, score: Expr) -> Expr:
        if not self.work.cap:
            return score
        return vector_math.tanh(self.code, self.code.let(score)) * constant_like(
            score, self.work.cap
        )

    def mix(
        self,
        sums: Buffer,
        starts: Sequence[Expr],
        decays: Sequence[Expr],
        vectors: int,
        count: Expr,
        factors: Callable[[Expr], Factors],
    ) -> None:
        """Decay a tile of sums, and add `factors(key)`: each row's weight, times the value.

        The longer of the two is loaded as it is used, or the tile would not stay in registers.
        """
        code, lanes = self.code, self.lanes
        places = [[start + v * lanes for v in range(vectors)] for start in starts]
        tile = [
            [code.variable(code.load(sums, place, lanes) * spread(decay, lanes)) for place in row]
            for row, decay in zip(places, decays, strict=True)
        ]
        is_wide = vectors > len(starts)
        lines = list(zip(*tile, strict=True)) if is_wide else tile
        for first, steps in code.chunks(count, 2):
            for step in range(steps):
                streamed, held = factors(first + step)[:: -1 if is_wide else 1]
                held = list(held)
                for one, line in zip(streamed, lines, strict=True):
                    for other, total in zip(held, line, strict=True):
                        total.set(multiply_add(one, other, total.get()))
        for row_places, row in zip(places, tile, strict=True):
            for place, total in zip(row_places, row, strict=True):
                code.store(sums, place, total.get())

    def finish(
        self, store: Store, head: Expr, row: Expr, total: Expr, sums: Callable[[Expr, int], Expr]
    ) -> None:
        """Divide by the total weight. It is 0 or NaN where the softmax is NaN."""
        code = self.code
        factor = code.let(tirx.Div(constant_like(total, 1), total))
        for at, count in code.chunks(self.work.width, self.lanes):
            result = code.let(sums(at, count) * spread(factor, count))
            if self.work.zeroes_nan:
                is_number = spread(total, lanes_of(result)) > constant_like(result, 0)
                result = tirx.Select(is_number, result, constant_like(result, 0))
            store(result, (head, row, at))
