"""An ONNX model taken apart for rewiring. Its large weights stay on disk."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_file import read_model
from tvmdeploy.frontend.onnx_inputs import declared_shape
from tvmdeploy.frontend.onnx_order import all_nodes, names_read, needed_nodes, standard_opset
from tvmdeploy.frontend.source import ModelSource

Dims = list[int | str]
Operand = str | int | list[int] | np.ndarray  # a tensor's name, or a constant

SHAPE_READERS = ("Shape", "Size")
_OLDEST_OPSET = 11  # for Range
_LARGE_ELEMENTS = 1 << 14
_SOUGHT_BYTES = 64


class Editor:
    """Nodes may be in any order, and unneeded, until `prune`."""

    def __init__(self, file: Path, model: onnx.ModelProto | None = None) -> None:
        if model is None:
            model = _with_weights_on_disk(read_model(file), file)
        self.file, self._model, graph = file, model, model.graph
        self.opset = standard_opset(model.opset_import, 0)
        if self.opset < _OLDEST_OPSET:
            raise InputError(
                f"{file} uses ONNX opset {self.opset}. Export it with {_OLDEST_OPSET} or later."
            )
        self.nodes = list(graph.node)
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {info.name: info for info in graph.input if info.name not in self.weights}
        self.outputs = {info.name: info for info in graph.output}
        self._taken = {*self.inputs, *self.weights}
        self._taken.update(name for node in all_nodes(self.nodes) for name in node.output)

    def copy(self) -> "Editor":
        return Editor(self.file, self._assembled())

    def dims(self, name: str) -> Dims:
        """As an input or output is declared. An open dimension is its name."""
        return declared_shape(self.inputs.get(name) or self.outputs[name]) or []

    def element(self, name: str) -> int:
        return (self.inputs.get(name) or self.outputs[name]).type.tensor_type.elem_type

    def declare(self, name: str, element: int, dims: Sequence[int | str]) -> None:
        self.inputs[name] = helper.make_tensor_value_info(name, element, dims)

    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    def readers(self) -> Mapping[str, list[onnx.NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in names_read(node):
                found[name].append(node)
        return found

    def downstream(self, names: Iterable[str], *, through_shapes: bool = True) -> set[str]:
        """These tensors, and all that are computed from them."""
        readers, found = self.readers(), set(names)
        waiting = list(found)
        while waiting:
            for node in readers[waiting.pop()]:
                if through_shapes or node.op_type not in SHAPE_READERS:
                    new = set(filter(None, node.output)) - found
                    found |= new
                    waiting += new
        return found

    def fresh(self, name: str) -> str:
        wanted, count = name, 1
        while name in self._taken:
            name, count = f"{wanted}_{count}", count + 1
        self._taken.add(name)
        return name

    def constant(self, value: Operand, name: str | None = None) -> str:
        if isinstance(value, str):
            return value
        name = name or self.fresh("constant")
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        self.weights[name] = numpy_helper.from_array(array, name)
        return name

    def add(self, op: str, *operands: Operand, name: str | None = None, **attributes: Any) -> str:
        """A node, whose result is a new tensor unless it has a `name`."""
        name = name or self.fresh(op)
        inputs = [self.constant(each) for each in operands]
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def bind(self, name: str, value: str) -> None:
        """Compute an input from `value`, which is cast to its type."""
        self.add("Cast", value, name=name, to=self.inputs.pop(name).type.tensor_type.elem_type)

    def reserve(self, *names: str) -> None:
        """Free these names, by giving their tensors others."""
        moved = {name: self.fresh(f"{name}.original") for name in names if name in self._taken}
        self._taken.update(names)
        self.rename(lambda name: moved.get(name, name))

    def rename(self, renamed: Callable[[str], str]) -> None:
        for node in all_nodes(self.nodes):
            for names in (node.input, node.output):
                names[:] = [name and renamed(name) for name in names]
            for each in _named_in_bodies(node):
                each.name = renamed(each.name)
        tables: tuple[dict[str, Any], ...] = (self.weights, self.inputs, self.outputs)
        for table in tables:
            entries = list(table.values())
            table.clear()
            for each in entries:
                each.name = renamed(each.name)
                table[each.name] = each
            self._taken.update(table)
        self._taken.update(self.producers())

    def absorb(self, other: "Editor") -> None:
        """Take the nodes and weights of a model in the same folder, whose names all differ."""
        if other.opset != self.opset:
            raise InputError(
                f"{self.file} uses ONNX opset {self.opset}, and {other.file} uses {other.opset}. "
                "Export them together."
            )
        domains = {each.domain for each in self._model.opset_import}
        self._model.opset_import.extend(
            each for each in other._model.opset_import if each.domain not in domains
        )
        names = {node.name for node in self.nodes}
        for node in (node for node in other.nodes if node.name in names):
            node.name = ""  # it then goes by its output
        self.nodes += other.nodes
        self.weights |= other.weights
        self._taken |= other._taken

    def take_branch(self, node: onnx.NodeProto, branch: str) -> None:
        """Replace an If by one of its bodies."""
        body = helper.get_node_attr_value(node, branch)
        self.nodes.remove(node)
        own = [each.name for each in body.initializer]
        own += [name for inner in body.node for name in inner.output]
        clashes = {*self.producers(), *node.output, *self.weights}
        moved = {name: self.fresh(name) for name in own if name in clashes}
        inside = Editor(self.file, helper.make_model(body, opset_imports=self._model.opset_import))
        inside.rename(lambda name: moved.get(name, name))
        self.absorb(inside)
        for name, result in zip(node.output, body.output, strict=True):
            self.add("Identity", moved.get(result.name, result.name), name=name)

    def prune(self) -> None:
        """Put the nodes in order, and drop all that the outputs do not need."""
        graph = onnx.GraphProto(node=self.nodes, output=self.outputs.values())
        known = {*self.inputs, *self.weights}
        self.nodes = needed_nodes(graph, known.__contains__, self.file)
        read = {*self.outputs, *self.readers()}
        self.weights = {name: each for name, each in self.weights.items() if name in read}
        self.inputs = {name: each for name, each in self.inputs.items() if name in read}

    def source(self, origin: Path, dims: Mapping[str, int | range] | None = None) -> ModelSource:
        """Those of `dims` apply that its inputs have."""
        self.prune()
        named = {dim for name in self.inputs for dim in self.dims(name)}
        own = {name: sizes for name, sizes in (dims or {}).items() if name in named}
        return ModelSource(self._assembled(), self.file, origin, dims=own)

    def _assembled(self) -> onnx.ModelProto:
        model = onnx.ModelProto(
            ir_version=max(self._model.ir_version, 4), opset_import=self._model.opset_import
        )
        model.functions.extend(self._model.functions)
        model.graph.name = self._model.graph.name or "model"
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.weights.values())
        model.graph.input.extend(self.inputs.values())
        model.graph.output.extend(self.outputs.values())
        return model


def _named_in_bodies(node: onnx.NodeProto) -> Iterator[onnx.ValueInfoProto | onnx.TensorProto]:
    for body in (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH):
        yield from (*body.input, *body.output, *body.value_info, *body.initializer)


def _with_weights_on_disk(model: onnx.ModelProto, file: Path) -> onnx.ModelProto:
    """Large weights become external data, at their place in the model's own file.

    The model is then cheap to copy, and two files' weights may together pass protobuf's 2 GB.
    """
    with file.open("rb") as reader, mmap.mmap(reader.fileno(), 0, prot=mmap.PROT_READ) as content:
        start = 0
        for tensor in model.graph.initializer:
            if math.prod(tensor.dims) < _LARGE_ELEMENTS or not (data := tensor.raw_data):
                continue
            # Weights lie in the file in this order. A few bytes find one faster than all of them.
            offset = content.find(data[:_SOUGHT_BYTES], start)
            if offset >= 0 and content[offset : offset + len(data)] != data:
                offset = content.find(data, offset)
            if offset >= 0:
                start = offset + len(data)
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": file.name, "offset": offset, "length": len(data)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
    # A message keeps the memory of the fields that were cleared.
    return onnx.ModelProto.FromString(model.SerializeToString())
