"""GroupQueryAttention and ONNX Runtime's RotaryEmbedding, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.reference import Net
from tvmdeploy.frontend.repeated_walk import walk_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.graph import ops

HEADS, SHARED, FEATURES = 4, 2, 32


def angles(net, count=FEATURES // 2, rows=40):
    turns = net.random(rows, count)
    return net.weight(np.cos(turns)), net.weight(np.sin(turns))


def attention(net, *inputs, **attributes):
    heads = {"num_heads": HEADS, "kv_num_heads": SHARED}
    return net.op(
        "GroupQueryAttention", *inputs, outputs=3, domain="com.microsoft", **heads, **attributes
    )


def projections(net, batch, tokens):
    return [net.input(batch, tokens, heads * FEATURES) for heads in (HEADS, SHARED, SHARED)]


def packed(net, batch, tokens):
    return [net.input(batch, tokens, (HEADS + 2 * SHARED) * FEATURES), "", ""]


def caches(net, batch, length):
    return [net.input(batch, SHARED, length, FEATURES) for _ in range(2)]


def lengths_of_mask(net, mask):
    """As onnxruntime-genai's builder computes them."""
    last = net.op("Sub", net.op("ReduceSum", mask, [1], keepdims=0), [1])
    total = net.op("Gather", net.op("Shape", mask), 1)
    return [net.op("Cast", each, to=TensorProto.INT32) for each in (last, total)]


def growing_decoder(**attributes):
    net = OpenNet()
    x, past = packed(net, 1, "new"), caches(net, 1, "past")
    counts = net.op("Shape", x[0], start=1, end=2), net.op("Shape", past[0], start=2, end=3)
    shape = net.op("Concat", [1], net.op("Add", *counts), axis=0)
    ones = net.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.int64([1])))
    lengths = lengths_of_mask(net, ones)
    return net, attention(net, *x, *past, *lengths, *angles(net), do_rotary=1, **attributes)


def test_a_cache_that_grows():
    net, outputs = growing_decoder(local_window_size=4, softcap=1.5, scale=0.3)
    net.check(*outputs, sizes={"new": [5, 1, 7], "past": [0, 9, 3]})


def test_known_lengths_leave_a_concatenation_and_the_rows_in_reach(tmp_path):
    net, outputs = growing_decoder()
    dims = {"new": range(1, 5), "past": range(13)}
    source = open_model(net.save(tmp_path, *outputs), dims=dims)
    inputs, walk, scope = walk_model(source.proto, source.file, source.inputs())
    for name, past in zip(outputs[1:], ("input1", "input2"), strict=True):
        assert scope[name].producer.op == ops.Concat(2)
        assert scope[name].producer.inputs[0] is inputs[past]
    nodes = walk.builder.nodes
    assert not any(isinstance(node.op, ops.Take | ops.ReadSize) for node in nodes)
    tables = [x for node in nodes for x in node.inputs if x.data is not None and x.rank == 2]
    assert {table.shape for table in tables} == {(16, FEATURES // 2)}


def test_sequences_with_lengths_of_their_own():
    def mask(shape, _):
        return np.arange(shape[1]) < [[shape[1]], [shape[1] - 2]]

    net = OpenNet()
    lengths = lengths_of_mask(net, net.input(2, "total", dtype="int64", make=mask))
    inputs = (*projections(net, 2, "new"), *caches(net, 2, "past"), *lengths, *angles(net))
    outputs = attention(net, *inputs, do_rotary=1, local_window_size=6)
    # A padded prompt, a step, and a step in a buffer with room to spare.
    net.check(*outputs, sizes={"new": [6, 1, 1], "past": [0, 6, 12], "total": [6, 7, 8]})


def test_options():
    net = Net()
    step = (*packed(net, 1, 3), *caches(net, 1, 4), np.int32([6]), np.int32(7))
    prompt = (*projections(net, 2, 3), "", "", np.int32([2, 2]), np.int32(3))
    counted = (*packed(net, 1, 2), *caches(net, 1, 9), net.feed(np.int32([5])), np.int32(6))
    ids, bias = net.feed(np.int64([[9, 3, 20]])), net.input(1, HEADS, 3, 7)
    rotary = {"do_rotary": 1, "rotary_interleaved": 1}
    net.check(
        *attention(net, *step, *angles(net, 8), **rotary),
        *attention(net, *step, *angles(net, 8), ids, bias, do_rotary=1, softcap=2.0),
        *attention(net, *step, "", "", "", "", net.random(HEADS)),
        *attention(net, *step, causal=0),
        *attention(net, *prompt, smooth_softmax=1),
        *attention(
            net, *prompt, *angles(net), net.feed(np.int64([[4, 9, 1], [7, 2, 2]])), **rotary
        ),
        *attention(net, *counted, *angles(net), do_rotary=1),
    )


def test_a_windowed_cache_is_refused():
    net = Net()
    inputs = (*packed(net, 1, 1), *caches(net, 1, 4), np.int32([6]), np.int32(7))
    outputs = attention(net, *inputs, local_window_size=4, sliding_window_cache=1)
    with pytest.raises(tvmdeploy.InputError, match="sliding_window_cache"):
        net.run(*outputs)


def test_rotary_embedding():
    def rotary(*inputs, **attributes):
        return net.op("RotaryEmbedding", *inputs, domain="com.microsoft", **attributes)

    net = Net()
    flat, split = net.input(2, 3, 2 * FEATURES), net.input(2, 2, 3, FEATURES)
    ids, first = net.feed(np.int64([[4, 9, 1], [7, 2, 39]])), net.feed(np.int64([5]))
    net.check(
        rotary(flat, ids, *angles(net)),
        rotary(flat, first, *angles(net, 4), num_heads=2, rotary_embedding_dim=8, interleaved=1),
        rotary(flat, ids, *angles(net), num_heads=2, rotary_embedding_dim=8, scale=2.0),
        rotary(split, np.int64([7]), *angles(net)),
    )
