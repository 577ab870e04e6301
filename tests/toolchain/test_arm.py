"""ARM packages on the rig's devices, which execute them with qemu-user."""

import json
import math
import random
import tarfile

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import tvmdeploy
from benchmarks.models import example_inputs, prepare
from tests.backends.cpu.test_attention import random_attention, special_values
from tests.backends.tir.test_vector_math import EXACT, assert_accurate, sample_points
from tests.quantized import Quantized, assert_exact, integer_workloads
from tests.reference import Net, assert_close

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE

# The device, and a target for each way of loading mod.so and of passing floats.
DEPLOYMENTS = {
    "android-arm64": ("phone", "android-arm64"),
    "linux-arm64": ("board", "raspberry-pi-5"),
    "android-armv7": ("phone", "android-armv7"),
    "linux-armv7": ("board", "llvm -mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a7"),
}


class Arm:
    def __init__(self, on, target, folder):
        self.on, self.target, self.folder = on, target, folder
        self.is_armv7 = "armv7" in target

    def run_model(self, model, feeds):
        shapes = {name: array.shape for name, array in feeds.items()}
        package = self.folder / "net.tar"
        self.package = tvmdeploy.compile(
            model, package, target=self.target, input_shapes=shapes, verify=False
        )
        return tvmdeploy.run(self.package, feeds, on=self.on, threads=2).outputs

    def run(self, net, outputs):
        results = self.run_model(net.save(self.folder, *outputs), net.feeds)
        return [results[name] for name in outputs]

    def check(self, net, outputs, tolerance=2e-5):
        results = zip(outputs, self.run(net, outputs), net.expected(*outputs), strict=True)
        for name, got, wanted in results:
            print(name)
            assert_close(got, wanted, tolerance)

    def check_model(self, model, feeds):
        session = onnxruntime.InferenceSession(model)
        results = self.run_model(model, feeds)
        for output, wanted in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            assert_close(results[output.name], wanted, 1e-4)

    def templates(self):
        with tarfile.open(self.package.path) as archive:
            metadata = json.load(archive.extractfile("mod.json"))["metadata"]
        return {kernel["template"] for kernel in metadata["plans"][0]["kernels"]}


@pytest.fixture(params=DEPLOYMENTS)
def arm(request, tmp_path, monkeypatch):
    device, target = DEPLOYMENTS[request.param]
    return Arm(request.getfixturevalue(device).on, target, tmp_path)


def test_a_small_cnn(arm):
    net = Net()
    x = net.op("Conv", net.input(1, 3, 32, 32), net.random(16, 3, 3, 3), strides=[2, 2])
    x = net.op("Conv", net.op("Relu", x), net.random(16, 1, 3, 3), group=16, pads=[1] * 4)
    x = net.op("Conv", net.op("Clip", x, 0.0, 6.0), net.random(22, 16, 1, 1), net.random(22))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("GlobalAveragePool", net.op("Conv", x, net.random(22, 1, 3, 3), group=22))
    arm.check(net, [net.op("Gemm", net.op("Flatten", x), net.random(22, 10), net.random(10))])
    assert {"conv", "bottleneck", "depthwise", "pool", "gemm"} <= arm.templates()


def test_the_other_templates(arm):
    net = Net()
    image, rows = net.input(1, 48, 30, 30), net.input(3, 13, 37)
    values, indices = net.op("TopK", rows, [4], outputs=2)
    outputs = [
        net.op("Conv", image, net.random(48, 48, 3, 3), pads=[1] * 4),
        net.op("ConvTranspose", image, net.random(48, 3, 2, 2), strides=[2, 2]),
        net.op("AveragePool", image, kernel_shape=[3, 3], pads=[1] * 4),
        net.op("MatMul", rows, net.input(3, 37, 11)),
        net.op("Softmax", rows),
        net.op("LayerNormalization", rows, net.random(37), net.random(37)),
        net.op("ReduceSum", rows, [1]),
        net.op("ArgMax", rows, axis=2),
        net.op("CumSum", rows, 2),
        net.op("Gather", rows, net.feed(np.int64([5, -1, 0])), axis=1),
        net.op("Transpose", rows, perm=[2, 0, 1]),
        net.op("Einsum", rows, rows, equation="bij,bij->bi"),
        values,
        indices,
    ]
    arm.check(net, outputs, tolerance=5e-5)
    expected = {"winograd", "softmax", "layer_norm", "reduce", "scan", "top_k", "elementwise"}
    assert expected <= arm.templates()


@pytest.mark.slow
def test_attention(arm):
    net, pick = Net(), random.Random(1)
    outputs = [random_attention(net, pick) for _ in range(10)]
    outputs += special_values(net, 21) + special_values(net, 1100)
    arm.check(net, outputs)
    assert "attention" in arm.templates() and "softmax" not in arm.templates()


def test_integer_products(arm):
    """The Raspberry Pi 5 has sdot, and the other targets have plain NEON."""
    net = Quantized()
    outputs = integer_workloads(net)
    assert_exact(net, outputs, arm.run(net, outputs))
    assert {"int_gemm", "int_conv", "int_depthwise"} <= arm.templates()
    assert ("dotprod" in arm.package.target.cpu_features) == (arm.target == "raspberry-pi-5")

    net = Quantized()
    x = net.requantized(net.input(1, 5, 8, 8), 0.02719, "uint8")
    x = net.requantized(net.op("Relu", net.conv(x, 5, 22, 3)), 0.01377, "uint8")
    y = net.requantized(net.conv(x, 22, 22, 3, group=22), 0.01911, "int8")
    (got,), (wanted,) = arm.run(net, [y]), net.expected(y)
    assert np.abs(got - wanted).max() < 0.02 and (got != wanted).mean() < 0.01


def test_integer_division_and_conversions(arm):
    """ARMv7 has no instructions for these, so mod.so carries helper functions."""
    net, outputs = Net(), []
    for dtype in ("int64", "uint64", "int32", "uint32"):
        limits = np.iinfo(dtype)
        x = net.feed(net.rng.integers(limits.min // 2, limits.max // 2, 19, dtype=dtype))
        y = net.feed(net.rng.integers(1, 2 ** np.arange(1, 20), dtype=dtype))
        outputs += [net.op(op, x, y) for op in ("Div", "Mod", "Max", "Sub")]
        outputs += [net.op("Cast", x, to=to) for to in (FLOAT, DOUBLE)]
    for dtype in ("float32", "float64"):
        x = net.feed(np.abs(net.random(19, dtype=dtype)) * 1e12)
        outputs += [net.op("Cast", x, to=to) for to in (TensorProto.INT64, TensorProto.UINT64)]
    whole = net.input(5, 7, dtype="int64")
    arm.check(net, [*outputs, net.op("MatMul", whole, net.random(7, 6, dtype="int64"))], 1e-7)


def test_half_floats(arm):
    net = Net()
    x, y = net.input(5, 19, dtype="float16"), net.input(5, 19, dtype="float16")
    outputs = [
        net.op("Div", net.op("Add", x, y), np.float16(3)),
        net.op("Tanh", x),
        net.op("MatMul", x, net.random(19, 7, dtype="float16")),
        *(net.op("Cast", x, to=to) for to in (FLOAT, DOUBLE, TensorProto.INT64)),
        *(
            net.op("Cast", net.input(19, dtype=dtype), to=TensorProto.FLOAT16)
            for dtype in ("float32", "float64", "int64")
        ),
    ]
    arm.check(net, outputs, tolerance=2e-3)


def test_calls_to_the_math_library(arm):
    """Floats cross from mod.so to the runner here, so a wrong float ABI would show."""
    net, outputs, wanted = Net(), [], []
    functions = {"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Exp": np.exp}
    functions |= {"Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh}
    functions |= {"Asinh": np.arcsinh, "Atanh": np.arctanh, "Log": np.log, "Sqrt": np.sqrt}
    functions |= {"Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    for dtype in ("float32", "float64"):
        small, wide = np.linspace(0.05, 0.95, 7, dtype=dtype), np.arange(-7, 7, 2, dtype) / 2
        x, y, ten = net.feed(small), net.feed(wide), np.array(10, dtype)
        outputs += [net.op(op, x) for op in functions]
        wanted += [function(small).astype(dtype) for function in functions.values()]
        outputs += [net.op(op, y) for op in ("Floor", "Ceil", "Round")]
        wanted += [np.floor(wide), np.ceil(wide), np.round(wide)]
        outputs += [net.op("Pow", x, y), net.op("Pow", ten, y), net.op("Mod", y, x, fmod=1)]
        wanted += [small**wide, ten**wide, np.fmod(wide, small)]
        outputs.append(net.op("Add", net.op("Sin", y), net.op("Cos", y)))
        wanted.append(np.sin(wide) + np.cos(wide))
    for name, got, each in zip(outputs, arm.run(net, outputs), wanted, strict=True):
        np.testing.assert_allclose(got, each, rtol=2e-6, err_msg=name)


def test_vector_math(arm):
    net, x = Net(), sample_points()
    if arm.is_armv7:  # Its NEON takes denormal numbers for zero.
        x = x[~((x != 0) & (np.abs(x) < np.finfo(np.float32).tiny))]
    name = net.feed(x)
    for op, got in zip(EXACT, arm.run(net, [net.op(op, name) for op in EXACT]), strict=True):
        assert_accurate(op, x, got)


def test_nan_is_kept(arm):
    net = Net()
    a, b = (np.float32(each * 7) for each in ([math.nan, 1, math.nan], [2, math.nan, math.nan]))
    x, y = net.feed(a), net.feed(b)
    outputs = [net.op(op, x, y) for op in ("Max", "Min", "Equal", "Less", "LessOrEqual")]
    outputs += [net.op("Clip", x, 0.0, 6.0), net.op("IsNaN", x), net.op("ReduceMax", y)]
    wanted = [np.maximum(a, b), np.minimum(a, b), a == b, a < b, a <= b]
    wanted += [a.clip(0, 6), np.isnan(a), [math.nan]]
    for name, got, each in zip(outputs, arm.run(net, outputs), wanted, strict=True):
        np.testing.assert_array_equal(got, each, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["android-arm64", "linux-arm64"], indirect=True)
@pytest.mark.parametrize("name", ["mobilenetv2", "minilm"])
def test_real_models(arm, name):
    arm.check_model(prepare(name), example_inputs(name))


@pytest.mark.slow
def test_trained_weights_whose_terms_cancel_pass_the_check_in_float16(tmp_path):
    options = {"target": "android-arm64", "mixed_precision": True}
    package = tvmdeploy.compile(prepare("resnet18"), tmp_path / "net.tar", **options)
    assert package.manifest.checks == {"cpu-dotprod": "emulated", "cpu": "emulated"}
