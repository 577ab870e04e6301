"""Open products touch not one element outside their tensors, and give the same results on ARM."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest

import tvmdeploy
from tests.backends.cpu.test_bottleneck import conv, depthwise, pixels_input
from tests.backends.cpu.test_direct import wherever_possible
from tests.backends.cpu.test_open_bounds import run_between_fences
from tests.backends.cpu.test_strassen import any_strassen_config
from tests.backends.cpu.test_winograd import always
from tests.open_sizes import OpenNet
from tests.quantized import Quantized
from tests.toolchain.test_arm import DEPLOYMENTS
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph, plan_variant
from tvmdeploy.frontend.dimension_roles import Role, Roles
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.target import parse_target

pytestmark = pytest.mark.slow
TEMPLATES = {"gemm", "conv", "winograd", "bottleneck", "int_gemm", "int_conv"}


def every_product(net):
    op, x, weights = net.op, net.input("n", "m"), Quantized()
    same = {"kernel_shape": (3, 3), "pads": [1] * 4}

    def image(channels):
        return pixels_input(net, 1, channels, "n", "m")

    wide = op("Relu", conv(net, image(12), 12, 70))
    rows, planes = net.input("m", 77, dtype="uint8"), net.input(1, 5, "n", "m", dtype="uint8")
    return [
        op("MatMul", net.input("m", 19), net.random(19, 37)),
        op("MatMul", net.input("n", "m", 130), net.random(130, 160) / 12),
        op("MatMul", net.input("m", 70), net.random(70, 1)),
        op("MatMul", x, op("Transpose", x)),
        op("MatMul", op("Transpose", x), x),
        op("MatMul", net.input(1, "n"), x),
        conv(net, image(20), 20, 33, **same),
        conv(net, image(20), 20, 21, (3, 3), dilations=[99, 99], pads=[99] * 4),
        conv(net, image(20), 20, 20, group=10, **same),
        conv(net, image(34), 34, 1, **same),
        conv(net, net.input(1, 3, "n", "m"), 3, 2, **same),
        conv(net, net.input(1, 3, "n", "m"), 3, 20, strides=[2, 2], **same),
        depthwise(net, wide, 70, **same),
        op("MatMulInteger", rows, weights.bytes("int8", 77, 131)),
        op("ConvInteger", planes, weights.bytes("int8", 21, 5, 3, 3), pads=[1] * 4),
    ]


@contextmanager
def fast_algorithms():
    with (
        always,
        mock.patch("tvmdeploy.compiler.lowering.products._MIN_STRASSEN_ROWS", 0),
        any_strassen_config(),
    ):
        yield


@pytest.mark.parametrize("choices", [fast_algorithms, partial(wherever_possible, 0)])
def test_no_access_outside_a_tensor(choices, tmp_path):
    net, parsed = OpenNet(), parse_target("llvm")
    resolved = tvm_target(parsed)
    machine = Machine.of(parsed.arch, required_features(parsed, resolved))
    model = net.save(tmp_path, *every_product(net))
    with mock.patch.object(Roles, "role", return_value=Role.LENGTH):
        graph = import_model(open_model(model))
    options = PassOptions(machine)
    optimize_graph(graph, options)
    with choices():
        calls = plan_variant(graph, options).calls_on("cpu")
    for call in (call for call in calls if call.label in TEMPLATES):
        print(type(call.kernel.template).__name__, call.kernel.config, call.sources)
        arguments = [region.argument for region in call.reads + call.writes]
        in_child(run_between_fences, call.job(call.symbol_for(0)), str(resolved), arguments)


def on_arm(request, deployment):
    device, target = DEPLOYMENTS[deployment]
    net, on = OpenNet(), request.getfixturevalue(device).on
    net.execute = lambda package, threads: (
        tvmdeploy.run(package, net.feeds, on=on, threads=threads).outputs
    )
    return net, target


@pytest.mark.parametrize("deployment", ["linux-arm64", "android-armv7"])
def test_on_arm(deployment, request):
    net, target = on_arm(request, deployment)
    sizes = {"n": [1, 3, 10], "m": [1, 29, 6]}
    with fast_algorithms():
        ran = net.check(*every_product(net), sizes=sizes, target=target, tolerance=5e-5)
    assert set(ran) >= TEMPLATES


def test_float16_sums_of_an_open_depth(request):
    net, target = on_arm(request, "linux-arm64")
    y = net.op("MatMul", net.input("m", "k"), net.input("k", "n"))
    z = net.op("MatMul", net.input("m", 300), net.random(300, 45))
    sizes = {"m": [1, 9, 20], "k": [700, 3, 257], "n": [5, 40, 1]}
    net.check(y, z, sizes=sizes, target=target, tolerance=2e-2, mixed_precision=True)
