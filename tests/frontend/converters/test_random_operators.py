"""The random operators: their distributions, and the noise that a reference is given."""

import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.reference import assert_close
from tvmdeploy.verification.noise import is_reproducible, with_noise

COUNT = 200_000


class NoisyNet(OpenNet):
    """Its reference gets the package's noise."""

    seed = 7

    def execute(self, package, threads):
        return tvmdeploy.run(package, self.feeds, threads=threads, seed=self.seed).outputs

    def expected(self, *outputs):
        nodes = self.nodes
        self.nodes = with_noise(nodes, self.opset, self.seed)
        try:
            return super().expected(*outputs)
        finally:
            self.nodes = nodes


def assert_independent(first, second):
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4.5 / math.sqrt(first.size)


def assert_uniform(x, bins=64):
    """By a chi-squared test, at about five standard deviations either way."""
    counts, wanted = np.bincount((x.ravel() * bins).astype(int), minlength=bins), x.size / bins
    assert abs(((counts - wanted) ** 2 / wanted).sum() - bins) < 5 * math.sqrt(2 * bins)


def test_distributions():
    net = NoisyNet()
    like = net.input("n")
    names = [
        net.op("RandomUniformLike", like, low=-2.0, high=6.0),
        net.op("RandomUniformLike", like),
        net.op("RandomNormalLike", like, mean=3.0, scale=0.5),
    ]
    with net.compiled(*names) as package:
        net.resize(n=COUNT)
        first, alone = (net.execute(package, threads) for threads in (2, 1))
        net.assert_right(names, [first[name] for name in names])
        net.seed += 1
        second = net.execute(package, 2)
    wide, unit, normal = (first[name].astype("float64") for name in names)
    assert_uniform((wide + 2) / 8)
    assert_uniform(unit * 4096 % 1)
    assert_uniform((np.floor(unit[::2] * 16) + unit[1::2]) / 16, 256)
    assert_uniform(np.vectorize(math.erfc)((normal - 3) / 0.5 / math.sqrt(2)) / 2)
    assert_independent(wide, unit)
    for name in names:
        np.testing.assert_array_equal(first[name], alone[name])
        assert_independent(first[name], second[name])
        assert_independent(first[name][1:], first[name][:-1])


@pytest.mark.slow
def test_choices():
    net, chances = NoisyNet(), np.float32([0, 0.1, 0.3, 0.6])
    with np.errstate(divide="ignore"):
        logs = net.feed(np.log([chances, chances[::-1]]) + 5)
    ones = net.feed(np.ones(COUNT, "float32"))
    names = [
        net.op("Multinomial", logs, sample_size=COUNT),
        net.op("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=TensorProto.BOOL),
        *net.op("Dropout", ones, np.float32(0.2), np.True_, outputs=2),
        net.op("Dropout", ones, "", net.feed(np.False_)),
        net.op("RandomUniform", shape=[COUNT], dtype=TensorProto.FLOAT16),
    ]
    classes, coins, dropped, kept, spared, halves = results = net.run(*names)
    net.assert_right(names[:-1], results[:-1])
    shares = [np.bincount(classes[0]) / COUNT, np.bincount(3 - classes[1]) / COUNT, coins.mean(0)]
    for share in shares:
        assert share[0] == 0
        np.testing.assert_allclose(share, chances, atol=0.005)
    assert abs(kept.mean() - 0.8) < 0.005
    assert_close(dropped, kept * np.float32(1.25))
    assert (spared == 1).all()
    assert (halves.dtype, halves.max() < 1) == (np.float16, True)


def subgraph(nodes, inputs, outputs):
    typed = [helper.make_tensor_value_info(name, dtype, []) for name, dtype in inputs.items()]
    return helper.make_graph(nodes, "body", typed, [onnx.ValueInfoProto(name=n) for n in outputs])


def draws(name="drawn"):
    return helper.make_node("RandomNormal", [], [name], shape=[3])


@pytest.mark.slow
@pytest.mark.parametrize("is_unrolled", [True, False])
def test_each_iteration_and_each_loop_draws_anew(is_unrolled):
    net = NoisyNet()
    sides = {f"{side}_branch": subgraph([draws(side)], {}, [side]) for side in ("then", "else")}
    chosen = helper.make_node("If", [net.feed(np.False_)], ["chosen"], **sides)
    formals = {"at": TensorProto.INT64, "going": TensorProto.BOOL}
    body = subgraph([draws(), chosen], formals, ["going", "drawn", "chosen"])
    trips = np.int64(4) if is_unrolled else net.feed(np.int64(4))
    names = [n for _ in range(2) for n in net.op("Loop", trips, np.True_, body=body, outputs=2)]
    results = net.run(*names)
    assert len(np.unique(results)) == 4 * 4 * 3
    net.assert_right(names, results)


@pytest.mark.slow
def test_a_scan_draws_anew_but_has_no_reference():
    net = NoisyNet()
    body = subgraph([draws()], {"item": TensorProto.FLOAT}, ["drawn"])
    names = [net.op("Scan", net.input(n), body=body, num_scan_inputs=1) for n in (5, "n")]
    net.resize(n=5)
    assert len(np.unique(net.run(*names))) == 2 * 5 * 3
    assert not is_reproducible(net.nodes)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [7, 10, 11])
def test_old_opsets_get_the_same_noise(opset):
    net = NoisyNet(opset)
    net.check(net.op("RandomNormalLike", net.input("n", 2), seed=3.0), sizes={"n": [1, 9]})
