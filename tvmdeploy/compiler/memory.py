"""Gives every intermediate tensor a fixed place in its device's arena."""

import bisect
import sys
from collections.abc import Collection, Sequence

from tvmdeploy.compiler.steps import Call
from tvmdeploy.compiler.views import Block
from tvmdeploy.kernels.expressions import round_up

_ALIGNMENT = 64


def plan_memory(
    calls: Sequence[Call], external: Collection[Block], device: str
) -> dict[Block, int]:
    """The byte offset of each block on `device` that is neither a weight nor in `external`."""
    last_use = {r.block: at for at, call in enumerate(calls) for r in call.reads + call.writes}
    offsets: dict[Block, int] = {}
    live: dict[Block, tuple[int, int]] = {}
    gaps = _Gaps()
    for at, call in enumerate(calls):
        for position, region in enumerate(call.writes):
            block = region.block
            if block in offsets or block in external or block.device != device:
                continue
            # Writing over an input that is already in cache saves fetching the output's lines.
            dying = [b for b in call.overwritable if b in live and last_use[b] == at]
            if dying and position == 0:
                live[block] = live.pop(dying[0])
            else:
                live[block] = gaps.take(round_up(block.size * block.item_bytes, _ALIGNMENT))
            offsets[block] = live[block][0]
        for region in call.reads + call.writes:
            if last_use[region.block] == at and region.block in live:
                gaps.give_back(*live.pop(region.block))
    return offsets


class _Gaps:
    """The free spans, in order. Neighbours merge, so they stay few however many blocks live."""

    def __init__(self) -> None:
        self._spans = [(0, sys.maxsize)]

    def take(self, size: int) -> tuple[int, int]:
        """Low addresses are reused most, so they are the likeliest to be in cache."""
        at = next(at for at, (start, stop) in enumerate(self._spans) if stop - start >= size)
        start, stop = self._spans[at]
        self._spans[at : at + 1] = [(start + size, stop)] if start + size < stop else []
        return start, start + size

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
