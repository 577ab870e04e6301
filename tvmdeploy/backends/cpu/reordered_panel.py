"""A panel of weights in the order that `byte_orders` found for it, and the tiles that it meets."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.byte_orders import BLOCK, PANEL
from tvmdeploy.backends.cpu.integer_dots import (
    add_word_pairs,
    as_type,
    byte_pair_products,
    shuffle_bytes,
)
from tvmdeploy.backends.cpu.integer_tiles import Sums
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    quotient,
    reinterpret,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.tile import odd_lines
from tvmdeploy.sizes import ceil_div, fixed, round_up
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES, TileShape

TILE = TileShape(4, 2, 8)
BLOCK_STEPS = BLOCK // DOT_BYTES


@dataclass(frozen=True)
class PanelPlaces:
    """Where things lie in a thread's workspace, in 32-bit elements.

    A panel's steps are in two lists. The joined ones come first. The others start at `depth`, and
    have room for each to be split in two. The weights of the lists, [entry, column], start at 0.
    """

    depth: int  # in steps of four bytes

    @property
    def row_pitch(self) -> int:
        return odd_lines(self.depth)

    @property
    def rows(self) -> int:
        """The reordered rows of the current tile."""
        return 3 * self.depth * PANEL

    @property
    def orders(self) -> int:
        """A byte for each of the depth."""
        return self.rows + TILE.rows * self.row_pitch

    @property
    def steps(self) -> int:
        """For each entry of the lists, the step of the reordered rows that it meets."""
        return self.orders + self.depth

    @property
    def ends(self) -> int:
        """Of the two lists."""
        return self.steps + 3 * self.depth

    @property
    def size(self) -> int:
        return self.ends + 2


class ReorderedPanel:
    def __init__(self, code: CpuBuilder, workspace: Buffer, places: PanelPlaces) -> None:
        self._code, self._workspace, self._at = code, workspace, places

    def _load(self, index: Expr, lanes: int = 1) -> Expr:
        return self._code.opaque(
            reinterpret(self._code.load(self._workspace, index, lanes), "int32")
        )

    def _store(self, index: Expr, value: Expr) -> None:
        code = self._code
        code.store(self._workspace, index, as_type(code.opaque(as_index(value)), "float32"))

    def fill(self, packed: Buffer, columns: int, panel: Expr) -> None:
        """`packed` holds the panels of all the columns, then their `order_table`."""
        code, at, depth = self._code, self._at, self._at.depth
        blocks = depth // BLOCK_STEPS
        table = depth * round_up(columns, PANEL) + panel * (2 * blocks + ceil_div(blocks, 4))
        table, start = code.let(table), code.let(panel * (depth * PANEL))
        joined_end, end = code.variable(as_index(0)), code.variable(as_index(depth))
        with code.loop(code.rolled(blocks)) as block:
            nibbles = code.let(as_type(code.load(packed, table + 2 * block, 2), "uint8"))
            halves = [nibbles & constant_like(nibbles, 15), nibbles >> constant_like(nibbles, 4)]
            order = code.let(shuffle([code.let(half) for half in halves], range(BLOCK)))
            self._store(at.orders + block * BLOCK_STEPS, order)
            kinds = code.load(packed, table + 2 * blocks + (block >> 2)) >> (block & 3) * 8
            joined, split = code.opaque(kinds & 3), code.opaque(kinds >> 2 & 63)
            entries = []
            for half in range(2):
                is_joined = code.let(joined > half)
                first = code.opaque(tirx.Select(is_joined, joined_end.get(), end.get()))
                joined_end.set(joined_end.get() + 2 * cast(is_joined, "int32"))
                end.set(end.get() + 2 - 2 * cast(is_joined, "int32"))
                entries += [first, first + 1]
            for step, entry in enumerate(entries):
                self._store(at.steps + entry, block * BLOCK_STEPS + step)
            self._reorder_block(packed, start + block * (BLOCK_STEPS * PANEL), order, entries)
            with code.loop(split) as done:
                self._split(code.opaque(end.get() - 1 - 2 * done), code.opaque(end.get()))
                end.set(end.get() + 1)
        self._store(at.ends, joined_end.get())
        self._store(at.ends + 1, end.get())

    def _reorder_block(self, packed: Buffer, start: Expr, order: Expr, entries: list[Expr]) -> None:
        code = self._code
        order = code.let(shuffle([order], [*range(BLOCK)] * 2))
        for column in range(0, PANEL, TILE.lanes):
            places = (start + (step * PANEL + column) for step in range(BLOCK_STEPS))
            by_step = [code.let(code.load(packed, place, TILE.lanes)) for place in places]
            by_column = [shuffle_bytes(code, each, order) for each in _transposed(code, by_step)]
            for entry, vector in zip(entries, _transposed(code, by_column), strict=True):
                self._store(entry * PANEL + column, vector)

    def _split(self, entry: Expr, new: Expr) -> None:
        """The second weight of each pair moves to a new entry."""
        self._store(self._at.steps + new, self._load(self._at.steps + entry))
        for column in range(0, PANEL, TILE.lanes):
            both = self._load(entry * PANEL + column, TILE.lanes)
            first = self._code.let(both & constant_like(both, 0x00FF00FF))
            self._store(entry * PANEL + column, first)
            self._store(new * PANEL + column, both ^ first)

    def multiply(
        self, left: Buffer, rows: Sequence[Expr], depth: Access, first: list[Expr]
    ) -> Sums:
        """The sums of each of these rows, which start from the vectors of `first`."""
        code, at = self._code, self._at
        self._reorder_rows(left, rows, depth)
        sums = [[code.variable(vector) for vector in first] for _ in rows]
        ones = constant(1, "int16", 2 * TILE.lanes)

        def add(entry: Expr, count: int) -> None:
            step, columns = self._load(at.steps + entry), range(0, PANEL, TILE.lanes)[: len(first)]
            weights = [
                [self._load((entry + n) * PANEL + column, TILE.lanes) for column in columns]
                for n in range(count)
            ]
            for row, totals in enumerate(sums):
                words = []
                for n, vectors in enumerate(weights):
                    group = self._load(step + (at.rows + row * at.row_pitch + n))
                    group = code.let(spread(group, TILE.lanes))
                    words.append([code.let(byte_pair_products(code, group, v)) for v in vectors])
                for total, one, *other in zip(totals, *words, strict=True):
                    total.set(add_word_pairs(code.machine, total.get(), sum(other, one), ones))

        with code.loop(code.opaque(self._load(at.ends) >> 1)) as pair:
            add(2 * pair, 2)
        with code.loop(self._load(at.ends + 1), at.depth) as entry:
            add(entry, 1)
        return [[code.let(total.get()) for total in totals] for totals in sums]

    def _reorder_rows(self, left: Buffer, rows: Sequence[Expr], depth: Access) -> None:
        code, at, run = self._code, self._at, fixed(depth.dims[-1][0])
        with ExitStack() as loops:
            offset: Expr = 0
            done: Expr = 0
            for length, stride in depth.dims[:-1]:
                counter = loops.enter_context(code.loop(code.rolled(length)))
                offset, done = offset + counter * stride, done * length + counter
            for start, count in code.chunks(run, 2 * BLOCK):
                step = done * (run // DOT_BYTES) + quotient(start, DOT_BYTES)
                order = as_type(self._load(at.orders + step, count // DOT_BYTES), "uint8")
                for row, first in enumerate(rows):
                    given = code.load(left, first + offset + start, count)
                    self._store(
                        at.rows + row * at.row_pitch + step, shuffle_bytes(code, given, order)
                    )


def _transposed(code: CpuBuilder, vectors: list[Expr]) -> list[Expr]:
    """Of four vectors, each half of four lanes by itself."""

    def interleaved(first: int, second: int, picks: tuple[int, ...]) -> Iterator[Expr]:
        for side in (0, 2):
            lanes = [half + side + pick for half in (0, 4) for pick in picks]
            yield code.let(shuffle([vectors[first], vectors[second]], lanes))

    vectors = [each for at in (0, 2) for each in interleaved(at, at + 1, (0, 8, 1, 9))]
    return [each for at in (0, 1) for each in interleaved(at, at + 2, (0, 1, 8, 9))]
