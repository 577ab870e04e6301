"""The benchmark models, as ONNX or TFLite files in a folder outside the checkout.

The ResNets and the transformers have their published weights, and the others seeded ones. The QDQ
models are quantized here by ONNX Runtime, on seeded inputs.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.models import keras_applications, light
from benchmarks.models.open_sized import OPEN_MODELS, text
from tvmdeploy.demo.builder import seeded_parameters
from tvmdeploy.demo.networks import IMAGENET_SHAPE, mobilenet_v2, resnet
from tvmdeploy.errors import InputError, MissingDependencyError
from tvmdeploy.files import atomic_write

MINILM_SHAPE = (1, 128)
_MINILM = "Xenova/all-MiniLM-L6-v2"
# Each quantized model's float32 original.
ORIGINALS = {
    "resnet50_qdq": "resnet50",
    "mobilenetv2_qdq": "mobilenetv2",
    "minilm_quantized": "minilm",
    **{f"{name}_int8": name for name in keras_applications.APPLICATIONS},
}
DYNAMIC_MODELS = ("minilm_quantized",)
# Far from the seeds that accuracy is measured on.
_FIRST_CALIBRATION_SEED = 1000

_KERAS_INPUT = "serving_default_input:0"
_PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"

_BUILDERS: dict[str, Callable[[], bytes]] = {
    "resnet18": lambda: _timm_resnet("timm/resnet18.a1_in1k", (2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: _timm_resnet("timm/resnet50.a1_in1k", (3, 4, 6, 3), bottleneck=True),
    "mobilenetv2": lambda: mobilenet_v2(seeded_parameters(0)).SerializeToString(),
    "minilm": lambda: _download(_MINILM, "onnx/model.onnx").read_bytes(),
}
DEFAULT_MODELS = tuple(_BUILDERS)


def _export(name: str) -> bytes:
    from benchmarks.models import torch_exports, torch_networks

    if name in _SEEDED_NETWORKS:
        return torch_exports.seeded(getattr(torch_networks, name), example_inputs(name))
    return bytes(getattr(torch_exports, name)(example_inputs(name)))


LIGHT_MODELS = tuple(f"light_{name}" for name in light.NAMES)
_SEEDED_NETWORKS = ("mobilenetv3", "efficientnet", "shufflenet", "unet", "audio")
TORCH_MODELS = ("vit", "whisper_encoder", "detr", "distilbert", "lstm", *_SEEDED_NETWORKS)
_EXPORTED = (*TORCH_MODELS, "resnet50_open", "detr_open", "wav2vec2", "yolo", "faster_rcnn")
_BUILDERS |= {name: functools.partial(_export, name) for name in _EXPORTED}
_BUILDERS |= {f"light_{n}": functools.partial(light.with_seeded_weights, n) for n in light.NAMES}
_BUILDERS["minilm_quantized"] = lambda: _download(_MINILM, "onnx/model_quantized.onnx").read_bytes()
_BUILDERS |= {
    "piper": lambda: _download("rhasspy/piper-voices", _PIPER).read_bytes(),
    "kokoro": lambda: _download(_KOKORO, "onnx/model.onnx").read_bytes(),
    "kokoro_quantized": lambda: _download(_KOKORO, "onnx/model_quantized.onnx").read_bytes(),
}


def _keras(name: str) -> bytes:
    samples = (inputs[_KERAS_INPUT] for inputs in calibration_inputs(name, 4))
    return keras_applications.tflite(ORIGINALS.get(name, name), samples, int8=name in ORIGINALS)


TFLITE_MODELS = tuple(n + end for end in ("", "_int8") for n in keras_applications.APPLICATIONS)
_BUILDERS |= {name: functools.partial(_keras, name) for name in TFLITE_MODELS}
MODELS = tuple({**_BUILDERS, **ORIGINALS})

_FLOAT_INPUTS = {
    "vit": ("pixel_values", IMAGENET_SHAPE),
    "whisper_encoder": ("input_features", (1, 80, 3000)),
    "detr": ("pixel_values", (1, 3, 480, 640)),
    "unet": ("input", (1, 3, 256, 256)),
    "audio": ("input", (1, 1, 32000)),
}
_TEXT_INPUTS = {
    "minilm": ("input_ids", "attention_mask", "token_type_ids"),
    "distilbert": ("input_ids", "attention_mask"),
    "lstm": ("input_ids",),
}


def default_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TVMDEPLOY_MODELS") or user_cache / "tvmdeploy" / "models")


def prepare(name: str, folder: Path | None = None) -> Path:
    """The model's file, made now unless it is in the folder."""
    _check_name(name)
    suffix = "tflite" if name in TFLITE_MODELS else "onnx"
    path = (folder or default_folder()) / f"{name}.{suffix}"
    if not path.exists():
        try:
            content = _BUILDERS[name]() if name in _BUILDERS else _qdq(ORIGINALS[name], folder)
        except ModuleNotFoundError as error:
            extras = "models,exporters" if name in _EXPORTED else "models"
            extras = "keras" if name in TFLITE_MODELS else extras
            raise MissingDependencyError(
                f"{path} does not exist, and making it needs {error.name}. "
                f"Run: pip install -e '.[{extras}]'"
            ) from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    return path


def example_inputs(name: str, seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded inputs. Their shapes are the ones to compile for."""
    _check_name(name)
    name, random = ORIGINALS.get(name, name), np.random.default_rng(seed)
    if name in TFLITE_MODELS:
        return {_KERAS_INPUT: keras_applications.picture(random)}
    if name in OPEN_MODELS and name not in _TEXT_INPUTS:
        return OPEN_MODELS[name].inputs(OPEN_MODELS[name].sizes[1], seed)
    if name not in _TEXT_INPUTS:
        key, shape = _FLOAT_INPUTS.get(name, ("input", IMAGENET_SHAPE))
        if name in LIGHT_MODELS:
            key = light.input_name(name.removeprefix("light_"))
        return {key: random.standard_normal(shape, np.float32)}
    inputs = text(random, MINILM_SHAPE)
    return {key: inputs[key] for key in _TEXT_INPUTS[name]}


def calibration_inputs(name: str, count: int) -> Iterator[dict[str, np.ndarray]]:
    return (example_inputs(name, _FIRST_CALIBRATION_SEED + index) for index in range(count))


def _check_name(name: str) -> None:
    if name not in MODELS:
        raise InputError(f"unknown model {name!r}. Choose among {', '.join(MODELS)}.")


def _timm_resnet(repository: str, depths: Sequence[int], bottleneck: bool) -> bytes:
    from safetensors.numpy import load_file

    weights = load_file(_download(repository, "model.safetensors"))
    return resnet(depths, bottleneck, lambda name, _: weights[name]).SerializeToString()


def _qdq(name: str, folder: Path | None) -> bytes:
    """Unsigned activations and signed weights, which ONNX Runtime runs fastest on x86."""
    from onnxruntime import quantization

    samples = calibration_inputs(name, 16)
    with tempfile.TemporaryDirectory() as scratch:
        prepared, quantized = Path(scratch, "prepared.onnx"), Path(scratch, "quantized.onnx")
        quantization.quant_pre_process(prepare(name, folder), prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(samples, None)),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return quantized.read_bytes()


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        raise InputError(f"cannot download {file} of {repository}: {error}") from error


def run(options: argparse.Namespace) -> None:
    for name in options.models:
        print(prepare(name, options.model_folder))
