"""The passes do for open sizes what they do for fixed ones, and only what holds at every size."""

import tempfile

import numpy as np
import pytest
from onnx import TensorProto

from tests.compiler.passes.rewrite.graphs import conv, linear
from tests.open_sizes import OpenNet
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.compiler.analysis.algorithms import FastProducts
from tvmdeploy.compiler.passes.placement import place
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.graph import ops
from tvmdeploy.sizes import evaluate

FIXED = {"n": 2, "h": 32, "w": 48}
RUNS = {"n": [1, 3, 2], "h": [4, 12, 32], "w": [4, 20, 8]}


def optimized(net, *outputs, dims=None):
    used = {n for shape in net.declared.values() for n in shape}
    dims = {name: n for name, n in (dims or {}).items() if name in used}
    with tempfile.TemporaryDirectory() as folder:
        graph = import_model(open_model(net.save(folder, *outputs), dims=dims))
    optimize_graph(graph, PassOptions(Machine.of("aarch64", frozenset())))
    return graph


def work(graph):
    """What is computed from the inputs at the sizes FIXED, apart from moving data."""
    return [
        (node.op.name, evaluate(node.output.size, FIXED))
        for node in graph.nodes
        if not isinstance(node.op, ops.View | ops.Take)
    ]


def names(net, *outputs):
    return [node.op.name for node in optimized(net, *outputs).nodes]


def length(net, x, axis):
    return net.op("Gather", net.op("Shape", x), axis)


def positions(net, x, axis):
    return net.op("Range", 0, length(net, x, axis), 1)


def doubled(net, x):
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return net.op("Resize", x, "", np.float32([1, 1, 2, 2]), **rule)


def image(net):
    return conv(net, net.input("n", 3, "h", "w"), 3, 16)


def one_token(net, token=0):
    def heads(order):
        return net.op(
            "Transpose", net.op("Reshape", linear(net, x, 8, 8), [0, 0, 2, 4]), perm=order
        )

    x = net.input("n", "h", 8)
    scores = net.op("MatMul", net.op("Mul", heads([0, 2, 1, 3]), 0.3), heads([0, 2, 3, 1]))
    mixed = net.op("MatMul", net.op("Softmax", scores), heads([0, 2, 1, 3]))
    mixed = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 8])
    return net.op("Gather", linear(net, mixed, 8, 8), token, axis=1)


def last_token(net):
    return one_token(net, -1)


def strided_pointwise(net):
    return conv(net, net.op("Relu", conv(net, image(net), 16, 8, 3)), 8, 8, strides=[2, 2])


def padded(net):
    return conv(net, net.op("Pad", image(net), [0, 0, 1, 0, 0, 0, 1, 2]), 16, 8, 3, pads=[0] * 4)


def averaged(net):
    return net.op("ReduceMean", conv(net, net.op("Relu", image(net)), 16, 8), [2, 3])


def upsampled(net):
    return conv(net, doubled(net, net.op("Relu", image(net))), 16, 8)


def two_levels(net):
    fine = net.op("Relu", image(net))
    coarse = net.op("Relu", conv(net, fine, 16, 16, 3, strides=[2, 2]))
    return conv(net, net.op("Concat", doubled(net, coarse), fine, axis=1), 32, 8)


def shuffled(net):
    x = net.op("Relu", conv(net, net.input("n", 4, "h", "w"), 4, 64, group=2))
    shape = net.op("Shape", x)
    split = net.op("Concat", [0, 2, 32], net.op("Slice", shape, [2], [4]), axis=0)
    x = net.op("Transpose", net.op("Reshape", x, split), perm=[0, 2, 1, 3, 4])
    return conv(net, net.op("Reshape", x, shape), 64, 8)


def group_norm(net):
    x = image(net)
    y = net.op("InstanceNormalization", net.op("Reshape", x, [0, 4, -1]), *net.random(2, 4))
    return net.op("Reshape", y, net.op("Shape", x))


def expanded_scale(net):
    x = image(net)
    return net.op("Mul", x, net.op("Expand", net.random(16, 1, 1), net.op("Shape", x)))


REWRITTEN = (one_token, last_token, strided_pointwise, padded, averaged, upsampled, two_levels)
REWRITTEN += (shuffled, group_norm)


@pytest.mark.parametrize("build", REWRITTEN)
def test_an_open_graph_does_the_work_of_a_fixed_one(build):
    result = build(net := OpenNet())
    assert work(optimized(net, result)) == work(optimized(net, result, dims=FIXED))


@pytest.mark.slow
@pytest.mark.parametrize("build", [*REWRITTEN, expanded_scale])
def test_it_is_right_at_every_size(build):
    net = OpenNet()
    net.check(build(net), sizes=RUNS)


def test_a_shuffle_goes_into_the_weights():
    net = OpenNet()
    assert "transpose" not in names(net, shuffled(net))


def test_a_constant_is_seen_through_a_broadcast():
    net = OpenNet()
    assert "multiply" not in names(net, expanded_scale(net))


def test_sizes_that_have_to_be_equal_get_one_spelling():
    result = two_levels(net := OpenNet())
    graph = optimized(net, result)
    respelled = [node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Respell)]
    assert respelled == list(graph.inputs.values())
    assert [check.relation for check in graph.checks].count("==") == 2


def test_a_mask_of_positions_is_computed_once():
    net = OpenNet()
    x = net.input("h")
    for _ in range(3):
        x = net.op("Where", net.op("Less", positions(net, x, 0), 5), net.op("Tanh", x), 0.5)
    assert names(net, x).count("less") == 1


def test_the_mean_of_no_rows_is_not_moved_before_a_bias():
    net = OpenNet()
    result = net.op("ReduceMean", linear(net, net.input("h", 8), 8, 4), [0])
    assert optimized(net, result).nodes[0].op.name == "reduce"
    assert optimized(net, result, dims={"h": range(9)}).nodes[0].op.name == "matmul"


def test_a_part_is_not_moved_into_a_block_whose_size_comes_from_it():
    net = OpenNet()
    x = net.op("Relu", net.input("h"))
    kept = net.op("Compress", x, net.op("Greater", x, 0.5))
    net.check(net.op("Concat", x, net.op("Neg", kept), axis=0), sizes={"h": [1, 300, 7]})


def test_a_slice_by_a_computed_size_does_not_narrow_what_computes_it():
    net = OpenNet()
    x = net.op("Tanh", linear(net, net.input("h", 4), 4, 4))
    count = net.op("ArgMax", net.op("Gather", x, 0))
    first = net.op("Slice", x, [0], count, [1])
    net.check(net.op("Gather", first, 0), sizes={"h": [1, 9]})


def test_bytes_pass_through_padding_that_the_sizes_decide():
    net = OpenNet()
    x, _, zero = net.op("DynamicQuantizeLinear", net.input(1, 8, "h", "w"), outputs=3)
    weight = net.random(4, 8, 3, 3, dtype="uint8")
    result = net.op("ConvInteger", x, weight, zero, strides=[2, 2], auto_pad="SAME_UPPER")
    assert "int_conv" in net.check(result, sizes={"h": [1, 6], "w": [4, 7]})


def masked(limit):
    def read(net, y):
        visible = net.op("Less", positions(net, y, 3), limit(net, y))
        return net.op("Mul", y, net.op("Cast", visible, to=TensorProto.FLOAT))

    return read


def cropped(end):
    return lambda net, y: net.op("Slice", y, [0], end(net), [3])


def huge_table(net, y):
    table = np.where(np.arange(999) % 2, np.float32(-1e9), 0)
    return net.op("Add", y, net.op("Slice", table, [0], length(net, y, [3])))


def resized(mode):
    return lambda net, y: net.op("Resize", y, "", np.float32([1, 1, 1.5, 1.5]), mode=mode)


def transposed(net, y):
    return net.op("ConvTranspose", y, net.random(16, 8, 1, 8), strides=[1, 4], pads=[0, 2, 0, 2])


def anchored(net, y):
    return net.op("Mul", y, net.op("Cast", positions(net, y, 3), to=TensorProto.FLOAT))


def pooled(net, y):
    return net.op("AveragePool", y, kernel_shape=[3, 3], pads=[1] * 4)


@pytest.mark.parametrize(
    ("reader", "allows_winograd"),
    [
        (masked(lambda net, y: 5), False),
        (masked(lambda net, y: length(net, y, 3)), True),
        (cropped(lambda net: [5000]), False),
        (cropped(lambda net: [-4]), False),
        (cropped(lambda net: net.input(1, dtype="int64")), False),
        (huge_table, False),
        (resized("linear"), True),
        (resized("nearest"), True),
        (pooled, True),
        (transposed, True),
        (anchored, True),
    ],
)
def test_masks_and_crops_made_of_sizes_bar_winograd(reader, allows_winograd):
    net = OpenNet()
    graph = optimized(net, reader(net, conv(net, net.input(1, 16, "h", "w"), 16, 16, 3)))
    layer = next(node for node in graph.nodes if isinstance(node.op, ops.Conv))
    assert (layer in FastProducts.of(graph).winograd) == allows_winograd


def test_a_setting_holds_no_garbage_for_a_crop_to_hide():
    net = OpenNet()
    x = net.op("Cast", net.input(1, 16, "h", "w", dtype="int8"), to=TensorProto.FLOAT)
    y = conv(net, net.op("Mul", x, net.op("Gather", net.input(3), 1)), 16, 16, 3)
    graph = optimized(net, net.op("Slice", y, [0], [-4], [3]))
    assert any(isinstance(node.op, ops.Conv) for node in FastProducts.of(graph).winograd)


@pytest.mark.parametrize(("rows", "allows_strassen"), [(range(1, 99), False), (range(8, 99), True)])
def test_only_a_sum_that_is_always_long_hides_errors(rows, allows_strassen):
    net = OpenNet()
    y = net.op("Abs", linear(net, net.input("h", 32), 32, 32))
    graph = optimized(net, net.op("Log", net.op("ReduceSum", y, [0])), dims={"h": rows})
    assert (graph.nodes[0] in FastProducts.of(graph).strassen) == allows_strassen


def test_only_what_computes_a_size_stays_on_the_cpu():
    net = OpenNet()
    end = net.op("Mul", net.input(1, dtype="int64"), [2])
    x = net.op("Slice", linear(net, net.input("h", 512), 512, 512), [0], end, [0])
    graph = optimized(net, linear(net, x, 512, 512))
    placement = place(graph, OpenClBackend(Gpu.for_family("cpu", 8)), [])
    on_cpu = {node.op.name: reason for node, reason in placement.reasons.items()}
    assert "sets a size" in on_cpu["read_size"]
    assert "only computes a size" in on_cpu["multiply"]
    assert not {"matmul", "slice"} & set(on_cpu)
