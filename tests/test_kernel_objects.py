import numpy as np

import tvmdeploy
from tests.kernel_objects import KernelObjects
from tests.reference import Net
from tvmdeploy.backends.cpu import codegen


def test_an_object_is_reused_only_for_the_same_kernel_and_target(tmp_path, monkeypatch, real_llvm):
    def build(limit, target=None):
        net = Net()
        model = net.save(tmp_path, net.op("LeakyRelu", net.input(5), alpha=float(limit)))
        package = tvmdeploy.compile(model, tmp_path / "net.tar", target=target, verify=False)
        return package.sha256("mod.so")

    neighbour = np.nextafter(np.float32(0.3), np.float32(1))
    cases = [(0.3,), (neighbour,), (0.3, "linux-arm64")]
    fresh = [build(*case) for case in cases]
    assert len(set(fresh)) == len(cases)
    monkeypatch.setattr(codegen, "_object_code", KernelObjects(tmp_path / "objects"))
    assert [build(*case) for case in cases] == fresh
    monkeypatch.setattr(codegen, "compile_module", None)
    assert [build(*case) for case in cases] == fresh
