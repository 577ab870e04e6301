"""The definitions that ONNX gives for some operators in terms of simpler ones."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvmdeploy.frontend.onnx_node import OnnxNode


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
                helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), value.shape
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
        raise ValueError("this form of it is not supported")
    given = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    given |= {attribute.name: attribute for attribute in node.proto.attribute}
    for inner in function.node:
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                inner.attribute.remove(attribute)
    return function
