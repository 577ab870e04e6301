"""TensorFlow's graphs to ONNX, through tf2onnx."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.child import tf_operators  # noqa: F401 (registers handlers)
from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.shapes import GivenShapes, name_dimensions, narrow_shapes

_OPSET = 18


def convert_function(
    function: Callable[..., Sequence[Any]],
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    shapes: GivenShapes,
    output: Path,
    framework: str = "TensorFlow",
) -> Original:
    """`inputs` has a TensorSpec for each argument, and `outputs` a name for each result."""
    declared = {n: None if s.shape.rank is None else s.shape.as_list() for n, s in inputs.items()}
    specs = [
        tf.TensorSpec(dims, inputs[name].dtype, f"model_input_{position}")
        for position, (name, dims) in enumerate(narrow_shapes(declared, shapes).items())
    ]
    wrapper = tf.function(function, input_signature=specs, autograph=False)
    traced = wrapper.get_concrete_function()
    # Captured variables follow the arguments.
    sources = [tensor.name for tensor in traced.inputs[: len(specs)]]
    results = [tensor.name for tensor in traced.outputs]
    frozen = tf_loader.from_function(traced, sources, results)
    names = dict(zip([*sources, *results], _distinct([*inputs, *outputs]), strict=True))
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        model = to_onnx(graph, input_names=sources, output_names=results, tensors_to_rename=names)
    name_dimensions(model)
    onnx.save(model, output)
    # Through the wrapper, which keeps `function` and its variables alive.
    return Original(framework, lambda arrays: wrapper(*map(tf.constant, arrays)))


def to_onnx(graph: Any, **options: Any) -> onnx.ModelProto:
    # tf2onnx's from_* functions carry on after an operator fails, and leave it half converted.
    converted = tfonnx.process_tf_graph(graph, opset=_OPSET, continue_on_error=False, **options)
    model = optimizer.optimize_graph(converted).make_model("")
    unknown = {kind for kind in _operators(model.graph) if not onnx.defs.has(kind)}
    if unknown:
        listed = ", ".join(sorted(kind.removeprefix("TFL_") for kind in unknown))
        raise InputError(
            f"tf2onnx cannot convert the operators {listed}. Export the model without them."
        )
    return model


def _operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        if not node.domain:
            yield node.op_type
        for attribute in node.attribute:
            yield from _operators(attribute.g)


def _distinct(names: Sequence[str]) -> list[str]:
    """One layer can give several outputs, and an output can be named as an input is."""
    distinct: list[str] = []
    for name in names:
        chosen, count = name, 0
        while chosen in distinct or (count and chosen in names):
            count += 1
            chosen = f"{name}_{count}"
        distinct.append(chosen)
    return distinct
