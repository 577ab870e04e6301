"""The file that each side loads."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import onnx

import tvmdeploy
from benchmarks import models
from benchmarks.cases import Case
from benchmarks.checks import require_module
from benchmarks.peers.runtimes import LITERT, MNN, ONNX_RUNTIME, OPENVINO
from benchmarks.peers.worker import SideError, last_line
from benchmarks.processes import made
from tvmdeploy.errors import MissingDependencyError

_MODULES = {ONNX_RUNTIME: "onnxruntime", OPENVINO: "openvino", MNN: "MNN", LITERT: "ai_edge_litert"}
_RNNS = ("LSTM", "GRU", "RNN")
# The `mnnconvert` command calls this too, and then reports the conversion to its makers.
_MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"
_MNN_QUANTIZER = "import sys, _tools; _tools.mnnquant(sys.argv)"
_MNN_PICTURES = 4
_MNN_CALIBRATION = {
    "format": "RGB",
    "mean": [0, 0, 0],
    "normal": [1, 1, 1],
    "path": "pictures/",
    "used_image_num": _MNN_PICTURES,
    "feature_quantize_method": "EMA",
    "weight_quantize_method": "MAX_ABS",
}
# Without --useOriginRNNImpl, MNN converts an LSTM to a loop, which is slower and can be wrong.
_MNN_FLAGS = ("--optimizePrefer", "2", "--useOriginRNNImpl")


def require_peer(peer: str, otherwise: str) -> None:
    remedy = f"Run `pip install --no-deps {_MODULES[peer]}`, or {otherwise}."
    require_module(_MODULES[peer], f"timing {peer}", remedy)


def package(case: Case, records: Path | None = None) -> Path:
    return case.compile("tuned" if records else "untuned", tuning_records=records, verify=False)


def tuning_records(case: Case, folder: Path, threads: int, seconds: float | None) -> Path:
    """Tuning adds to the records that are there."""
    records = folder / f"{case.name}.{threads}.jsonl"
    if seconds:
        folder.mkdir(parents=True, exist_ok=True)
        tvmdeploy.tune(
            case.model, records, inputs=case.inputs, threads=threads, time_budget=seconds
        )
    return records


def mnn_model(name: str, model: Path, cache: Path, *flags: str) -> Path:
    """`model` is an ONNX or a TFLite file."""
    flags = ("--framework", model.suffix[1:].upper(), *_MNN_FLAGS, *flags)

    def convert(folder: Path) -> Path:
        files = ["--modelFile", str(model.absolute()), "--MNNModel", "model.mnn"]
        return _written([sys.executable, "-c", _MNN_CONVERTER, *flags, *files], folder, "model.mnn")

    settings = (importlib.metadata.version("MNN"), flags)
    return _cached(model, settings, cache / "mnn" / f"{name}.mnn", convert)


def mnn_int8_model(name: str, float32: Path, cache: Path) -> Path:
    """MNN's own quantizer on a model of pictures, since it misreads TFLite's int8 files."""

    def convert(folder: Path) -> Path:
        from PIL import Image

        (folder / "pictures").mkdir()
        for index, inputs in enumerate(models.calibration_inputs(name, _MNN_PICTURES)):
            ((picture,),) = inputs.values()
            Image.fromarray(picture.astype("uint8")).save(folder / "pictures" / f"{index}.png")
        size = {"height": picture.shape[0], "width": picture.shape[1]}
        (folder / "settings.json").write_text(json.dumps(_MNN_CALIBRATION | size))
        files = [str(float32), "model.mnn", "settings.json"]
        return _written([sys.executable, "-c", _MNN_QUANTIZER, *files], folder, "model.mnn")

    return _cached(float32, _MNN_CALIBRATION, cache / "mnn" / f"{name}_int8.mnn", convert)


def litert_model(case: Case, cache: Path) -> Path:
    """The case's TFLite file, or else onnx2tf's conversion, for which the shapes must be fixed."""
    if case.tflite:
        return case.tflite
    program = require_onnx2tf()
    # LiteRT's CompiledModel cannot load the state of a fused LSTM.
    has_rnn = any(node.op_type in _RNNS for node in onnx.load(case.model).graph.node)
    flags = ["--enable_rnn_unroll"] if has_rnn else []

    def convert(folder: Path) -> Path:
        # onnx2tf rewrites the file that it is given.
        shutil.copy(case.model, folder / "model.onnx")
        return _written(
            [program, "-i", "model.onnx", "-o", ".", *flags], folder, "model_float32.tflite"
        )

    return _cached(case.model, flags, cache / "litert" / f"{case.name}.tflite", convert)


def require_onnx2tf() -> str:
    if (program := shutil.which("onnx2tf")) is None:
        raise MissingDependencyError(
            "converting ONNX models for LiteRT needs onnx2tf on PATH. Run "
            "`pipx install --python 3.12 onnx2tf==2.6.9`, or leave litert out of --peers."
        )
    return program


def digest(model: Path, settings: object) -> str:
    with model.open("rb") as file:
        hashed = hashlib.file_digest(file, "sha256")
    hashed.update(repr(settings).encode())
    return hashed.hexdigest()[:12]


def _cached(model: Path, settings: object, name: Path, convert: Callable[[Path], Path]) -> Path:
    path = name.with_suffix(f".{digest(model, settings)}{name.suffix}").absolute()
    return made(path, lambda draft: convert(draft.parent).rename(draft))


def _written(command: list[str], folder: Path, name: str) -> Path:
    # onnx2tf calls onnxsim, which is beside it.
    programs = os.pathsep.join([str(Path(command[0]).resolve().parent), *os.get_exec_path()])
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=os.environ | {"PATH": programs},
    )
    if done.returncode or not (folder / name).exists() or not (folder / name).stat().st_size:
        raise SideError(f"cannot convert: {last_line(done.stdout, done.returncode)}")
    return folder / name
