"""Builds small packages straight from docs/formats.md, so that these tests need no compiler."""

import functools
import hashlib
import importlib.util
import itertools
import json
import math
import platform
import struct
import subprocess
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MEMBERS = ("mod.so", "mod.json", "mod.params")
GRAPH_KEYS = ("nodes", "arg_nodes", "heads", "node_row_ptr", "attrs")


@dataclass(frozen=True)
class Tensor:
    node: int
    output: int
    dtype: str
    shape: tuple[int, ...]
    storage: int
    offset: int = 0

    @property
    def reference(self):
        return [self.node, self.output, 0]


@dataclass
class Files:
    """A package's content, for a test to alter before it writes it."""

    library: bytes
    manifest: dict
    params: bytes

    def update_checksums(self):
        self.manifest["metadata"]["checksums"] = {
            name: {
                "bytes": len(content),
                "crc32": f"{zlib.crc32(content):08x}",
                "sha256": hashlib.sha256(content).hexdigest(),
            }
            for name, content in [("mod.so", self.library), ("mod.params", self.params)]
        }

    def add_variant(self, other, **keys):
        """Appends the first plan of `other`, whose kernels and weights this package must have."""
        metadata, theirs = self.manifest["metadata"], other.manifest["metadata"]
        graph = {key: other.manifest[key] for key in GRAPH_KEYS}
        metadata["plans"].append(plan := theirs["plans"][0] | {"graph": graph} | keys)
        if all(method["name"] != plan["method"] for method in metadata["methods"]):
            signature = {key: theirs[key] for key in ("inputs", "outputs")}
            metadata["methods"].append({"name": plan["method"], **signature})
        return self

    def in_format_1(self):
        metadata = self.manifest["metadata"]
        metadata["format_version"] = 1
        del metadata["methods"]
        for plan in metadata["plans"]:
            del plan["method"], plan["variant"]
        return self

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "mod.so").write_bytes(self.library)
        (folder / "mod.json").write_text(json.dumps(self.manifest))
        (folder / "mod.params").write_bytes(self.params)
        return folder

    def write_tar(self, path, tar_format=tarfile.PAX_FORMAT, prefix=""):
        folder = self.write(path.with_suffix(".files"))
        with tarfile.open(path, "w", format=tar_format) as tar:
            for name in MEMBERS:
                tar.add(folder / name, prefix + name)
        return path


class Graph:
    """One plan. A result is given as (dtype, shape), or (dtype, shape, storage, offset)."""

    def __init__(self):
        self.nodes = []
        self.tensors = []
        self.inputs = []
        self.outputs = []
        self.heads = []
        self.lengths = {}
        self.weights = {}
        self.kernels = []
        self.symbols = {}
        self.storage_ids = itertools.count()

    def input(self, name, dtype, shape):
        self.inputs.append({"name": name, "dtype": dtype, "shape": list(shape)})
        return self._add_node({"op": "null", "name": name, "inputs": []}, [(dtype, shape)])[0]

    def weight(self, name, array):
        self.weights[name] = array
        node = {"op": "null", "name": name, "inputs": []}
        return self._add_node(node, [(array.dtype.name, array.shape)])[0]

    def derived(self, name, shape, source, addends):
        """A weight of bytes: `source`, passed through `add_to_bytes` once for each addend."""
        function = f"add_to_bytes_{zlib.crc32(b'uint8:?,uint8:?,int32:1'):08x}"
        self.symbols[function] = "add_to_bytes"
        steps = [
            {"func_name": function, "inputs": [""], "sizes": [n], "scratch_bytes": math.prod(shape)}
            for n in addends
        ]
        steps[0]["inputs"] = [source]
        del steps[-1]["scratch_bytes"]
        node = {"op": "null", "name": name, "inputs": [], "derive": steps}
        return self._add_node(node, [("uint8", shape)])[0]

    def call(self, kernel, inputs, results, sources=()):
        """Adds a step that calls a function of kernels.c."""
        types = [(x.dtype, x.shape) for x in inputs] + [result[:2] for result in results]
        signature = ",".join(f"{dtype}:{math.prod(shape)}" for dtype, shape in types)
        name = f"{kernel}_{zlib.crc32(signature.encode()):08x}"
        self.symbols[name] = kernel
        self.kernels.append(
            {"node": len(self.nodes), "template": kernel, "sources": list(sources), "flops": 2**40}
        )
        return self.step(name, inputs, results)

    def step(self, function, inputs, results):
        node = {
            "op": "tvm_op",
            "name": f"step{len(self.nodes)}",
            "inputs": [x.reference for x in inputs],
            "attrs": {
                "func_name": function,
                "num_inputs": str(len(inputs)),
                "num_outputs": str(len(results)),
                "flatten_data": "0",
            },
        }
        return self._add_node(node, results)

    def copy(self, tensor):
        return self.step("__copy", [tensor], [(tensor.dtype, tensor.shape)])[0]

    def output(self, name, tensor, length=None, axis=0):
        if length is not None:
            self.lengths[len(self.outputs)] = (length, axis)
        self.outputs.append({"name": name, "dtype": tensor.dtype, "shape": list(tensor.shape)})
        self.heads.append(tensor)

    def build(self, workspace_bytes=1 << 16, align_weights=True, compiler_flags=()):
        heads = list(self.heads)
        for index, (length, axis) in self.lengths.items():
            self.outputs[index]["length"] = {"head": len(heads), "axis": axis}
            heads.append(length)
        first_tensors = [i for i, tensor in enumerate(self.tensors) if tensor.output == 0]
        manifest = {
            "nodes": self.nodes,
            "arg_nodes": [i for i, node in enumerate(self.nodes) if node["op"] == "null"],
            "heads": [head.reference for head in heads],
            "node_row_ptr": [*first_tensors, len(self.tensors)],
            "attrs": {
                "dltype": ["list_str", [x.dtype for x in self.tensors]],
                "shape": ["list_shape", [list(x.shape) for x in self.tensors]],
                "storage_id": ["list_int", [x.storage for x in self.tensors]],
                "storage_offset": ["list_int", [x.offset for x in self.tensors]],
                "device_index": ["list_int", [1] * len(self.tensors)],
            },
            "metadata": {
                "format_version": 2,
                "target": {
                    "description": "llvm",
                    "triple": f"{platform.machine()}-linux-gnu",
                    "arch": platform.machine(),
                    "cpu_features": [],
                },
                "inputs": self.inputs,
                "outputs": self.outputs,
                "methods": [{"name": "main"}],
                "plans": [
                    {
                        "method": "main",
                        "variant": "cpu",
                        "device": "cpu",
                        "workspace_bytes": workspace_bytes,
                        "kernels": self.kernels,
                    }
                ],
            },
        }
        library = _compile_library(tuple(self.symbols.items()), tuple(compiler_flags))
        files = Files(library, manifest, params_file(self.weights, align_weights))
        files.update_checksums()
        return files

    def _add_node(self, node, results):
        tensors = []
        for output, (dtype, shape, *place) in enumerate(results):
            place = place or [next(self.storage_ids)]
            tensors.append(Tensor(len(self.nodes), output, dtype, tuple(shape), *place))
        self.nodes.append(node)
        self.tensors += tensors
        return tensors


def params_file(weights, align=True):
    def header(array):
        code = "iuf".index(array.dtype.kind)
        fields = (array.ndim, code, array.itemsize * 8, 1, *array.shape, array.nbytes)
        return struct.pack(f"<QQiiiBBH{array.ndim}qq", 0xDD5E40F096B4A13F, 0, 1, 0, *fields)

    names = [name for i, weight in enumerate(weights) for name in (f"__pad{i}", weight)]
    content = struct.pack("<QQQ", 0xF7E58D4F05049CB7, 0, len(names))
    for name in map(str.encode, names):
        content += struct.pack("<Q", len(name)) + name
    content += struct.pack("<Q", len(names))
    for array in weights.values():
        start = len(content) + len(header(np.zeros(0, np.uint8))) + len(header(array))
        filler = np.zeros(-start % 64 + (0 if align else 1), np.uint8)
        content += header(filler) + filler.tobytes() + header(array) + array.tobytes()
    return content


@functools.cache
def _compile_library(symbols, flags):
    headers = Path(importlib.util.find_spec("tvm_ffi").origin).parent / "include"
    source = Path(__file__).with_name("kernels.c").read_text()
    for name, function in symbols:
        source += f'KERNEL(__tvm_ffi_{name}) __attribute__((alias("{function}")));\n'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "mod.so"
        # Like a real mod.so, it names no library, not even libm.
        command = ["cc", "-shared", "-fPIC", "-nostdlib", "-s", f"-I{headers}", *flags]
        command += ["-Wl,--hash-style=both,-z,max-page-size=16384", "-fno-stack-protector"]
        subprocess.run([*command, "-xc", "-", "-o", library], input=source.encode(), check=True)
        return library.read_bytes()


BIAS = np.arange(1000, dtype=np.float32).reshape(10, 100)


def add_bias(**build_options):
    """y = x + BIAS."""
    graph = Graph()
    arguments = [graph.input("x", "float32", BIAS.shape), graph.weight("bias", BIAS)]
    graph.output("y", *graph.call("add", arguments, [("float32", BIAS.shape)], ["conv", "relu"]))
    return graph.build(**build_options)


def bias_adder(times, name="x"):
    """The graph of y = x + times * BIAS."""
    graph = Graph()
    total, bias = graph.input(name, "float32", BIAS.shape), graph.weight("bias", BIAS)
    for _ in range(times):
        (total,) = graph.call("add", [total, bias], [("float32", BIAS.shape)])
    graph.output("y", total)
    return graph


def three_methods():
    """`main` is y = x + BIAS, or in its variant `spare` x + 3 * BIAS. `twice` is y = z + 2 * BIAS.
    `where` gives the address of BIAS, and the number of its own calls since mod.so was loaded."""
    where = Graph()
    where.output(
        "addresses", *where.call("addresses", [where.weight("bias", BIAS)], [("uint64", [2])])
    )
    where.output("calls", *where.call("count_calls", [], [("int64", [])]))
    main = bias_adder(1)
    main.symbols |= where.symbols
    return (
        main.build()
        .add_variant(bias_adder(2, "z").build(), method="twice")
        .add_variant(bias_adder(3).build(), variant="spare")
        .add_variant(where.build(), method="where")
    )


def identity(**types):
    """Copies each input, given as name=(dtype, shape), to the output of the same name."""
    graph = Graph()
    for name, (dtype, shape) in types.items():
        graph.output(name, graph.copy(graph.input(name, dtype, shape)))
    return graph.build()


def call_counter(**build_options):
    """Outputs the number of inferences since the library was loaded."""
    graph = Graph()
    graph.output("calls", *graph.call("count_calls", [], [("int64", [])]))
    return graph.build(**build_options)


STORED = np.arange(100, dtype=np.uint8)


def deriving(addends=(3,), align_weights=True):
    graph = Graph()
    graph.weights["stored"] = STORED
    graph.output("y", graph.copy(graph.derived("w", STORED.shape, "stored", addends)))
    files = graph.build(align_weights=align_weights)
    files.manifest["metadata"]["plans"][0]["requires"] = {"runner_features": ["derived_weights"]}
    return files
