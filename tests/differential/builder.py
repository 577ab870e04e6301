"""Grows a random graph. Each node is evaluated as it is added, so shapes and ranges are known."""

import math
import random

import numpy as np
from onnx import helper

from tests.differential.graphs import Graph, Node

# Around the vector widths of 4, 8 and 16, where tails begin.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 32, 33, 48)
SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 16, 19)
LARGE_SIDES = (14, 23, 28, 37, 56)


class Unsuitable(Exception):
    """The motif does not apply to this tensor, or would make one that is too large."""


class Builder:
    """Tensors are names. An array, list or number that is passed to `op` becomes a weight."""

    def __init__(self, seed, large=False):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.large = large
        self.nodes, self.values, self.constants = [], {}, set()
        self.others = ()  # the values at other sizes, if some are open
        self.shared = []  # the float tensors that later motifs may read
        self.observed = set()  # those that are outputs even if something reads them

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def channels(self):
        return self.pick(*CHANNELS) * (self.pick(1, 2, 4) if self.large else 1)

    def side(self):
        return self.pick(*(LARGE_SIDES if self.large else SIDES))

    def divisor(self, number):
        return self.pick(*(each for each in range(1, number + 1) if number % each == 0))

    def shape(self, x):
        return list(self.values[x].shape)

    def axis(self, x):
        """Seldom one of length 1, along which most operators do nothing."""
        weights = [1 if size > 1 else 0.1 for size in self.shape(x)]
        return self.random.choices(range(len(weights)), weights)[0]

    def inner_axis(self, x):
        """Often the last one, for which kernels have paths of their own."""
        return -1 if self.shape(x)[-1] > 1 and self.chance(0.6) else self.axis(x)

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def broadcast_shape(self, x):
        """A scalar's, one value per channel or per column, or any shape that broadcasts to x's."""
        shape = self.shape(x)
        per_channel = shape[1:2] + [1] * (len(shape) - 2)
        return self.pick([], per_channel, shape[-1:], [self.pick(1, size) for size in shape])

    def earlier(self, x, except_axis=None):
        """A shared tensor of x's shape, which may be x."""

        def outline(name):
            return [-1 if at == except_axis else n for at, n in enumerate(self.shape(name))]

        return self.pick(x, *(name for name in self.shared if outline(name) == outline(x)))

    def input(self, value):
        name = f"x{len(self.values)}"
        self.values[name] = np.asarray(value)
        return name

    def constant(self, value):
        name, array = f"w{len(self.values)}", np.asarray(value)
        self.values[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.add(name)
        return name

    def input_or_constant(self, value):
        return self.input(value) if self.chance(0.4) else self.constant(value)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        if op_type in ("Add", "Mul"):
            names = self.shuffled(names)
        results = [f"t{len(self.values) + index}" for index in range(outputs)]
        proto = helper.make_node(op_type, names, results, results[0], **attributes)
        self.add(Node(proto, self.values))
        # A second reader of a motif's inner tensor must stop the rewrites that would remove it.
        if self.chance(0.06) and self.is_tame(results[0]):
            self.shared.append(results[0])
        return results[0] if outputs == 1 else results

    def add(self, node):
        values = node.evaluate(self.values)
        for value in values.values():
            require(0 < value.size <= (1_000_000 if self.large else 40_000) and value.ndim <= 6)
        self.values |= values
        self.nodes.append(node)

    def shortest(self, length):
        return length

    def varies(self, x):
        return False

    def is_tame(self, x):
        """Whether any motif can read x without overflowing."""
        value = self.values[x]
        return value.dtype == np.float32 and value.ndim > 0 and np.abs(value).max() < 1000

    def reshape(self, x, *shape):
        return self.op("Reshape", x, list(shape))

    def transpose(self, x, *order):
        return self.op("Transpose", x, perm=order)

    def image(self, x, ranks=(3, 4, 5)):
        """x, reshaped if necessary to have a batch, channels and pixels."""
        shape = self.shape(x)
        if len(shape) in ranks:
            return x
        pixels = math.prod(shape[2:])
        height = self.divisor(pixels)
        return self.reshape(x, *[1, *shape[:2]][-2:], height, pixels // height)

    def graph(self):
        """Its outputs are the shared tensors that nothing reads, and a few that something does."""
        read = {name for node in self.nodes for name in node.inputs}
        made = [name for node in self.nodes for name in node.outputs if name in self.shared]
        hidden = read - self.observed
        outputs = [name for name in made if name not in hidden or self.chance(0.15)]
        return Graph(self.nodes, outputs, self.values, self.constants, self.others).pruned(outputs)


def require(condition):
    if not condition:
        raise Unsuitable
