import tracemalloc

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.reference import Net
from tvmdeploy.api import building
from tvmdeploy.api.checking import self_check
from tvmdeploy.verification import sweep

WEIGHT_BYTES = 8 * 512 * 512 * 4


@pytest.fixture
def model(tmp_path, monkeypatch):
    """One that counts as large."""
    monkeypatch.setattr(building, "_MOST_HELD_BYTES", WEIGHT_BYTES // 2)
    net = Net()
    x = net.input(1, 512)
    for _ in range(8):
        x = net.op("Tanh", net.op("MatMul", x, net.random(512, 512) / 22))
    onnx.save(net.model(x), tmp_path / "net.onnx", save_as_external_data=True)
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("target", [None, "llvm -mtriple=aarch64-linux-gnu"])
def test_the_check_holds_the_weights_once(model, tmp_path, monkeypatch, target):
    held = []

    def watched(*arguments):
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        held.append(sum(each.size for each in traces))
        return sweep.judge_seeded(*arguments)

    monkeypatch.setattr(self_check, "judge_seeded", watched)
    tracemalloc.start()
    try:
        tvmdeploy.compile(model, tmp_path / "n.tar", target=target)
    finally:
        tracemalloc.stop()
    assert WEIGHT_BYTES <= held[0] < 1.2 * WEIGHT_BYTES


def test_running_out_of_memory_keeps_the_package_as_unchecked(model, tmp_path, monkeypatch, caplog):
    def fail(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(self_check, "ReferenceModel", fail)
        package = tvmdeploy.compile(model, tmp_path / "n.tar")
    assert package.graph["metadata"]["checks"] == {"cpu": "none"}
    assert "memory ran out" in caplog.text and tvmdeploy.verify(model, package)
