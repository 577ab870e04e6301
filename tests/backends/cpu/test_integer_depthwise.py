"""Integer depthwise convolution with each kind of cell, and the inverted residual around it."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.backends.cpu.test_open_bounds import run_between_fences
from tests.backends.drawing import any_config
from tests.open_sizes import OpenNet
from tests.quantized import Quantized, assert_exact
from tests.reference import runnable_targets
from tests.toolchain.test_arm import arm  # noqa: F401
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.passes.integers import use_integers
from tvmdeploy.compiler.pipeline import PassOptions, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.target import parse_target

EMULATED = {
    "sdot": ("aarch64", {"dotprod"}),
    "smlal": ("aarch64", set()),
    "vnni": ("x86_64", {"avx", "avx2", "avx512f", "avx512bw", "avx512vnni"}),
    "sse": ("x86_64", set()),
}
KINDS = ["native", *EMULATED]
SAME = {"kernel_shape": [3, 3], "pads": [1] * 4}
HALVING = {"kernel_shape": [5, 5], "pads": [2] * 4, "strides": [2, 2]}


class OpenQuantized(OpenNet, Quantized):
    pass


def emulated(kind, **changes):
    arch, features = EMULATED[kind]
    return replace(Machine.of(arch, frozenset(features)), is_emulated=True, **changes)


def planned_for(kind, **changes):
    if kind == "native":
        return contextlib.nullcontext()
    return mock.patch.object(Machine, "of", return_value=emulated(kind, **changes))


def plan(net, outputs, folder, machine):
    graph = import_model(open_model(net.save(folder, *outputs)))
    use_integers(graph, machine.byte_dtype)
    return [call for call in plan_variant(graph, PassOptions(machine)).calls if call.flops]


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
    if pick.random() < 0.7:  # plain NEON pairs the products of such weights
        weight = np.maximum(weight, -127)
    zeros = [net.bytes(dtype), net.bytes("int8")]  # the second makes the weights 9 bits wide
    if pick.random() < 0.1:
        zeros[0] = net.feed(zeros[0])
    zeros = zeros[: pick.choice([1, 1, 1, 2])]
    return net.op("ConvInteger", x, weight, *zeros, group=channels, **attributes)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, 1) for kind in ("native", "sdot", "vnni")]
    + [pytest.param(kind, n, marks=pytest.mark.slow) for kind in KINDS for n in (2, 3)],
)
def test_any_window_is_exact(kind, seed):
    net, pick = Quantized(seed=seed), random.Random(f"{kind}{seed}")
    outputs = [random_depthwise(net, pick) for _ in range(3 if seed == 1 else 12)]
    with planned_for(kind, l2_bytes=32 << 10), any_config(seed):
        assert_exact(net, outputs, net.run(*outputs))


def with_tables(net):
    outputs = []
    for channels, side, attributes in [(21, 9, SAME), (32, 75, HALVING)]:
        x = net.dequantized(net.feed(net.bytes("int8", 1, channels, side, side)), 0.05, np.int8(3))
        weight = net.bytes("int8", channels, 1, *attributes["kernel_shape"])
        weight = net.dequantized(weight, 0.00137, np.int8(0))
        y = net.requantized(net.op("Conv", x, weight, group=channels, **attributes), 0.0417, "int8")
        y = net.op("QuantizeLinear", net.op("HardSwish", y), np.float32(0.0313), np.int8(-99))
        outputs.append(net.op("Transpose", y, perm=[0, 2, 3, 1]))
    return outputs


def test_a_table_is_read_in_a_loop_of_its_own():
    net = Quantized()
    outputs = with_tables(net)
    with planned_for("sdot"):
        results = net.run(*outputs)
    for got, wanted in zip(results, net.expected(*outputs), strict=True):
        assert np.abs(got.astype(int) - wanted).max() <= 2 and (got != wanted).mean() < 0.001


def extreme_pairs(net):
    """Sums of two products at both ends of 16 bits, and just beyond."""
    x = net.feed(net.rng.choice(np.int8([-128, -128, 127]), (1, 16, 5, 9)))
    weights = np.int8([-127, -128]).repeat(16 * 9).reshape(2, 16, 1, 3, 3)
    weights[0, :, 0, 0, 0] = -128
    return [net.op("ConvInteger", x, each, np.int8(-128), group=16, **SAME) for each in weights]


def test_paired_products_do_not_overflow():
    net = Quantized()
    outputs = extreme_pairs(net)
    with planned_for("smlal"):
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
    outputs = [random_depthwise(net, pick) for _ in range(12)] + extreme_pairs(net)
    assert_exact(net, outputs, arm.run(net, outputs))


def inverted_residual(net, pick, image, channels, attributes):
    wide, dtype = pick.choice([16, 40, 70]), pick.choice(["int8", "uint8"])
    x = net.dequantized(net.op("Transpose", image, perm=[0, 3, 1, 2]), 0.05137, np.uint8(3))
    y = net.requantized(net.conv(x, channels, wide, pick.choice([1, 1, 3])), 0.04, dtype)
    if pick.random() < 0.5:
        y = net.requantized(net.op("HardSwish", y), 0.03, dtype)
    weight = net.bytes("int8", wide, 1, *attributes["kernel_shape"])
    weight = net.dequantized(weight, 0.003, np.int8(pick.choice([0, 0, 9])))
    y = net.op("Conv", y, weight, net.random(wide), group=wide, **attributes)
    y = net.requantized(net.op("Clip", y, 0.0, 6.0), 0.03, dtype)
    if wide > 16:
        y = net.requantized(net.op("HardSwish", y), 0.029, dtype)
    y = net.requantized(net.conv(y, wide, channels, 1), 0.06173, dtype)
    if attributes is SAME:
        y = net.requantized(net.op("Add", x, y), 0.1, dtype)
    return net.op("Transpose", y, perm=[0, 2, 3, 1])


def random_block(net, pick):
    attributes, least = random_window(pick) if pick.random() < 0.7 else (SAME, (1, 1))
    channels, spatial = pick.choice([5, 16, 24]), [n + pick.choice([2, 13, 30]) for n in least]
    image = net.feed(net.bytes("uint8", pick.choice([1, 2]), *spatial, channels))
    return inverted_residual(net, pick, image, channels, attributes)


@contextlib.contextmanager
def fusing(stages):
    """Every block, up to its depthwise convolution for 1 and its projection for 2."""
    with mock.patch.multiple(
        "tvmdeploy.compiler.fusion.bottlenecks",
        _MAX_INTEGER_SLOWDOWN=np.inf,
        _stays_cached=lambda step: stages < (2 if "bottleneck" in step.workload.name else 1),
    ):
        yield


def assert_same(results, others):
    for got, wanted in zip(results, others, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("sdot", 2)]
    + [pytest.param(kind, n, marks=pytest.mark.slow) for kind in KINDS for n in (4, 5, 7)],
)
def test_fusion_changes_no_result(kind, seed):
    net, pick = Quantized(seed=seed), random.Random(f"{kind}{seed}")
    outputs = [random_block(net, pick) for _ in range(1 if seed < 4 else 3)]
    with planned_for(kind):
        with fusing(0):
            apart = net.run(*outputs)
        with fusing(1 if seed == 7 else 2), any_config(seed):
            assert_same(net.run(*outputs), apart)
    assert "int_bottleneck" in [kernel["template"] for kernel in net.kernels]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["native", "sdot"])
@pytest.mark.parametrize("attributes", [SAME, HALVING], ids=["same", "halving"])
def test_fusion_of_open_images(kind, attributes):
    net = OpenQuantized()
    image = net.input("n", "h", "w", 8, dtype="uint8", make=lambda s, _: net.bytes("uint8", *s))
    y = inverted_residual(net, random.Random(1), image, 8, attributes)
    with contextlib.ExitStack() as stack:
        packages = []
        for stages in (0, 2):
            with planned_for(kind), fusing(stages):
                packages.append(stack.enter_context(net.compiled(y)))
        assert "int_bottleneck" in [kernel["template"] for kernel in net.kernels]
        for n, h, w in [(1, 1, 1), (2, 7, 31), (1, 90, 44), (1, 2, 9)]:
            net.resize(n=n, h=h, w=w)
            assert_same(*([net.execute(package, 2)[y]] for package in packages))


@pytest.mark.parametrize(
    ("side", "wanted"),
    [(112, ["int_bottleneck"]), (14, ["int_conv", "int_depthwise", "int_conv"])],
)
def test_only_images_that_overflow_the_cache_are_fused(side, wanted, tmp_path):
    net = Quantized()
    image = net.feed(net.bytes("uint8", 1, side, side, 16))
    y = inverted_residual(net, random.Random(0), image, 16, SAME)
    assert [call.label for call in plan(net, [y], tmp_path, emulated("sdot"))] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("target", runnable_targets())
def test_no_access_outside_a_tensor(target, tmp_path):
    net, pick, parsed = OpenQuantized(), random.Random(0), parse_target(target or "llvm")
    resolved = tvm_target(parsed)
    machine = Machine.of(parsed.arch, required_features(parsed, resolved))
    outputs = [random_depthwise(net, pick)]
    for channels, attributes in [(5, SAME), (21, HALVING)]:
        image = net.input(1, "n", "m", channels, dtype="uint8")
        x = net.op("Transpose", image, perm=[0, 3, 1, 2])
        weight = net.bytes("int8", channels, 1, *attributes["kernel_shape"]) // 2
        outputs.append(net.op("ConvInteger", x, weight, group=channels, **attributes))
    outputs.append(inverted_residual(net, pick, image, channels, SAME))
    with fusing(2):
        calls = plan(net, outputs, tmp_path, machine)
    assert {call.label for call in calls} == {"int_depthwise", "int_bottleneck"}
    for call in calls:
        arguments = [region.argument for region in call.reads + call.writes]
        in_child(run_between_fences, call.job(call.symbol_for(0)), str(resolved), arguments)


@pytest.mark.slow
def test_fusion_on_arm(arm):  # noqa: F811
    net, pick = Quantized(), random.Random(0)
    outputs = [random_block(net, pick) for _ in range(3)]
    with fusing(0):
        apart = arm.run(net, outputs)
    with fusing(2):
        assert_same(arm.run(net, outputs), apart)
    assert "int_bottleneck" in arm.templates()
