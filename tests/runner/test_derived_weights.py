"""Weights that steps compute at load."""

import numpy as np
import pytest

from tests.runner.packages import Graph

STORED = np.arange(100, dtype=np.uint8)


def deriving(addends=(3,), align_weights=True):
    graph = Graph()
    graph.weights["stored"] = STORED
    graph.output("y", graph.copy(graph.derived("w", STORED.shape, "stored", addends)))
    files = graph.build(align_weights=align_weights)
    files.manifest["metadata"]["plans"][0]["requires"] = {"runner_features": ["derived_weights"]}
    return files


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
