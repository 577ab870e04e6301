"""Grows a random graph with open dimensions. Each node is evaluated at several sizes.

A motif sees the first of them, and is unsuitable if ONNX Runtime refuses it at another.
"""

import math
import operator

import numpy as np
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.differential.builder import SIDES, Builder, Unsuitable, require

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Mod", "PRelu", "Where", "Expand"}
_BROADCASTING |= {"Greater", "Less", "GreaterOrEqual", "And", "Or", "Xor"}
_MAX_ELEMENTS = 200_000
# The first, the smallest, an odd one, and one so large that no open axis stays 1 by chance.
SIZE_COUNT = 4


def _arithmetic(op_type, function, *, reflected=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        require(op_type != "Div" or all(at_each_size(other)))
        values = map(function, *map(at_each_size, pair))
        return Length(values, lambda b: b.op(op_type, *(b.sizes([each]) for each in pair)))

    return method


class Length(int):
    """An open length. `compute(builder)` adds the nodes that give it, as a vector of one."""

    def __new__(cls, values, compute=None):
        values = tuple(values)
        length = super().__new__(cls, values[0])
        length.values, length.compute = values, compute
        return length

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__ = _arithmetic("Sub", operator.sub)
    __rsub__ = _arithmetic("Sub", operator.sub, reflected=True)
    __floordiv__ = _arithmetic("Div", operator.floordiv)


def at_each_size(length):
    return length.values if isinstance(length, Length) else (length,) * SIZE_COUNT


class Resized(np.ndarray):
    """An array with `others` for the other sizes."""

    others = None

    @staticmethod
    def of(arrays):
        first, *others = map(np.asarray, arrays)
        result = first.view(Resized)
        result.others = others
        return result


class OpenBuilder(Builder):
    def __init__(self, seed):
        super().__init__(seed)
        self.others = tuple({} for _ in range(SIZE_COUNT - 1))

    def open_side(self):
        smallest, odd = self.pick(1, 1, 1, 2, 4), self.pick(3, 5, 7, 9, 11, 15, 17)
        return Length([self.pick(*SIDES[3:]), smallest, odd, self.pick(24, 29, 32, 35)])

    def open_batch(self):
        return Length([self.pick(1, 2), 1, 3, self.pick(1, 2)])

    def everywhere(self, x):
        return [values[x] for values in (self.values, *self.others)]

    def shortest(self, length):
        return min(at_each_size(length))

    def varies(self, x):
        return len({value.shape for value in self.everywhere(x)}) > 1

    def shape(self, x):
        def length(axis, *values):
            if len(set(values)) == 1:
                return values[0]
            return Length(values, lambda b: b.op("Gather", b.op("Shape", x), [axis]))

        shapes = (value.shape for value in self.everywhere(x))
        return [length(axis, *each) for axis, each in enumerate(zip(*shapes, strict=True))]

    def open_axis(self, x):
        axes = [axis for axis, n in enumerate(self.shape(x)) if isinstance(n, Length)]
        return self.pick(*axes) if axes and self.chance(0.8) else self.axis(x)

    def sizes(self, lengths):
        """A vector of these lengths, which exporters put together from Shape nodes."""
        if not any(isinstance(n, Length) for n in lengths):
            return self.constant(lengths)
        parts = [n.compute(self) if isinstance(n, Length) else [n] for n in lengths]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def scalar(self, length):
        return self.op("Squeeze", self.sizes([length]), [0])

    def divisor(self, number):
        return super().divisor(math.gcd(*at_each_size(number)))

    def normal(self, *shape, scale=1.0):
        normal = super().normal
        if not any(isinstance(n, Length) for n in shape):
            return normal(*shape, scale=scale)
        shapes = list(zip(*map(at_each_size, shape), strict=True))
        require(max(map(math.prod, shapes)) <= _MAX_ELEMENTS)
        return Resized.of([normal(*each, scale=scale) for each in shapes])

    def broadcast_shape(self, x):
        return [1 if isinstance(n, Length) else n for n in super().broadcast_shape(x)]

    def earlier(self, x, except_axis=None):
        def outline(name):
            return [at == except_axis or at_each_size(n) for at, n in enumerate(self.shape(name))]

        return self.pick(x, *(name for name in self.shared if outline(name) == outline(x)))

    def input(self, value):
        others = getattr(value, "others", None) or [np.asarray(value)] * len(self.others)
        require(all(each.size for each in others))
        name = super().input(value)
        for values, each in zip(self.others, others, strict=True):
            values[name] = each
        return name

    def constant(self, value):
        if isinstance(value, list) and any(isinstance(n, Length) for n in value):
            return self.sizes(value)
        if getattr(value, "others", None):
            return self.input(value)
        name = super().constant(value)
        for values in self.others:
            values[name] = self.values[name]
        return name

    def reshape(self, x, *shape):
        return self.op("Reshape", x, list(shape), allowzero=int(-1 not in shape))

    def add(self, node):
        try:
            results = [node.evaluate(values) for values in self.others]
            super().add(node)
        except (ort.Fail, ort.InvalidArgument, ort.RuntimeException):
            raise Unsuitable from None
        for values, made in zip(self.others, results, strict=True):
            values |= made
            require(all(value.size <= _MAX_ELEMENTS for value in made.values()))
        if node.op in _BROADCASTING:
            self._require_no_open_repeats(node)
        if node.op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool"):
            self._require_whole_windows(node)

    def _require_no_open_repeats(self, node):
        """A package refuses to broadcast an open axis that turns out to be 1."""
        result = self.shape(node.outputs[0])[::-1]
        for name in node.inputs[: 1 if node.op == "Expand" else None]:
            for own, whole in zip(self.shape(name)[::-1], result, strict=False):
                require(not isinstance(own, Length) or own.values == at_each_size(whole))

    def _require_whole_windows(self, node):
        """ONNX Runtime makes up results for an image that is smaller than the window."""
        x, *others = map(self.shape, node.proto.input)
        require(not any(isinstance(n, Length) for shape in others for n in shape))
        pads, rank = node.attributes.get("pads", [0] * 6), len(x) - 2
        for axis, taps in enumerate(node.attributes.get("kernel_shape", ())):
            span = (taps - 1) * node.attributes.get("dilations", [1] * rank)[axis] + 1
            least = 1 if node.op == "ConvTranspose" else span - pads[axis] - pads[rank + axis]
            require(self.shortest(x[2 + axis]) >= max(least, 1))

    def is_tame(self, x):
        largest = (np.abs(value).max(initial=0) for value in self.everywhere(x))
        return super().is_tame(x) and all(each < 1000 for each in largest)

    def formal(self, arrays):
        """An input of a body."""
        name = f"f{len(self.values)}"
        for values, array in zip((self.values, *self.others), arrays, strict=True):
            values[name] = np.asarray(array)
        return name

    def declared(self, name):
        value = self.values[name]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, element, [None] * value.ndim)
