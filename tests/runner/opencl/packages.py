"""Builds small packages with OpenCL plans straight from docs/formats.md."""

import math
import zlib

import numpy as np

from tests.runner.open_packages import OpenGraph
from tests.runner.packages import BIAS, Graph

SOURCE = """
#define TENSOR(name) __global float* name, int name##_offset
#define AT(name) name[name##_offset + get_global_id(0)]
__kernel void add(TENSOR(a), TENSOR(b), TENSOR(y)) { AT(y) = AT(a) + AT(b) + EXTRA; }
__kernel void scale(TENSOR(a), TENSOR(b), TENSOR(y)) { AT(y) *= 2; }
"""
X = np.linspace(-8, 8, BIAS.size, dtype=np.float32).reshape(BIAS.shape)
LIKE_X = ("float32", X.shape)


class OpenClGraph(Graph):
    """A plan whose blocks are on the CPU unless they pass through `on_device`."""

    def __init__(self):
        super().__init__()
        self.device_blocks = set()

    def on_device(self, tensor):
        self.device_blocks.add(tensor.storage)
        return tensor

    def launch(self, functions, inputs, result=LIKE_X, local=8):
        """Adds a step that enqueues these functions of SOURCE, with a work item per element."""
        (tensor,) = self.call("on_device", inputs, [result], functions)
        del self.symbols[self.nodes[-1]["attrs"]["func_name"]]
        self.kernels[-1]["launches"] = [
            {"function": name, "global": [math.prod(result[1]), 1, 1], "local": [local, 1, 1]}
            for name in functions
        ]
        return self.on_device(tensor)

    def build(self, source=SOURCE, options="-DEXTRA=0", cpu_plan=None):
        """`cpu_plan` is a Graph with the same inputs, weights and outputs."""
        if cpu_plan is not None:
            self.symbols |= cpu_plan.symbols
        files = super().build()
        devices = [4 if tensor.storage in self.device_blocks else 1 for tensor in self.tensors]
        files.manifest["attrs"]["device_index"][1] = devices
        metadata = files.manifest["metadata"]
        metadata["plans"][0] |= {"variant": "opencl", "device": "opencl"}
        checksum = f"{zlib.crc32(source.encode()):08x}"
        metadata["opencl"] = {"source": source, "options": options, "crc32": checksum}
        if cpu_plan is not None:
            files.add_variant(cpu_plan.build())
        return files


def add_on_device(local=8, with_cpu_plan=False, **build_options):
    """y = x + BIAS, with all three on the device."""
    graph = OpenClGraph()
    arguments = [graph.input("x", *LIKE_X), graph.weight("bias", BIAS)]
    graph.output("y", graph.launch(["add"], list(map(graph.on_device, arguments)), local=local))
    if with_cpu_plan:
        cpu_plan = build_options["cpu_plan"] = Graph()
        arguments = [cpu_plan.input("x", *LIKE_X), cpu_plan.weight("bias", BIAS)]
        cpu_plan.output("y", *cpu_plan.call("add", arguments, [LIKE_X]))
    return graph.build(**build_options)


class OpenOpenClGraph(OpenClGraph, OpenGraph):
    def add(self, first, second, result):
        """Launches `sized_add` of SIZED_SOURCE on vectors."""
        (count,) = result[1]
        (tensor,) = self.call("on_device", [first, second], [result], sizes=[count])
        del self.symbols[self.nodes[-1]["attrs"]["func_name"]]
        items = self.formula("*", self.formula("//", self.formula("+", count, 7), 8), 8)
        launch = {"function": "sized_add", "global": [items, 1, 1], "local": [8, 1, 1]}
        self.kernels[-1]["launches"] = [launch]
        return self.on_device(tensor)


SIZED_SOURCE = """
#define TENSOR(name) __global float* name, int name##_offset
#define AT(name) name[name##_offset + get_global_id(0)]
__kernel void sized_add(TENSOR(a), TENSOR(b), TENSOR(y), int n) {
  if (get_global_id(0) < n) AT(y) = AT(a) + AT(b);
}
"""


def doubling_loop():
    """y[i] = 2 * x + 2 * x * i for each i below `count`. Each pass crosses to the CPU and back, and
    the rows are appended on the device. `count` reaches its __size step by way of the device."""
    graph = OpenOpenClGraph()
    n, trips, i = graph.symbol("n", typical=3), graph.symbol("trips"), graph.symbol("i")
    vector = ("float32", [n])
    x = graph.on_device(graph.input("x", *vector))
    count = graph.copy(graph.on_device(graph.input("count", "int64", [])))
    graph.control("__size", [count], symbol=trips)
    total, on_host = graph.on_device(graph.copy(x)), graph.copy(x)
    graph.control("__size", symbol=i, value=0)
    with graph.body(graph.control("__loop", condition=graph.formula("-", trips, i)), "body_nodes"):
        place = (next(graph.storage_ids), graph.formula("*", graph.formula("*", i, n), 4))
        row = graph.add(total, total, (*vector, *place))
        (summed,) = graph.call("add", [graph.copy(total), on_host], [vector])
        graph.step("__copy", [summed], [(*vector, total.storage)])
        graph.control("__size", symbol=i, value=graph.formula("+", i, 1))
    graph.output("y", graph.view(row, [trips, n]))
    return graph
