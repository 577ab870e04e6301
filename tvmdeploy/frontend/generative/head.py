"""The product that turns a decoder's last states into logits."""

import numpy as np
import onnx

from tvmdeploy.frontend.generative.editing import Editor
from tvmdeploy.frontend.onnx_file import read_tensor

_PRODUCTS = (
    "MatMul",
    "Gemm",
    "MatMulNBits",
    "MatMulInteger",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
)
# What may follow the head, such as a bias or a cap, and works on one row as it does on all.
_ROW_BY_ROW = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh")
_END = np.iinfo(np.int64).max


def last_logits(model: Editor, logits: str) -> str:
    """The last position's, in any rank. The others are not computed, if the head can be found."""
    producers, varying = model.producers(), model.downstream(model.inputs)
    after, name = [], logits
    while (node := producers.get(name)) and node.op_type in (*_ROW_BY_ROW, "Reshape"):
        operands = [each for each in node.input if each in varying]
        if not operands or not (node.op_type == "Reshape" or _are_scales(producers, operands[1:])):
            break
        after.append(node)
        name = operands[0]
    is_head = node and node.op_type in _PRODUCTS and node.input[1] not in varying
    if not node or not is_head or any(a.name == "transA" and a.i for a in node.attribute):
        return _last_row(model, logits)
    quantizer = producers.get(node.input[0])
    first = quantizer if quantizer and quantizer.op_type == "DynamicQuantizeLinear" else node
    first.input[0] = _last_row(model, first.input[0])
    for each in after:
        if each.op_type == "Reshape":  # to a shape that has every position
            each.op_type = "Identity"
            del each.input[1:], each.attribute[:]
    _tie(model, node)
    return logits


def _last_row(model: Editor, x: str) -> str:
    return model.add("Slice", x, [-1], [_END], [-2])


def _are_scales(producers: dict[str, onnx.NodeProto], names: list[str]) -> bool:
    """Whether each is the one scale of a quantized input, times the weight's."""

    def is_scale(name: str) -> bool:
        node = producers.get(name)
        return bool(node and node.op_type == "DynamicQuantizeLinear" and node.output[1] == name)

    return all(name in producers and any(map(is_scale, producers[name].input)) for name in names)


def _tie(model: Editor, head: onnx.NodeProto) -> None:
    """Exporters write a tied head as a copy of the table of embeddings, mostly transposed."""
    if head.op_type not in ("MatMul", "Gemm") or (own := model.weights.get(head.input[1])) is None:
        return
    for name in {node.input[0] for node in model.nodes if node.op_type == "Gather"} - {own.name}:
        table = model.weights.get(name)
        if table is None or len(table.dims) != 2 or sorted(table.dims) != sorted(own.dims):
            continue
        rows, copy = read_tensor(table, model.file), read_tensor(own, model.file)
        if rows.dtype == copy.dtype and np.array_equal(rows.T, copy):
            head.input[1] = model.add("Transpose", name, perm=[1, 0])
        elif rows.dtype == copy.dtype and np.array_equal(rows, copy):
            head.input[1] = name
