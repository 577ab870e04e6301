"""Small quantized graphs, and the exact sums that they should give."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.reference import Net


class Quantized(Net):
    def bytes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape), dtype)

    def dequantized(self, x, scale, zero):
        return self.op("DequantizeLinear", x, np.float32(scale), zero, axis=0)

    def requantized(self, x, scale, dtype):
        zero = np.array(np.iinfo(dtype).min + 101, dtype)
        return self.dequantized(self.op("QuantizeLinear", x, np.float32(scale), zero), scale, zero)

    def conv(self, x, channels, filters, size, group=1):
        weight = self.bytes("int8", filters, channels // group, size, size)
        scales = self.rng.uniform(0.5, 1, filters) / 100 / np.sqrt(weight[0].size)
        weight = self.dequantized(weight, scales, np.zeros(filters, np.int8))
        return self.op("Conv", x, weight, self.random(filters), group=group, pads=[size // 2] * 4)


def integer_workloads(net):
    """Each template, on operands at both ends of their range, where 16-bit sums would saturate."""

    def extreme(dtype, *shape):
        limits = np.iinfo(dtype)
        return net.rng.choice(np.array([limits.min, limits.max], dtype), shape)

    outputs = []
    for dtype in ("uint8", "int8"):
        rows, image = net.feed(extreme(dtype, 2, 7, 70)), net.feed(extreme(dtype, 1, 22, 6, 9))
        zero, padded = np.array(5, dtype), {"pads": [1] * 4}
        outputs += [
            net.op("MatMulInteger", rows, extreme("int8", 70, 37)),
            net.op(
                "ConvInteger", image, extreme(dtype, 22, 1, 3, 3), zero, zero, group=22, **padded
            ),
        ]
    small = net.feed(extreme("uint8", 1, 3, 9, 9))
    return [
        *outputs,
        net.op("MatMulInteger", rows, extreme("int8", 2, 70, 18) // 2, net.feed(zero)),
        net.op("MatMulInteger", rows, extreme("uint8", 70, 3), zero, np.uint8([0, 9, 255])),
        net.op("ConvInteger", image, extreme("int8", 20, 22, 3, 3), zero, **padded),
        net.op(
            "ConvInteger", small, extreme("int8", 8, 3, 3, 3), np.uint8(7), strides=[2, 2], **padded
        ),
    ]


def assert_exact(net, outputs, results):
    """ONNX Runtime saturates on some CPUs, so this asks ONNX's reference."""
    expected = ReferenceEvaluator(net.model(*outputs)).run(None, net.feeds)
    for name, got, wanted in zip(outputs, results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, name, strict=True)
