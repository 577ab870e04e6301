"""Writes the files that the C++ tests read into the folder named on the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.devices.arm_chips import CHIPS, midr_files
from tests.runner import open_packages
from tests.runner.generating_packages import accumulator, language_model
from tests.runner.packages import Graph, add_bias, call_counter, three_methods
from tvmdeploy.package.sealing import seal_file

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
add_bias().write_tar(folder / "add_bias.tar")
call_counter().write_tar(folder / "counter.tar")
call_counter(compiler_flags=["-Wl,-z,nodelete"]).write_tar(folder / "resident_counter.tar")
seal_file(folder / "add_bias.tar", folder / "add_bias.sealed", bytes(range(32)))
three_methods().write_tar(folder / "methods.tar")
seal_file(folder / "methods.tar", folder / "methods.sealed", bytes(range(32)))
np.savez(folder / "x.npz", x=np.full((10, 100), 5))

graph = Graph()
vector = ("float32", [4])
terms = [graph.input("x", *vector), graph.input("total", *vector)]
graph.output("new_total", *graph.call("add", terms, [vector]))
graph.build().write_tar(folder / "running_sum.tar")

graph = Graph()
data, length = graph.input("x", "int32", [2, 3]), graph.input("length", "int64", [])
graph.output("y", graph.copy(data), graph.copy(length), 1)
graph.build().write_tar(folder / "trim.tar")

graph = Graph()
results = graph.call("tanh_and_erf", [graph.input("x", *vector)], [vector, vector])
for name, result in zip(("tanh", "erf"), results, strict=True):
    graph.output(name, result)
graph.build().write_tar(folder / "math.tar")

open_graphs = {
    "open_sum": open_packages.open_sum(),
    "bounded_sum": open_packages.open_sum(1000),
    "counting_loop": open_packages.counting_loop(),
    "branches": open_packages.branches(),
    "noise": open_packages.noise(),
    "open_trim": open_packages.open_trim(),
    "growing_cache": open_packages.growing_cache(),
    "two_lengths": open_packages.two_lengths(),
}
for name, graph in open_graphs.items():
    graph.build().write_tar(folder / f"{name}.tar")

accumulator().write_tar(folder / "accumulator.tar")
language_model(stop_tokens=[68], sampling={"top_p": 0.95}).write_tar(folder / "language.tar")
language_model(source="audio", start_tokens=[3]).write_tar(folder / "speech.tar")

skewed = np.random.default_rng(0).geometric(0.3, (20, 30))
arrays = {"dynamic": np.asfortranarray(skewed.astype(">i2")), "fixed": np.complex64(1)}
np.savez(folder / "stored.npz", **arrays)
np.savez_compressed(folder / "deflated.npz", **arrays)

for index, (midrs, features) in enumerate(CHIPS.values()):
    for name, text in (midr_files(midrs) | {"features": ", ".join(sorted(features))}).items():
        path = folder / f"chips/{index}/{name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
(folder / "chips/count").write_text(str(len(CHIPS)))

libraries = {
    "loadable": [],
    "small_pages": ["-Wl,-z,max-page-size=4096"],
    "missing_import": ["-DMISSING_IMPORT"],
    "constructor": ["-DCONSTRUCTOR"],
    "thread_local": ["-DTHREAD_LOCAL"],
}
link = ["cc", "-shared", "-fPIC", "-nostdlib", "-s", "-Wl,--hash-style=both,-z,max-page-size=16384"]
for name, flags in libraries.items():
    source = Path(__file__).with_name("loadable.c")
    subprocess.run([*link, *flags, source, "-o", folder / f"{name}.so"], check=True)
