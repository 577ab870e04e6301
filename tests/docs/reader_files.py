"""Tiny stand-ins for the files that the manual expects its reader to have."""

import functools
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import soundfile

import tvmdeploy
from tests.generation import toys

IMAGES = np.random.default_rng(0).random((4, 3, 224, 224), np.float32)
X = IMAGES[:1]


def _save(path, graph):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), path)


def _image_model(path, name="x"):
    weights = ", ".join(str(n / 8) for n in range(-4, 20))
    _save(
        path,
        f"""net (float[1, 3, 224, 224] {name}) => (float[1, 8, 7, 7] y, float[1, 392] scores)
            <float[8, 3, 1, 1] w = {{{weights}}}>
            {{
                y = Conv <strides = [32, 32]> ({name}, w)
                scores = Flatten(y)
            }}""",
    )


def _dense_model(path):
    weights = ", ".join(map(str, np.random.default_rng(0).normal(size=32 * 16).round(2)))
    _save(
        path,
        f"""net (float[1, 32] x) => (float[1, 16] y) <float[32, 16] w = {{{weights}}}>
            {{ y = MatMul(x, w) }}""",
    )


def text_model(path):
    _save(
        path,
        "net (int64[n, t] ids, int64[n, t] mask) => (int64[n, t] y) { y = Mul(ids, mask) }",
    )


def _audio_model(path):
    _save(
        path,
        """vad (float[n, t] audio, float rate) => (float[n, t] y) {
            score = Div(audio, rate)
            y = Relu(score)
        }""",
    )


def _streaming_package(path):
    _save(
        "stream.onnx",
        """vad (float[1, 512] audio, float[1, 512] h_in)
            => (float[1, 512] speech, float[1, 512] h_out) {
            h_out = Add(audio, h_in)
            speech = Relu(h_out)
        }""",
    )
    tvmdeploy.compile("stream.onnx", path)


def _inputs(path):
    np.savez(path, x=X)


def _cases(path):
    path.mkdir()
    _inputs(path / "first.npz")


def _package(path, **options):
    provide("net.onnx")
    tvmdeploy.compile("net.onnx", path, **options)


def _int8_package(path):
    provide("data.npz")
    _package(path, quantize="int8", calibration="data.npz")


def _quantized_model(path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Samples(CalibrationDataReader):
        remaining = iter([{"x": X}])

        def get_next(self):
            return next(self.remaining, None)

    provide("net.onnx")
    quantize_static("net.onnx", path, Samples())


def _quantized_package(path):
    provide("net_qdq.onnx")
    tvmdeploy.compile("net_qdq.onnx", path)


def _suite(path):
    provide("net.onnx")
    path.write_text(
        "[settings]\nlaunches = 3\nruns = 3\n"
        '[[case]]\nname = "net"\nmodel = "net.onnx"\non = "adb"\nthreads = 1\n'
    )


def _history(path):
    from tvmdeploy.cli.main import main

    provide("suite.toml")
    suite = Path(shutil.copy("suite.toml", "resnet.toml"))
    suite.write_text(suite.read_text().replace('"net"', '"resnet18"'))
    assert main(["bench", str(suite), "--history", str(path)]) == 0


def _chat_package(path):
    toys.toy(path)


def _speech_package(path):
    toys.toy(path, source="audio", start_tokens=[toys.BOS])


_MAKERS = {
    "chat.tar": _chat_package,
    "whisper.tar": _speech_package,
    "talk.wav": lambda path: soundfile.write(path, [0.5, -0.5], 16_000),
    "net.onnx": _image_model,
    "model.onnx": functools.partial(_image_model, name="image"),
    "embedder.onnx": _dense_model,
    "vad.onnx": _audio_model,
    "net_qdq.onnx": _quantized_model,
    "in.npz": _inputs,
    "data.npz": _inputs,
    "cases": _cases,
    "net.tar": _package,
    "gpu.tar": functools.partial(_package, target="opencl, llvm"),
    "vad.tar": _streaming_package,
    "model.key": lambda path: path.write_text("5a" * 32),
    "half.tar": functools.partial(_package, weight_dtype="float16"),
    "int8.tar": _int8_package,
    "net_qdq.tar": _quantized_package,
    "suite.toml": _suite,
    "history.db": _history,
}


def provide(name):
    """Make the file in the current folder, if it is one of these and no earlier example has."""
    if name in _MAKERS and not Path(name).exists():
        _MAKERS[name](Path(name))
