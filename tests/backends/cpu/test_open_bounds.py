"""Open kernels touch not one element outside their tensors, and give the same results on ARM."""

import contextlib
import ctypes
import mmap

import numpy as np
import pytest
import tvm
import tvm_ffi

import tvmdeploy
from tests.backends.cpu.test_attention import attend, heads
from tests.backends.cpu.test_grouped_attention import as_if_with_state, random_attention
from tests.block_weights import BlockNet, every_form
from tests.open_sizes import OpenNet
from tests.reference import runnable_targets
from tests.toolchain.test_arm import DEPLOYMENTS
from tvmdeploy.backends.cpu.codegen import compile_module, lower_kernel
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import in_child
from tvmdeploy.compiler.passes.attention import attend_in_place
from tvmdeploy.compiler.pipeline import PassOptions, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.sizes import evaluate
from tvmdeploy.toolchain.target import parse_target

pytestmark = pytest.mark.slow

SIZES = {"n": [1, 2, 3, 5, 9, 17, 40], "m": [1, 7, 33, 2, 16, 300, 9]}


def every_template(net):
    op, x = net.op, net.input("n", "m")
    image, lines = net.input(1, 11, "n", "m"), net.input("n", "m", 11)
    pads = {"pads": [1] * 4, "kernel_shape": [3, 3]}
    outputs = [
        op("Sin", op("Add", x, net.input("m"))),
        op("Where", net.input("n", "m", dtype="bool"), x, net.input("n", 1)),
        op("GatherElements", x, net.input("n", "m", dtype="int64", make=lambda s, _: np.zeros(s))),
        op("Transpose", net.input(3, "n", "m"), perm=(1, 2, 0)),
        op("Transpose", net.input("n", "m", 3), perm=(2, 0, 1)),
        op("Slice", x, [-1], [-(2**40)], [1], [-2]),
        op("Pad", x, [1, 2, 3, 1]),
        op("Softmax", x),
        op("RMSNormalization", x, net.input("m")),
        op("InstanceNormalization", op("Transpose", lines, perm=(0, 2, 1)), *net.random(2, 11)),
        op("Conv", image, net.random(11, 1, 3, 3), group=11, strides=[1, 2], **pads),
        op("Conv", image, net.random(11, 1, 1, 19), group=11, pads=[0, 9] * 2),
        op("MaxPool", net.input(1, "n", "n", "m"), **pads),
        op("GRU", lines, net.random(1, 30, 11) / 4, net.random(1, 30, 10) / 4, hidden_size=10),
        op("TopK", x, [1], outputs=2)[1],
    ]
    for dtype in ("float16", "float64", "uint8", "int64"):
        data = net.input("n", "m", dtype=dtype)
        outputs += [op("Max", op("Transpose", data), net.input("n", dtype=dtype))]
        outputs += [op("ReduceMax", data, [axis]) for axis in (0, 1)]
    outputs += [op("CumSum", x, np.array(axis)) for axis in (0, 1)]
    for keys in (heads(net, (1, "m", 2, 12), (0, 2, 3, 1)), net.input(1, 2, 12, "m")):
        q, v, mask = heads(net, (1, "n", 2, 12)), heads(net, (1, "m", 2, 8)), net.input("n", "m")
        outputs.append(attend(net, q, keys, v, lambda s, mask=mask: op("Add", s, mask)))
    return outputs


def grouped_attention(net):
    return [random_attention(net, seed, "n", "m") for seed in (0, 1, 2, 3, 5, 7)]


def fenced(dtype, count, *, at_end):
    """Zeros that start or end at a page which cannot be touched."""
    size, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (0, page + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
    start = page + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype)


def run_between_fences(job, target_text, arguments):
    target = tvm.target.Target(target_text)
    module, needs = lower_kernel(job, target)
    function = compile_module(module, target)[needs.symbol]
    for values in (
        dict(zip(SIZES, each, strict=True)) for each in zip(*SIZES.values(), strict=True)
    ):
        sizes = [np.int32([evaluate(n, values) for n in needs.sizes])] * bool(needs.sizes)
        for at_end in (False, True):
            tensors = [fenced(dtype, evaluate(n, values), at_end=at_end) for dtype, n in arguments]
            if getattr(job.kernel.template, "bias", None):  # grouped attention sees every key
                tensors[5][:] = values["m"]
            function(*map(tvm_ffi.from_dlpack, tensors + sizes))


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("build", [every_template, grouped_attention, every_form])
def test_no_access_outside_a_tensor(build, target, tmp_path):
    net, parsed = BlockNet(opset=23), parse_target(target or "llvm")
    resolved = tvm_target(parsed)
    machine = Machine.of(parsed.arch, required_features(parsed, resolved))
    graph = import_model(open_model(net.save(tmp_path, *build(net))))
    if build is grouped_attention:
        attend_in_place(graph)
    for call in plan_variant(graph, PassOptions(machine)).calls_on("cpu"):
        print(call.label, call.sources)
        arguments = [region.argument for region in call.reads + call.writes]
        in_child(run_between_fences, call.job(call.symbol_for(0)), str(resolved), arguments)


@pytest.mark.parametrize("deployment", ["linux-arm64", "android-armv7"])
@pytest.mark.parametrize("build", [every_template, grouped_attention])
def test_on_arm(build, deployment, request):
    device, target = DEPLOYMENTS[deployment]
    net, on = OpenNet(opset=23), request.getfixturevalue(device).on
    net.execute = lambda package, threads: (
        tvmdeploy.run(package, net.feeds, on=on, threads=threads).outputs
    )
    with as_if_with_state() if build is grouped_attention else contextlib.nullcontext():
        net.check(*build(net), sizes=SIZES, target=target, tolerance=2e-4)
