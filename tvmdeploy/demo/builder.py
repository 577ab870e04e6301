"""Writing convolutional networks as ONNX, with the nodes and names that PyTorch would export."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Gives the parameter of a PyTorch name, such as "layer1.0.bn1.running_var", and a shape.
ParameterSource = Callable[[str, tuple[int, ...]], np.ndarray]

_OPSET = 17
_IR_VERSION = 8


@dataclass(frozen=True)
class Activation:
    name: str
    channels: int


def seeded_parameters(seed: int) -> ParameterSource:
    """Random parameters under which activations neither die out nor grow with depth."""
    random = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) > 1:
            return random.normal(0, math.sqrt(1.5 / math.prod(shape[1:])), shape)
        if name.endswith((".weight", ".running_var")):
            return random.uniform(0.7, 1.3, shape)
        return random.normal(0, 0.1, shape)

    return draw


class CnnBuilder:
    """Collects the layers of an NCHW classifier. Each `module` is a dotted PyTorch path."""

    def __init__(self, input_shape: Sequence[int], parameters: ParameterSource) -> None:
        self.input = Activation("input", input_shape[1])
        self._input_shape = input_shape
        self._parameters = parameters
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def conv(
        self,
        module: str,
        x: Activation,
        channels: int,
        kernel: int,
        stride: int = 1,
        groups: int = 1,
    ) -> Activation:
        weight = self._parameter(f"{module}.weight", channels, x.channels // groups, kernel, kernel)
        output = self._node(
            module,
            "Conv",
            [x.name, weight],
            dilations=[1, 1],
            group=groups,
            kernel_shape=[kernel] * 2,
            pads=[kernel // 2] * 4,
            strides=[stride] * 2,
        )
        return Activation(output, channels)

    def batch_norm(self, module: str, x: Activation) -> Activation:
        parts = ("weight", "bias", "running_mean", "running_var")
        inputs = [x.name, *(self._parameter(f"{module}.{part}", x.channels) for part in parts)]
        output = self._node(module, "BatchNormalization", inputs, epsilon=1e-5, momentum=0.9)
        return Activation(output, x.channels)

    def relu(self, module: str, x: Activation) -> Activation:
        return Activation(self._node(module, "Relu", [x.name]), x.channels)

    def relu6(self, module: str, x: Activation) -> Activation:
        low = self._initializer(f"{module}.min", np.array(0))
        high = self._initializer(f"{module}.max", np.array(6))
        return Activation(self._node(module, "Clip", [x.name, low, high]), x.channels)

    def add(self, module: str, x: Activation, y: Activation) -> Activation:
        return Activation(self._node(module, "Add", [x.name, y.name]), x.channels)

    def max_pool(self, module: str, x: Activation) -> Activation:
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
        return Activation(self._node(module, "MaxPool", [x.name], **window), x.channels)

    def classify(self, module: str, x: Activation, classes: int) -> onnx.ModelProto:
        """End the network with average pooling and a linear layer, whose output is `logits`."""
        pooled = self._node("global_pool", "GlobalAveragePool", [x.name])
        flat = self._node("global_pool", "Flatten", [pooled], axis=1)
        weight = self._parameter(f"{module}.weight", classes, x.channels)
        bias = self._parameter(f"{module}.bias", classes)
        self._node(module, "Gemm", [flat, weight, bias], transB=1)
        self._nodes[-1].output[0] = "logits"
        float32 = onnx.TensorProto.FLOAT
        graph = helper.make_graph(
            self._nodes,
            "main_graph",
            [helper.make_tensor_value_info(self.input.name, float32, self._input_shape)],
            [helper.make_tensor_value_info("logits", float32, [self._input_shape[0], classes])],
            self._initializers,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _node(self, module: str, operator: str, inputs: list[str], **attributes: Any) -> str:
        name = f"/{module.replace('.', '/')}/{operator}"
        output = f"{name}_output_0"
        self._nodes.append(helper.make_node(operator, inputs, [output], name, **attributes))
        return output

    def _parameter(self, name: str, *shape: int) -> str:
        return self._initializer(name, self._parameters(name, shape).reshape(shape))

    def _initializer(self, name: str, value: np.ndarray) -> str:
        self._initializers.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name
