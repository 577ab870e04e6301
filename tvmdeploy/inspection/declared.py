"""What an ONNX file says about its tensors, without reading any weight."""

import math
import re
from collections.abc import Iterator

import onnx

from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_inputs import declared_shape
from tvmdeploy.inspection.facts import Tensor


def declared_tensor(info: onnx.ValueInfoProto) -> Tensor:
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        return Tensor(info.name, kind and kind.removesuffix("_type"))
    return Tensor(info.name, _dtype(info.type.tensor_type.elem_type), declared_shape(info))


def inferred_tensors(model: onnx.ModelProto, inputs: list[Tensor]) -> dict[str, Tensor]:
    """ONNX's own inference, which carries open dimensions. `model` takes the inputs' shapes."""
    fixed = {tensor.name: tensor.shape for tensor in inputs if tensor.is_fixed}
    for info in model.graph.input:
        if info.name in fixed:
            element_type = info.type.tensor_type.elem_type
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, fixed[info.name]))
    del model.graph.value_info[:]  # they may be stale
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    tensors = [declared_tensor(info) for info in (*graph.value_info, *graph.output)]
    for tensor in tensors:
        if tensor.shape:
            tensor.shape = ["?" if str(dim).startswith("unk__") else dim for dim in tensor.shape]
    return {tensor.name: tensor for tensor in tensors}


def weight_size(graph: onnx.GraphProto) -> tuple[int, int]:
    """The number of stored elements, and their bytes."""
    count = size = 0
    for tensor in _stored_tensors(graph):
        elements = max(math.prod(tensor.dims), 0)
        bits = re.search(r"\d+", _dtype(tensor.data_type) or "")
        count += elements
        size += -(-elements * (int(bits[0]) if bits else 8) // 8)
    return count, size


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _stored_tensors(attribute.g)
            elif attribute.HasField("t") and node.op_type == "Constant":
                yield attribute.t


def _dtype(element_type: int) -> str | None:
    if element_type == onnx.TensorProto.STRING:
        return "string"
    try:
        return dtype_name(element_type)
    except ValueError:
        return None
