"""Published models compile with no flags, and give ONNX Runtime's results at several sizes."""

import onnx
import pytest

import tvmdeploy
from benchmarks.cases import loudness_error, make_case, relative_error
from benchmarks.models import prepare
from benchmarks.models.open_sized import OPEN_MODELS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OPEN_MODELS)
def test_one_package_takes_every_size(name, tmp_path):
    model, path = OPEN_MODELS[name], prepare(name)
    distance = loudness_error if model.is_chaotic else relative_error
    package = tvmdeploy.compile(path, tmp_path / "model.tar")
    small, odd, large = model.sizes
    with tvmdeploy.Session(package.path) as session:
        for size in (odd, large, small):
            case = make_case(name, prepare(model.reference or name), model.inputs(size), tmp_path)
            outputs = session.run(list(case.expected), case.inputs)
            assert all(wanted.size for wanted in case.expected.values()), "nothing was detected"
            assert distance(outputs, list(case.expected.values())) <= model.tolerance, size
    if name == "minilm":
        assert package.path.stat().st_size <= 1.05 * path.stat().st_size


def test_kokoro_gives_the_same_waveform_from_the_same_phase(tmp_path):
    phase, path = "/decoder/decoder/generator/Where_1_output_0", prepare("kokoro")
    reference = onnx.load(path)
    waveform = reference.graph.output[0].name
    package = tvmdeploy.compile(path, tmp_path / "a.tar", outputs=[waveform, phase], verify=False)
    (maker,) = (node for node in reference.graph.node if phase in node.output)
    reference.graph.node.remove(maker)
    reference.graph.input.append(onnx.helper.make_tensor_value_info(phase, 1, None))
    onnx.save(reference, tmp_path / "given_phase.onnx")
    for size in OPEN_MODELS["kokoro"].sizes[:2]:
        inputs = OPEN_MODELS["kokoro"].inputs(size)
        outputs = tvmdeploy.run(package, inputs).outputs
        inputs[phase] = outputs[phase]
        assert (
            make_case("kokoro", tmp_path / "given_phase.onnx", inputs, tmp_path).error(outputs)
            < 0.02
        )
