"""A SavedModel's serving signature."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.from_frozen_graph import convert_frozen
from tvmdeploy.frontend.formats.child.shapes import GivenShapes
from tvmdeploy.frontend.formats.child.tf_graph import convert_function


def convert(file: Path, shapes: GivenShapes, output: Path) -> Original:
    graphs = SavedModel.FromString(file.read_bytes()).meta_graphs
    if not graphs:
        raise InputError("it holds no graph. Save the model again.")
    # There may be a graph for training too.
    served = next((g for g in graphs if g.meta_info_def.tags == ["serve"]), graphs[0])
    chosen, tags = _serving_signature(served.signature_def), list(served.meta_info_def.tags)
    if not served.HasField("object_graph_def"):
        return _convert_version_1(file.parent, tags, served.signature_def[chosen], shapes, output)
    loaded = tf.saved_model.load(str(file.parent), tags)
    inputs = dict(sorted(loaded.signatures[chosen].structured_input_signature[1].items()))
    outputs = sorted(loaded.signatures[chosen].structured_outputs)

    def call(*tensors: Any) -> list[Any]:
        results = loaded.signatures[chosen](**dict(zip(inputs, tensors, strict=True)))
        return [results[name] for name in outputs]

    return convert_function(call, inputs, outputs, shapes, output)


def _convert_version_1(
    folder: Path, tags: list[str], signature: Any, shapes: GivenShapes, output: Path
) -> Original:
    """TensorFlow 1's variables can only be frozen in a session."""
    inputs = {name: signature.inputs[name].name for name in sorted(signature.inputs)}
    outputs = {name: signature.outputs[name].name for name in sorted(signature.outputs)}
    kept = [name.rpartition(":")[0] for name in (*inputs.values(), *outputs.values())]
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, tags, str(folder), clear_devices=True)
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, kept)
    return convert_frozen(frozen, session.graph, inputs, outputs, shapes, output)


def _serving_signature(signatures: Iterable[str]) -> str:
    names = sorted(name for name in signatures if not name.startswith("_"))
    if "serving_default" in names:
        return "serving_default"
    if len(names) == 1:
        return names[0]
    raise InputError(
        f"it has no signature 'serving_default', and its others are: {', '.join(names) or 'none'}. "
        "Save it again with one, as in tf.saved_model.save(model, folder, signatures=function)."
    )
