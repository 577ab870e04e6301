"""ONNX's schemas: what a valid node is, and how some operators are defined by simpler ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvmdeploy.frontend.converters.retired import find_retired
from tvmdeploy.frontend.folding import onnx_shape
from tvmdeploy.frontend.local_functions import bind_attributes
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.graph.ir import DTYPES
from tvmdeploy.sizes import fixed_shape

_ONNX_NAMES = {"float32": "float", "float64": "double"}
# ONNX Runtime's optimiser writes these into the standard domain, whatever the opset.
_IN_EVERY_OPSET = ("LayerNormalization", "SimplifiedLayerNormalization")


def check_against_schema(node: OnnxNode) -> None:
    """The converters would ignore an attribute or an input that they do not expect."""
    if retired := find_retired(node.proto, node.opset):
        _check_form(node, retired.attributes, 1, retired.most_inputs)
        return
    if not onnx.defs.has(node.op, node.opset):
        if node.op in _IN_EVERY_OPSET:
            return
        raise ValueError(f"opset {node.opset} has no such operator")
    schema: Any = onnx.defs.get_schema(node.op, node.opset)
    types = {name: int(declared.type) for name, declared in schema.attributes.items()}
    _check_form(node, types, schema.min_input, schema.max_input)
    for position, value in enumerate(node.inputs):
        if value is None or value.dtype not in DTYPES:
            continue
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if f"tensor({_ONNX_NAMES.get(value.dtype, value.dtype)})" not in formal.types:
            raise ValueError(
                f"its input {formal.name!r} cannot be {value.dtype} in opset {node.opset}"
            )


def _check_form(node: OnnxNode, types: Mapping[str, int], min_inputs: int, max_inputs: int) -> None:
    for attribute in node.proto.attribute:
        if types.get(attribute.name) != attribute.type:
            raise ValueError(f"its attribute {attribute.name!r} is not valid in opset {node.opset}")
    if not min_inputs <= len(node.inputs) <= max_inputs:
        raise ValueError(f"it cannot take {len(node.inputs)} input(s)")


def has_definition(op: str, opset: int) -> bool:
    if not onnx.defs.has(op, opset):
        return False
    schema: Any = onnx.defs.get_schema(op, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(node: OnnxNode) -> onnx.FunctionProto:
    """The body for this node, with its attributes filled in."""
    schema: Any = onnx.defs.get_schema(node.op, node.opset)
    if schema.has_context_dependent_function:
        types = [
            onnx.TypeProto()
            if value is None
            else helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), onnx_shape(value.shape)
            )
            for value in node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node.proto.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        for value in filter(None, node.inputs):
            fixed_shape(value.shape, "each dimension of its inputs")
        raise ValueError("this form of it is not supported")
    given = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    given |= {attribute.name: attribute for attribute in node.proto.attribute}
    bind_attributes(function.node, given)
    return function
