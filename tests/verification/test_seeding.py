from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.package.samples import MANIFEST
from tests.reference import Net
from tvmdeploy.frontend.source import open_model
from tvmdeploy.package import TensorSpec
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.references import ONNX_RUNTIME, Reference
from tvmdeploy.verification.seeding import Seeded, Seeder


def reference_of(net, folder, output):
    package = SimpleNamespace(
        inputs=[TensorSpec(name, a.dtype.name, a.shape) for name, a in net.feeds.items()],
        outputs=[TensorSpec(output, "float32", ())],
        manifest=MANIFEST,
    )
    return Reference(ONNX_RUNTIME, ReferenceModel(open_model(net.save(folder, output)), package))


def with_zeros(reference, inputs):
    return Seeder(reference).zeroed(Seeded(inputs, {}, {}, 0))


def as_float(net, x):
    return net.op("Cast", x, to=TensorProto.FLOAT)


def rotary(net, x):
    column = as_float(net, net.op("Unsqueeze", x, [1]))
    angles = net.op("MatMul", column, net.random(1, 4))
    return net.op("Cos", net.op("Concat", angles, angles, axis=1))


def computed_table(net, x):
    return net.op("Gather", as_float(net, net.random(900, 2, dtype="int8")), x)


def constant_table(net, x):
    table = net.op("Constant", value=numpy_helper.from_array(net.random(2, 300)))
    return net.op("Gather", table, net.op("Concat", x, x, axis=0), axis=1)


def shifted(net, x):
    return net.op("Gather", net.random(514, 2), net.op("Add", x, 2))


def one_hot(net, x):
    return net.op("OneHot", x, 40, [0.0, 1.0])


def hidden_limit(net, x):
    rows = net.op("Gather", net.random(200, 1), net.op("Mul", x, 2))
    return net.op("Add", rotary(net, x), rows)


def count(net, x):
    return net.op("Pow", 2.0, as_float(net, x))


@pytest.mark.parametrize(
    ("build", "dtype", "low", "high"),
    [
        (rotary, "int64", 0, 4095),
        (computed_table, "int32", 0, 899),
        (constant_table, "int64", 0, 299),
        (shifted, "int64", 0, 511),
        (one_hot, "int64", 0, 39),
        (hidden_limit, "int64", 0, 63),
        (as_float, "int16", -32768, 32767),
        (count, "int64", 1, 7),
    ],
)
def test_integers_cover_their_real_range(tmp_path, build, dtype, low, high):
    net = Net()
    reference = reference_of(net, tmp_path, build(net, net.input(256, dtype=dtype)))
    values = Seeder(reference).complete({}, {}).inputs["input0"]
    assert low <= values.min() <= low + (high - low) / 16 and values.max() == high


def test_a_lone_position_is_a_late_one(tmp_path):
    net = Net()
    reference = reference_of(net, tmp_path, rotary(net, net.input(1, dtype="int64")))
    assert Seeder(reference).complete({}, {}).inputs["input0"].tolist() == [4095]


@pytest.mark.parametrize(("shape", "channels"), [((1, 3, 16, 16), 1), ((1, 16, 16, 8), 3)])
def test_regions_of_zeros_cross_all_channels(tmp_path, shape, channels):
    net = Net()
    reference = reference_of(net, tmp_path, net.op("Neg", net.input(*shape)))
    inputs = with_zeros(reference, net.feeds).inputs
    is_zero = ~inputs["input0"].any(axis=channels)[0]
    assert is_zero[5:11].all() and is_zero[:, 5:11].all() and not is_zero[:5, :5].any()
    assert np.all(net.feeds["input0"])


def test_no_zeros_are_tried_where_the_model_is_not_defined(tmp_path):
    net = Net()
    x = net.op("Abs", net.input(16))
    assert with_zeros(reference_of(net, tmp_path, net.op("Log", x)), net.feeds) is None
