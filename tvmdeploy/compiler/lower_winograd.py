"""Decides which convolutions use Winograd's algorithm, and lowers those."""

import numpy as np

from tvmdeploy.compiler.choices import Convolution
from tvmdeploy.compiler.emitter import Emitter
from tvmdeploy.compiler.image_layout import channels_last, outer_strides, with_channels_last
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.window import Window
from tvmdeploy.kernels.cpu.winograd import Winograd
from tvmdeploy.kernels.halves import narrower

# Below this the transforms outweigh the multiplications that they save.
_MIN_CHANNELS = 8


def suits_winograd(emitter: Emitter, x: View, weight: np.ndarray, window: Window) -> bool:
    filters, channels = weight.shape[:2]
    if (
        emitter.machine.device != "cpu"
        or x.dtype != "float32"
        or [(axis.taps, axis.stride, axis.dilation) for axis in window] != [(3, 1, 1)] * 2
        or min(filters, channels) < _MIN_CHANNELS
    ):
        return False
    stored_as = narrower(weight, "float32")
    if stored_as and not Winograd.can_store(weight):
        return False
    convolution = Convolution(
        x.shape[0], window[0], window[1], channels, filters, emitter.machine, stored_as
    )
    emitter.convolutions.append((convolution, emitter.sources))
    return bool(emitter.choices.pick(convolution))


def lower_winograd(
    emitter: Emitter, x: View, weight: np.ndarray, window: Window, output: View
) -> View:
    x = with_channels_last(emitter, x)
    filters, channels = weight.shape[:2]
    y_axis, x_axis = window
    stored_as = narrower(weight, x.dtype)
    template = Winograd(x.shape[0], y_axis, x_axis, channels, filters, outer_strides(x), stored_as)
    return emitter.run(template, [x], output, channels_last(4), weight)
