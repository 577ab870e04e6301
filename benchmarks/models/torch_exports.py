"""Exports published models with PyTorch, as their users would. Needs the `exporters` extra."""

import importlib
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import torch_detectors

# Imported by name, so that type checking needs neither it nor transformers.
torch: Any = importlib.import_module("torch")

Inputs = Mapping[str, np.ndarray]
_CALIBRATION_BATCH = 4
_IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
_DETECTIONS = ("boxes", "scores", "labels")


def vit(inputs: Inputs) -> bytes:
    model = _pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    return _export(model, inputs, ["logits"], dynamo=False)


def whisper_encoder(inputs: Inputs) -> bytes:
    encoder = _pretrained("WhisperModel", "openai/whisper-tiny").encoder
    return _export(encoder, inputs, ["last_hidden_state"], dynamo=True)


# From the checkpoint's names, whose backbone is timm's, to those of transformers' own ResNet.
_DETR_NAMES: dict[str, Any] = {
    r"conv_encoder.model.conv1": r"model.embedder.embedder.convolution",
    r"conv_encoder.model.bn1": r"model.embedder.embedder.normalization",
    r"conv_encoder.model.layer(\d)": lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers",
    r"\.conv(\d)": lambda m: f".layer.{int(m[1]) - 1}.convolution",
    r"\.bn(\d)": lambda m: f".layer.{int(m[1]) - 1}.normalization",
    r"downsample.0": "shortcut.convolution",
    r"downsample.1": "shortcut.normalization",
    r"out_proj": "o_proj",
    r"\.fc(\d)": r".mlp.fc\1",
}


def detr(inputs: Inputs) -> bytes:
    return _export(_detr(), inputs, ["logits", "pred_boxes"], dynamo=False)


def detr_open(inputs: Inputs) -> bytes:
    return _export(_detr(), inputs, ["logits", "pred_boxes"], dynamo=False, axes=_IMAGE_AXES)


def resnet50_open(inputs: Inputs) -> bytes:
    model = _pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    return _export(model, inputs, ["logits"], dynamo=False, axes=_IMAGE_AXES)


def wav2vec2(inputs: Inputs) -> bytes:
    model = _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h")
    return _export(model, inputs, ["logits"], dynamo=False, axes={0: "batch", 1: "samples"})


def yolo(inputs: Inputs) -> bytes:
    torch.manual_seed(0)
    model = torch_detectors.Yolo()
    calibrate(model, torch.randn(_CALIBRATION_BATCH, *inputs["image"].shape[1:]))
    return _save(model, inputs, _DETECTIONS, dynamo=False, axes={2: "height", 3: "width"})


def faster_rcnn(inputs: Inputs) -> bytes:
    torch.manual_seed(0)
    model = torch_detectors.faster_rcnn()
    calibrate(model.backbone, torch.randn(_CALIBRATION_BATCH, 3, 320, 320))
    # Spreads the scores, so that a few pass the threshold and none tie.
    torch.nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight, std=0.1)
    return _save(
        _OneImage(model), inputs, _DETECTIONS, dynamo=False, axes={1: "height", 2: "width"}
    )


class _OneImage(torch.nn.Module):
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Any) -> tuple[Any, ...]:
        (found,) = self.detector([image])
        return tuple(found[name] for name in _DETECTIONS)


def _detr() -> Any:
    """The published weights, on a backbone that needs neither timm nor torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    transformers: Any = importlib.import_module("transformers")
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model = transformers.DetrForObjectDetection(config)
    published = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    weights = {}
    for name, weight in published.items():
        for pattern, replacement in _DETR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            weights[name] = torch.from_numpy(weight)
    model.load_state_dict(weights)
    return model


def distilbert(inputs: Inputs) -> bytes:
    model = _pretrained("DistilBertModel", "distilbert/distilbert-base-uncased")
    return _export(model, inputs, ["last_hidden_state"], dynamo=True)


class _Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(30000, 128)
        self.lstm = torch.nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = torch.nn.Linear(512, 17)

    def forward(self, input_ids: Any) -> dict[str, Any]:
        return {"logits": self.head(self.lstm(self.embedding(input_ids))[0])}


def lstm(inputs: Inputs) -> bytes:
    torch.manual_seed(0)
    return _export(_Tagger(), inputs, ["logits"], dynamo=False)


def seeded(build: Callable[[], Any], inputs: Inputs) -> bytes:
    """A network of one input and one output, with seeded weights."""
    torch.manual_seed(0)
    model, (example,) = build(), inputs.values()
    calibrate(model, torch.randn(_CALIBRATION_BATCH, *example.shape[1:]))
    return _save(model, inputs, ["output"], dynamo=False)


def calibrate(model: Any, batch: Any) -> None:
    """Give batch normalization the statistics that keep activations of order one."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Shifted towards the activations' linear side, or depth would amplify rounding errors.
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
            torch.nn.init.uniform_(layer.bias, 0.0, 1.0)
        elif isinstance(layer, torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
    with torch.no_grad():
        model.train()(batch)


def _pretrained(kind: str, repository: str) -> Any:
    return getattr(importlib.import_module("transformers"), kind).from_pretrained(repository)


class _Positional(torch.nn.Module):
    """Exporters want tensors in and out, where these models take and give named fields."""

    def __init__(self, model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def _export(model: Any, inputs: Inputs, outputs: Sequence[str], **settings: Any) -> bytes:
    return _save(_Positional(model, list(inputs), outputs), inputs, outputs, **settings)


def _save(
    model: Any,
    inputs: Inputs,
    outputs: Sequence[str],
    *,
    dynamo: bool,
    axes: Mapping[int, str] | None = None,
) -> bytes:
    """`axes` names the dimensions of the inputs that stay open."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            model.eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamo=dynamo,
            dynamic_axes=dict.fromkeys(inputs, axes) if axes else None,
            external_data=False,
            verbose=False,
        )
        return path.read_bytes()
