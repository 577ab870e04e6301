"""Walks an ONNX graph in order, folding what is constant and converting the rest."""

import shlex
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.converters import (
    CONVERTERS,
    MICROSOFT_CONVERTERS,
    MOVES_DATA_ONLY,
    TAKES_SEQUENCES,
)
from tvmdeploy.frontend.folding import Folder, isolate
from tvmdeploy.frontend.onnx_file import read_tensor
from tvmdeploy.frontend.onnx_functions import definition, has_definition
from tvmdeploy.frontend.onnx_inputs import model_inputs
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.onnx_order import needed_nodes
from tvmdeploy.frontend.onnx_schema import check_against_schema
from tvmdeploy.frontend.source import ModelSource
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


class BlockedError(InputError):
    """`blockers` holds each reason with the names of the nodes that it stops."""

    def __init__(self, path: Path, blockers: Mapping[str, list[str]]) -> None:
        super().__init__(_describe_blockers(path, blockers))
        self.blockers = blockers


def import_model(source: ModelSource) -> Graph:
    model = source.proto
    inputs = model_inputs(model.graph, source.input_shapes)
    importer = _Importer(model, source.file)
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
        raise BlockedError(source.origin, importer.blockers)
    return Graph(inputs, outputs, importer.builder.nodes, importer.operators, dict(source.frozen))


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self.builder = GraphBuilder()
        self.blockers: dict[str, list[str]] = defaultdict(list)
        self.operators: dict[str, str] = {}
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
            self.operators[name] = proto.op_type
            results: Sequence[Value | None] = [None] * len(proto.output)
            try:
                if all(scope[each] is not None for each in proto.input if each):
                    self.builder.sources = (name,)
                    results = self._import_node(proto, scope, self._opset)
                elif proto.op_type != "If":
                    _check_supported(proto, self._opset)
            except ValueError as error:
                self.blockers[f"{proto.op_type}: {error}"].append(name)
            for output, value in zip(proto.output, results, strict=False):
                scope[output] = value
                if value is not None and not value.name:
                    value.name = output
        return [scope[info.name] for info in graph.output]

    def _import_node(self, proto: onnx.NodeProto, scope: _Scope, opset: int) -> list[Value | None]:
        inputs = [scope[each] if each else None for each in proto.input]
        attrs = {each.name: self._attribute(each) for each in proto.attribute}
        node = OnnxNode(proto, inputs, attrs, opset)
        is_standard = proto.domain in _STANDARD_DOMAINS
        if node.op in _RANDOM:
            raise ValueError("its result is random, so it cannot be reproduced")
        _refuse_unknown_lengths(node)
        if is_standard:
            check_against_schema(node)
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
        for position, name in enumerate(proto.output):
            if name and node.op != "If" and (position >= len(results) or results[position] is None):
                raise ValueError(f"its output {position} is not supported")
        return results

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
            if value is not None and node.op not in TAKES_SEQUENCES:
                check_tensor(value.shape, value.dtype)
        converters = MICROSOFT_CONVERTERS if node.proto.domain == "com.microsoft" else CONVERTERS
        if node.proto.domain in _TVM_DOMAINS and node.op in converters:
            try:
                results = converters[node.op](self.builder, node)
                return [results] if isinstance(results, Value) else list(results)
            except IndexError as error:
                shapes = ", ".join(str(list(value.shape)) for value in node.inputs if value)
                raise ValueError(f"its attributes do not fit inputs of shape {shapes}") from error
        if node.proto.domain in _STANDARD_DOMAINS and has_definition(node.op, node.opset):
            return self._import_definition(node)
        _check_supported(node.proto, node.opset)
        return import_with_tvm(self.builder, node)

    def _import_definition(self, node: OnnxNode) -> list[Value | None]:
        function = definition(node)
        versions = (o.version for o in function.opset_import if o.domain in _STANDARD_DOMAINS)
        opset = max(versions, default=node.opset)
        scope: _Scope = ChainMap(dict(zip(function.input, node.inputs, strict=False)))
        for inner in function.node:
            inner.input[:] = [name if scope.get(name) else "" for name in inner.input]
            scope.update(zip(inner.output, self._import_node(inner, scope, opset), strict=False))
        return [scope.get(name) for name in function.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _refuse_unknown_lengths(node: OnnxNode) -> None:
    for name, value in zip(node.proto.input, node.inputs, strict=True):
        if value is not None and value.length is not None and node.op != "Identity":
            raise ValueError(
                f"the size of its input {name!r} depends on the data. End the model there, with "
                f"--outputs {shlex.quote(name)}, and do the rest in your program"
            )


def _half_outputs(node: OnnxNode) -> set[int]:
    """The outputs that are float16 by ONNX's type rules; all of them if it has no rule."""
    inferred = onnx.shape_inference.infer_shapes(isolate(node, with_shapes=True)).graph.output
    half_or_unknown = (onnx.TensorProto.FLOAT16, onnx.TensorProto.UNDEFINED)
    return {int(o.name[1:]) for o in inferred if o.type.tensor_type.elem_type in half_or_unknown}


def _check_supported(proto: onnx.NodeProto, opset: int) -> None:
    op = proto.op_type
    if proto.domain in _STANDARD_DOMAINS and (op in CONVERTERS or has_definition(op, opset)):
        return
    if proto.domain not in _TVM_DOMAINS:
        raise ValueError(f"operators of the domain {proto.domain!r} are not supported")
    # TVM goes by the name alone, and knows Microsoft's operators of these names.
    misread = (
        proto.domain not in _STANDARD_DOMAINS
        and op not in ("Attention", "Gelu")
        and onnx.defs.has(op)
    )
    if misread or op not in tvm_operators():
        raise ValueError("this operator is not supported")


def _describe_blockers(path: Path, blockers: Mapping[str, list[str]]) -> str:
    lines = [f"cannot compile {path}:"]
    for reason, names in blockers.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"  {reason} (at {names[0]!r}{more})")
    lines.append("Check the input shapes, or export the model again without these nodes.")
    return "\n".join(lines)
