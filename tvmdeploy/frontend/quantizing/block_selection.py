"""Finds the weights that become blocks, and those of them that are one matrix."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_file import dtype_name, read_tensor
from tvmdeploy.frontend.onnx_order import given_names, names_read, needed_nodes, weight_names
from tvmdeploy.frontend.quantizing.block_rounding import BLOCK
from tvmdeploy.frontend.quantizing.draft import attribute, operator

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_FEWEST_OUTPUTS = 16  # a narrower product saves little, and often decides a class or a route
# What lies between a Fourier transform or a bank of filters and the logarithm of its powers.
_SPECTRUM_STEPS = {
    *("MatMul", "Gemm", "Add", "Mul", "Div", "Pow", "Sqrt", "Abs", "Max", "Clip", "Cast"),
    *("ReduceSum", "ReduceSumSquare", "ReduceL2", "Identity", "Gather", "Slice", "Split"),
    *("Concat", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
}


class Source(Protocol):
    """As much of a `ModelSource` as is needed to read its weights."""

    @property
    def proto(self) -> onnx.ModelProto: ...
    @property
    def file(self) -> Path: ...
    @property
    def origin(self) -> Path: ...


@dataclass(frozen=True, eq=False)
class Use:
    """A product with constant weights, or a look-up of rows in a table."""

    source: Source
    node: onnx.NodeProto
    tensor: onnx.TensorProto  # the stored weights, before any Transpose or Cast
    is_transposed: bool  # whether they are stored as [output, input], as a table is
    dtype: str  # in which the node computes

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensor.dims
        return (columns, rows) if self.is_transposed else (rows, columns)

    def read(self) -> np.ndarray:
        """[input, output]."""
        weights = read_tensor(self.tensor, self.source.file)
        if not np.isfinite(weights).all():
            raise InputError(
                f"the weight {self.tensor.name!r} of {self.source.origin} holds NaN or infinity, "
                "so it cannot be quantized. Leave out --quantize."
            )
        return weights.T if self.is_transposed else weights


Matrix = tuple[Use, ...]  # all the uses of the same weights


def find_matrices(sources: Sequence[Source]) -> list[Matrix]:
    """Exporters store a table that is tied to a product twice, so those are compared by content."""
    uses = [use for source in sources for use in _uses(source)]
    table_shapes = {use.shape for use in uses if use.is_table}
    found: dict[Hashable, list[Use]] = defaultdict(list)
    for use in uses:
        key: Hashable = (id(use.source), id(use.tensor), use.is_transposed)
        if use.shape in table_shapes:
            key = (use.shape, hashlib.sha256(np.ascontiguousarray(use.read().T).data).digest())
        found[key].append(use)
    return [tuple(each) for each in found.values()]


def _uses(source: Source) -> Iterator[Use]:
    graph = source.proto.graph
    nodes = needed_nodes(graph, given_names(graph).__contains__, source.origin)
    constants = _constant_matrices(graph, nodes)
    varying, spectral = _varying(graph, nodes), _before_logarithms(nodes)
    for node in nodes:
        op = operator(node)
        if op not in ("MatMul", "Gemm", "Gather") or len(node.input) < 2:
            continue
        weight, data = node.input[:2] if op == "Gather" else node.input[1::-1]
        # A table that only sizes index holds positions or angles, which are few and delicate.
        if weight not in constants or data not in varying or node.output[0] in spectral:
            continue
        tensor, is_transposed, element = constants[weight]
        if element not in _FLOATS or (op == "Gather" and attribute(node, "axis", 0) not in (0, -2)):
            continue
        is_transposed ^= op == "Gather" or bool(attribute(node, "transB", 0))
        use = Use(source, node, tensor, is_transposed, dtype_name(element))
        inputs, outputs = use.shape
        if inputs >= BLOCK and outputs >= _FEWEST_OUTPUTS and not (use.is_table and inputs % 2):
            yield use


def _constant_matrices(
    graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]
) -> dict[str, tuple[onnx.TensorProto, bool, int]]:
    """For each name, what is stored, whether it has been transposed, and its type now."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in (each for each in nodes if operator(each) == "Constant"):
        stored[node.output[0]] = attribute(node, "value", onnx.TensorProto())
    found = {
        name: (tensor, False, tensor.data_type)
        for name, tensor in stored.items()
        if len(tensor.dims) == 2 and tensor.data_type in (*_FLOATS, onnx.TensorProto.BFLOAT16)
    }
    for node in nodes:
        if operator(node) in ("Identity", "Transpose", "Cast") and node.input[0] in found:
            tensor, is_transposed, element = found[node.input[0]]
            turns = node.op_type == "Transpose" and attribute(node, "perm", None) != [0, 1]
            if element in _FLOATS or element == tensor.data_type:
                element = attribute(node, "to", element)
                found[node.output[0]] = tensor, is_transposed ^ turns, element
    return found


def _varying(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The tensors that depend on the values of the inputs, and not only on their shapes."""
    found = {info.name for info in graph.input} - weight_names(graph)
    for node in nodes:
        if operator(node) not in ("Shape", "Size") and not found.isdisjoint(names_read(node)):
            found.update(node.output)
    return found


def _before_logarithms(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """An audio model's spectrogram, whose quiet bands would drown in rounding errors."""
    found: set[str] = set()
    for node in reversed(nodes):
        op = operator(node)
        if op == "Log" or (op in _SPECTRUM_STEPS and not found.isdisjoint(node.output)):
            found.update(node.input)
    return found
