"""TFLite files. Quantized tensors become QuantizeLinear and DequantizeLinear pairs."""

from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.shapes import (
    Dims,
    GivenShapes,
    name_dimensions,
    narrow_shapes,
)
from tvmdeploy.frontend.formats.child.tf_graph import to_onnx


def convert(file: Path, shapes: GivenShapes, output: Path) -> Original:
    model = to_onnx(None, tflite_path=str(file))
    inputs = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    declared: dict[str, Dims] = {
        name: [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]
        for name, dims in inputs.items()
    }
    for name, sizes in narrow_shapes(declared, shapes).items():
        for dim, size in zip(inputs[name], sizes or (), strict=True):
            if size is not None:
                dim.dim_value = size
    name_dimensions(model)
    onnx.save(model, output)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        interpreter = tf.lite.Interpreter(str(file))
        indices = {each["name"]: each["index"] for each in interpreter.get_input_details()}
        for name, array in zip(inputs, arrays, strict=True):
            interpreter.resize_tensor_input(indices[name], array.shape)
        interpreter.allocate_tensors()
        for name, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(indices[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    return Original("TFLite", run, quantized=quantized)
