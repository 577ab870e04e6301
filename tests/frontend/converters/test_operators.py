"""Converters, against ONNX's own cases and against ONNX Runtime."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmdeploy
from scripts.check_operators import check_case, operator_cases, table
from tests.reference import Net


def test_a_sample_of_onnx_cases():
    cases = random.Random(0).sample(operator_cases(), 40)
    verdicts = {case.name: check_case(case) for case in cases}
    assert {name: v for name, v in verdicts.items() if v[0] not in ("right", "refused")} == {}
    assert sum(verdict == "right" for verdict, _ in verdicts.values()) >= 0.85 * len(cases)


def test_the_table_of_operators():
    text = table([("Abs", "right", ""), ("Not", "right", ""), ("Not", "refused", "a | b")])
    assert "Of 3 cases" in text and "2 right, 1 refused, 0 wrong" in text
    assert "| Not | 1 | 1 | a \\| b |" in text and text.endswith("Abs (1).\n")


@settings(max_examples=30)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]),
    st.lists(st.sampled_from([0.5, 0.7, 1.5, 2.0, 2.5]), min_size=2, max_size=2),
    st.booleans(),
)
def test_resize(mode, coordinates, scales, by_size):
    net = Net()
    sizes = [1, 3, int(7 * scales[0]), int(3 * scales[1])]
    extent = (np.float32([]), sizes) if by_size else ([1.0, 1.0, *scales],)
    x = net.input(1, 3, 7, 3)
    net.check(
        net.op("Resize", x, "", *extent, mode=mode, coordinate_transformation_mode=coordinates)
    )


def test_negative_indices_count_from_the_end():
    net = Net()
    x, indices = net.input(3, 4), net.feed(np.int64([[-1, 0], [1, -3]]))
    net.check(
        net.op("GatherElements", x, indices, axis=1),
        net.op("GatherND", x, indices),
        net.op("ScatterND", x, indices, net.input(2)),
        net.op("ScatterElements", x, indices, net.input(2, 2), axis=1),
        net.op("OneHot", indices, np.int64(4), [2.0, 5.0]),
    )


def test_a_scatter_out_of_range_is_an_error():
    net = Net()
    result = net.op("ScatterND", net.input(3, 4), net.feed(np.int64([[3, 0]])), net.input(1))
    with pytest.raises(tvmdeploy.InputError, match=r"ScatterND0.*out of range"):
        net.run(result)


@pytest.mark.parametrize("axis", range(3))
def test_running_sums(axis):
    net = Net()
    x = net.input(5, 37, 19)
    net.check(
        *(net.op("CumSum", x, np.int64(axis), reverse=flag, exclusive=flag) for flag in (0, 1))
    )


def test_positions_of_pooled_maxima():
    net = Net()
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 1, 2, 0], "dilations": [2, 1]}
    net.check(*net.op("MaxPool", net.input(2, 3, 9, 5), outputs=2, **window))


def test_sequences():
    net = Net()
    pieces = net.op("SplitToSequence", net.input(7, 3), np.int64(3))
    last = net.op("SequenceAt", pieces, np.int64(-1))
    pieces = net.op("SequenceInsert", net.op("SequenceErase", pieces), last, np.int64(0))
    net.check(net.op("ConcatFromSequence", pieces, axis=0))


@pytest.mark.parametrize(
    ("op", "attributes", "template"),
    [("LRN", {"size": 3}, "generic"), ("Einsum", {"equation": "nchh->nc"}, "reduce")],
)
def test_rare_operators_on_a_channels_last_tensor(op, attributes, template):
    net = Net()
    x = net.op("Conv", net.input(2, 5, 21, 21), net.random(13, 5, 1, 1))
    assert template in net.check(net.op(op, x, **attributes))


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("fill", [np.uint8(0), np.float32(-np.inf), np.finfo(np.float32).min])
def test_positions_in_rows_that_hold_only_the_extreme_value(fill, last):
    net = Net()
    values = net.random(4, 37, dtype=fill.dtype.name)
    values[1] = fill
    x = net.feed(values)
    ops = [("ArgMax", 0), ("ArgMax", 1), ("ArgMin", 1)]
    net.check(*(net.op(op, x, axis=axis, select_last_index=last) for op, axis in ops))


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax(opset):
    net = Net(opset)
    values = net.random(3, 4, 5)
    values[1] = -np.inf
    net.check(net.op("Hardmax", net.feed(values), axis=1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("bsd,dhk->bshk", [(2, 5, 8), (8, 3, 4)]),
        ("...ij,...jk", [(2, 1, 5, 8), (1, 3, 8, 4)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("i,j", [(3,), (4,)]),
        ("abc,cd->b", [(2, 3, 4), (4, 5)]),
        ("ij,ij->", [(3, 4), (3, 1)]),
    ],
)
def test_einsum_becomes_matrix_products(equation, shapes):
    net = Net()
    templates = net.check(
        net.op("Einsum", *(net.input(*shape) for shape in shapes), equation=equation)
    )
    assert "gemm" in templates and "generic" not in templates


def test_norm_pools_and_batch_norm_of_a_vector():
    net = Net()
    x = net.input(1, 5, 8, 7)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}
    statistics = [np.float32([value]) for value in (2, 1, 0.5, 3)]
    net.check(
        *(net.op("LpPool", x, p=p, **window) for p in (1, 2, 3)),
        net.op("LpNormalization", x, axis=1),
        net.op("BatchNormalization", net.input(5), *statistics),
    )


def test_a_region_of_an_image_that_is_not_there_is_an_error():
    net = Net()
    result = net.op("RoiAlign", net.input(1, 2, 6, 6), np.float32([[0, 0, 3, 3]]), net.feed([1]))
    with pytest.raises(tvmdeploy.InputError, match=r"RoiAlign0.*out of range"):
        net.run(result)


@pytest.mark.parametrize(
    ("op", "dtype"), [("And", "int64"), ("Add", "bool"), ("Gather", "float32")]
)
def test_inputs_of_the_wrong_type_are_refused(op, dtype):
    net = Net()
    with pytest.raises(tvmdeploy.InputError, match=f"{op}: its input .* cannot be {dtype}"):
        net.run(net.op(op, net.input(3, dtype=dtype), net.input(3, dtype=dtype)))


def test_tvm_prints_nothing(capfd):
    net = Net()
    x = net.input(3, 4)
    net.run(net.op("ScatterND", x, np.int64([[1, 0]]), net.input(1)))
    with pytest.raises(tvmdeploy.InputError, match="TVM cannot import"):
        net.run(net.op("LRN", x, size=3))
    assert capfd.readouterr() == ("", "")
