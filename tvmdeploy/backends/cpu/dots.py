"""Products with a side too short to fill a vector, whose vectors lie along the depth instead."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.matrices import walk_both
from tvmdeploy.backends.size_range import fastest_over_range
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    constant_like,
    lanes_of,
    multiply_add,
    narrow,
    offset_at,
    piece_size,
    shuffle,
)
from tvmdeploy.backends.tir.halves import load_as
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import MAX_ROWS, RowTiles, capped
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Size, ceil_div, fixed, is_open, typical
from tvmdeploy.workloads.products import Dots, Matrices


@dataclass(frozen=True)
class DotsConfig:
    rows: int
    columns: int
    prefetch: bool  # of the next tile of the longer side


class CpuDots(Dots, CpuTemplate):
    @property
    def _is_tall(self) -> bool:
        return capped(self.left.rows.size, MAX_ELEMENTS) >= capped(self.columns, MAX_ELEMENTS)

    @property
    def _run(self) -> int:
        return fixed(self.depth_axes[-1][0])

    def _lanes(self, machine: Machine) -> int:
        return min(machine.lanes("float32"), 1 << (self._run.bit_length() - 1))

    def default_config(self, machine: Machine) -> DotsConfig:
        return fastest_over_range(self, machine, [self.left.rows.size, self.columns])

    def configs(self, machine: Machine) -> list[DotsConfig]:
        longer, depth = self.left.rows if self._is_tall else self.right.rows, typical(self.depth)
        streams = longer.is_linear and typical(longer.inner_stride) >= depth
        is_large = typical(self.left.batch.size * longer.size) * depth * 4 > machine.l2_bytes
        return [
            DotsConfig(rows, columns, prefetch)
            for rows in range(1, capped(self.left.rows.size, MAX_ROWS) + 1)
            for columns in range(1, capped(self.columns, MAX_ROWS) + 1)
            if rows * columns + min(rows, columns) + 1 <= machine.registers
            for prefetch in ((is_large, not is_large) if streams else (False,))
        ]

    def estimate(self, config: DotsConfig, machine: Machine) -> float:
        run, lanes = self._run, self._lanes(machine)
        rows, columns = typical(self.left.rows.size), typical(self.columns)
        steps = typical(self.depth) // run * (ceil_div(run, lanes) + 0.5 * (run % lanes > 0))
        # Many cores run 64 bytes as two halves, which favours a register tile that is narrower.
        each = 0.8 if lanes == 16 and min(rows, columns) <= 8 else 0.5
        total = 0.0
        for count, height in RowTiles(rows, config.rows).runs:
            whole, rest = divmod(columns, config.columns)
            for repeats, width in ((whole, config.columns), (rest > 0, rest)):
                loads = height + width
                step = max(height * width * each, loads * each, 4) + 0.1 * loads
                stores = height * (3 + 2 * width.bit_count())
                finish = 20 + 2 * loads + 2 * height * width + stores
                total += count * repeats * (steps * step + finish)
        return typical(self.left.batch.size) * total

    def emit(
        self, code: CpuBuilder, config: DotsConfig, buffers: list[Buffer], store: Store
    ) -> None:
        tiles, lanes = RowTiles(self.left.rows.size, config.rows), self._lanes(code.machine)
        # The longer side is the outer loop, so it is read once.
        counts = [tiles.count, ceil_div(self.columns, config.columns)]
        turn = 1 if self._is_tall else -1
        grid = (self.left.batch.size, *counts[::turn])
        with code.parallel(grid, self.estimate(config, code.machine), self.flops) as (
            batch,
            *place,
        ):
            tile, piece = place[::turn]
            for row, height, step in self._rows(code, tiles, tile):
                rows = _offsets(code, self.left, batch, row, height, step)
                for column, width in _pieces(code, piece, self.columns, config.columns):
                    columns = _offsets(code, self.right, batch, column, width, config.columns)
                    for at, sums in enumerate(self._multiply(code, config, buffers, rows, columns)):
                        for first in range(0, width, lanes):
                            totals = _sum_each(code, sums[first : first + lanes])
                            store(totals, (batch, row + at, column + first))

    def _rows(
        self, code: CpuBuilder, tiles: RowTiles, tile: Expr
    ) -> Iterator[tuple[Expr, int, int]]:
        """The first row, the height, and the `step` for `_offsets`."""
        if not tiles.is_fixed:
            return ((*each, tiles.limit) for each in _pieces(code, tile, tiles.rows, tiles.limit))
        row, (step, *others) = code.let(tiles.first_row(tile)), tiles.possible_heights
        return ((row, height, 0 if others else step) for height in tiles.heights(code, tile))

    def _multiply(
        self,
        code: CpuBuilder,
        config: DotsConfig,
        buffers: list[Buffer],
        rows: list[Expr],
        columns: list[Expr],
    ) -> list[list[Expr]]:
        """For each row and column, a vector whose lanes add up to their product."""
        *outer, _ = self.depth_axes
        lanes = self._lanes(code.machine)
        sums = [[code.variable(constant(0, "float32", lanes)) for _ in columns] for _ in rows]
        starts = (rows, columns)

        def load(side: int, which: int, offset: Expr, count: int) -> Expr:
            # The end of a run is loaded whole, and the lanes that came before are cleared.
            seen = lanes - count
            at = starts[side][which] + offset - seen
            if config.prefetch and side == (0 if self._is_tall else 1):
                tile = len(starts[side]) * (self.left, self.right)[side].rows.inner_stride
                code.prefetch(buffers[side], at + tile)
            vector = load_as(code, "float32", buffers[side], at, lanes)
            if not seen:
                return vector
            picks = [lane + lanes * (lane < seen) for lane in range(lanes)]
            return code.let(shuffle([vector, constant_like(vector, 0)], picks))

        # The shorter side waits in registers while the longer one passes.
        short, long = (0, 1) if len(rows) <= len(columns) else (1, 0)
        for offsets in walk_both(code, outer):
            for start, count in code.chunks(self._run, lanes):
                held = [
                    load(short, i, offsets[short] + start, count) for i in range(len(starts[short]))
                ]
                for j in range(len(starts[long])):
                    passing = load(long, j, offsets[long] + start, count)
                    for i, waiting in enumerate(held):
                        total = sums[i][j] if short == 0 else sums[j][i]
                        total.set(multiply_add(waiting, passing, total.get()))
        return [[code.let(total.get()) for total in row] for row in sums]


def _pieces(code: CpuBuilder, piece: Expr, count: Size, size: int) -> Iterator[tuple[Expr, int]]:
    """The start and length of the numbered piece, or of its parts if it is an open count's rest."""
    first = code.let(piece * size)
    if not is_open(count):
        return ((first, length) for length in code.piece_length(piece, count, size))
    parts = code.chunks(piece_size(piece, count, size), size)
    return ((code.let(first + start), length) for start, length in parts)


def _offsets(
    code: CpuBuilder, matrices: Matrices, batch: Expr, first: Expr, count: int, step: int
) -> list[Expr]:
    """The offsets of `count` rows from `first`, which cross no multiple of a non-zero `step`."""
    rows = matrices.rows
    base = offset_at(matrices.batch, batch)
    if rows.is_linear or (step and rows.dims[-1][0] % step == 0):
        start = code.let(base + offset_at(rows, first))
        return [start + row * rows.inner_stride for row in range(count)]
    return [code.let(base + offset_at(rows, first + row)) for row in range(count)]


def _sum_each(code: CpuBuilder, vectors: list[Expr]) -> Expr:
    """One vector of the sums of their lanes, by adding neighbouring lanes of pairs of vectors."""
    count = len(vectors)
    for _ in range(lanes_of(vectors[0]).bit_length() - 1):
        if len(vectors) > 1 and len(vectors) % 2:
            vectors = [*vectors, constant_like(vectors[0], 0)]
        pairs = [vectors[at : at + 2] for at in range(0, len(vectors), 2)]
        lanes = sum(map(lanes_of, pairs[0]))
        vectors = [
            code.let(shuffle(pair, range(0, lanes, 2)) + shuffle(pair, range(1, lanes, 2)))
            for pair in pairs
        ]
    return narrow(vectors[0], count)
