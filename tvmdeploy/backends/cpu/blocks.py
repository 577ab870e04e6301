"""Blocks of row tiles that meet each panel of weights in turn, for rows that only a run knows."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tvmdeploy.backends.cpu.builder import PARALLEL_TASKS, CpuBuilder
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    quotient,
    reinterpret,
    remainder,
)
from tvmdeploy.backends.tir.tile import Prefetch
from tvmdeploy.backends.tir.tiling import capped
from tvmdeploy.sizes import Size, ceil_div, is_open

_NOTE_FLOATS = 2
# TVM puts a smaller workspace on the stack, where it would not last from one share to the next.
_MIN_FLOATS = 1024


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
    visitors = code.stack_array("uint64", PARALLEL_TASKS)
    with code.loop(PARALLEL_TASKS) as slot:
        code.store(visitors, slot, constant(0, "uint64"))
    with code.shares(blocks * panels, *cost) as (start, stop):
        prepared = code.workspace("float32", max(floats + _NOTE_FLOATS, _MIN_FLOATS))
        held = code.variable(_block_left_in(code, prepared, floats, visitors))
        with code.loop(stop, start) as unit:
            block, panel = code.unravel(unit, grid)
            with code.when(tirx.NE(held.get(), as_index(block))):
                prepare(block, prepared)
                held.set(as_index(block))
            yield block, panel, prepared
        slot = code.let(remainder(as_index(start), PARALLEL_TASKS))
        for at, number in enumerate([slot, held.get()]):
            code.store(prepared, floats + at, reinterpret(number, "float32"))
        code.store(visitors, slot, _address(code, prepared))


def _block_left_in(code: CpuBuilder, workspace: Buffer, at: int, visitors: Buffer) -> Expr:
    """The block that this thread's previous share prepared, or -1.

    A thread runs many shares, and gets the same workspace for each. A share leaves a note at its
    end: a slot of `visitors`, and its last block. The note counts only if that slot holds the
    workspace's address, since `visitors` starts empty in each call and anything older is garbage.
    """
    slot, block = (reinterpret(code.load(workspace, at + n), "int32") for n in range(2))
    visitor = code.load(visitors, code.opaque(slot) & (PARALLEL_TASKS - 1))
    return tirx.Select(tirx.EQ(visitor, _address(code, workspace)), block, as_index(-1))


def _address(code: CpuBuilder, buffer: Buffer) -> Expr:
    return tirx.reinterpret("uint64", tirx.address_of(code.load(buffer, 0)))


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
