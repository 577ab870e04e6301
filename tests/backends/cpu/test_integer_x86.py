"""The faster ways to multiply bytes on x86 without VNNI give the same sums as the plain one."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.test_open_bounds import run_between_fences
from tests.backends.drawing import seeds
from tests.open_sizes import OpenNet
from tests.quantized import Quantized, assert_exact
from tests.reference import runnable_targets
from tvmdeploy.backends.cpu.byte_orders import BLOCK, PANEL, find_orders
from tvmdeploy.backends.cpu.integer_algorithms import X86IntegerGemm
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph, plan_variant
from tvmdeploy.frontend.dimension_roles import Role, Roles
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.runner import host_cpu_features
from tvmdeploy.toolchain.target import parse_target
from tvmdeploy.workloads.integer_winograd import largest_patch

AVX2 = "llvm -mcpu=x86-64-v3"
pytestmark = pytest.mark.skipif("avx2" not in host_cpu_features()[1], reason="needs AVX2")
TARGETS = [AVX2, "llvm -mcpu=x86-64", *["llvm -mcpu=x86-64-v4"] * (AVX2 in runnable_targets())]
# From weights whose steps can all be joined to those that all have to be split.
spreads = st.sampled_from([35, 15, 50, 70, 1000])


def bell(rng, spread, *shape):
    return np.clip(rng.normal(0, spread, shape), -128, 127).astype(np.int8)


def loud(rng, *shape):
    """Mostly the largest byte, with which any pair that can saturate soon does."""
    return rng.choice(np.uint8([255, 255, 255, 0, 77]), shape)


@contextmanager
def choosing(seed=None):
    """Yields the configurations that get used. With a seed, each is a random one of Winograd's, or
    else a random reordered one."""
    used, default, pack = [], X86IntegerGemm.default_config, X86IntegerGemm.pack

    def choose(template, machine):
        configs = template.configs(machine) if seed is not None else []
        fast = [c for c in configs if c.patch] or [c for c in configs if c.reordered]
        return random.Random(seed).choice(fast) if fast else default(template, machine)

    def note(template, config, weight):
        used.append(config)
        return pack(template, config, weight)

    with mock.patch.multiple(X86IntegerGemm, default_config=choose, pack=note):
        yield used


@given(seeds, spreads)
def test_no_order_lets_a_sum_leave_int16(seed, spread):
    blocks = bell(np.random.default_rng(seed), spread, 40, BLOCK, PANEL)
    for block, places, joined, split in zip(blocks, *find_orders(blocks), strict=True):
        assert sorted(places) == list(range(BLOCK))
        assert 2 * joined + split <= 4
        steps = 255 * block[places].astype(int).reshape(4, 2, 2, PANEL)
        for side in (np.maximum, np.minimum):
            pairs = abs(side(steps, 0).sum(2))
            assert (pairs[: 4 - split] < 2**15).all()
            assert (pairs.reshape(2, 2, -1).sum(1)[:joined] < 2**15).all()


@settings(max_examples=3)
@given(seeds, st.data())
def test_reordered_products_are_exact(seed, data):
    net, outputs = Quantized(seed=seed), []
    for taps, stride in ((1, 1), (data.draw(st.integers(1, 3)), 2)):
        channels = BLOCK * data.draw(st.sampled_from([5, 1, 2, 3, 19]))
        filters = data.draw(st.sampled_from([37, 3, 16, 24, 48]))
        image = (data.draw(st.integers(3, 19)) for _ in range(2))
        x = net.feed(loud(net.rng, data.draw(st.integers(1, 2)), channels, *image))
        weight = bell(net.rng, data.draw(spreads), filters, channels, taps, taps)
        outputs.append(net.op("ConvInteger", x, weight, np.uint8(9), strides=[stride] * 2))
    with choosing(seed) as used:
        assert_exact(net, outputs, net.run(*outputs, target=AVX2))
    assert used and all(config.reordered for config in used)


@pytest.mark.parametrize(
    ("rows", "spread", "pays"), [(60, 30, True), (60, 1000, False), (1, 30, False)]
)
def test_the_depth_is_reordered_only_where_that_pays(rows, spread, pays):
    net = Quantized()
    y = net.op("MatMulInteger", net.feed(loud(net.rng, rows, 256)), bell(net.rng, spread, 256, 32))
    with choosing() as used:
        assert_exact(net, [y], net.run(y, target=AVX2))
    assert {config.reordered for config in used} == {pays}


@settings(max_examples=4)
@given(seeds, st.sampled_from(TARGETS), st.data())
def test_winograd_is_exact(seed, target, data):
    net, draw = Quantized(seed=seed), data.draw
    channels, filters = (
        draw(st.sampled_from(n)) for n in ([18, 10, 64, 150, 290], [21, 1, 32, 40])
    )
    image = (draw(st.integers(3, 31)) for _ in range(2))
    x = net.feed(net.bytes(draw(st.sampled_from(["uint8", "int8"])), 2, channels, *image))
    pads = [draw(st.integers(0, 2)) for _ in range(4)]
    y = net.op("ConvInteger", x, net.bytes("int8", filters, channels, 3, 3), pads=pads)
    with choosing(seed) as used:
        assert_exact(net, [y], net.run(y, target=target))
    assert used and all(config.patch for config in used)


def test_winograd_is_exact_up_to_the_largest_sums_that_it_takes():
    net, outputs = Quantized(), []
    for channels, patch in ((114, 4), (116, 2), (1826, 2), (1828, 0)):
        weight = np.full((16, channels, 3, 3), -128, np.int8)
        weight[1], weight[2, :, 1] = 127, 127
        assert largest_patch(weight.reshape(16, -1).T) == patch
        x = np.full((1, channels, 10, 18), 255, np.uint8)
        x[..., 6:] = 255 * net.rng.integers(0, 2, (10, 12))
        outputs.append(net.op("ConvInteger", net.feed(x), weight))
    with choosing() as used:
        assert_exact(net, outputs, net.run(*outputs, target=AVX2))
    assert [config.patch for config in used] == [4, 2, 2, 0]


@pytest.mark.parametrize("lanes", [8, 16])
def test_the_sums_are_the_same_when_emulated(lanes):
    net, real = Quantized(), Machine.of
    x = net.feed(loud(net.rng, 1, 48, 6, 6))
    outputs = [net.op("ConvInteger", x, bell(net.rng, 40, 40, 48, n, n)) for n in (1, 3)]

    def emulated(*arguments, **options):
        return replace(real(*arguments, **options), is_emulated=True, integer_lanes=lanes)

    with choosing(0), mock.patch.object(Machine, "of", emulated):
        assert_exact(net, outputs, net.run(*outputs, target=AVX2))


def open_products(net):
    def input_of(*shape):
        return net.input(*shape, dtype="uint8", make=lambda shape, _: loud(net.rng, *shape))

    x = net.op("Transpose", input_of(2, "n", "m", 48), perm=[0, 3, 1, 2])
    same = {"pads": [1] * 4}
    return [
        net.op("MatMulInteger", input_of("m", 80), bell(net.rng, 45, 80, 37)),
        net.op("MatMulInteger", input_of("n", 130, 77), bell(net.rng, 1000, 77, 37)),
        net.op("ConvInteger", x, bell(net.rng, 30, 21, 48, 3, 3), strides=[2, 2], **same),
        net.op("ConvInteger", x, bell(net.rng, 1000, 21, 48, 3, 3), **same),
    ]


@pytest.mark.slow
def test_open_sizes_are_exact():
    net = OpenNet()
    net.assert_right = lambda outputs, results, _: assert_exact(net, outputs, results)
    sizes = {"n": [1, 3, 10, 4], "m": [1, 29, 6, 301]}
    with choosing(0) as used:
        net.check(*open_products(net), sizes=sizes, target=AVX2)
    for knob in ("patch", "reordered", "by_tile"):
        assert any(getattr(config, knob) for config in used), knob


@pytest.mark.slow
def test_no_access_outside_a_tensor(tmp_path):
    net, parsed = OpenNet(), parse_target(AVX2)
    resolved = tvm_target(parsed)
    options = PassOptions(Machine.of(parsed.arch, required_features(parsed, resolved)))
    with mock.patch.object(Roles, "role", return_value=Role.LENGTH):
        graph = import_model(open_model(net.save(tmp_path, *open_products(net))))
    optimize_graph(graph, options)
    with choosing(0):
        calls = plan_variant(graph, options).calls_on("cpu")
    for call in (call for call in calls if call.label.startswith("int_")):
        in_child(run_between_fences, call.job(call.symbol_for(0)), str(resolved), call.arguments)
