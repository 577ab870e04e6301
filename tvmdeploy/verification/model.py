"""A model in the form that reference runtimes take: no shape annotations, and weights apart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.frontend.onnx_file import read_sparse_tensor, read_tensor
from tvmdeploy.frontend.onnx_order import (
    all_nodes,
    given_names,
    names_read,
    needed_nodes,
    standard_opset,
)
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.options import COMPARED_SEED
from tvmdeploy.package import Package
from tvmdeploy.verification.block_rounding import rounding_nodes, with_block_rounding
from tvmdeploy.verification.noise import is_reproducible, with_noise
from tvmdeploy.verification.quantized import avoid_saturation, is_quantized
from tvmdeploy.verification.size_arithmetic import exact_tensors
from tvmdeploy.verification.tolerance import (
    BFLOAT16_WEIGHTS,
    precision_of,
    reduced_dtypes,
)

# Larger weights are fed like inputs, which avoids copies and protobuf's limit of 2 GB.
_MOST_INLINE_BYTES = 1 << 16
_COARSE_TYPES = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}

Arrays = Mapping[str, np.ndarray]


class ReferenceModel:
    """The part of `source` that `package` computes. `frozen` adds to the source's constants."""

    def __init__(self, source: ModelSource, package: Package, frozen: Arrays | None = None) -> None:
        graph, frozen = source.proto.graph, frozen or {}
        self.inputs = package.inputs
        self.outputs = [spec.name for spec in package.outputs]
        # Whether a tensor's shape may differ from run to run.
        self.is_open = bool(package.manifest.methods[0].symbols)
        self._opsets = list(source.proto.opset_import)
        self.opset = standard_opset(self._opsets, 1)
        cut = onnx.GraphProto(node=graph.node, output=_untyped(self.outputs))
        self.nodes = needed_nodes(cut, given_names(graph).__contains__, source.origin)
        for node in self.nodes:
            _make_self_contained(node, source.file)

        self.used = {*self.outputs, *(name for node in self.nodes for name in names_read(node))}
        stored = [t for t in graph.initializer if t.name in self.used and t.name not in frozen]
        self.weights = {t.name: read_tensor(t, source.file) for t in stored}
        for sparse in graph.sparse_initializer:
            if sparse.values.name in self.used:
                self.weights[sparse.values.name] = read_sparse_tensor(sparse, source.file)
        self.weights |= frozen
        rounding = rounding_nodes(package)
        self.nodes = with_block_rounding(self.nodes, self.opset, rounding, self.weights)
        self.is_quantized = is_quantized(self.nodes) or bool(rounding)
        # The package was quantized while it was compiled, and this is the model before that.
        was_quantized = bool(package.manifest.precision.get("quantize"))
        self.lacks_quantization = was_quantized and source.unquantized is None
        # Whether a tensor's rank may differ too, in the reference alone.
        self.squeezes_open_axes = self.is_open and any(
            node.op_type == "Squeeze" and not any(node.input[1:]) and not node.attribute
            for node in all_nodes(self.nodes)
        )
        input_dtypes = {spec.name: spec.dtype for spec in self.inputs}
        self.exact = exact_tensors(self.nodes, input_dtypes, self.weights)
        avoid_saturation(self.nodes, self.weights, input_dtypes)
        self.is_reproducible = is_reproducible(self.nodes)
        self.nodes = with_noise(self.nodes, self.opset, COMPARED_SEED)

        dtypes = {spec.dtype for spec in (*package.inputs, *package.outputs)}
        dtypes.update(array.dtype.name for array in self.weights.values())
        casts = (a.i for node in self.nodes for a in node.attribute if a.name == "to")
        dtypes.update(_COARSE_TYPES.get(to, "") for to in casts)
        self.precision = precision_of(dtypes | reduced_dtypes(package))
        self.is_reduced = self.precision != precision_of(dtypes)  # the package rounds more
        if self.is_reduced and self.precision.name == "bfloat16":
            self.precision = BFLOAT16_WEIGHTS

    def build(
        self, nodes: Sequence[onnx.NodeProto], inputs: Arrays, outputs: Sequence[str]
    ) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """A model of `nodes` that takes arrays like `inputs`, and the weights to feed it too."""
        read = {*outputs, *(name for node in nodes for name in names_read(node))}
        weights = {name: array for name, array in self.weights.items() if name in read}
        fed = {
            name: array
            for name, array in weights.items()
            if array.nbytes > _MOST_INLINE_BYTES and array.dtype.isbuiltin == 1
        }
        graph = helper.make_graph(
            nodes,
            "reference",
            [
                *(
                    _typed(name, array, self._declared(name, array))
                    for name, array in inputs.items()
                ),
                *(_typed(name, array, array.shape) for name, array in fed.items()),
            ],
            _untyped(outputs),
            [numpy_helper.from_array(a, name) for name, a in weights.items() if name not in fed],
        )
        # Exporters stamp the newest version that they know, which a runtime may refuse.
        version = max(helper.find_min_ir_version_for(self._opsets, ignore_unknown=True), 6)
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=version), fed

    def _declared(self, name: str, array: np.ndarray) -> Sequence[int | None]:
        """Open sizes stay open, so that one session serves them all."""
        spec = next((each for each in self.inputs if each.name == name), None)
        if spec is not None:
            return [size if isinstance(size, int) else None for size in spec.sizes]
        return [None] * array.ndim if self.is_open else array.shape


def _typed(name: str, array: np.ndarray, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=name) for name in names]


def _make_self_contained(node: onnx.NodeProto, file: Path) -> None:
    """Read in the node's external data, and drop its subgraphs' shapes, which may be stale."""
    if node.domain == "ai.onnx":
        node.domain = ""
    tensors = [each.t for each in node.attribute if each.HasField("t")]
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        tensors += graph.initializer
        del graph.value_info[:]
        for info in graph.output:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        _copy_passed_through(graph)
        for inner in graph.node:
            _make_self_contained(inner, file)
    for tensor in tensors:
        if tensor.external_data:
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, file), tensor.name))


def _copy_passed_through(graph: onnx.GraphProto) -> None:
    """ONNX Runtime leaves a Scan's output unwritten if no node of the body computes it."""
    computed = {name for node in graph.node for name in node.output}
    for position, info in enumerate(graph.output):
        if info.name not in computed:
            copy = f"tvmdeploy.verify/copy/{position}/{info.name}"
            graph.node.append(helper.make_node("Identity", [info.name], [copy]))
            info.name = copy
