"""Graphs with MatMulNBits and GatherBlockQuantized, and what those should give."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.open_sizes import OpenNet


def packed(levels, bits):
    """Several to a byte, along the last axis, which is padded to whole bytes."""
    per_byte = 8 // bits
    padding = [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % per_byte)]
    groups = np.pad(levels, padding).reshape(*levels.shape[:-1], -1, per_byte)
    return (groups << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def rounded(x, block):
    """To 8 bits, with a scale for each block of the last axis."""
    depth = x.shape[-1]
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -depth % block)])
    blocks = padded.reshape(-1, block)
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    steps = np.rint(blocks * (np.float32(127) / peaks))
    return (steps * (peaks / np.float32(127))).reshape(padded.shape)[..., :depth]


class BlockNet(OpenNet):
    """ONNX Runtime rounds activations only in some forms, so here it gets them rounded already."""

    def __init__(self, opset=21, seed=0):
        super().__init__(opset, seed)
        self.rounded_inputs = {}

    def microsoft(self, op_type, *inputs, **attributes):
        return self.op(op_type, *inputs, domain="com.microsoft", **attributes)

    def matrix(self, depth, columns, bits=4, block=32, zeros=None, dtype="float32", short=False):
        """The constants and the attributes. `short` scales fit float16."""
        blocks = -(-depth // block)
        levels = self.rng.integers(0, 1 << bits, (columns, blocks, block))
        scales = self.random(columns, blocks) / np.float32(2**bits * depth**0.5 / 4)
        constants = [
            packed(levels, bits),
            scales.astype("float16" if short else dtype).astype(dtype),
        ]
        points = self.rng.integers(0, 1 << bits, (columns, blocks))
        if zeros:
            fractions = (points + self.random(columns, blocks)).astype(dtype)
            constants.append(packed(points, bits) if zeros == "packed" else fractions)
        return constants, {"K": depth, "N": columns, "bits": bits, "block_size": block}

    def product(self, x, matrix, accuracy_level=4, bias=None):
        constants, attributes = matrix
        if bias is not None:
            constants = [*constants, *[""] * (4 - len(constants)), bias]
        if accuracy_level == 4 and x in self.feeds:
            self.rounded_inputs[x] = attributes["block_size"]
        return self.microsoft(
            "MatMulNBits", x, *constants, accuracy_level=accuracy_level, **attributes
        )

    def model(self, *outputs):
        model = super().model(*outputs)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def expected(self, *outputs):
        model, feeds = self.model(*outputs), dict(self.feeds)
        for node in model.graph.node:
            for level in (a for a in node.attribute if a.name == "accuracy_level" and a.i == 4):
                level.i = 1
                if (name := node.input[0]) in self.rounded_inputs:
                    node.input[0] = f"{name}/rounded"
        for name, block in self.rounded_inputs.items():
            feeds[f"{name}/rounded"] = rounded(feeds[name], block)
            info = helper.make_tensor_value_info(f"{name}/rounded", onnx.TensorProto.FLOAT, None)
            model.graph.input.append(info)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def every_form(net):
    """Both widths and kinds of activations, with tails, zero points and several parts of depth."""
    forms = [
        (4, (1056, 48, 4, 32), {"short": True}),
        (4, (72, 21, 4, 16, "packed"), {}),
        (4, (300, 35, 8, 128, "packed"), {"short": True}),
        (0, (300, 19, 4, 64, "float"), {}),
        (0, (64, 16, 8, 32), {"short": True}),
    ]
    return [
        net.product(net.input("n", shape[0]), net.matrix(*shape, **options), level)
        for level, shape, options in forms
    ]
