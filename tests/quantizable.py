"""Float networks to quantize, and what a package's kernels say about its precision."""

import json
import tarfile

import numpy as np

from tests.reference import Net

_FLOAT_PRODUCTS = ("conv", "winograd", "depthwise", "gemm")


def cnn(opset=21, norms=False):
    net = Net(opset)
    op = net.op

    def conv(x, channels, filters, size, group=1):
        weight = net.random(filters, channels // group, size, size)
        weight /= np.float32(weight[0].size ** 0.5)
        x = op("Conv", x, weight, net.random(filters) / 4, group=group, pads=[size // 2] * 4)
        if not norms:
            return x
        gain, variance = 0.5 + np.abs(net.random(2, filters))
        return op("BatchNormalization", x, gain, *net.random(2, filters) / 4, variance)

    x = op("Relu", conv(net.input(1, 3, 16, 16), 3, 16, 3))
    first = op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = conv(first, 16, 16, 3, group=16)
    x = op("Clip", x, 0.0, 6.0) if opset >= 11 else op("Clip", x, min=0.0, max=6.0)
    x = op("Relu", op("Add", conv(x, 16, 16, 1), first))
    x = op("Concat", op("Relu", conv(x, 16, 16, 1)), op("Relu", conv(x, 16, 16, 3)), axis=1)
    x = op("Flatten", op("GlobalAveragePool", op("Relu", conv(x, 32, 32, 1))))
    return net, op("Gemm", x, net.random(20, 32), net.random(20), transB=1)


def manifest_of(package):
    with tarfile.open(package.path) as archive:
        return json.load(archive.extractfile("mod.json"))


def products_of(manifest):
    templates = (kernel["template"] for kernel in manifest["metadata"]["plans"][0]["kernels"])
    return [name for name in templates if name.startswith("int_") or name in _FLOAT_PRODUCTS]


def stored_floats(manifest):
    """The float tensors that one kernel leaves for another, other than around an average."""
    nodes, rows, attrs = manifest["nodes"], manifest["node_row_ptr"], manifest["attrs"]
    kernels, storage = manifest["metadata"]["plans"][0]["kernels"], attrs["storage_id"][1]
    outputs = {storage[rows[node] + at] for node, at, _ in manifest["heads"]}
    averages = [
        k["node"] for k in kernels if any("Average" in s or "Avg" in s for s in k["sources"])
    ]
    exempt = {*averages, *(read[0] for node in averages for read in nodes[node]["inputs"])}
    return [
        (kernel["template"], kernel["sources"])
        for kernel in kernels
        for at in range(rows[kernel["node"]], rows[kernel["node"] + 1])
        if "float" in attrs["dltype"][1][at]
        and storage[at] not in outputs
        and kernel["node"] not in exempt
    ]
