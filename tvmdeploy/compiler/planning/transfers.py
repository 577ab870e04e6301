"""Puts each block on a device, and adds the copies between the devices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tvmdeploy.compiler.steps import BODY_END, Call
from tvmdeploy.compiler.views import Block
from tvmdeploy.package.plan import LoopStep


def add_transfers(calls: Sequence[Call], inputs: Iterable[Block]) -> list[Call]:
    """A block lives where it is written. A weight or an input lives where it is read."""
    reading: dict[Block, set[str]] = defaultdict(set)
    for call in calls:
        for region in call.reads:
            reading[region.block].add(call.device)
        for region in call.writes:
            region.block.device = call.device
    for block in inputs:
        block.device = min(reading[block]) if len(reading[block]) == 1 else "cpu"

    twins: dict[Block, Block] = {}
    result = []
    for call in calls:
        # A copy inside a body may not be made, and one from before a loop may be out of date.
        if call.control is BODY_END or isinstance(call.control, LoopStep):
            twins = {block: twin for block, twin in twins.items() if block.is_weight}
        for position, region in enumerate(call.reads):
            block = region.block
            if block.device == call.device:
                continue
            if block not in twins:
                twins[block] = replace(block, device=call.device)
                if not block.is_weight:
                    result.append(Call.copy(block, twins[block], call.sources))
            call.reads[position] = replace(region, block=twins[block])
        # A concatenation's block may be read while it is still being filled.
        for region in call.writes:
            twins.pop(region.block, None)
        result.append(call)
    return result
