"""Gives a reference runtime the very numbers that a package's random operators draw.

The hash of `frontend/converters/random.py` is spelled with what every opset has for int64.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvmdeploy.frontend.onnx_order import all_nodes
from tvmdeploy.frontend.random_streams import (
    KEY_BITS,
    SQUARES_KEY,
    UNIFORM_BITS,
    UNNUMBERED_LOOPS,
    may_be_random,
    path_hash,
)

# The nodes around a body, each with the name of its iteration's number if it is a Loop.
_Around = tuple[tuple[onnx.NodeProto, str | None], ...]


def is_reproducible(nodes: Sequence[onnx.NodeProto]) -> bool:
    """Whether `with_noise` can replace every random node."""
    loops = [node for node in all_nodes(nodes) if node.op_type in UNNUMBERED_LOOPS]
    return not any(map(may_be_random, all_nodes(loops)))


def with_noise(nodes: Sequence[onnx.NodeProto], opset: int, seed: int) -> list[onnx.NodeProto]:
    """The nodes, with each random one replaced by what the first run after `seed` draws."""
    high, low = (_split_mix(seed, draw) >> 64 - KEY_BITS for draw in (1, 2))
    return _replaced(nodes, opset, (high << KEY_BITS) + low, ())


def _split_mix(seed: int, draw: int) -> int:
    x = (seed + draw * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _replaced(
    nodes: Sequence[onnx.NodeProto], opset: int, key: int, around: _Around
) -> list[onnx.NodeProto]:
    result = []
    for node in nodes:
        if may_be_random(node):
            result += _Replacement(node, opset, key, around).nodes
            continue
        result.append(node)
        if node.op_type not in UNNUMBERED_LOOPS and any(map(may_be_random, all_nodes([node]))):
            result[-1] = onnx.NodeProto.FromString(node.SerializeToString())
            for body in (each.g for each in result[-1].attribute if each.HasField("g")):
                iteration = body.input[0].name if node.op_type == "Loop" else None
                inner = _replaced(list(body.node), opset, key, (*around, (node, iteration)))
                del body.node[:]
                body.node.extend(inner)
    return result


class _Replacement:
    def __init__(self, node: onnx.NodeProto, opset: int, key: int, around: _Around) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._node, self._opset = node, opset
        self._attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        path = [outer for outer, _ in around]
        own = path_hash([*path, node])
        self._prefix = f"tvmdeploy.verify/noise/{own % 2**64:x}"
        self._start = self._op("Add", np.int64(key), own)
        for depth, (_, iteration) in enumerate(around, 1):
            if iteration:
                skipped = self._op("Mul", iteration, path_hash(path[:depth]))
                self._start = self._op("Add", self._start, skipped)
        for name, result in zip(node.output, self._results(), strict=False):
            if name:
                self.nodes.append(helper.make_node("Identity", [result], [name], node.name))
                node = onnx.NodeProto()  # a runtime refuses two nodes of one name

    def _op(self, op: str, *inputs: Any, **attrs: Any) -> str:
        """Python's ints become int64, and its floats float32."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(
            helper.make_node(op, names, [f"{self._prefix}/{len(self.nodes)}"], **attrs)
        )
        return self.nodes[-1].output[0]

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        return self._op("Constant", value=numpy_helper.from_array(array))

    def _cast(self, x: str, dtype: int = TensorProto.FLOAT) -> str:
        return self._op("Cast", x, to=dtype)

    def _low_half(self, x: str) -> str:
        return self._cast(self._cast(x, TensorProto.UINT32), TensorProto.INT64)

    def _high_half(self, x: str) -> str:
        return self._low_half(self._op("Div", self._op("Sub", x, self._low_half(x)), 2**32))

    def _positions(self, shape: str) -> str:
        count = self._op("ReduceProd", self._op("Concat", shape, [1], axis=0), keepdims=0)
        if self._opset >= 11:
            return self._op("Reshape", self._op("Range", 0, count, 1), shape)
        number, going, goes_on, position = (
            helper.make_tensor_value_info(f"{count}/{at}", getattr(TensorProto, dtype), [])
            for at, dtype in enumerate(["INT64", "BOOL", "BOOL", "INT64"])
        )
        pairs = [(going, goes_on), (number, position), (going, kept := _renamed(going, "kept"))]
        copies = [helper.make_node("Identity", [old.name], [new.name]) for old, new in pairs]
        inputs = [number, going, _renamed(going, "state")]  # these opsets' loops need a state
        body = helper.make_graph(copies, "positions", inputs, [goes_on, kept, position])
        truth = self._cast(self._constant(1), TensorProto.BOOL)
        self._op("Loop", count, truth, truth, body=body)
        self.nodes[-1].output.append(f"{count}/positions")
        return self._op("Reshape", f"{count}/positions", shape)

    def _unit(self, shape: str, draw: int = 0, draws: int = 1) -> str:
        op = self._op
        counter = op("Add", op("Add", op("Mul", self._positions(shape), draws), draw), self._start)
        x = first = op("Mul", counter, SQUARES_KEY)
        second = op("Add", first, SQUARES_KEY)
        for addend in (first, second, first):
            x = op("Add", op("Mul", x, x), addend)
            x = op("Add", op("Mul", x, 2**32), self._high_half(x))
        bits = op(
            "Div", self._high_half(op("Add", op("Mul", x, x), second)), 2 ** (32 - UNIFORM_BITS)
        )
        return op("Mul", op("Add", self._cast(bits), 0.5), 2.0**-UNIFORM_BITS)

    def _typed(self, x: str) -> str:
        """Before CastLike, an input whose type the result takes is taken to be float32."""
        if "dtype" in self._attrs or not self._node.input or self._opset < 15:
            return self._cast(x, self._attrs.get("dtype", TensorProto.FLOAT))
        return self._op("CastLike", x, self._node.input[0])

    def _results(self) -> list[str]:
        op, attrs, inputs = self._op, self._attrs, self._node.input
        shape = op("Shape", inputs[0]) if inputs else self._constant(attrs["shape"])
        match self._node.op_type.removesuffix("Like"):
            case "RandomUniform":
                low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
                return [self._typed(op("Add", op("Mul", self._unit(shape), high - low), low))]
            case "RandomNormal":
                radius = op("Sqrt", op("Mul", op("Log", self._unit(shape, 0, 2)), -2.0))
                x = op("Mul", radius, op("Cos", op("Mul", self._unit(shape, 1, 2), 2 * math.pi)))
                x = op("Add", op("Mul", x, attrs.get("scale", 1.0)), attrs.get("mean", 0.0))
                return [self._typed(x)]
            case "Bernoulli":
                return [self._typed(op("Less", self._unit(shape), self._cast(inputs[0])))]
            case "Multinomial":
                batch, classes = (op("Gather", shape, [axis]) for axis in (0, 1))
                logs = op("Reshape", inputs[0], op("Concat", batch, [1], classes, axis=0))
                shape = op("Concat", batch, [attrs.get("sample_size", 1)], classes, axis=0)
                noise = op("Log", op("Neg", op("Log", self._unit(shape))))
                best = op("ArgMax", op("Sub", self._cast(logs), noise), axis=2, keepdims=0)
                return [self._cast(best, attrs.get("dtype", TensorProto.INT32))]
        ratio = op("Where", inputs[2], self._cast(inputs[1]) if inputs[1] else 0.5, 0.0)
        kept = op("Greater", self._unit(shape), ratio)
        left = op("Mul", inputs[0], self._typed(kept))
        return [op("Div", left, self._typed(op("Sub", 1.0, ratio))), kept]


def _renamed(info: onnx.ValueInfoProto, suffix: str) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=f"{info.name}/{suffix}", type=info.type)
