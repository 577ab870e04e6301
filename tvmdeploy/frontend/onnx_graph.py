"""Walks an ONNX graph in order, folding what is constant and converting the rest."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.converters import CONVERTERS, MOVES_DATA_ONLY
from tvmdeploy.frontend.folding import Folder, isolate
from tvmdeploy.frontend.onnx_file import read_model, read_tensor
from tvmdeploy.frontend.onnx_inputs import model_inputs
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.onnx_order import needed_nodes
from tvmdeploy.frontend.tvm_import import import_with_tvm, tvm_operators
from tvmdeploy.graph.builder import GraphBuilder, check_tensor
from tvmdeploy.graph.ir import Graph, Value

_STANDARD_DOMAINS = ("", "ai.onnx")
_TVM_DOMAINS = (*_STANDARD_DOMAINS, "com.microsoft")
_OLDEST_OPSET = 7
_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)

# None stands for a tensor that a blocked node would have produced.
_Scope = ChainMap[str, Value | None]


def load_model(path: Path, input_shapes: Mapping[str, Sequence[int]]) -> Graph:
    model = read_model(path)
    inputs = model_inputs(model.graph, input_shapes)
    importer = _Importer(model, path)
    # An empty input is fully known, like every other empty tensor.
    known = {name: v if v.size else Value.empty(v.shape, v.dtype) for name, v in inputs.items()}
    results = importer.import_graph(model.graph, ChainMap(dict(known)))
    outputs = {}
    for info, value in zip(model.graph.output, results, strict=True):
        if value is not None:
            outputs[info.name] = value
            try:
                check_tensor(value.shape, value.dtype)
            except ValueError as error:
                importer.blockers[f"output: {error}"].append(info.name)
    if importer.blockers:
        raise InputError(_describe_blockers(path, importer.blockers))
    return Graph(inputs, outputs, importer.builder.nodes)


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self.builder = GraphBuilder()
        self.blockers: dict[str, list[str]] = defaultdict(list)
        self._path = path
        self._folder = Folder()
        versions = [o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS]
        self._opset = max(versions, default=onnx.defs.onnx_opset_version())
        if not _OLDEST_OPSET <= self._opset <= onnx.defs.onnx_opset_version():
            raise InputError(
                f"{path} uses ONNX opset {self._opset}. Convert or export it to an opset from "
                f"{_OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}."
            )

    def import_graph(self, graph: onnx.GraphProto, outer: _Scope) -> list[Value | None]:
        scope = outer.new_child()
        for tensor in graph.initializer:
            scope[tensor.name] = Value.constant(read_tensor(tensor, self._path))
        for proto in needed_nodes(graph, scope, self._path):
            name = proto.name or next(filter(None, proto.output))
            results: Sequence[Value | None] = [None] * len(proto.output)
            try:
                if all(scope[each] is not None for each in proto.input if each):
                    results = self._import_node(proto, name, scope)
                elif proto.op_type != "If":
                    _check_supported(proto)
            except ValueError as error:
                self.blockers[f"{proto.op_type}: {error}"].append(name)
            for output, value in zip(proto.output, results, strict=False):
                scope[output] = value
                if value is not None and not value.name:
                    value.name = output
        return [scope[info.name] for info in graph.output]

    def _import_node(
        self, proto: onnx.NodeProto, name: str, scope: _Scope
    ) -> Sequence[Value | None]:
        inputs = [scope[each] if each else None for each in proto.input]
        attrs = {each.name: self._attribute(each) for each in proto.attribute}
        node = OnnxNode(proto, inputs, attrs, self._opset)
        self.builder.sources = (name,)
        is_standard = proto.domain in _STANDARD_DOMAINS
        if node.op in _RANDOM:
            raise ValueError("its result is random, so it cannot be reproduced")
        if is_standard:
            self._check_against_schema(proto)
        if is_standard and node.op == "If":
            if node[0].scalar is None:
                raise ValueError("its condition depends on the input data")
            branch = node.attribute("then_branch" if node[0].scalar else "else_branch")
            results = self.import_graph(branch, scope)
        elif is_standard and node.op in MOVES_DATA_ONLY:
            results = self._convert(node)
        elif all(value is None or value.data is not None for value in inputs):
            results = self._folder.fold(node)
        else:
            results = self._convert_in_single_precision(node)
        if any(proto.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} output(s) are supported")
        return results

    def _check_against_schema(self, proto: onnx.NodeProto) -> None:
        """Converters ignore what they do not know, so anything unknown must stop here."""
        try:
            schema = onnx.defs.get_schema(proto.op_type, self._opset)
        except onnx.defs.SchemaError:
            raise ValueError(f"opset {self._opset} has no such operator") from None
        for attribute in proto.attribute:
            declared = schema.attributes.get(attribute.name)
            if declared is None or declared.type.value != attribute.type:
                raise ValueError(f"its attribute {attribute.name!r} is not valid in this opset")
        if not schema.min_input <= len(proto.input) <= schema.max_input:
            raise ValueError(f"it cannot take {len(proto.input)} input(s)")

    def _convert_in_single_precision(self, node: OnnxNode) -> list[Value | None]:
        """Half-precision operators compute in float32 and round their results."""
        if not any(value is not None and value.dtype == "float16" for value in node.inputs):
            return self._convert(node)

        def recast(values: list[Value | None], old: str, new: str) -> list[Value | None]:
            return [self.builder.cast(v, new) if v and v.dtype == old else v for v in values]

        results = self._convert(replace(node, inputs=recast(node.inputs, "float16", "float32")))
        halves = _half_outputs(node)
        return [
            recast([value], "float32", "float16")[0] if position in halves else value
            for position, value in enumerate(results)
        ]

    def _convert(self, node: OnnxNode) -> list[Value | None]:
        for value in node.inputs:
            if value is not None:
                check_tensor(value.shape, value.dtype)
        if node.proto.domain in _STANDARD_DOMAINS and node.op in CONVERTERS:
            try:
                results = CONVERTERS[node.op](self.builder, node)
                return [results] if isinstance(results, Value) else list(results)
            except IndexError as error:
                shapes = ", ".join(str(list(value.shape)) for value in node.inputs if value)
                raise ValueError(f"its attributes do not fit inputs of shape {shapes}") from error
        _check_supported(node.proto)
        return import_with_tvm(self.builder, node)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _half_outputs(node: OnnxNode) -> set[int]:
    """The outputs that are float16 by ONNX's type rules; all of them if it has no rule."""
    inferred = onnx.shape_inference.infer_shapes(isolate(node, with_shapes=True)).graph.output
    half_or_unknown = (onnx.TensorProto.FLOAT16, onnx.TensorProto.UNDEFINED)
    return {int(o.name[1:]) for o in inferred if o.type.tensor_type.elem_type in half_or_unknown}


def _check_supported(proto: onnx.NodeProto) -> None:
    if proto.domain in _STANDARD_DOMAINS and proto.op_type in CONVERTERS:
        return
    if proto.domain not in _TVM_DOMAINS:
        raise ValueError(f"operators of the domain {proto.domain!r} are not supported")
    clashes = proto.domain not in _STANDARD_DOMAINS and onnx.defs.has(proto.op_type)
    if clashes or proto.op_type not in tvm_operators():
        raise ValueError("this operator is not supported")


def _describe_blockers(path: Path, blockers: Mapping[str, list[str]]) -> str:
    lines = [f"cannot compile {path}:"]
    for reason, names in blockers.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"  {reason} (at {names[0]!r}{more})")
    lines.append("Check the input shapes, or export the model again without these nodes.")
    return "\n".join(lines)
