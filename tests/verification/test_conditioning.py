"""Errors that a model magnifies: a fault fails, and rounding passes.

Each faulty package is compiled from a model that has the error built in.
"""

import numpy as np
import pytest

import tvmdeploy
from tests import tiny_models
from tests.reference import Net
from tvmdeploy.api.checking.levels import check_compiled
from tvmdeploy.errors import CheckError
from tvmdeploy.frontend.source import open_model


def faulty_pair(folder, save, wrong, right):
    package = tvmdeploy.compile(save(wrong), folder / "n.tar", verify=False)
    return save(right), package


@pytest.mark.parametrize("reader", ["root", "norm", "argmax"])
def test_a_residue_where_the_sum_is_zero_fails(tmp_path, reader):
    def save(residue):
        net = Net()
        x, weight = net.input(1, 8, 16, 16), net.random(8, 8, 3, 3) / 8
        bias = np.float32(residue) * net.random(8)
        if reader == "root":
            y = net.op("Conv", net.op("Mul", x, x), np.abs(weight), bias)
            return net.save(tmp_path, net.op("Sqrt", net.op("Add", y, 1e-8)))
        y = net.op("Conv", x, weight, bias)
        if reader == "argmax":
            return net.save(tmp_path, net.op("ArgMax", y, axis=1))
        return net.save(
            tmp_path, net.op("Div", y, net.op("Max", net.op("ReduceL2", y, [1]), 1e-12))
        )

    model, package = faulty_pair(tmp_path, save, 1e-7, 0)
    plain, zeroed = tvmdeploy.verify(model, package).cases
    assert plain.passed and not zeroed.passed
    assert any(node.startswith("Conv") for node in zeroed.divergence.kernel.nodes)
    with pytest.raises(CheckError, match=r"diverges is \w+ \('Conv.*regions of zeros"):
        check_compiled(open_model(model), package)


def test_a_residue_that_nothing_magnifies_passes(tmp_path):
    def save(residue):
        net = Net()
        x, weight = net.input(1, 8, 16, 16), net.random(8, 8, 3, 3) / 8
        y = net.op("Conv", x, weight, np.float32(residue) * net.random(8))
        # The second output differs by rounding, so that the kernels are examined.
        return net.save(tmp_path, y, net.op("Sin", net.op("Mul", net.op("Exp", x), 1e5)))

    _, zeroed = tvmdeploy.verify(*faulty_pair(tmp_path, save, 1e-7, 0)).cases
    assert zeroed.passed and not zeroed.outputs[1].matches


@pytest.mark.parametrize("is_masked", [True, False])
def test_huge_future_frames_hide_no_error_in_the_others(tmp_path, is_masked):
    x = np.random.default_rng(0).standard_normal((1, 8, 64), np.float32)
    x[..., 9:] = -1e9

    def save(leak):
        net = Net()
        weight = net.random(8, 1, 4)
        weight[..., -1] = leak
        y = net.op("Conv", net.feed(x), weight, pads=[2, 1], group=8)
        if not is_masked:
            return net.save(tmp_path, y)
        kept = net.op("Mul", y, np.float32(np.arange(64) < 9))
        return net.save(tmp_path, kept, net.op("ReduceMax", y))

    (case,) = tvmdeploy.verify(*faulty_pair(tmp_path, save, 1e-6, 0), {"input0": x}).cases
    assert not case.passed and "Conv0" in case.divergence.kernel.nodes


def quotient(net, factor):
    x = net.input(1, 32, 24, 24)
    first, second = (net.op("Conv", x, net.random(32, 32, 3, 3), pads=[1] * 4) for _ in range(2))
    # The factor is folded into the weights, which rounds differently from the reference.
    return net.op("Div", first, net.op("Mul", second, 0.3 * factor))


def wave(net, factor):
    return net.op("Sin", net.op("Mul", net.op("Exp", net.input(64, 64)), 1e5 * factor))


@pytest.mark.parametrize(("build", "fault"), [(quotient, 1.002), (wave, 1.0001)])
def test_an_ill_conditioned_model_passes_and_its_faults_do_not(tmp_path, build, fault):
    def save(factor):
        net = Net()
        return net.save(tmp_path, build(net, factor))

    def forget(metadata):
        for kernel in metadata["plans"][0]["kernels"]:
            kernel.pop("holds", None)

    package = tvmdeploy.compile(save(1), tmp_path / "n.tar")
    # As for a sealed package, only the outputs of the second can be seen.
    for each in (package, tiny_models.unpack(package.path, tmp_path / "opaque", forget)):
        result = tvmdeploy.verify(save(1), each)
        assert result.passed and not result.cases[0].outputs[0].matches
        assert not tvmdeploy.verify(save(fault), each)


def test_rounding_that_a_model_relies_on_is_not_noise(tmp_path):
    def save(shift):
        net = Net()
        whole = net.op("Sub", net.op("Add", net.input(8, 16), shift), shift)
        return net.save(tmp_path, net.op("MatMul", whole, net.random(16, 8)))

    assert not tvmdeploy.verify(*faulty_pair(tmp_path, save, 0.0, 12582912.0))
