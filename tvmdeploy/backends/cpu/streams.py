"""Reads a panel of weights as several streams, which an x86 core fetches faster than one."""

from collections.abc import Iterator
from dataclasses import replace

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.expressions import Expr
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.workloads.access import Access

_STREAMS = 4
# A shorter stream ends before the hardware has picked it up.
_MIN_STREAM_FLOATS = 1024


def in_streams(code: CpuBuilder, operands: TileOperands, pitch: int) -> TileOperands:
    """For the only tile that reads a panel, whose rows lie `pitch` apart."""
    depth, stride = operands.depth.size, operands.depth.inner_stride
    if code.machine.is_arm or operands.dtype != "float32" or not operands.depth.is_linear:
        return operands
    if not isinstance(depth, int) or (length := depth // _STREAMS) * pitch < _MIN_STREAM_FLOATS:
        return operands

    def steps() -> Iterator[Expr]:
        with code.loop(length) as step:
            yield from (step + stream * length for stream in range(_STREAMS))
        yield from range(_STREAMS * length, depth)

    parts = ((step * stride, step * pitch) for step in steps())
    return replace(operands, depth=Access(), parts=parts, prefetch=None, input_prefetch=None)
