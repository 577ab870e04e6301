import itertools
import math

import numpy as np
import pytest

from tests.compiler.passes.rewrite.graphs import conv, encoder_layer, shapes
from tests.compiler.test_random_graphs import RandomGraph
from tests.reference import Net
from tvmdeploy.compiler.analysis.boxes import across_reshape
from tvmdeploy.sizes import Span


@pytest.mark.parametrize(("batch", "token"), [(1, 0), (3, -1)])
def test_one_token_needs_one_row_of_the_last_layer(batch, token):
    net = Net()
    y = encoder_layer(net, net.input(batch, 7, 15), batch, 7)
    y = net.op("Gather", y, np.int64(token), axis=1)
    assert shapes(net, "softmax", y) == [(batch, 3, 1, 7)]
    assert shapes(net, "gelu", y) == [(batch, 1, 33)]
    net.check(y)


def test_what_another_reader_needs_is_kept():
    net = Net()
    y = encoder_layer(net, net.input(1, 9, 15), 1, 9)
    first, third = (net.op("Gather", y, np.int64(token), axis=1) for token in (0, 2))
    assert shapes(net, "gelu", first, y) == [(1, 9, 33)]
    assert shapes(net, "gelu", first, third) == [(1, 3, 33)]
    assert shapes(net, "gelu", net.op("Gather", y, [-6, 4, 3], axis=1)) == [(1, 2, 33)]


def test_statistics_still_cover_their_whole_axis():
    net = Net()
    y = net.op("Softmax", net.op("MatMul", net.input(6, 5), net.random(5, 8)))
    assert shapes(net, "matmul", net.op("Slice", y, [1, 2], [2, 3])) == [(1, 8)]


def test_a_strided_pointwise_convolution_needs_a_quarter_of_the_pixels():
    net = Net()
    x = net.input(1, 5, 9, 12)
    y = conv(net, net.op("Relu", conv(net, x, 5, 6, 3)), 6, 5)
    y = net.op("Relu", net.op("Add", y, x))
    outputs = [conv(net, y, 5, filters, strides=[2, 2]) for filters in (7, 3)]
    assert {shape[2:] for shape in shapes(net, "conv", *outputs)} == {(5, 6)}
    net.check(*outputs)


def test_an_epilogue_is_not_parted_from_a_producer_that_cannot_shrink():
    net = Net()
    y = net.op("Relu", net.op("Softmax", net.input(3, 40)))
    assert net.check(net.op("Slice", y, [3], [9], [1])) == ["softmax", "elementwise"]
    assert shapes(net, "max", net.op("Slice", y, [3], [9], [1])) == [(3, 40)]


def test_boxes_keep_their_elements_across_a_reshape():
    layouts = [(24,), (2, 12), (4, 6), (6, 1, 4), (1, 2, 3, 4), (3, 8, 1)]
    for shape, other in itertools.product(layouts, repeat=2):
        numbers = np.arange(math.prod(shape))
        choices = [{range(n), range(n - 1, n), range(0, n, 2), range(n // 2, n)} for n in shape]
        for box in itertools.product(*choices):
            found = across_reshape(tuple(map(Span.of, box)), shape, other)
            own, theirs = ([picks.as_range() for picks in each] for each in found)
            assert all(set(a) <= set(b) for a, b in zip(box, own, strict=True))
            np.testing.assert_array_equal(
                numbers.reshape(shape)[np.ix_(*own)].ravel(),
                numbers.reshape(other)[np.ix_(*theirs)].ravel(),
            )


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 80))]
)
def test_parts_of_random_graphs(seed):
    graph = RandomGraph(1000 + seed)
    outputs = graph.grown(10)[:2]
    for position, name in enumerate(outputs):
        for axis in graph.pick.sample(range(4), 2):
            length = graph.shapes[name][axis]
            start, step = graph.pick.randrange(length), graph.pick.choice([1, 2, 3, -1, -2])
            stop = start + step * graph.pick.randint(1, 3)
            picks = np.arange(start, stop, step) % length
            outputs[position] = (
                graph.net.op("Gather", outputs[position], picks, axis=axis)
                if graph.pick.random() < 0.2
                else graph.net.op(
                    "Slice",
                    outputs[position],
                    [start],
                    [stop if stop >= 0 else -999],
                    [axis],
                    [step],
                )
            )
    graph.net.check(*outputs, tolerance=5e-4)
