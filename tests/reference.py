"""Builds small ONNX graphs, and checks the compiled result against ONNX Runtime."""

import functools
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import tvmdeploy
from tvmdeploy.toolchain.runner import host_cpu_features


@functools.cache
def runnable_targets():
    """This machine, and the narrower vector widths that it can also execute."""
    _, features = host_cpu_features()
    narrower = {"avx512f": "llvm -mcpu=x86-64-v3", "avx2": "llvm -mcpu=x86-64-v2"}
    return [None, *(target for feature, target in narrower.items() if feature in features)]


targets = st.deferred(lambda: st.sampled_from(runnable_targets()))


class Net:
    """A graph under construction. Tensors are names; arrays passed to `op` become weights."""

    def __init__(self, opset=21, seed=0):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.feeds = {}
        self.nodes = []
        self.weights = []

    def random(self, *shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.standard_normal(shape), dtype)
        return np.asarray(self.rng.integers(-9 if dtype[0] == "i" else 0, 10, shape)).astype(dtype)

    def feed(self, array):
        name = f"input{len(self.feeds)}"
        self.feeds[name] = np.asarray(array)
        return name

    def input(self, *shape, dtype="float32"):
        return self.feed(self.random(*shape, dtype=dtype))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        name = f"{op_type}{len(self.nodes)}"
        results = [f"{name}:{position}" for position in range(outputs)]
        names = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def weight(self, value):
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in self.feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, folder, *outputs):
        path = Path(folder, "net.onnx")
        onnx.save(self.model(*outputs), path)
        return path

    def expected(self, *outputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(self.model(*outputs).SerializeToString(), options)
        return session.run(None, self.feeds)

    def run(self, *outputs, threads=2, **options):
        """The compiled results. Afterwards `manifest` holds the package's mod.json."""
        with tempfile.TemporaryDirectory() as folder:
            model = self.save(folder, *outputs)
            package = tvmdeploy.compile(model, f"{folder}/n.tar", verify=False, **options)
            with tarfile.open(package.path) as archive:
                self.manifest = json.load(archive.extractfile("mod.json"))
            results = self.execute(package, threads)
        return [results[name] for name in outputs]

    def execute(self, package, threads):
        return tvmdeploy.run(package, self.feeds, threads=threads, pre_compiled=False).outputs

    def check(self, *outputs, tolerance=2e-5, **options):
        """Compare with ONNX Runtime, and return the templates that ran, in order."""
        results = self.run(*outputs, **options)
        for got, wanted in zip(results, self.expected(*outputs), strict=True):
            assert_close(got, wanted, tolerance)
        return [kernel["template"] for kernel in self.kernels]

    @property
    def kernels(self):
        return self.manifest["metadata"]["plans"][0]["kernels"]


def assert_close(got, wanted, tolerance=2e-5):
    """Floats agree relative to the largest finite value; everything else agrees exactly."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted)
        return
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(float(largest), 1e-2))
