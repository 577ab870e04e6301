"""Has the reference round the activations of MatMulNBits wherever the package does.

ONNX Runtime's own `accuracy_level` 4 rounds only on some CPUs and for some forms of weights. So
the rounding is spelled out, and the product itself is compared as strictly as any float32 one.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.package import Package
from tvmdeploy.verification.bodies import bodies_of, copy_of
from tvmdeploy.workloads.block_products import LARGEST_BYTE, SMALLEST_PEAK, IntegerBlockGemm

_PREFIX = "tvmdeploy.verify/blocks/"
_ROUNDER = np.float32(1.5 * 2**23)

_Weights = Mapping[str, np.ndarray]


def rounding_nodes(package: Package) -> set[str]:
    """The model's nodes that the package computes in kernels with rounded activations."""
    variants = (v for v in package.manifest.methods[0].variants if not v.unknown_features)
    steps = (step for variant in itertools.islice(variants, 1) for step in variant.plan.steps)
    kernels = (step.info for step in steps if step.info)
    names = {n for each in kernels if each.template == IntegerBlockGemm.name for n in each.sources}
    return names | {name.rpartition("#")[0] for name in names}  # namesakes are numbered


def with_block_rounding(
    nodes: Sequence[onnx.NodeProto], opset: int, rounding: Collection[str], weights: _Weights
) -> list[onnx.NodeProto]:
    """Every MatMulNBits computes in floats, and those in `rounding` get rounded activations."""
    result = []
    for original in nodes:
        is_product = original.op_type == "MatMulNBits"
        node = copy_of(original) if is_product or bodies_of(original) else original
        for body in bodies_of(node):
            inner = with_block_rounding(list(body.node), opset, rounding, weights)
            del body.node[:]
            body.node.extend(inner)
        for each in node.attribute if is_product else ():
            if each.name == "accuracy_level":
                if each.i == 4 and (node.name or node.output[0]) in rounding:
                    result += _rounding_before(node, opset, weights)
                each.i = 1
        result.append(node)
    return result


def _rounding_before(
    product: onnx.NodeProto, opset: int, weights: _Weights
) -> list[onnx.NodeProto]:
    """The nodes, whose result `product` is changed to read."""
    attributes = {each.name: each.i for each in product.attribute}
    depth, block, x = attributes["K"], attributes["block_size"], product.input[0]
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *operands: Any, **attrs: Any) -> str:
        inputs = [
            each if isinstance(each, str) else op("Constant", value=_tensor(each))
            for each in operands
        ]
        name = f"{_PREFIX}{product.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], **attrs))
        return name

    rows = op("Reshape", op("Cast", x, to=onnx.TensorProto.FLOAT), [-1, depth])
    if padding := -depth % block:  # with an element that the last block has already
        rows = op("Gather", rows, np.arange(depth + padding).clip(max=depth - 1), axis=1)
    blocks = op("Reshape", rows, [-1, block])
    sizes = op("Abs", blocks)
    peaks = op("ReduceMax", sizes, axes=[1]) if opset < 18 else op("ReduceMax", sizes, [1])
    peaks, largest = op("Max", peaks, np.float32(SMALLEST_PEAK)), np.float32(LARGEST_BYTE)
    steps = op("Mul", blocks, op("Div", largest, peaks))
    steps = op("Round", steps) if opset >= 11 else op("Sub", op("Add", steps, _ROUNDER), _ROUNDER)
    rows = op("Mul", steps, op("Div", peaks, largest))
    if padding:
        rows = op("Gather", op("Reshape", rows, [-1, depth + padding]), np.arange(depth), axis=1)
    rounded = op("Reshape", rows, op("Shape", x), **({"allowzero": 1} if opset >= 14 else {}))
    if opset >= 15:
        product.input[0] = op("CastLike", rounded, x)
    else:  # the scales have the activations' type
        dtype = weights.get(product.input[2], largest).dtype
        product.input[0] = op("Cast", rounded, to=helper.np_dtype_to_tensor_dtype(dtype))
    return nodes


def _tensor(value: Any) -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(value))
