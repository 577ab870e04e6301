"""`benchmarks peers`, with the real peers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from benchmarks.cases import make_case, seeded_inputs
from benchmarks.peers.conversion import package
from benchmarks.peers.growth import growths
from benchmarks.peers.results import load_results
from benchmarks.peers.runtimes import LITERT, MNN, ONNX_RUNTIME, OPENVINO, OURS, TUNED, flag_of
from benchmarks.peers.timing import Candidate, time_candidates
from benchmarks.peers.worker import Worker

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
READ_ONNX = (ONNX_RUNTIME, OPENVINO, MNN)
TFLITE_TWIN = """import numpy, tensorflow as tf
convolve = tf.function(lambda x: tf.nn.relu(tf.nn.conv2d(x, numpy.load("w.npy"), 1, "VALID")))
traced = convolve.get_concrete_function(tf.TensorSpec((1, 16, 16, 3)))
open("net.tflite", "wb").write(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())
"""


@pytest.fixture
def case(net, tmp_path):
    return make_case("resnet50", net, seeded_inputs(net, {"x": (1, 3, 16, 16)}), tmp_path)


def benchmark(folder, *arguments):
    environment = os.environ | {"TVMDEPLOY_MODELS": str(folder), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "benchmarks", "peers", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_measures_every_side_and_shows_saved_results_alike(net, tmp_path):
    flags = ["--input-shapes=x:[2,3,16,16]", "--rounds=2", "--tune=2", "--json=r.json"]
    done = benchmark(tmp_path, net, *flags, "--chart=a.svg", "--peers", *map(flag_of, READ_ONNX))
    assert done.returncode == 0, done.stderr
    (model,) = load_results(tmp_path / "r.json").models
    assert [(t.side, t.threads, len(t.ms), t.failure) for t in model.timings if not t.extra] == [
        (side, threads, 2, "") for threads in (1, 2) for side in (OURS, TUNED, *READ_ONNX)
    ]
    assert [(t.threads, t.failure) for t in model.timings if t.extra] == [(2, "")] * 2
    assert sum(kernel.flops for kernel in model.kernels) >= 2 * 2 * 8 * 14 * 14 * 27
    assert benchmark(tmp_path, "--load=r.json", "--chart=b.svg").stdout == done.stdout
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()


def test_a_failure_of_ours_fails_the_command(net, tmp_path):
    flags = ["--input-shapes=x:[1,3,16,16]", "--rounds=1", "--threads=65", "--peers"]
    done = benchmark(tmp_path, net, *flags)
    assert done.returncode == 1 and "| net | tvmdeploy | 65 |" in done.stdout


def test_wrong_outputs_and_unloadable_models_are_failures(case):
    case.expected["y"] *= 1.1
    files = {OURS: package(case), OPENVINO: case.inputs_file, MNN: case.inputs_file}
    timings = time_candidates(
        [Candidate(side, 1, case, lambda s=side: files[s]) for side in files], 1
    )
    assert timings[0].failure.startswith("wrong outputs")
    assert all(timing.failure and not timing.ms for timing in timings[1:])


def test_litert_gets_and_gives_channels_last(case, net):
    weight = onnx.numpy_helper.to_array(onnx.load(net).graph.initializer[0])
    np.save(case.folder / "w.npy", weight.transpose(2, 3, 1, 0))
    subprocess.run([sys.executable, "-c", TFLITE_TWIN], cwd=case.folder, check=True)
    (timing,) = time_candidates([Candidate(LITERT, 1, case, lambda: case.folder / "net.tflite")], 1)
    assert not timing.failure and timing.error < 1e-5


def test_a_worker_is_stopped_between_turns_and_gone_after(case):
    before = set(psutil.Process().children())
    worker = Worker(OURS, package(case), case, ["y"], 2, {})
    (child,) = set(psutil.Process().children()) - before
    worker.turn(0, 0.01)
    assert child.status() == psutil.STATUS_STOPPED
    worker.close()
    assert not child.is_running()


def test_a_larger_batch_is_compiled_and_checked(case):
    (growth,) = growths(case, [1], 2)
    assert [(len(t.ms), t.failure) for t in growth.small + growth.large] == [(2, "")] * 2
