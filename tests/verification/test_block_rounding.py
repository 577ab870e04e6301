"""Products with rounded activations pass, and are still compared closely enough to see a fault."""

import numpy as np
import pytest

import tvmdeploy
from tests.block_weights import BlockNet

slow = pytest.mark.slow


def layers(folder, depth=3, dtype="float32", opset=21, level=4, damage=None):
    net = BlockNet(opset)
    x = net.input(24, 200, dtype=dtype)
    for layer in range(depth):
        matrix = net.matrix(200, 200, zeros="packed", dtype=dtype)
        if damage and layer == 1:
            damage(*matrix[0])
        x = net.op("Add", x, net.op("Tanh", net.product(x, matrix, level)))
    return net.save(folder, x)


@pytest.mark.parametrize(
    ("opset", "level"), [(21, 4), pytest.param(10, 4, marks=slow), pytest.param(21, 0, marks=slow)]
)
def test_one_product_is_as_close_as_any_in_float32(tmp_path, opset, level):
    model = layers(tmp_path, 1, opset=opset, level=level)
    result = tvmdeploy.verify(model, tvmdeploy.compile(model, tmp_path / "n.tar", verify=False))
    assert result.passed and result.cases[0].outputs[0].max_abs_error < 1e-4
    assert result.precision == ("int8" if level else "float32")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=slow)])
def test_a_deep_model_passes_although_roundings_flip(tmp_path, dtype):
    model = layers(tmp_path, 12, dtype)
    assert tvmdeploy.verify(model, tvmdeploy.compile(model, tmp_path / "n.tar", verify=False))


def one_level(levels, scales, zeros):
    levels[7, 2, 3] ^= 1


def one_scale(levels, scales, zeros):
    scales[7, 2] *= np.float32(1.05)


@pytest.mark.parametrize("damage", [one_level, pytest.param(one_scale, marks=slow)])
def test_a_single_damaged_weight_fails(tmp_path, damage):
    package = tvmdeploy.compile(layers(tmp_path, damage=damage), tmp_path / "n.tar", verify=False)
    result = tvmdeploy.verify(layers(tmp_path), package)
    assert not result.passed and "MatMulNBits3" in result.cases[0].divergence.kernel.nodes
