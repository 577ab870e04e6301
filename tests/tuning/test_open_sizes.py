"""Tuning a model that stays open."""

import numpy as np
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.tuning.support import read_lines, rig_contests


def selecting_net():
    """One product's rows come from an input's shape, and the other's from the data."""
    net = OpenNet()
    y = net.op("MatMul", net.input("n", 24), net.random(24, 40))
    is_kept = net.op("Greater", net.op("Gather", y, np.int64(0), axis=1), np.float32(0))
    return net, net.op("MatMul", net.op("Compress", y, is_kept, axis=0), net.random(40, 32))


def test_choices_made_at_one_size_are_right_at_all(farm, records, monkeypatch, tmp_path):
    rig_contests(monkeypatch, step=0.5, total=0.5)
    net, output = selecting_net()
    result = tvmdeploy.tune(net.save(tmp_path, output), records, at={"n": 37}, trials=10, **farm)
    assert (result.trials, result.failed_trials, result.dims) == (10, 0, {"n": 37})
    assert {line["device"]["at"] for line in read_lines(records, "trial")} == {"n=37"}
    net.check(output, sizes={"n": [1, 37, 200]}, tuning_records=records)
    assert net.manifest["metadata"]["tuning"]["found"] == len(result.kernels) == 2


@pytest.mark.parametrize("at", [{"m": 3}, {"n": 65}, {"n": "1..4"}])
def test_a_size_that_the_model_cannot_have_is_refused(farm, records, tmp_path, at):
    net, output = selecting_net()
    with pytest.raises(tvmdeploy.UsageError, match="--at"):
        tvmdeploy.tune(net.save(tmp_path, output), records, dims={"n": "1..64"}, at=at, **farm)
