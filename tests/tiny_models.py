"""Small models for tests of everything around the compiler."""

import json
import tarfile

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tvmdeploy

# Names as awkward as exporters make them, and some that a shell or rich would interpret.
IMAGE, OFFSET = "/model/image:0", "file"
SCORES, FEATURES = "scores $(id) 'é'", "features"
DENSE_NODE = "dense[bold]"

_OPEN = """<ir_version: 8, opset_import: ["" : 17]>
open (float[n, 3] x, float[n, 1] shift, int64 trips, int64[2] copies)
    => (float[?, ?] y, float[n, 3] noise) {
    yes = Constant<value = bool {1}>()
    sum = Loop(trips, yes, x) <body = step (int64 i, bool go, float[n, 3] old)
        => (bool on, float[n, 3] new) { on = Identity(go)  new = Add(old, shift) }>
    y = Tile(sum, copies)
    noise = RandomNormalLike(x)
}"""


def compile_open_model(folder):
    """y = tile(x + trips * shift, copies), by a loop, for up to 64 rows; and some noise."""
    onnx.save(onnx.parser.parse_model(_OPEN), model := folder / "open.onnx")
    return tvmdeploy.compile(model, folder / "open.tar", dims={"n": "1..64"}, verify=False)


def classifier(batch=2):
    """Two inputs and two outputs. `batch` may be the name of a dynamic dimension."""
    weight = np.random.default_rng(0).standard_normal((8, 5), np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Add", [IMAGE, OFFSET], ["sum"], "add"),
            helper.make_node("Relu", ["sum"], [FEATURES], "relu"),
            helper.make_node("MatMul", [FEATURES, "weight"], [SCORES], DENSE_NODE),
        ],
        "classifier",
        [_floats(IMAGE, batch, 8), _floats(OFFSET, 8)],
        [_floats(SCORES, batch, 5), _floats(FEATURES, batch, 8)],
        [numpy_helper.from_array(weight, "weight")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def classifier_inputs(batch=2):
    random = np.random.default_rng(1)
    return {
        IMAGE: random.standard_normal((batch, 8), np.float32),
        OFFSET: random.standard_normal(8, np.float32),
    }


def assert_classifier_outputs(outputs, inputs):
    """`outputs` has ONNX Runtime's names, order and values."""
    session = onnxruntime.InferenceSession(classifier("batch").SerializeToString())
    assert list(outputs) == [SCORES, FEATURES]
    for name, expected in zip(outputs, session.run(None, inputs), strict=True):
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-5, strict=True)


def unpack(package, folder, edit_metadata=None):
    """Unpack a package, optionally changing its metadata in place."""
    folder.mkdir()
    with tarfile.open(package) as archive:
        for entry in archive:
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    if edit_metadata:
        graph = json.loads((folder / "mod.json").read_bytes())
        del graph["metadata"]["checksums"]["mod.json"]
        edit_metadata(graph["metadata"])
        (folder / "mod.json").write_text(json.dumps(graph))
    return folder


def _floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
