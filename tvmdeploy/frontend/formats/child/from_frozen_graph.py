"""A frozen GraphDef. Placeholders are its inputs, and nodes that nothing reads its outputs."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.shapes import GivenShapes
from tvmdeploy.frontend.formats.child.tf_graph import convert_function

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def convert(file: Path, shapes: GivenShapes, output: Path) -> Original:
    definition = tf.compat.v1.GraphDef.FromString(file.read_bytes())
    for node in definition.node:
        node.device = ""
        if node.op in _VARIABLES:
            raise InputError(
                f"it is not frozen: the variable {node.name!r} has no value. "
                "Freeze the graph, or give a SavedModel."
            )
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    nodes = graph.get_operations()
    inputs = {
        node.name: node.outputs[0].name
        for node in nodes
        if node.type == "Placeholder" and node.outputs[0].consumers()
    }
    outputs = {
        tensor.name.removesuffix(":0"): tensor.name
        for node in nodes
        if node.inputs and not any(tensor.consumers() for tensor in node.outputs)
        for tensor in node.outputs
    }
    if not outputs:
        raise InputError("the graph computes nothing. Freeze it again with its output nodes.")
    return convert_frozen(definition, graph, inputs, outputs, shapes, output)


def convert_frozen(
    definition: Any,
    graph: Any,
    inputs: dict[str, str],
    outputs: dict[str, str],
    shapes: GivenShapes,
    output: Path,
) -> Original:
    """`inputs` and `outputs` map the user's names to those of the tensors in `graph`."""
    specs = {
        name: tf.TensorSpec.from_tensor(graph.get_tensor_by_name(tensor))
        for name, tensor in inputs.items()
    }

    def call(*tensors: Any) -> list[Any]:
        feeds = dict(zip(inputs.values(), tensors, strict=True))
        return tf.import_graph_def(definition, feeds, list(outputs.values()), name="")

    return convert_function(call, specs, list(outputs), shapes, output)
