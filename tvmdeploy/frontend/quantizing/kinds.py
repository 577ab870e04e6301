"""What `--quantize` can make, and what it cannot be applied to."""

import onnx

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.frontend.onnx_order import all_nodes

_BITS = {"int4": 4, "int8": 8}
_QUANTIZED_MARKS = ("quantize", "qlinear", "integer", "nbits", "qgemm", "qattention")


def bits_of(quantize: str) -> int:
    if quantize not in tuple(_BITS):
        raise UsageError(f"cannot quantize to {quantize!r}. Use --quantize int8 or int4.")
    return _BITS[quantize]


def refuse_quantized(model: onnx.ModelProto, name: object) -> None:
    for node in all_nodes(model.graph.node):
        if any(mark in node.op_type.lower() for mark in _QUANTIZED_MARKS):
            raise InputError(
                f"{name} is already quantized: it has a {node.op_type} node. Leave out --quantize "
                "and any --calibration to compile it as it is, or give the float model."
            )
