"""Measuring whole configuration spaces once, and replaying searches on the recording."""

import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.compiler.build import machine_of, package_target
from tvmdeploy.compiler.pipeline import PassOptions, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.package import Package
from tvmdeploy.rpc import open_farm
from tvmdeploy.toolchain.target import Target, host_target, parse_target
from tvmdeploy.tuning.candidates import CandidateBuilder
from tvmdeploy.tuning.measure import measure
from tvmdeploy.tuning.options import Timing
from tvmdeploy.tuning.search import RandomSearch, Space, XgboostSearch
from tvmdeploy.tuning.tasks import Task, find_tasks
from tvmdeploy.tuning.trials import BATCH

RECORDING = Path(__file__).parents[1] / "tests" / "tuning" / "spaces.json"
CLOSE_ENOUGH = 1.05

# Channels, filters, input size, taps and stride: layers of MobileNetV2 and of ResNets.
_LAYERS = [(24, 144, 56, 1, 1), (576, 96, 14, 1, 1), (960, 160, 7, 1, 1), (64, 128, 56, 3, 2)]
_PASSES = 5
_BUILT_TOGETHER = 32
_RELATIVE_TRIALS = 28


@dataclass(frozen=True)
class RecordedSpace:
    name: str
    features: np.ndarray
    times: np.ndarray

    @property
    def good(self) -> np.ndarray:
        return np.asarray(self.times <= CLOSE_ENOUGH * self.times.min())

    @property
    def random_trials(self) -> float:
        """The exact mean number of draws, without replacement, until a good one."""
        return (len(self.times) + 1) / (int(self.good.sum()) + 1)

    def without_estimate(self) -> "RecordedSpace":
        """Shuffled too, so that the search knows nothing but what it measures."""
        order = np.random.default_rng(0).permutation(len(self.times))
        features = self.features[order]
        features[:, 0] = 1
        return RecordedSpace(self.name, features, self.times[order])

    def search(
        self, search: RandomSearch, relatives: Sequence[Space] = (), limit: int | None = None
    ) -> Space:
        """Measure in batches, up to `limit` trials or else to the first good one."""
        space = Space(len(self.times), lambda: self.features)
        while True:
            for number in search.propose(space, BATCH, relatives):
                space.times[number] = float(self.times[number])
                if len(space.times) == limit if limit else self.good[number]:
                    return space


def xgboost_trials(spaces: Sequence[RecordedSpace], seeds: int, *, carried: bool) -> list[float]:
    """For each space, the mean trials to a good one; if `carried`, after a few on the others."""
    counts = []
    for seed in range(seeds):
        search = XgboostSearch(seed)
        known = [each.search(search, limit=_RELATIVE_TRIALS) for each in spaces if carried]
        counts.append(
            [
                len(each.search(search, known[:at] + known[at + 1 :]).times)
                for at, each in enumerate(spaces)
            ]
        )
    return [statistics.fmean(column) for column in zip(*counts, strict=True)]


def load_spaces(path: Path = RECORDING) -> list[RecordedSpace]:
    """The recorded configurations that the templates still list."""
    recording = json.loads(path.read_text())
    spaces = []
    for entry in recording["spaces"]:
        task = _layer_task(entry["layer"], parse_target(recording["target"]))
        times = {tuple(row[:-1]): row[-1] for row in entry["rows"]}
        knobs = (task.decision.knobs(config) for config in task.decision.space)
        found = np.array([times.get(tuple(each.values()), 0) for each in knobs])
        spaces.append(RecordedSpace(str(task), task.space.features[found > 0], found[found > 0]))
    return spaces


def record_spaces(path: Path) -> None:
    """Each time is the median of several passes over all spaces, each in an order of its own."""
    target = host_target()
    tasks = [_layer_task(layer, target) for layer in _LAYERS]
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        builder = CandidateBuilder(target, None, Path(folder))
        packages = {task: _build_all(builder, task) for task in tasks}
        times = {task: np.zeros((_PASSES, task.space.size)) for task in tasks}
        with (
            open_farm(["local"], package_target(target)) as farm,
            farm.lease(wait_s=60, session_s=3600) as worker,
        ):
            device = {name: worker.describe()[name] for name in ("model", "threads")}
            for turn, task in itertools.product(range(_PASSES), tasks):
                for at in np.random.default_rng(turn).permutation(task.space.size):
                    ms, _ = measure(worker, task, packages[task][at], Timing(repeat=10))
                    times[task][turn, at] = ms
    spaces = []
    for layer, task in zip(_LAYERS, tasks, strict=True):
        knobs = [task.decision.knobs(config) for config in task.decision.space]
        medians = (float(f"{ms:.4g}") for ms in np.median(times[task], axis=0))
        rows = [[*each.values(), ms] for each, ms in zip(knobs, medians, strict=True)]
        spaces.append({"layer": layer, "knobs": list(knobs[0]), "rows": rows})
    recording = {"target": str(target), "device": device, "spaces": spaces}
    path.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


def _build_all(builder: CandidateBuilder, task: Task) -> list[Package]:
    configs = task.decision.space
    batches = (configs[at:][:_BUILT_TOGETHER] for at in range(0, len(configs), _BUILT_TOGETHER))
    return [package for batch in batches for package in builder.build(task.steps[0], batch, {})]


def _layer_task(layer: Sequence[int], target: Target) -> Task:
    channels, filters, size, taps, stride = layer
    random = np.random.default_rng(0)
    shapes = {"w": (filters, channels, taps, taps), "b": (filters,)}
    weights = [
        numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "w", "b"], ["sums"], strides=[stride] * 2),
        helper.make_node("Relu", ["sums"], ["positive"]),
        helper.make_node("Transpose", ["positive"], ["y"], perm=[0, 2, 3, 1]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, size, size, channels))
    graph = helper.make_graph(nodes, "layer", [x], [onnx.ValueInfoProto(name="y")], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        onnx.save(model, Path(folder, "layer.onnx"))
        layer_graph = import_model(open_model(Path(folder, "layer.onnx")))
        options = PassOptions(machine_of(target), disabled=frozenset({"winograd"}))
        program = plan_variant(layer_graph, options).program
    (task,) = find_tasks(program)
    return task
