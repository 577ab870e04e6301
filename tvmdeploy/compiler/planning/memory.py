"""Gives every intermediate tensor a fixed place in its device's arena, or a slot if it is open.

A slot is a block of memory that the runner grows, and that tensors use one after another.
"""

import bisect
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from tvmdeploy.compiler.steps import Call, Program, body_ends
from tvmdeploy.compiler.views import Block
from tvmdeploy.package.plan import LoopStep
from tvmdeploy.sizes import is_open, round_up, typical

# For each device, the byte offset of each intermediate block in its arena.
Arenas = dict[str, dict[Block, int]]

_ALIGNMENT = 64
# Placing by size looks at every overlap of two live ranges, so their number is bounded.
_MAX_OVERLAPS_PER_RANGE = 200
_MAX_RETRIES = 64
_MAX_RETRY_WORK = 200_000  # live ranges and overlaps, over all retries


@dataclass(eq=False)
class _LiveRange:
    """Needs `size` bytes from the call `first` to the call `last`."""

    size: int  # for an open block, at the typical sizes
    first: int
    last: int


def plan_arenas(program: Program, calls: Sequence[Call]) -> Arenas:
    skipped = _external(program) | _open_blocks(calls)
    devices = sorted({region.block.device for call in calls for region in call.writes})
    arenas = {device: plan_memory(calls, skipped, device) for device in devices}
    return {device: offsets for device, offsets in arenas.items() if offsets}


def plan_memory(
    calls: Sequence[Call], external: Collection[Block], device: str
) -> dict[Block, int]:
    """The byte offset of each block on `device` that is neither a weight nor in `external`."""
    ranges = _live_ranges(calls, lambda block: block not in external and block.device == device)
    offsets = min(_plans(list(dict.fromkeys(ranges.values()))), key=_height)
    return {block: offsets[live] for block, live in ranges.items()}


def plan_slots(program: Program, calls: Sequence[Call]) -> list[list[Block]]:
    """The open blocks that share each slot. Large ones go first, so that slots fit closely."""
    sharing: dict[_LiveRange, list[Block]] = defaultdict(list)
    wanted = _open_blocks(calls) - _external(program)
    for block, live in _live_ranges(calls, wanted.__contains__).items():
        sharing[live].append(block)
    slots: list[tuple[list[Block], list[tuple[int, int]]]] = []
    for live in sorted(sharing, key=lambda live: -live.size):
        span, blocks = (live.first, live.last), sharing[live]
        free = (s for s in slots if s[0][0].device == blocks[0].device and _is_free(s[1], span))
        if (slot := next(free, None)) is None:
            slots.append(slot := ([], []))
        slot[0].extend(blocks)
        bisect.insort(slot[1], span)
    return [blocks for blocks, _ in slots]


def _is_free(taken: list[tuple[int, int]], span: tuple[int, int]) -> bool:
    at = bisect.bisect(taken, span)
    return all(
        a[1] < b[0] for a, b in itertools.pairwise([*taken[:at][-1:], span, *taken[at:][:1]])
    )


def _external(program: Program) -> set[Block]:
    return {*program.inputs.values(), *program.lasting}


def _open_blocks(calls: Sequence[Call]) -> set[Block]:
    regions = (region for call in calls for region in call.reads + call.writes)
    return {r.block for r in regions if is_open((r.block.shape, r.start, r.count))}


def _live_ranges(
    calls: Sequence[Call], is_wanted: Callable[[Block], bool]
) -> dict[Block, _LiveRange]:
    last_use, looped = _last_uses(calls)
    ranges: dict[Block, _LiveRange] = {}
    for at, call in enumerate(calls):
        for position, region in enumerate(call.writes):
            block = region.block
            if block in ranges or not is_wanted(block):
                continue
            # Writing over an input that is already in cache saves fetching the output's lines.
            dying = [b for b in call.overwritable if b in ranges and last_use[b] == at]
            if dying and position == 0 and not looped.intersection([block, dying[0]]):
                ranges[block] = ranges[dying[0]]
                ranges[block].last = last_use[block]
            else:
                size = round_up(max(typical(block.size), 0) * block.item_bytes, _ALIGNMENT)
                ranges[block] = _LiveRange(size, at, last_use[block])
    return ranges


def _last_uses(calls: Sequence[Call]) -> tuple[dict[Block, int], set[Block]]:
    """Also gives the blocks that a loop uses from before it, which last until the loop's end."""
    first_use: dict[Block, int] = {}
    last_use: dict[Block, int] = {}
    looped: set[Block] = set()
    loops: list[tuple[int, int]] = []  # the first and last call of each, the outermost first
    ends = body_ends(calls)
    for at, call in enumerate(calls):
        loops = [loop for loop in loops if loop[1] >= at]
        if isinstance(call.control, LoopStep):
            loops.append((at, ends[at][0]))
        for block in (region.block for region in call.reads + call.writes):
            born = first_use.setdefault(block, at)
            last_use[block] = next((end for start, end in loops if start >= born), at)
            if loops and loops[-1][0] >= born:
                looped.add(block)
    return last_use, looped


def _plans(ranges: Sequence[_LiveRange]) -> Iterator[dict[_LiveRange, int]]:
    """Candidate plans. All take the lowest free address, the likeliest to be in cache."""
    yield _first_come(ranges)
    neighbours = _neighbours(ranges)
    if not neighbours:
        return
    # Large tensors go first, so that small ones fill the holes between them.
    order = sorted(ranges, key=lambda live: -live.size)
    least = _peak_bytes(ranges)
    work = sum(1 + len(others) for others in neighbours.values())
    for _ in range(1 + min(_MAX_RETRIES, _MAX_RETRY_WORK // work)):
        offsets = _in_order(order, neighbours)
        yield offsets
        if _height(offsets) == least:
            return
        # The live range that ends highest in the arena is placed earlier next time.
        top = max(order, key=lambda live: offsets[live] + live.size)
        position = order.index(top)
        order.insert(position // 2, order.pop(position))


def _height(offsets: dict[_LiveRange, int]) -> int:
    return max((at + live.size for live, at in offsets.items()), default=0)


def _peak_bytes(ranges: Sequence[_LiveRange]) -> int:
    """The most bytes that are live at once, a lower bound for any plan."""
    changes = [each for t in ranges for each in ((t.first, t.size), (t.last + 1, -t.size))]
    return max(itertools.accumulate(change for _, change in sorted(changes)))


def _first_come(ranges: Sequence[_LiveRange]) -> dict[_LiveRange, int]:
    offsets: dict[_LiveRange, int] = {}
    leaving: dict[int, list[_LiveRange]] = defaultdict(list)
    gaps, now = _Gaps(), 0
    for live in ranges:
        for at in range(now, live.first):
            for gone in leaving.pop(at, ()):
                gaps.give_back(offsets[gone], offsets[gone] + gone.size)
        now = live.first
        offsets[live] = gaps.take(live.size)
        leaving[live.last].append(live)
    return offsets


def _neighbours(ranges: Sequence[_LiveRange]) -> dict[_LiveRange, list[_LiveRange]] | None:
    """The live ranges that overlap each one; None if there are too many overlaps."""
    neighbours: dict[_LiveRange, list[_LiveRange]] = {}
    active: list[_LiveRange] = []
    budget = _MAX_OVERLAPS_PER_RANGE * len(ranges)
    for live in ranges:
        active = [other for other in active if other.last >= live.first]
        budget -= len(active)
        if budget < 0:
            return None
        neighbours[live] = list(active)
        for other in active:
            neighbours[other].append(live)
        active.append(live)
    return neighbours


def _in_order(
    ranges: Sequence[_LiveRange], neighbours: dict[_LiveRange, list[_LiveRange]]
) -> dict[_LiveRange, int]:
    offsets: dict[_LiveRange, int] = {}
    for live in ranges:
        place = 0
        for start, size in sorted((offsets[n], n.size) for n in neighbours[live] if n in offsets):
            if start >= place + live.size:
                break
            place = max(place, start + size)
        offsets[live] = place
    return offsets


class _Gaps:
    """The free spans, in order. Neighbours merge, so they stay few however many blocks live."""

    def __init__(self) -> None:
        self._spans = [(0, sys.maxsize)]

    def take(self, size: int) -> int:
        at = next(at for at, (start, stop) in enumerate(self._spans) if stop - start >= size)
        start, stop = self._spans[at]
        self._spans[at : at + 1] = [(start + size, stop)] if start + size < stop else []
        return start

    def give_back(self, start: int, stop: int) -> None:
        if start == stop:
            return
        at = bisect.bisect(self._spans, (start, stop))
        if self._spans[at][0] == stop:
            stop = self._spans.pop(at)[1]
        if at and self._spans[at - 1][1] == start:
            at -= 1
            start = self._spans.pop(at)[0]
        self._spans.insert(at, (start, stop))
