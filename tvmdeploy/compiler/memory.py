"""Gives every intermediate tensor a fixed place in its device's arena."""

import bisect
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
    spans: list[tuple[int, int]] = []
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
                live[block] = _lowest_gap(
                    spans, round_up(block.size * block.item_bytes, _ALIGNMENT)
                )
                bisect.insort(spans, live[block])
            offsets[block] = live[block][0]
        for region in call.reads + call.writes:
            if last_use[region.block] == at and region.block in live:
                spans.remove(live.pop(region.block))
    return offsets


def _lowest_gap(spans: list[tuple[int, int]], size: int) -> tuple[int, int]:
    """Low addresses are reused most, so they are the likeliest to be in cache."""
    start = 0
    for taken_start, taken_stop in spans:
        if taken_start - start >= size:
            break
        start = taken_stop
    return start, start + size
