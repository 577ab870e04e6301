"""Refuses a node from its result's shape, before a constant or a table fills the memory."""

import math

import onnx

from tvmdeploy.frontend.folding import isolate
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.graph.recorder import MAX_ELEMENTS, check_size
from tvmdeploy.sizes import lower

_LARGEST_SETTING = 64
# Their attributes or the values of their small inputs decide how large the result is.
_SIZED_BY_SETTINGS = frozenset(
    {"AffineGrid", "CenterCropPad", "Col2Im", "OneHot", "Pad", "Range", "Resize", "Upsample"}
    | {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix", "DFT", "STFT"}
    | {"AveragePool", "ConvTranspose", "MaxPool", "MaxUnpool", "TfIdfVectorizer"}
)


def check_result_size(node: OnnxNode, *, is_folded: bool) -> None:
    """Other converters make no tables, so the graph's own check comes early enough for them."""
    sizes = [lower(value.size) for value in node.inputs if value is not None]
    may_grow = bool(node.attrs) or math.prod(sizes) > MAX_ELEMENTS
    if node.op not in _SIZED_BY_SETTINGS and not (is_folded and may_grow):
        return
    shape = node.optional(2) if node.op == "MaxUnpool" else None
    if shape and shape.data is not None:  # ONNX's inference does not read this input.
        check_size(node.ints(2, "output_shape", []))
    model = isolate(node, with_shapes=True, largest_weight=_LARGEST_SETTING)
    for result in onnx.shape_inference.infer_shapes(model).graph.output:
        check_size([max(dim.dim_value, 0) for dim in result.type.tensor_type.shape.dim])
