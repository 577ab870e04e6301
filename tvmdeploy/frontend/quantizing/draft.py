"""A float model taken apart for editing: known shapes, and every constant computed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.frontend.onnx_file import read_tensor
from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS, all_nodes, names_read, needed_nodes
from tvmdeploy.frontend.repeated_walk import walk_model
from tvmdeploy.graph.ir import DTYPES, Value


class Draft:
    """`values` has each tensor's shape and type, and its data if that is constant."""

    def __init__(
        self, model: onnx.ModelProto, file: Path, origin: Path, inputs: dict[str, Value]
    ) -> None:
        inputs, walk, scope = walk_model(model, file, inputs)
        walk.raise_if_blocked(origin, scope)
        self.origin, self.inputs, self._model = origin, inputs, model
        self.outputs = [info.name for info in model.graph.output]
        self.values = {name: value for name, value in scope.items() if value is not None}
        self.nodes = [
            onnx.NodeProto.FromString(node.SerializeToString())
            for node in needed_nodes(model.graph, self.values.__contains__, origin)
            if any(n in self.outputs or self.constant(n) is None for n in filter(None, node.output))
        ]
        for node in all_nodes(self.nodes):
            _read_external_data(node, file)
        self._taken = {*self.values, *(node.name for node in self.nodes)}

    def constant(self, name: str) -> np.ndarray | None:
        value = self.values.get(name)
        return value.data if value is not None and value.dtype in DTYPES else None

    def is_float_activation(self, name: str) -> bool:
        value = self.values.get(name)
        if value is None or value.data is not None:
            return False
        return value.dtype == "float32" and value.size != 0

    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in names_read(node):
                found[name].append(node)
        return found

    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(n for node in self.nodes for n in names_read(node))])

    def add(self, name: str, value: Value | np.ndarray) -> str:
        """A new tensor, named `name` or nearly so."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.values[name] = value if isinstance(value, Value) else Value.constant(value)
        return name

    def weights(self) -> dict[str, np.ndarray]:
        made = {name for node in self.nodes for name in node.output}
        found = ((name, self.values[name].data) for name in self.uses() if name not in made)
        return {name: np.asarray(data) for name, data in found if data is not None}

    def model(self, outputs: Sequence[str], fed: Sequence[str] = ()) -> onnx.ModelProto:
        """The weights named in `fed` become inputs."""
        opsets = self._model.opset_import
        version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 7)
        model = onnx.ModelProto(ir_version=version, opset_import=opsets)
        model.graph.name = self._model.graph.name or "model"
        model.graph.node.extend(self.nodes)
        # As declared, so that the names of their open dimensions stay.
        model.graph.input.extend(i for i in self._model.graph.input if i.name in self.inputs)
        model.graph.input.extend(map(self.info, fed))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for name, array in self.weights().items():
            if name not in fed:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def info(self, name: str) -> onnx.ValueInfoProto:
        value = self.values[name]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
        shape = [size if isinstance(size, int) else None for size in value.shape]
        return helper.make_tensor_value_info(name, element, shape)


def operator(node: onnx.NodeProto) -> str:
    """Empty for an operator that is not ONNX's own."""
    return node.op_type if node.domain in STANDARD_DOMAINS else ""


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def _read_external_data(node: onnx.NodeProto, file: Path) -> None:
    for each in node.attribute:
        for tensor in (each.t, *each.g.initializer):
            if tensor.external_data:
                tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, file), tensor.name))
