"""What the tests of tuning share."""

import contextlib
import json
import os
from unittest import mock

from tests.reference import Net
from tests.rig import PATIENCE_S
from tvmdeploy.rpc.server import DeviceServer, ServerOptions
from tvmdeploy.tuning import contests

KEY = "tuning"


def small_net():
    """Two kernels: a convolution with a large space, and a depthwise one with a small space."""
    net = Net()
    x = net.op("Transpose", net.input(1, 6, 6, 8), perm=[0, 3, 1, 2])
    x = net.op("Relu", net.op("Conv", x, net.random(32, 8, 1, 1), net.random(32)))
    # The residual keeps the two from being fused.
    x = net.op("Add", x, net.op("Conv", x, net.random(32, 1, 3, 3), group=32, pads=[1] * 4))
    return net, net.op("Transpose", x, perm=[0, 2, 3, 1])


@contextlib.contextmanager
def serving(tracker, key, folder):
    """A server on this machine that stands for a device of its own, and so has its own lock."""
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, TVMDEPLOY_LOCK=str(folder)):
            options = ServerOptions(None, threads=1)
            server = stack.enter_context(DeviceServer("local", tracker.address, key, options))
        assert server.registered.wait(PATIENCE_S)
        yield server


def read_lines(path, kind):
    lines = map(json.loads, path.read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def subjects(lines):
    return [json.dumps([line["workload"], line["config"]]) for line in lines]


def rig_contests(monkeypatch, *, step, total):
    """Really run each build, then say that tuned ones take these shares of the untuned's time."""
    run = contests.Arena._run

    def rigged(arena, entrant, by_step, worker):
        run(arena, entrant, by_step, worker)
        is_tuned = entrant is not arena.untuned
        entrant.total_ms[-1] = total if is_tuned else 1.0
        if by_step:
            entrant.step_ms[-1] = [step if is_tuned else 1.0] * len(entrant.step_ms[-1])

    monkeypatch.setattr(contests.Arena, "_run", rigged)
    monkeypatch.setattr("tvmdeploy.tuning.session._FINALIST_SLACK", 1e9)
    monkeypatch.setattr("tvmdeploy.tuning.session._FINALISTS", 1)
