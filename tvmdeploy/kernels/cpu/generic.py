"""A parallel, vectorised schedule for any function that TVM's importer produces."""

import math
from contextlib import suppress
from typing import Any

from tvm import s_tir, tirx

from tvmdeploy.kernels.builder import PARALLEL_TASKS
from tvmdeploy.kernels.machine import Machine

_MIN_PARALLEL_ITERATIONS = 4096


def schedule_generic(function: Any, machine: Machine) -> Any:
    schedule = s_tir.Schedule(function)
    try:
        root = schedule.get_sblock("root")
    except s_tir.ScheduleError:
        return function
    for block in schedule.get_child_blocks(root):
        if _is_cheap_to_repeat(schedule, block):
            with suppress(s_tir.ScheduleError):
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        # A block that TVM cannot prove safe to reorder stays as its author wrote it.
        with suppress(s_tir.ScheduleError):
            _schedule_block(schedule, block, machine.lanes("float32"))
    return schedule.mod["main"]


def _is_spatial(schedule: Any, block: Any) -> list[bool]:
    return [var.iter_type == tirx.IterVar.DataPar for var in schedule.get(block).iter_vars]


def _is_cheap_to_repeat(schedule: Any, block: Any) -> bool:
    """Inlining into a reduction would redo the block's work for every term."""
    blocks = [block, *schedule.get_consumers(block)]
    return len(blocks) > 1 and all(all(_is_spatial(schedule, each)) for each in blocks)


def _schedule_block(schedule: Any, block: Any, lanes: int) -> None:
    loops, is_spatial = schedule.get_loops(block), _is_spatial(schedule, block)
    extents = [schedule.get(loop).extent for loop in loops]
    if len(loops) != len(is_spatial) or not all(isinstance(e, tirx.IntImm) for e in extents):
        return
    spatial = [loop for loop, own in zip(loops, is_spatial, strict=True) if own]
    reduced = [loop for loop, own in zip(loops, is_spatial, strict=True) if not own]
    long = [loop for loop in spatial if int(schedule.get(loop).extent) > 1]
    if not long:
        return
    inner = long[-1]
    length = int(schedule.get(inner).extent)
    # A width that divides the loop needs no guard, which would turn the vector back into a loop.
    width = max(n for n in range(1, lanes + 1) if length % n == 0)
    if width < 4 < length:
        width = min(lanes, length)
    vectors, lane = schedule.split(inner, [None, width])
    outer = [loop for loop in spatial if loop is not inner]
    schedule.reorder(*outer, vectors, *reduced, lane)
    if math.prod(int(extent) for extent in extents) >= _MIN_PARALLEL_ITERATIONS:
        # Fuse only as many loops as the threads need, since fused indices cost divisions.
        shared, units = [], 1
        for loop in [*outer, vectors]:
            if units < PARALLEL_TASKS:
                shared.append(loop)
                units *= int(schedule.get(loop).extent)
        schedule.parallel(schedule.fuse(*shared))
    schedule.vectorize(lane)
