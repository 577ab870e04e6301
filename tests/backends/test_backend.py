"""The interface between the compiler and its back ends."""

import subprocess
import sys

import pytest

from tests.reference import Net
from tvmdeploy.backends.cpu.backend import CpuBackend
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.compiler.passes.placement import placement_report
from tvmdeploy.compiler.pipeline import Offload, PassOptions, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.graph import ops
from tvmdeploy.workloads.attention import Attention
from tvmdeploy.workloads.elementwise import Elementwise
from tvmdeploy.workloads.products import Gemm
from tvmdeploy.workloads.reductions import Moments


@pytest.mark.parametrize("backend", [CpuBackend, OpenClBackend])
def test_each_template_extends_its_workload_and_is_complete(backend):
    for workload, template in backend.templates.items():
        assert issubclass(template, workload)
        assert template.name == workload.name
        assert not template.__abstractmethods__


def test_workloads_load_without_tvm():
    program = """
import importlib, pkgutil, sys, tvmdeploy.workloads as package
for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
assert "tvmdeploy.workloads.products" in sys.modules and "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class ProductsOnly(OpenClBackend):
    name = title = "npu"
    templates = {kind: OpenClBackend.templates[kind] for kind in (Gemm, Elementwise)}  # noqa: RUF012

    def why_not(self, node):
        return None if isinstance(node.op, ops.Matmul | ops.Map | ops.View) else "no template"


class WithoutFusedWorkloads(OpenClBackend):
    templates = {  # noqa: RUF012
        kind: template
        for kind, template in OpenClBackend.templates.items()
        if kind not in (Attention, Moments)
    }


def planned(model, kind):
    class To(Offload):
        backend = kind(Gpu.for_family("mali"))

    graph, cpu = import_model(open_model(model)), Machine.of("aarch64", frozenset())
    return graph, plan_variant(graph, PassOptions(cpu, To(To.backend.processor)))


def test_the_passes_plan_for_a_back_end_that_they_do_not_know(tmp_path):
    net = Net()
    hidden = net.op("Relu", net.op("MatMul", net.input(8, 64), net.random(64, 64)))
    graph, module = planned(net.save(tmp_path, net.op("Softmax", hidden)), ProductsOnly)
    calls = [(call.label, call.device) for call in module.calls]
    assert calls == [("gemm", "npu"), ("copy", "cpu"), ("softmax", "cpu")]
    assert module.program.inputs[next(iter(graph.inputs))].device == "npu"
    assert placement_report([(module.placement, graph)])["devices"]["npu"]["nodes"] == 2


def test_a_back_end_needs_no_template_for_attention_or_moments(tmp_path):
    net = Net()
    scores = net.op("MatMul", net.input(2, 8, 16), net.input(2, 16, 8))
    mixed = net.op("MatMul", net.op("Softmax", scores), net.input(2, 8, 16))
    image = net.op("Conv", net.input(1, 16, 8, 8), net.random(16, 16, 1, 1))
    normalized = net.op("InstanceNormalization", image, net.random(16), net.random(16))
    model = net.save(tmp_path, mixed, normalized)
    with_them, without = (
        {call.label for call in planned(model, kind)[1].calls}
        for kind in (OpenClBackend, WithoutFusedWorkloads)
    )
    assert with_them - without == {"attention", "moments"}
    assert {"gemm", "softmax", "reduce"} <= without
