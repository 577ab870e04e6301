"""Seeded random graphs give ONNX Runtime's results, however they are compiled and run."""

import contextlib
import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.differential.bounds import mismatch
from tests.differential.generator import QUICK_SEEDS, generate, generate_open
from tests.differential.graphs import reduced
from tests.reference import runnable_targets

OPENCL = "opencl, llvm"
ARM_TARGETS = ("raspberry-pi-5", "raspberry-pi-4", "llvm -mtriple=armv7l-linux-gnueabihf")


def seeds(quick, slow):
    """`TEST_SEEDS=500:600` or `TEST_SEEDS=517` replaces both ranges."""
    if chosen := os.environ.get("TEST_SEEDS"):
        first, _, end = chosen.partition(":")
        return range(int(first), int(end or int(first) + 1))
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@dataclass(frozen=True)
class Setup:
    folder: Path
    target: str | None
    opt_level: int
    threads: int
    on: str | None = None

    def fault(self, graph):
        """None, or the kind of fault and its description."""
        model, package = self.folder / "graph.onnx", self.folder / "graph.tar"
        onnx.save(graph.model(), model)
        try:
            tvmdeploy.compile(
                model, package, target=self.target, opt_level=self.opt_level, verify=False
            )
            results = list(self._runs(package, [each.feeds for each in graph.at_each_size()]))
        except Exception as error:
            return type(error).__name__, str(error)
        for number, each in enumerate(graph.at_each_size()):
            if wrong := mismatch(each, results[number]):
                return "Wrong result", f"in run {number}, {wrong}" if graph.others else wrong
        return None

    def _runs(self, package, all_feeds):
        if self.on:
            for feeds in all_feeds:
                yield tvmdeploy.run(package, feeds, on=self.on, threads=self.threads).outputs
            return
        with tvmdeploy.Session(package, threads=self.threads) as session:
            for feeds in all_feeds:
                # This run fills the arena with NaN, which shows in any later read of a stale value.
                poison = {
                    name: np.full_like(value, np.nan) if value.dtype.kind == "f" else value
                    for name, value in feeds.items()
                }
                # The sizes that follow from such data may not fit each other.
                with contextlib.suppress(*[tvmdeploy.InputError] * (len(all_feeds) > 1)):
                    session.run(poison)
                yield session.run(feeds)


@pytest.fixture
def check(request, tmp_path):
    def check(seed, targets, large=False, on=None, is_open=False):
        graph, _, _ = generate_open(seed) if is_open else generate(seed, large)
        choose = random.Random(f"setup {seed}").choice
        level, threads = choose([3, 3, 3, 3, 3, 2, 1, 0]), choose([1, 2, 3, 5])
        setup = Setup(tmp_path, choose(targets), level, threads, on)
        if not (first := setup.fault(graph)):
            return
        kind, _ = first
        graph = reduced(graph, lambda part: (setup.fault(part) or [None])[0] == kind)
        _, description = setup.fault(graph) or first
        np.savez(tmp_path / "inputs.npz", **graph.feeds)
        test = request.node.nodeid.partition("[")[0]
        pytest.fail(
            f"{kind} for seed {seed}, with target={setup.target!r}, opt_level={level} and "
            f"threads={threads}: {description}\n\n{graph}\n\n"
            f"This reduced graph is in {tmp_path}, as graph.onnx and inputs.npz. To rerun:\n"
            f"TEST_SEEDS={seed} pytest {test}",
            pytrace=False,
        )

    return check


@pytest.mark.parametrize("seed", seeds(QUICK_SEEDS, range(100, 600)))
def test_cpu(check, seed):
    check(seed, runnable_targets())


@pytest.mark.parametrize("seed", seeds(range(1000, 1003), range(1003, 1100)))
def test_opencl(check, seed):
    check(seed, [OPENCL])


@pytest.mark.parametrize("seed", seeds([], range(2000, 2100)))
def test_large_tensors(check, seed):
    """Only these are tiled for the caches, and split between all the threads."""
    check(seed, runnable_targets(), large=True)


@pytest.mark.parametrize("seed", seeds([], range(3000, 3090)))
def test_arm(check, board, seed):
    check(seed, ARM_TARGETS, on=board.on)


@pytest.mark.parametrize("seed", seeds(range(3), range(3, 400)))
def test_open_sizes(check, seed):
    """One package runs at four sizes, of which some come from the data."""
    check(seed, runnable_targets(), is_open=True)


@pytest.mark.parametrize("seed", seeds([], range(1000, 1060)))
def test_open_sizes_on_opencl(check, seed):
    check(seed, [OPENCL], is_open=True)


@pytest.mark.parametrize("seed", seeds([], range(3000, 3030)))
def test_open_sizes_on_arm(check, board, seed):
    check(seed, ARM_TARGETS, on=board.on, is_open=True)
