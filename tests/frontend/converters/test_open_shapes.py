"""Operators that move elements, on open sizes and on sizes from the data."""

import numpy as np
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet

HUGE = 2**63 - 1


def numbers(net, *names, dtype="int64"):
    """An input that holds the values which `sizes` lists under these names."""
    return net.input(len(names), dtype=dtype, make=lambda _, sizes: [sizes[n] for n in names])


def length(net, x, axis):
    return net.op("Gather", net.op("Shape", x), [axis])


def scalar(net, x):
    return net.op("Squeeze", x, [0])


def test_slices_and_splits():
    net = OpenNet()
    x = net.input("n", "m")
    n, m = length(net, x, 0), length(net, x, 1)
    difference = net.op("Sub", n, m)
    bounds = [
        (1, HUGE, 1),
        (-3, -1, 1),
        (2, 9, 3),
        (-1, -HUGE, -1),
        (4, HUGE, -2),
        (-99, -HUGE, -1),
    ]
    outputs = [net.op("Slice", x, [a], [b], [1], [step]) for a, b, step in bounds]
    outputs += [
        net.op("Slice", x, difference, n, [1]),
        net.op("Slice", x, n, difference, [0], [-1]),
        net.op("Gather", x, net.op("Sub", m, [1]), axis=1),
        net.op("Gather", x, np.int64(-1)),
        *net.op("Split", net.op("Concat", x, x, x, axis=1), outputs=2, axis=1, num_outputs=2),
    ]
    net.check(*outputs, sizes={"n": [1, 2, 7, 3], "m": [1, 5, 2, 19]})


def test_slices_with_bounds_from_the_data():
    net = OpenNet()
    x, start, end, step = net.input("n", 2), *(numbers(net, name) for name in ("a", "b", "step"))
    outputs = [net.op("Slice", x, start, end, [0], each) for each in ([1], [-2], step)]
    sizes = {
        "n": [9, 1, 6],
        "a": [0, -3, 4, HUGE, -HUGE, 2, -1],
        "b": [HUGE, 2, -1, -HUGE, 0, 2**31 - 1, 5, -7],
        "step": [1, -1, 3, -2, HUGE] * 3,
    }
    net.check(*outputs, net.op("ReduceSum", outputs[0], [0]), sizes=sizes)


def test_shapes_from_the_data():
    net = OpenNet()
    x, count = net.input("n", 6), numbers(net, "k")
    outputs = [
        net.op("Reshape", x, numbers(net, "a", "b")),
        net.op("Reshape", x, net.op("Concat", [-1], count, axis=0)),
        net.op("Expand", net.op("Unsqueeze", x, [1]), net.op("Concat", count, [1], axis=0)),
        net.op("Expand", x, numbers(net, "rows", "columns")),
        net.op("Tile", x, net.op("Concat", count, [2], axis=0)),
        net.op("ConstantOfShape", net.op("Concat", length(net, x, 0), count, axis=0)),
        net.op("OneHot", net.input("n", dtype="int64"), count, np.float32([2, 5])),
        *net.op("TopK", x, count, outputs=2),
        *net.op(
            "Split",
            x,
            net.op("Concat", count, net.op("Sub", [6], count), axis=0),
            outputs=2,
            axis=1,
        ),
    ]
    sizes = {"n": [1, 4, 5], "k": [1, 3, 6], "a": [0, -1, 10], "b": [-1, 8, 3]}
    net.check(*outputs, sizes=sizes | {"rows": [3, 1, 5], "columns": [1, 6]})


def test_ranges_and_masks():
    net = OpenNet()
    x, lengths = net.input("n", "m"), net.input("n", dtype="int64")
    n, m = (scalar(net, length(net, x, axis)) for axis in range(2))
    steps = net.op("Range", 0, net.op("ReduceMax", lengths, keepdims=0), 1)
    outputs = [
        net.op("Less", steps, net.op("Unsqueeze", lengths, [1])),
        net.op("Range", n, m, 2),
        net.op("Range", m, -1, -1),
        net.op("Range", 1.0, net.op("Cast", m, to=1), 1.0),
        net.op("Range", 0.0, net.op("ReduceMax", x, keepdims=0), 0.1),
        net.op("Range", m, net.op("ReduceMin", lengths, keepdims=0), net.op("Neg", n)),
        net.op("EyeLike", x, k=1),
        net.op("Trilu", x, net.op("Sub", m, n), upper=0),
    ]
    net.check(*outputs, sizes={"n": [1, 3, 8, 1], "m": [1, 17, 2, 4]})


def test_pads():
    net = OpenNet()
    x = net.input(2, "n")
    rest = net.op("Mod", net.op("Neg", length(net, x, 1)), [4])
    signed = net.op("Sub", [5], length(net, x, 1))
    outputs = [net.op("Pad", x, [0, 2, 0, 1], mode=mode) for mode in ("edge", "reflect", "wrap")]
    outputs += [
        net.op("Pad", x, net.op("Concat", [0, 0, 1], rest, axis=0), net.input()),
        net.op("Pad", x, net.op("Concat", [0], signed, [0, -1], axis=0), 3.0),
        net.op("Pad", x, numbers(net, "a", "b"), "", [1]),
    ]
    net.check(*outputs, sizes={"n": [3, 4, 21], "a": [-1, 2, 0], "b": [3, -2, 0]})


def test_masked_reads_and_writes():
    net = OpenNet()
    x, y, limit = net.input("n", 3), net.input("n", 3, 19), numbers(net, "limit", dtype="float32")
    first, second = (
        net.op("Transpose", net.op("NonZero", net.op("Greater", x, limit))) for _ in range(2)
    )
    picked = net.op("Neg", net.op("GatherND", x, first))
    outputs = [
        net.op("ReduceSum", picked),
        net.op("ScatterND", x, second, picked),
        net.op("ScatterND", y, first, net.op("GatherND", y, second), reduction="add"),
        net.op("Compress", y, net.op("Greater", net.op("Gather", x, 0, axis=1), limit), axis=0),
    ]
    templates = net.check(*outputs, sizes={"n": [1, 5, 40, 6], "limit": [-9, 9, 0]})
    assert templates.count("compact") == 2


def test_scatters_with_repeated_indices():
    net = OpenNet()
    x, updates = net.input("n", 4), net.input("m", 3)
    indices = net.input(
        "m", 3, dtype="int64", make=lambda shape, s: net.rng.integers(-s["n"], s["n"], shape)
    )
    outputs = [
        net.op("ScatterElements", x, indices, updates, reduction=how) for how in ("none", "mul")
    ]
    rows = net.op("Expand", net.op("Slice", indices, [0], [1], [1]), [1, 4])
    outputs.append(net.op("ScatterElements", x, rows, net.input("m", 4), reduction="add"))
    outputs.append(net.op("GatherElements", x, indices))
    net.check(*outputs, sizes={"n": [1, 7, 3], "m": [2, 1, 12]})


def test_suppression_and_unique_feed_other_nodes():
    net = OpenNet()
    boxes, scores, lowest = (
        net.input(1, "n", 4),
        net.input(1, 2, "n"),
        numbers(net, "low", dtype="float32"),
    )
    kept = net.op("NonMaxSuppression", boxes, scores, [HUGE], [0.3], lowest)
    labels = net.op("Gather", kept, 2, axis=1)
    outputs = [
        net.op("Gather", boxes, labels, axis=1),
        *net.op("Unique", labels, outputs=4, sorted=0),
    ]
    net.check(*outputs, sizes={"n": [1, 30, 9], "low": [-9, 0, 9]})


def test_sequences():
    net = OpenNet()
    x, position = net.input(2, "n"), scalar(net, numbers(net, "at"))
    rows = net.op("SplitToSequence", x, axis=1, keepdims=0)
    pairs = net.op("SplitToSequence", x, np.int64(2), axis=1)
    listed = net.op("SequenceConstruct", x, net.input(3, 1))
    outputs = [net.op("SequenceAt", each, position) for each in (rows, pairs, listed)]
    outputs += [
        net.op("SequenceLength", pairs),
        net.op("ConcatFromSequence", rows, axis=0, new_axis=1),
    ]
    net.check(*outputs, sizes={"n": [1, 5, 4], "at": [0, -1, 1]})


@pytest.mark.slow
def test_rarer_operators():
    net = OpenNet()
    x, tokens = net.input("n", 8, "h", 4), net.input("n", "h", dtype="int64")
    lengths = net.input("n", dtype="int64", make=lambda shape, s: np.full(shape, s["h"] // 2 + 1))
    image = net.op("Concat", net.op("Add", length(net, x, 2), [1]), [5], axis=0)
    grams = {"pool_int64s": [1, 2, 1, 2], "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2]}
    outputs = [
        net.op("LRN", x, size=3, alpha=0.5),
        net.op("SpaceToDepth", net.op("DepthToSpace", x, blocksize=2), blocksize=2),
        net.op("Col2Im", net.op("Reshape", x, [0, 0, -1]), image, [2, 2]),
        net.op("ReverseSequence", tokens, lengths, batch_axis=0, time_axis=1),
        net.op("Det", net.op("Transpose", net.op("Slice", x, [0], [4], [1]), perm=[0, 2, 1, 3])),
        net.op(
            "TfIdfVectorizer",
            net.op("Mod", tokens, 3),
            mode="TF",
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=1,
            **grams,
        ),
    ]
    net.check(*outputs, sizes={"n": [1, 3], "h": [1, 2, 9]}, tolerance=1e-4)


def test_bad_sizes_in_the_data_are_refused():
    net = OpenNet()
    result = net.op("Reshape", net.input("n"), numbers(net, "a", "b"))
    with net.compiled(result) as package:
        for a, b in ((4, 2), (-2, 3), (-1, -1), (-1, 4)):
            net.resize(n=6, a=a, b=b)
            with pytest.raises(tvmdeploy.InputError, match="Reshape0"):
                net.execute(package, 1)
