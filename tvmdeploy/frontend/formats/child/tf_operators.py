"""Operators that tf2onnx 1.17 lacks or gets wrong. A handler here replaces its own."""

from typing import Any

import numpy as np
import tf2onnx.tfonnx  # noqa: F401 (its handlers have to be registered first)
from tf2onnx import utils
from tf2onnx.handler import tf_op, tfl_op
from tf2onnx.tflite_handlers import tfl_math


def _constant(graph: Any, value: Any, like: str) -> str:
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(like))
    return graph.make_const(utils.make_name("constant"), np.array(value, dtype)).output[0]


def _apply(graph: Any, kind: str, *inputs: str) -> str:
    return graph.make_node(kind, list(inputs)).output[0]


def _become(graph: Any, node: Any, kind: str, *inputs: str) -> None:
    node.type = kind
    node.attr.clear()
    graph.replace_inputs(node, list(inputs))


@tf_op("Erfc")
class Erfc:
    """Keras writes its exact GELU with this."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        x = node.input[0]
        _become(graph, node, "Sub", _constant(graph, 1, x), _apply(graph, "Erf", x))


@tf_op("TFL_GELU")
class Gelu:
    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        x = node.input[0]

        def times(tensor: str, factor: float) -> str:
            return _apply(graph, "Mul", tensor, _constant(graph, factor, x))

        if node.get_attr_value("approximate", 0):
            cube = _apply(graph, "Mul", x, _apply(graph, "Mul", x, x))
            inner = _apply(graph, "Add", x, times(cube, 0.044715))
            curve = _apply(graph, "Tanh", times(inner, np.sqrt(2 / np.pi)))
        else:
            curve = _apply(graph, "Erf", times(x, np.sqrt(0.5)))
        gate = _apply(graph, "Add", curve, _constant(graph, 1, x))
        _become(graph, node, "Mul", times(x, 0.5), gate)


@tf_op(["TFL_RELU_0_TO_1", "TFL_RELU_N1_TO_1"])
class BoundedRelu:
    @classmethod
    def version_11(cls, graph: Any, node: Any, **_: Any) -> None:
        x, low = node.input[0], 0 if node.type == "TFL_RELU_0_TO_1" else -1
        _become(graph, node, "Clip", x, _constant(graph, low, x), _constant(graph, 1, x))


@tfl_op(["TFL_SOFTMAX"], tf_op="Softmax")
class Softmax:
    """tf2onnx scales the result by beta, where TFLite scales the input."""

    @classmethod
    def to_tf(cls, graph: Any, node: Any, **_: Any) -> None:
        x, beta = node.input[0], node.get_attr_value("beta")
        if beta != 1:
            graph.replace_inputs(node, [_apply(graph, "Mul", x, _constant(graph, beta, x))])


@tfl_op(["TFL_FULLY_CONNECTED"])
class FullyConnected:
    @classmethod
    def to_tf(cls, graph: Any, node: Any, **options: Any) -> None:
        # tf2onnx drops the bias when it flattens the input.
        x, weights, *bias = node.input
        if not node.get_attr_value("keep_num_dims") and graph.get_rank(x) != 2:
            rows = np.array([-1, graph.get_shape(weights)[1]], np.int64)
            shape = graph.make_const(utils.make_name("rows"), rows).output[0]
            graph.replace_inputs(node, [_apply(graph, "Reshape", x, shape), weights, *bias])
            node.set_attr("keep_num_dims", 1)
        # It would also quantize the input as a whole, where TFLite goes row by row. Leaving the
        # input in float is closer than that.
        node.set_attr("asymmetric_quantize_inputs", 0)
        tfl_math.TflFullyConnectedOp.to_tf(graph, node, **options)
