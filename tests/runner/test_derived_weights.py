"""Weights that steps compute at load."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmdeploy
from tests.runner.packages import STORED, deriving
from tvmdeploy.package import Package


@pytest.mark.parametrize("align_weights", [True, False])
def test_steps_run_once_and_pass_on_their_scratch_block(rtvm, align_weights):
    outputs = rtvm.run(deriving((3, 20), align_weights), None, "--run-count=3")
    assert np.array_equal(outputs["y"], STORED + 3 + 20 + 1)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"inputs": ["absent"]}, "lacks the weight 'absent'"),
        ({"inputs": [""]}, "do not derive it"),
        ({"scratch_bytes": 100}, "do not derive it"),
        ({"inputs": ["stored", "stored"]}, "not the signature"),
        ({"sizes": []}, "not the signature"),
        ({"sizes": [1 << 31]}, "size"),
        ({"sizes": [300]}, "failed"),
    ],
)
def test_wrong_steps_are_refused(rtvm, changes, expected):
    files = deriving()
    files.manifest["nodes"][0]["derive"][0] |= changes
    assert expected in rtvm.refuse(files)


def test_a_missing_kernel_or_feature_is_refused(rtvm):
    files = deriving()
    step = files.manifest["nodes"][0]["derive"][0]
    step["func_name"] = "other_" + step["func_name"]
    assert "lacks the kernel 'other_" in rtvm.refuse(files)
    files = deriving()
    del files.manifest["metadata"]["plans"][0]["requires"]
    assert "must require the runner feature derived_weights" in rtvm.refuse(files)


def test_sessions_and_methods_share_what_was_derived(tmp_path):
    files = deriving().add_variant(deriving(), method="other")
    path = files.write_tar(tmp_path / "derived.tar")
    with tvmdeploy.Session(path) as first, ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda m: first.share(method=m), ["other", "main"] * 2))
    for session in sessions:
        with session:
            assert np.array_equal(session.run({})["y"], STORED + 3)


def test_the_schema_reads_the_steps_and_refuses_a_broken_chain(tmp_path):
    files = deriving((3, 20))
    weight = Package(files.write(tmp_path / "good")).methods[0].variants[0].plan.nodes[0]
    assert [(step.inputs, step.sizes) for step in weight.steps] == [
        (("stored",), (3,)),
        (("",), (20,)),
    ]
    del files.manifest["nodes"][0]["derive"][1]
    with pytest.raises(tvmdeploy.InputError, match="do not derive it"):
        _ = Package(files.write(tmp_path / "bad")).methods[0].variants[0].plan
