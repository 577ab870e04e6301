from dataclasses import replace
from unittest import mock

import pytest

import tvmdeploy
from tests.backends.cpu.test_strassen import on_a_host_by
from tests.reference import Net
from tvmdeploy.compiler.records import target_key
from tvmdeploy.execution.opencl import probe_opencl
from tvmdeploy.toolchain.target import host_target, parse_target


def compiled(model, name, target=None):
    return tvmdeploy.compile(model, model.with_name(name), target=target, verify=False)


def library(package):
    return package.graph["metadata"]["checksums"]["mod.so"]


def test_it_gives_the_same_package_on_another_makers_cpu(tmp_path, real_llvm):
    net = Net()
    model = net.save(tmp_path, net.op("MatMul", net.input(128, 768), net.random(768, 768)))
    with on_a_host_by("AMD"):
        amd = compiled(model, "amd.tar")
    with on_a_host_by("Intel"):
        intel = compiled(model, "intel.tar")
        again = compiled(model, "again.tar", amd.target.description)
    assert library(amd) != library(intel)
    assert again.path.read_bytes() == amd.path.read_bytes()


@pytest.mark.parametrize(
    "limits",
    [{}, {"type": "gpu", "name": "Mali-G52", "max_work_group_size": 32, "has_int64": False}],
)
def test_it_gives_the_same_package_without_the_opencl_device(limits, tmp_path):
    net = Net()
    scores = net.op("Softmax", net.op("MatMul", net.input(64, 96), net.random(96, 200)))
    model = net.save(tmp_path, scores, net.op("ArgMax", scores))
    with mock.patch("tvmdeploy.api.opencl.probe_opencl") as probe:
        probe.side_effect = lambda *arguments: replace(probe_opencl(*arguments), **limits)
        probed = compiled(model, "probed.tar", "opencl, llvm")
        again = compiled(model, "again.tar", probed.target.description)
    assert probe.call_count == 1
    assert again.path.read_bytes() == probed.path.read_bytes()


def test_records_fit_with_and_without_the_maker():
    plain = replace(host_target(), is_amd=False)
    assert target_key(parse_target(f"{plain} -keys=amd"), "cpu") == str(plain)
