"""Turns one ONNX node into operations of the graph, or into constants."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from tvmdeploy.frontend.blockers import NotConstantError
from tvmdeploy.frontend.control_flow import CONTROL_FLOW
from tvmdeploy.frontend.converters import (
    CONVERTERS,
    DEQUANTIZERS,
    MICROSOFT_CONVERTERS,
    MOVES_DATA_ONLY,
    TAKES_SEQUENCES,
)
from tvmdeploy.frontend.converters.retired import find_retired
from tvmdeploy.frontend.folding import Folder, isolate
from tvmdeploy.frontend.onnx_file import read_sparse_tensor, read_tensor
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS
from tvmdeploy.frontend.onnx_schema import check_against_schema, definition, has_definition
from tvmdeploy.frontend.random_streams import may_be_random
from tvmdeploy.frontend.size_folding import fold_sizes
from tvmdeploy.frontend.sizes import check_result_size
from tvmdeploy.frontend.tvm_import import import_with_tvm, tvm_operators
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor

_TVM_DOMAINS = (*STANDARD_DOMAINS, "com.microsoft")
# Every input of this decides the size of the result, so it is folded and needs no converter.
_TABLES = ("MelWeightMatrix",)

_HALVES: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}

_Expand = Callable[[OnnxNode, onnx.FunctionProto], list[Value | None]]


class NodeConverter:
    def __init__(self, builder: GraphBuilder, path: Path, expand: _Expand) -> None:
        """`expand` imports ONNX's definition of a node in its place."""
        self.builder = builder
        self._expand = expand
        self._path = path
        self._folder = Folder()

    def node(self, proto: onnx.NodeProto, inputs: list[Value | None], opset: int) -> OnnxNode:
        """The node with its attributes read, if it is valid."""
        attrs = {each.name: self._attribute(each) for each in proto.attribute}
        if proto.op_type == "Constant" and "sparse_value" in attrs:
            attrs = {"value": attrs["sparse_value"]}
        node = OnnxNode(proto, inputs, attrs, opset)
        if proto.domain in STANDARD_DOMAINS:
            check_against_schema(node)
        return node

    def convert(self, node: OnnxNode) -> list[Value | None]:
        if node.proto.domain not in _TVM_DOMAINS:
            check_supported(node.proto, node.opset)
        if node.proto.domain in STANDARD_DOMAINS:
            return fold_sizes(self.builder, node, self._fold_or_convert)
        return self._fold_or_convert(node)

    def _fold_or_convert(self, node: OnnxNode) -> list[Value | None]:
        is_like_onnx = node.proto.domain in STANDARD_DOMAINS or node.op in DEQUANTIZERS
        if is_like_onnx and node.op in MOVES_DATA_ONLY:
            return self._convert(node)
        is_constant = all(value is None or value.data is not None for value in node.inputs)
        check_result_size(node, is_folded=is_constant)
        # ONNX Runtime computes little in bfloat16.
        if is_constant and not any(value and value.dtype == "bfloat16" for value in node.inputs):
            return self._folder.fold(node)
        if node.op in _TABLES and not is_constant:
            raise NotConstantError("its shape", *node.all_inputs())
        return self._convert_in_single_precision(node)

    def _convert_in_single_precision(self, node: OnnxNode) -> list[Value | None]:
        """Half-precision operators compute in float32; the compiler drops casts between them."""
        own = next((v.dtype for v in node.inputs if v and v.dtype in _HALVES.values()), None)
        if own is None:
            return self._convert(node)
        inputs = [
            self.builder.cast(v, "float32") if v and v.dtype in _HALVES.values() else v
            for v in node.inputs
        ]
        wide = replace(node, inputs=inputs)
        if all(value is None or value.data is not None for value in inputs):
            results = self._folder.fold(wide)
        else:
            results = self._convert(wide)
        for position, dtype in _half_outputs(node, own).items():
            value = results[position] if position < len(results) else None
            if value is not None and value.dtype == "float32":
                results[position] = self.builder.cast(value, dtype, implicit=True)
        return results

    def _convert(self, node: OnnxNode) -> list[Value | None]:
        for value in node.inputs:
            if value is not None and node.op not in TAKES_SEQUENCES:
                check_tensor(value.shape, value.dtype)
        converters = MICROSOFT_CONVERTERS if node.proto.domain == "com.microsoft" else CONVERTERS
        retired = find_retired(node.proto, node.opset)
        convert = retired.convert if retired else converters.get(node.op)
        if node.proto.domain in _TVM_DOMAINS and convert:
            try:
                results = convert(self.builder, node)
                return [results] if isinstance(results, Value) else list(results)
            except IndexError as error:
                shapes = ", ".join(str(list(value.shape)) for value in node.inputs if value)
                raise ValueError(f"its attributes do not fit inputs of shape {shapes}") from error
        if node.proto.domain in STANDARD_DOMAINS and has_definition(node.op, node.opset):
            return self._expand(node, definition(node))
        check_supported(node.proto, node.opset)
        return import_with_tvm(self.builder, node)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._path)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse_tensor(value, self._path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _half_outputs(node: OnnxNode, own: str) -> dict[int, str]:
    """The outputs that have 16 bits by ONNX's type rules. Without a rule, all have type `own`."""
    inferred = onnx.shape_inference.infer_shapes(isolate(node, with_shapes=True)).graph.output
    names = _HALVES | {onnx.TensorProto.UNDEFINED: own}
    types = {int(output.name[1:]): output.type.tensor_type.elem_type for output in inferred}
    return {position: names[each] for position, each in types.items() if each in names}


def check_supported(proto: onnx.NodeProto, opset: int) -> None:
    op = proto.op_type
    if proto.domain in STANDARD_DOMAINS and (
        op in CONVERTERS or op in CONTROL_FLOW or op in _TABLES or has_definition(op, opset)
    ):
        return
    if find_retired(proto, opset) or may_be_random(proto):
        return
    if proto.domain == "com.microsoft" and op in MICROSOFT_CONVERTERS:
        return
    if proto.domain == "com.microsoft.nchwc":
        raise ValueError(
            "ONNX Runtime laid this model out for one processor; use the original, or save it "
            "again at the extended level (ORT_ENABLE_EXTENDED)"
        )
    if proto.domain not in _TVM_DOMAINS:
        raise ValueError(f"operators of the domain {proto.domain!r} are not supported")
    # TVM goes by the name alone, and knows Microsoft's operators of these names.
    is_namesake = proto.domain not in STANDARD_DOMAINS and onnx.defs.has(op)
    if (is_namesake and op not in ("Attention", "Gelu")) or op not in tvm_operators():
        raise ValueError("this operator is not supported")
