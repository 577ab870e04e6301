import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reference import Net


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_selections_come_back_at_their_true_length(share):
    net = Net()
    x = net.feed(net.random(3, 4, 9) * (net.rng.random((3, 4, 9)) < share))
    mask = net.feed(net.rng.random(4) < share)
    outputs = [net.op("NonZero", x), net.op("NonZero", mask), net.op("Compress", x, mask)]
    outputs.append(net.op("Compress", net.input(2, 5, dtype="float16"), mask, axis=-1))
    outputs.append(net.op("Relu", net.op("Compress", x, np.array([True, False, True]), axis=0)))
    net.check(*outputs, net.op("Identity", outputs[0]))


def test_nan_is_not_zero():
    net = Net()
    net.check(net.op("NonZero", net.feed(np.array([0, np.nan, -0.0, 1e-40], np.float32))))


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique(in_order):
    net = Net()
    x = net.feed(net.rng.integers(0, 2, (2, 11, 1)).astype(np.float32))
    outputs = net.op("Unique", net.input(4, 7, dtype="int64"), outputs=4, sorted=in_order)
    net.check(*outputs, *net.op("Unique", x, outputs=4, axis=1, sorted=in_order))


@settings(max_examples=6)
@given(st.data())
def test_suppression_matches(data):
    net, draw = Net(seed=data.draw(st.integers(0, 99))), data.draw
    images, classes, count = draw(st.sampled_from([(1, 1, 1), (2, 3, 40), (1, 2, 700)]))
    boxes = net.feed(net.rng.integers(0, 12, (images, count, 4)).astype(np.float32))
    scores = net.feed(net.random(images, classes, count).round(1))  # with ties
    settings = [
        np.array([draw(st.sampled_from([5, 1, 2**62]))]),
        np.array([draw(st.sampled_from([0.5, 0, 1]))], np.float32),
        np.array([draw(st.sampled_from([0.2, 9]))], np.float32),
    ][: draw(st.sampled_from([3, 2, 1]))]
    settings = [net.feed(each) if draw(st.booleans()) else each for each in settings]
    centred = draw(st.integers(0, 1))
    net.check(net.op("NonMaxSuppression", boxes, scores, *settings, center_point_box=centred))


def test_lengths_reach_the_host_from_an_opencl_plan():
    net = Net()
    product = net.op("Relu", net.op("MatMul", net.input(4, 8), net.random(8, 3)))
    net.check(net.op("NonZero", product), target="opencl, llvm")
