"""Integer depthwise convolution with each kind of cell, and the inverted residual around it."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.quantized import Quantized, assert_exact
from tests.toolchain.test_arm import arm  # noqa: F401
from tvmdeploy.backends.cpu.machine import Machine

EMULATED = {
    "sdot": ("aarch64", {"dotprod"}),
    "smlal": ("aarch64", set()),
    "vnni": ("x86_64", {"avx", "avx2", "avx512f", "avx512bw", "avx512vnni"}),
    "sse": ("x86_64", set()),
}
KINDS = ["native", *EMULATED]


def planned_for(kind, **changes):
    if kind == "native":
        return contextlib.nullcontext()
    arch, features = EMULATED[kind]
    machine = replace(Machine.of(arch, frozenset(features)), is_emulated=True, **changes)
    return mock.patch.object(Machine, "of", return_value=machine)


def random_window(pick):
    """Attributes, and the smallest image that they fit."""
    taps = pick.choice([[3, 3], [3, 3], [5, 5], [2, 4], [7, 1], [1, 3]])
    dilations = pick.choice([[1, 1], [1, 1], [1, 1], [2, 2], [1, 2]])
    strides = pick.choice([[1, 1], [1, 1], [2, 2], [2, 2], [1, 2], [3, 1], [5, 4]])
    pads = [pick.randint(0, 3) for _ in range(4)]
    least = [max((taps[n] - 1) * dilations[n] + 1 - pads[n] - pads[n + 2], 1) for n in (0, 1)]
    return {"kernel_shape": taps, "strides": strides, "dilations": dilations, "pads": pads}, least


def random_depthwise(net, pick):
    attributes, least = random_window(pick)
    channels, dtype = pick.choice([3, 8, 16, 24, 37, 136]), pick.choice(["int8", "uint8"])
    spatial = [n + pick.choice([0, 1, 6, 13, 30]) for n in least]
    x = net.feed(net.bytes(dtype, pick.choice([1, 2]), channels, *spatial))
    weight = net.bytes("int8", channels, 1, *attributes["kernel_shape"])
    zeros = [net.bytes(dtype), net.bytes("int8")]  # the second makes the weights 9 bits wide
    if pick.random() < 0.1:
        zeros[0] = net.feed(zeros[0])
    zeros = zeros[: pick.choice([1, 1, 1, 2])]
    return net.op("ConvInteger", x, weight, *zeros, group=channels, **attributes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_any_window_is_exact(kind, seed):
    net, pick = Quantized(seed=seed), random.Random(f"{kind}{seed}")
    outputs = [random_depthwise(net, pick) for _ in range(4 if seed == 1 else 12)]
    with planned_for(kind, l2_bytes=32 << 10), any_config(seed):
        assert_exact(net, outputs, net.run(*outputs))


@pytest.mark.parametrize(
    "kind", ["sdot", *(pytest.param(k, marks=pytest.mark.slow) for k in ("native", "smlal"))]
)
def test_open_images(kind):
    net, outputs = OpenNet(), []
    x = net.input("n", 24, "h", "w", dtype="uint8")
    for taps, stride in [(3, 1), (3, 2), (5, 2)]:
        weight, window = net.random(24, 1, taps, taps, dtype="int8"), {"pads": [taps // 2] * 4}
        window["strides"] = [stride] * 2
        outputs.append(net.op("ConvInteger", x, weight, np.uint8(5), group=24, **window))
    with planned_for(kind):
        net.check(*outputs, sizes={"n": [1, 2], "h": [1, 2, 7, 40, 9], "w": [2, 1, 31, 8, 5]})


@pytest.mark.slow
def test_on_arm(arm):  # noqa: F811
    net, pick = Quantized(), random.Random(0)
    outputs = [random_depthwise(net, pick) for _ in range(12)]
    assert_exact(net, outputs, arm.run(net, outputs))
