"""Decides which convolutions use Winograd's algorithm, and lowers those."""

from dataclasses import replace

import numpy as np

from tvmdeploy.backends.backend import Backend
from tvmdeploy.compiler.choices import AlgorithmDecision
from tvmdeploy.compiler.lowering.emitter import Emitter
from tvmdeploy.compiler.lowering.image_layout import (
    channels_last,
    outer_strides,
    with_channels_last,
)
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.window import Window, WindowAxis
from tvmdeploy.sizes import fixed, is_open
from tvmdeploy.workloads.products import narrower
from tvmdeploy.workloads.winograd import Convolution, Winograd

_ONE_ROW = WindowAxis(1, 1, 1)


def pick_winograd(
    emitter: Emitter, x: View, weight: np.ndarray, window: Window
) -> AlgorithmDecision | None:
    """The decision, if there is one to make and it goes to Winograd's algorithm."""
    decision = algorithm_decision(emitter.backend, x, weight, window)
    if decision is None or not emitter.allows_winograd:
        return None
    emitter.convolutions.append((decision, emitter.sources))
    return decision if emitter.choices.pick(decision) else None


def algorithm_decision(
    backend: Backend, x: View | Value, weight: np.ndarray, window: Window
) -> AlgorithmDecision | None:
    """None if the convolution can only be direct."""
    if len(window) > 3 or is_open(x.shape[1]):
        return None
    batch, channels, filters = x.shape[0], fixed(x.shape[1]), len(weight)
    groups, z_axis = channels // weight.shape[1], window[0] if len(window) == 3 else None
    if z_axis:
        batch, channels = batch * z_axis.outputs, channels * z_axis.taps
    y_axis, x_axis = (_ONE_ROW, *window)[-2:]
    stored_as = narrower(weight, "float32")
    convolution = Convolution(batch, y_axis, x_axis, channels, filters, stored_as, groups, z_axis)
    winograd = backend.winograd(convolution, x.dtype)
    if winograd is None or (stored_as and not Winograd.can_store(weight)):
        return None
    return AlgorithmDecision(convolution, winograd, backend)


def lower_winograd(
    emitter: Emitter, decision: AlgorithmDecision, x: View, weight: np.ndarray, output: View
) -> View:
    convolution = decision.convolution
    if len(x.shape) == 3:
        x, weight = emitter.reshape(x, (*x.shape[:2], 1, x.shape[2])), weight[:, :, None]
    if decision.winograd.channels != convolution.channels:  # the back end folds the strides
        x, weight = _folded(emitter, x, weight, (convolution.y, convolution.x))
    x = with_channels_last(emitter, x)
    strides = outer_strides(x)
    if convolution.z:
        strides = (strides[0], *strides[2:], strides[1])
        weight = weight.swapaxes(1, 2).reshape(len(weight), -1, *weight.shape[3:])
    workload = replace(decision.winograd, strides=strides)
    return emitter.run(workload, [x], output, channels_last(len(output.shape)), weight)


def _folded(
    emitter: Emitter, x: View, weight: np.ndarray, window: Window
) -> tuple[View, np.ndarray]:
    """Space to depth: the pixels within one stride become the channels of one pixel."""
    spare = [(0, 0), (0, 0), *((0, -axis.inputs % axis.stride) for axis in window)]
    if any(after for _, after in spare):
        x = emitter.pad(x, spare, 0, x.memory_order())
    pixels = [n for axis in window for n in (axis.folded.inputs, axis.stride)]
    order = (0, 1, 3, 5, 2, 4)
    x = emitter.reshape(x, (*x.shape[:2], *pixels)).transpose(order)
    x = emitter.copy_in_order(x, (0, 4, 5, 1, 2, 3))

    zeros = [(axis.lead, -(axis.lead + axis.taps) % axis.stride) for axis in window]
    sides = [n for axis in window for n in (axis.folded.taps, axis.stride)]
    weight = np.pad(weight, [(0, 0), (0, 0), *zeros]).reshape(*weight.shape[:2], *sides)
    weight = weight.transpose(order).reshape(len(weight), -1, *sides[::2])
    return emitter.reshape(x, (x.shape[0], weight.shape[1], *x.shape[4:])), weight
