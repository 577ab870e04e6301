"""Which files of a folder make up a language or speech model."""

import fnmatch
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.external_data import external_locations
from tvmdeploy.frontend.formats.extras import CHECKPOINT, missing_modules

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
GENERATION_CONFIG, PREPROCESSOR_CONFIG = "generation_config.json", "preprocessor_config.json"
GENAI_AUDIO_CONFIG = "audio_processor_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
# What a package carries for the host.
HOST_FILES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG,
)
SETTINGS_FILES = (CONFIG, GENAI_CONFIG, GENAI_AUDIO_CONFIG, *HOST_FILES)
# `FIRST` is the decoder that has no cache yet. It computes the keys and values of the source.
DECODER, FIRST, ENCODER = "decoder", "first", "encoder"

# What transformers makes a tokenizer.json from.
_VOCABULARIES = ("vocab.json", "merges.txt", "added_tokens.json", "*.model", "*.spm")
_WEIGHTS = (
    ("model.safetensors", "model-*.safetensors", "model.safetensors*.safetensors"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
)
_INDICES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# The stems of optimum's files. The first that a folder has are used.
_STEMS = (
    {DECODER: "decoder_model_merged"},
    {DECODER: "decoder_with_past_model", FIRST: "decoder_model"},
    {DECODER: "model"},
    {DECODER: "decoder_model"},
)
# A folder may hold the model in several precisions. The most exact is taken.
_PRECISIONS = ("", "_fp16", "_q4", "_q4f16", "_int8", "_uint8", "_quantized")


@dataclass(frozen=True)
class Layout:
    folder: Path
    graphs: Mapping[str, str]  # the ONNX files, by their roles; none for a checkpoint
    checkpoint: tuple[str, ...] = ()  # its weights and vocabularies

    def files(self) -> list[Path]:
        paths = [self.folder / name for name in (*SETTINGS_FILES, *self.checkpoint)]
        for graph in (self.folder / name for name in self.graphs.values()):
            locations = external_locations(graph) if graph.is_file() else ()
            paths += [graph, *(graph.parent / each for each in sorted(filter(None, locations)))]
        return [path for path in dict.fromkeys(paths) if path.is_file()]


def is_described(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / GENAI_CONFIG).is_file()


def layout_of(folder: Path) -> Layout:
    try:
        paths = [*folder.iterdir(), *folder.glob("onnx/*")]
    except OSError as error:
        raise InputError(f"cannot read the model {folder}: {error.strerror}.") from error
    names = [path.relative_to(folder).as_posix() for path in paths]
    return choose_layout(folder, names, str(folder))


def choose_layout(folder: Path, names: Collection[str], title: str) -> Layout:
    """Of the model's files, which have these `names`, only the settings need be in `folder`."""
    if GENAI_CONFIG in names:
        return Layout(folder, _genai_graphs(folder))
    if graphs := _optimum_graphs(names, ""):
        return Layout(folder, graphs)
    weights = next(filter(None, (_matching(names, each) for each in _WEIGHTS)), [])
    graphs = _optimum_graphs(names, "onnx/")
    # A checkpoint is the original, so an export that came with it serves only without PyTorch.
    if graphs and (not weights or missing_modules(CHECKPOINT)):
        return Layout(folder, graphs)
    if not weights:
        raise InputError(
            f"{title} has neither a checkpoint's weights (model.safetensors) nor a decoder in ONNX "
            "(model.onnx, decoder_model_merged.onnx). Give a checkpoint, a folder from optimum or "
            "from onnxruntime-genai's builder, or a model's file."
        )
    return Layout(folder, {}, (*weights, *_matching(names, (*_INDICES, *_VOCABULARIES))))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}. Download or export it again.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} does not hold a JSON object. Download or export it again.")
    return document


def section(document: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    for key in keys:
        document = inner if isinstance(inner := document.get(key), dict) else {}
    return document


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    at_top = [name for name in names if "/" not in name]
    return sorted({name for pattern in patterns for name in fnmatch.filter(at_top, pattern)})


def _genai_graphs(folder: Path) -> dict[str, str]:
    config = read_json(folder / GENAI_CONFIG)
    named = {role: section(config, "model", role).get("filename") for role in (DECODER, ENCODER)}
    graphs = {DECODER: "model.onnx"} | {role: str(name) for role, name in named.items() if name}
    for name in graphs.values():
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(
                f"{folder / GENAI_CONFIG} names {name!r}, which is outside its folder. "
                "Put the file into the folder."
            )
    return graphs


def _optimum_graphs(names: Collection[str], prefix: str) -> dict[str, str]:
    for precision in _PRECISIONS:
        for stems in _STEMS:
            graphs = {role: f"{prefix}{stem}{precision}.onnx" for role, stem in stems.items()}
            if all(name in names for name in graphs.values()):
                encoders = (f"{prefix}encoder_model{p}.onnx" for p in (precision, *_PRECISIONS))
                if encoder := next((name for name in encoders if name in names), None):
                    return graphs | {ENCODER: encoder}
                return {DECODER: graphs[DECODER]}
    return {}
