"""The memory order in which window workloads take [batch, channel, spatial...] tensors."""

from tvmdeploy.compiler.lowering.emitter import Emitter
from tvmdeploy.compiler.views import View
from tvmdeploy.sizes import Shape


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def with_channels_last(emitter: Emitter, x: View) -> View:
    return x if x.is_contiguous_on(1) else emitter.copy_in_order(x, channels_last(len(x.shape)))


def outer_strides(x: View) -> Shape:
    return (x.strides[0], *x.strides[2:])
