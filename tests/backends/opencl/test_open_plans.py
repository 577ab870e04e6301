"""OpenCL steps around the runner's own, and one program for all sizes."""

import numpy as np
import pytest

import tvmdeploy
from tests.backends.opencl.test_open_sizes import OpenSimulatedNet, slow, target
from tests.frontend.test_control_flow import STEP, TRUE, body, setting
from tests.open_sizes import OpenNet
from tvmdeploy.compiler.passes import placement


@pytest.fixture
def free_copies(monkeypatch):
    """Even the smallest islands stay on OpenCL."""
    monkeypatch.setattr(placement, "_FLOPS_PER_ROUND_TRIP", 0)
    monkeypatch.setattr(placement, "_FLOPS_PER_BYTE", 0)


def places(net):
    """The device and the reason of each operator."""
    nodes = net.manifest["metadata"]["placement"]["nodes"]
    return {(node["operator"], node["device"]): node["reason"] for node in nodes}


def project(net, x):
    return net.op("MatMul", x, net.random(3, 3))


def test_a_program_serves_sizes_that_it_has_never_met(shim_library, tmp_path, monkeypatch):
    net = OpenNet()
    y = net.op("Softmax", project(net, net.input("n", 3)))
    options = {"pre_compiled": tmp_path / "programs", "opencl_library": str(shim_library)}
    with net.compiled(y, target=target("generic")) as package:
        for rows, outcome in [(2, "miss"), (131, "hit")]:
            net.resize(n=rows)
            result = tvmdeploy.run(package, net.feeds, **options)
            assert result.report.program_cache == outcome
            net.assert_right([y], [result.outputs[y]])
            monkeypatch.setenv("SHIM_NO_COMPILER", "1")


def test_a_session_builds_nothing_for_a_new_size(shim_library, monkeypatch):
    net = OpenNet()
    y = net.op("Softmax", project(net, net.input("n", 3)))
    with (
        net.compiled(y, target=target("generic")) as package,
        tvmdeploy.Session(package, opencl_library=str(shim_library)) as session,
    ):
        monkeypatch.setenv("SHIM_NO_COMPILER", "1")
        for rows in (2, 300, 1, 77):
            net.resize(n=rows)
            net.assert_right([y], [session.run(net.feeds)[y]])
        monkeypatch.delenv("SHIM_NO_COMPILER")


def test_the_data_decide_a_size_between_two_launches(free_copies):
    net = OpenSimulatedNet()
    x = project(net, net.input("n", 3))
    is_kept = net.op("Greater", net.op("ReduceMax", x, [1], keepdims=0), net.input())
    y = net.op("ReduceSum", project(net, net.op("Compress", x, is_kept, axis=0)), [0])
    net.makers["input1"] = lambda _, sizes: sizes["above"]
    net.check(y, sizes={"n": [9, 5], "above": [0, 99]}, target=target("mali"))
    assert ("MatMul", "cpu") not in places(net)
    assert ("Compress", "cpu") in places(net)


@pytest.mark.parametrize("pins", [[], pytest.param(["Sigmoid"], marks=slow)])
def test_loops(free_copies, pins):
    """With the pin, `x` is copied to the CPU before the loop, inside it, and used after it."""
    net = OpenSimulatedNet()
    x, trips = project(net, net.input("n", 3)), setting(net, "trips")
    code = f"""
        on = Identity(go)  scale = Sigmoid("{x}")  product = MatMul(a, w)  c = Mul(product, scale)
        longer = Concat<axis=0>(list, c)  row = Softmax(longer)  sum = ReduceMax(row)"""
    results = "bool on, float[?,3] c, float[?,3] longer, float[1,1] sum"
    cell = body(f"{STEP}, float[?,3] a, float[?,3] list", results, code, w=net.random(3, 3))
    last, joined, sums = net.op(
        "Loop", trips, TRUE, x, np.zeros((0, 3), "float32"), body=cell, outputs=3
    )
    outputs = project(net, net.op("Add", last, net.op("Sigmoid", x))), project(net, joined), sums
    sizes = {"n": [5, 2], "trips": [4, 0]}
    net.check(*outputs, sizes=sizes, target=target("adreno"), pin_cpu=pins)
    assert {("Loop", "cpu"), ("Softmax", "opencl")} <= places(net).keys()
    assert ("MatMul", "cpu") not in places(net)


def test_a_copy_in_one_branch_does_not_serve_the_other(free_copies):
    net = OpenSimulatedNet()
    x, k = net.op("Exp", net.input("n", 3)), setting(net, "k")
    then = body("", "float[] y", f'y = MatMul("{x}", w)', w=net.random(3, 5))
    other = body("", "float[] y", f'y = Softmax("{x}")')
    y = net.op("If", net.op("Less", k, np.int64(1)), then_branch=then, else_branch=other)
    outputs = net.op("ReduceMean", y, [1]), project(net, x)
    net.check(*outputs, sizes={"n": [5, 2], "k": [0, 1]}, target=target("mali"), pin_cpu=["Exp"])
    assert {("If", "cpu"), ("MatMul", "opencl"), ("Softmax", "opencl")} <= places(net).keys()


def test_only_the_cpu_counts_from_the_end_of_an_open_axis():
    net = OpenSimulatedNet()
    x = project(net, net.input("n", 3))
    net.check(net.op("Gather", x, [-1, 0, -2]), sizes={"n": [7]}, target=target("mali"))
    assert ("Gather", "cpu") in places(net)
