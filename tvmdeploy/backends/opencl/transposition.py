"""Element-wise work whose operands lie in another order than its result.

A work-item turns a small block round in its registers, so that it loads and stores whole vectors.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvmdeploy.backends.opencl.builder import OpenClBuilder
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir.expressions import Expr, as_index, shuffle
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import Size, at_most, ceil_div

_SIDE = 4
_BLOCKS_PER_LINE = CACHE_LINE_BYTES // 4 // _SIDE


@dataclass(frozen=True)
class Transposition:
    """The rows are counted by `axis`, along which the operands in `turned` are contiguous."""

    store: Store
    axis: int
    turned: Sequence[int]

    @staticmethod
    def of(store: Store) -> "Transposition | None":
        along = {
            operand: strides.index(1)
            for operand in store.loaded_operands
            if 1 in (strides := _strides(store, operand)) and not at_most(strides[-1], 1)
        }
        if not along:
            return None
        axis = next(iter(along.values()))
        return Transposition(store, axis, [each for each in along if along[each] == axis])

    def emit(self, code: OpenClBuilder, work_group: int) -> None:
        *outer, columns = (axis.size for axis in self.store.axes[-1])
        rows = outer[self.axis]
        blocks = ceil_div(rows, _SIDE)
        # Neighbours first use up a cache line of the operand, and then go along the result.
        together = capped(blocks, _BLOCKS_PER_LINE)
        outer[self.axis] = ceil_div(blocks, together)
        grid = (*outer, ceil_div(columns, _SIDE), together)
        with code.items(grid, work_group) as (*corner, across, member):
            down = code.let(corner[self.axis] * together + member)
            corner[self.axis] = code.let(down * _SIDE)
            corner.append(code.let(across * _SIDE))
            with code.when(blocks % together == 0 or as_index(down) < blocks):
                for height in _sides(code, down, rows):
                    for width in _sides(code, across, columns):
                        if isinstance(height, int) and isinstance(width, int):
                            self._emit_block(code, corner, height, width)
                            continue
                        with code.loop(height) as row, code.loop(width) as column:
                            self.store(None, self._index(corner, row, column), 1)

    def _index(self, corner: Sequence[Expr], row: Expr, column: Expr) -> list[Expr]:
        place = [*corner[:-1], corner[-1] + column]
        place[self.axis] += row
        return place

    def _emit_block(
        self, code: OpenClBuilder, corner: Sequence[Expr], height: int, width: int
    ) -> None:
        index = partial(self._index, corner)
        lines = {
            each: [code.let(self.store.load(each, index(0, at), height)) for at in range(width)]
            for each in self.turned
        }
        places = list(itertools.product(range(height), range(width)))
        lanes = _SIDE if self._rows_adjoin(width) else width
        for start in range(0, len(places), lanes):
            own = places[start : start + lanes]
            picks = [column * height + row for row, column in own]
            given = {each: shuffle(vectors, picks) for each, vectors in lines.items()}
            self.store(None, index(*own[0]), len(own), given)

    def _rows_adjoin(self, width: int) -> bool:
        """Whether a vector may run on into the next row, in the result and the other operands."""
        others = [each for each in range(len(self.store.axes)) if each not in self.turned]
        strides = (_strides(self.store, each) for each in others)
        return all(own[self.axis] == width * own[-1] for own in strides)


def _sides(code: OpenClBuilder, block: Expr, count: Size) -> Iterator[Expr]:
    """Branch on the length of the numbered block. An open edge's is an expression."""
    for length in code.piece_length(block, count, _SIDE):
        if isinstance(length, int):
            yield length
            continue
        with code.when(length >= _SIDE):
            yield _SIDE
        with code.when(length < _SIDE):
            yield length


def _strides(store: Store, operand: int) -> list[Size]:
    return [axis.inner_stride for axis in store.axes[operand]]
