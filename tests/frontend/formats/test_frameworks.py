"""Each format against its own framework's result."""

import platform
import tarfile

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.quantizable import manifest_of, products_of, stored_floats
from tvmdeploy.frontend.formats import onnx_file_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("conversions")]


def assert_matches(outputs, model, share=1e-5):
    """Within a share of each output's largest value, or one step of an integer output."""
    expected = dict(np.load(f"{model}.out.npz"))
    assert sorted(outputs) == sorted(expected)
    for name, values in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (values.dtype, values.shape)
        assert np.ptp(values.astype(float)) > 0.01
        allowed = share * np.abs(values).max() if values.dtype.kind == "f" else 1
        np.testing.assert_allclose(outputs[name].astype(float), values, rtol=0, atol=allowed)


def compile_and_run(cli, model, *flags, path=None):
    compiled = cli("compile", path or model, *flags)
    assert compiled.status == 0, compiled.stderr
    assert "WARNING" not in compiled.stderr
    return tvmdeploy.run("module.tar", f"{model}.in.npz").outputs


@pytest.mark.parametrize(
    ("maker", "name", "shapes"),
    [
        ("keras_files", "cnn.keras", "image:[3,16,16,3]"),
        ("keras_files", "attention.keras", "tokens:[1,7]"),
        ("keras_files", "attention.keras", None),
        ("keras_files", "cnn.keras", "image:[?,16,16,3]"),
        ("keras_files", "lstm.keras", None),
        ("keras_files", "sequential.h5", None),
        ("keras_files", "keras2.h5", None),
        ("keras_files", "keras2.keras", None),
        ("keras_files", "hdf5.keras", None),
        ("tensorflow_files", "exported", None),
        ("tensorflow_files", "tf1", None),
        ("tensorflow_files", "frozen.pb", None),
        ("tensorflow_files", "float.tflite", None),
        ("tensorflow_files", "half.tflite", None),
        ("tensorflow_files", "mended.tflite", None),
        ("pytorch_files", "cnn.pt2", "image:[3,3,12,12]"),
        ("pytorch_files", "cnn.pt2", None),
        ("pytorch_files", "encoder.pt2", None),
    ],
)
def test_results_and_names_are_the_frameworks(cli, made, maker, name, shapes):
    model = made(maker) / name
    flags = ["--input-shapes", shapes] if shapes else []
    assert_matches(compile_and_run(cli, model, *flags), model)


def test_a_saved_model_by_its_file_and_only_signature(cli, made):
    model = made("tensorflow_files") / "module"
    outputs = compile_and_run(cli, model, "--input-shapes=a:[2,3]", path=model / "saved_model.pb")
    assert_matches(outputs, model)


@pytest.mark.parametrize("name", ["int8", "uint8", "int8_inside", "int8_weights"])
def test_quantized_tflite(cli, made, name):
    model = made("tensorflow_files") / f"{name}.tflite"
    assert_matches(compile_and_run(cli, model), model, share=0.01)
    nodes = onnx.load(onnx_file_of(model, None, {})).graph.node
    assert "DequantizeLinear" in {node.op_type for node in nodes}


@pytest.mark.parametrize("name", ["mobile_int8", "mobile_uint8"])
def test_quantized_tflite_runs_in_integers(cli, made, name):
    model = made("quantized_tflite") / f"{name}.tflite"
    assert_matches(compile_and_run(cli, model), model)
    manifest = manifest_of(tvmdeploy.Package("module.tar"))
    assert set(products_of(manifest)) == {"int_conv", "int_depthwise", "int_gemm"}
    assert stored_floats(manifest) == []
    with tarfile.open("module.tar") as archive:
        assert archive.getmember("mod.params").size < 1.3 * model.stat().st_size


@pytest.mark.parametrize(
    ("maker", "name", "phrase"),
    [
        ("keras_files", "lambda.keras", "Lambda layer"),
        ("keras_files", "lambda.h5", "Lambda layer"),
        ("keras_files", "custom.keras", "Doubler"),
        ("keras_files", "only.weights.h5", "weights but no model"),
        ("tensorflow_files", "cut.tflite", "damaged"),
        ("tensorflow_files", "two", "p, q"),
        ("tensorflow_files", "unfrozen.pb", "not frozen"),
        ("tensorflow_files", "exotic.pb", "Digamma, Lgamma"),
        ("pytorch_files", "pickled.pt2", "pickled objects"),
        ("pytorch_files", "weights.pth", "pickled checkpoint"),
        ("pytorch_files", "script.pt", "TorchScript"),
    ],
)
def test_refusals(cli, made, maker, name, phrase):
    cli("compile", made(maker) / name).assert_refused(4, phrase)


def test_keras_2_files_without_keras_2(cli, made, tmp_path, monkeypatch):
    model = made("keras_files") / "keras2_sequential.h5"  # Making it needs Keras 2.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tf_keras'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_matches(compile_and_run(cli, model), model)
    cli("compile", model.with_name("keras2.h5")).assert_refused(5, 'install --no-deps "tf-keras==')


def test_mobilenet_v2_from_tflite(cli, made):
    model = made("large_networks") / "mobilenetv2.tflite"
    assert_matches(compile_and_run(cli, model), model, share=1e-4)


def test_the_adreno_recipe_of_rtvm(cli, made):
    """Only the triple, the linker and the number of trials differ from the recipe for a phone."""
    model, triple = made("large_networks") / "resnet50.h5", f"{platform.machine()}-linux-gnu"
    commands = [
        [
            *("tune", "--target=opencl -device=adreno", f"--target-host=llvm -mtriple={triple}"),
            *(model, "-o", "resnet50.log", "--early-stopping", 0, "--tuner", "xgb"),
            *("--trials", 8, "--min-repeat-ms", 0),
        ],
        [
            *("compile", "--cross-compiler", "g++", "--target=opencl, llvm"),
            *("--target-opencl-device", "adreno", "--target-llvm-mtriple", triple),
            *("--desired-layout", "NCHW", "--tuning-records", "resnet50.log"),
            *("-o", "resnet50.tar", model),
        ],
        ["run", "--device=cl", "resnet50.tar", "-i", f"{model}.in.npz", "-o", "out.npz"],
    ]
    for command in commands:
        outcome = cli(*command)
        assert outcome.status == 0, outcome.stderr
    assert_matches(dict(np.load("out.npz")), model, share=1e-4)
