"""Small packages with open sizes and control steps, built straight from docs/formats.md."""

import contextlib
import itertools
import math
import zlib

from tests.runner.packages import Graph


def is_open(shape):
    return not all(isinstance(extent, int) for extent in shape)


class OpenGraph(Graph):
    """A size is a number, a symbol's name, or what `formula` returns."""

    def __init__(self):
        super().__init__()
        self.ranges = {}
        self.formulas = []
        self.reserved = []

    def symbol(self, name, low=0, high=None, typical=None):
        self.ranges[name] = {"name": name, "min": low, "typical": typical or low}
        if high is not None:
            self.ranges[name]["max"] = high
        return name

    def formula(self, operator, left, right):
        self.formulas.append([operator, left, right])
        return [len(self.formulas) - 1]

    def call(self, kernel, inputs, results, /, sources=(), **keys):
        """`keys` go into the step's entry of `kernels`."""
        types = [(x.dtype, x.shape) for x in inputs] + [result[:2] for result in results]
        if keys.get("sizes"):
            types.append(("int32", [len(keys["sizes"])]))
        signature = ",".join(
            f"{dtype}:{'?' if is_open(shape) else math.prod(shape)}" for dtype, shape in types
        )
        name = f"{kernel}_{zlib.crc32(signature.encode()):08x}"
        self.symbols[name] = kernel
        entry = {"node": len(self.nodes), "template": kernel, "sources": list(sources), "flops": 1}
        self.kernels.append(entry | keys)
        return self.step(name, inputs, results)

    def view(self, tensor, shape, offset=0):
        return self.step("__nop", [tensor], [(tensor.dtype, shape, tensor.storage, offset)])[0]

    def control(self, function, inputs=(), **settings):
        self.step(function, inputs, [])
        self.nodes[-1]["control"] = settings
        return settings

    @contextlib.contextmanager
    def body(self, settings, key):
        start = len(self.nodes)
        yield
        settings[key] = len(self.nodes) - start

    def build(self, **options):
        for spec in self.inputs + self.outputs:
            if "dims" not in spec and is_open(spec["shape"]):
                spec["dims"] = spec["shape"]
                spec["shape"] = [self._bound(size) for size in spec["dims"]]
        files = super().build(**options)
        counts = [sum(x.node == node for x in self.tensors) for node in range(len(self.nodes))]
        files.manifest["node_row_ptr"] = [0, *itertools.accumulate(counts)]
        metadata = files.manifest["metadata"]
        metadata["methods"][0] |= {"symbols": [*self.ranges.values()], "formulas": self.formulas}
        metadata["plans"][0]["requires"] = {"runner_features": ["symbols"]}
        metadata["plans"][0]["reserved"] = self.reserved
        return files

    def _bound(self, size):
        if isinstance(size, str):
            return self.ranges[size].get("max", -1)
        return size if isinstance(size, int) else -1


def open_sum(high=None):
    """y = 2 * a + b, all [n, 2]. With a bound on n, its blocks are reserved."""
    graph = OpenGraph()
    n = graph.symbol("n", 0 if high is None else 1, high, typical=3)
    pairs = ("float32", [n, 2])
    a, b = graph.input("a", *pairs), graph.input("b", *pairs)
    count = graph.formula("*", n, 2)
    keys = {"results": count, "flops": count, "workspace_bytes": graph.formula("*", count, 4)}
    (total,) = graph.call("add", [a, b], [pairs], ["first"], **keys)
    graph.output("y", *graph.call("add", [total, a], [pairs], ["second"], **keys))
    if high is not None:
        graph.reserved = [[tensor.storage, 8 * high] for tensor in graph.tensors]
    return graph


def counting_loop(width=1):
    """y[i, :] = i for each i below `count`, appended one row at a time."""
    graph = OpenGraph()
    trips, i = graph.symbol("trips"), graph.symbol("i")
    graph.control("__size", [graph.input("count", "int64", [])], symbol=trips, sources=["loop"])
    graph.control("__size", symbol=i, value=0)
    loop = graph.control("__loop", condition=graph.formula("-", trips, i))
    with graph.body(loop, "body_nodes"):
        place = (next(graph.storage_ids), graph.formula("*", i, 4 * width))
        (row,) = graph.call("fill_with_size", [], [("int32", [width], *place)], ["row"], sizes=[i])
        graph.control("__size", symbol=i, value=graph.formula("+", i, 1))
    graph.output("y", graph.view(row, [trips, width]))
    return graph


def branches():
    """y is [7] * 2 if `flag` is not 0, and otherwise [9] * 5."""
    graph = OpenGraph()
    flag, length = graph.symbol("flag", 0, 1), graph.symbol("length", 2, 5)
    graph.control("__size", [graph.input("flag", "int64", [])], symbol=flag)
    branch, storage = graph.control("__branch", condition=flag), next(graph.storage_ids)
    for key, count, value in [("then_nodes", 2, 7), ("else_nodes", 5, 9)]:
        with graph.body(branch, key):
            (side,) = graph.call("fill_with_size", [], [("int32", [count], storage)], sizes=[value])
            graph.control("__size", symbol=length, value=count)
    graph.output("y", graph.view(side, [length]))
    return graph


def noise():
    """y is one number from the session's generator."""
    graph = OpenGraph()
    graph.control("__random", symbol=graph.symbol("key", 0, 2**31 - 1))
    graph.output("y", *graph.call("fill_with_size", [], [("int32", [1])], sizes=["key"]))
    return graph


def open_trim():
    """y = x[:, :length] for an x of [2, 3], as NonZero's result has a bounded axis."""
    graph = OpenGraph()
    x, kept = graph.input("x", "int32", [2, 3]), graph.symbol("kept", 0, 3)
    graph.control("__size", [graph.input("length", "int64", [])], symbol=kept)
    graph.output("y", *graph.call("trim_rows", [x], [("int32", [2, kept])]))
    return graph


def growing_cache():
    """present is `past` with x appended."""
    graph = OpenGraph()
    x, past = graph.input("x", "float32", [1]), graph.input("past", "float32", [graph.symbol("t")])
    start = graph.copy(past)
    graph.step("__copy", [x], [("float32", [1], start.storage, graph.formula("*", "t", 4))])
    graph.output("present", graph.view(start, [graph.formula("+", "t", 1)]))
    return graph


def two_lengths():
    """Spins unless `spin` is 0, fills `first` and then `second` int32, and outputs `first`."""
    graph = OpenGraph()
    for name in ("first", "second", "spin"):
        graph.control("__size", [graph.input(name, "int64", [])], symbol=graph.symbol(name))
    graph.control("__loop", condition="spin", body_nodes=0)
    for shape in (["first"], ["second"], []):
        (filled,) = graph.call("fill_with_size", [], [("int32", shape)], sizes=["first"])
    graph.output("y", filled)
    return graph
