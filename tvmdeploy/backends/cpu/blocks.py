"""Blocks of row tiles that meet each panel of weights in turn, for rows that only a run knows."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, quotient
from tvmdeploy.backends.tir.tile import Prefetch
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import Size, ceil_div, is_open


def even_block(tiles: Size, most: Size) -> Size:
    """The length of blocks that are about equal. The last is never empty."""
    if most == 1:
        return 1
    blocks = ceil_div(tiles, most)
    return (tiles + blocks - 1) // blocks


def block_knob(tiles: Size, most: int) -> int:
    """What a configuration says of such blocks. A run evens out those of open rows."""
    return capped(tiles if is_open(tiles) else even_block(tiles, most), most)


def prepared_panels(
    code: CpuBuilder,
    grid: tuple[Size, Size],
    cost: tuple[float, Size],
    floats: int,
    prepare: Callable[[Expr, Buffer], None],
) -> Iterator[tuple[Expr, Expr, Buffer]]:
    """Yield each (block, panel) of the grid, and the workspace that `prepare` filled for the block.

    Threads take whole blocks if there are many. They share the panels of a single one, which each
    then prepares for itself. `cost` holds the cycles and the work, as for `parallel`.
    """
    blocks, panels = grid
    with code.shares(blocks * panels, *cost) as (start, stop):
        prepared = code.workspace("float32", floats)
        with code.loop(stop, start) as unit:
            block, panel = code.unravel(unit, grid)
            with code.when(tirx.any(as_index(panel) == 0, unit == start)):
                prepare(block, prepared)
            yield block, panel, prepared


def share_of_panel(
    code: CpuBuilder, start: Expr, sides: tuple[int, int], turn: Expr, turns: int | Expr
) -> Prefetch:
    """What one of `turns` tiles fetches of the panel at `start`, of (depth, columns)."""
    depth, columns = sides
    if isinstance(turns, int):
        step = ceil_div(columns, turns)
        return Prefetch(start + turn * (step * depth), step)
    step = code.let(as_index(quotient(turns + (columns - 1), turns)))
    return Prefetch(code.let(start + turn * step * depth), step, longest_share(code, columns))


def longest_share(code: CpuBuilder, columns: int) -> int:
    """A single tile reads the weights in one run, which x86 follows by itself."""
    return columns if code.machine.is_arm else ceil_div(columns, 2)
