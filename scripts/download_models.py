#!/usr/bin/env python3
"""Prepare the benchmark models as ONNX files, in a cache outside the checkout.

The cache is $TVMDEPLOY_MODELS, or tvmdeploy/models under the user's cache folder. The ResNets and
MiniLM have their published weights. MobileNetV2 has seeded ones.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tvmdeploy.demo.builder import seeded_parameters
from tvmdeploy.demo.networks import IMAGENET_SHAPE, mobilenet_v2, resnet
from tvmdeploy.errors import Error, InputError, MissingDependencyError
from tvmdeploy.files import atomic_write

MINILM_SHAPE = (1, 128)

# In BERT's vocabulary: the tokens that open and close a text, and the range of ordinary ones.
_START_TOKEN, _END_TOKEN = 101, 102
_WORD_TOKENS = (2000, 30000)

_BUILDERS: dict[str, Callable[[], bytes]] = {
    "resnet18": lambda: _timm_resnet("timm/resnet18.a1_in1k", (2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: _timm_resnet("timm/resnet50.a1_in1k", (3, 4, 6, 3), bottleneck=True),
    "mobilenetv2": lambda: mobilenet_v2(seeded_parameters(0)).SerializeToString(),
    "minilm": lambda: _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").read_bytes(),
}
MODELS = tuple(_BUILDERS)


def default_cache() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TVMDEPLOY_MODELS") or user_cache / "tvmdeploy" / "models")


def prepare(name: str, cache: Path | None = None) -> Path:
    """The model's ONNX file, made now unless it is in the cache."""
    _check_name(name)
    path = (cache or default_cache()) / f"{name}.onnx"
    if not path.exists():
        content = _BUILDERS[name]()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    return path


def example_inputs(name: str) -> dict[str, np.ndarray]:
    """Seeded inputs. Their shapes are the ones to compile for."""
    _check_name(name)
    random = np.random.default_rng(0)
    if name != "minilm":
        return {"input": random.standard_normal(IMAGENET_SHAPE, np.float32)}
    tokens = random.integers(*_WORD_TOKENS, size=MINILM_SHAPE, dtype=np.int64)
    tokens[:, 0], tokens[:, -1] = _START_TOKEN, _END_TOKEN
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def _check_name(name: str) -> None:
    if name not in MODELS:
        raise InputError(f"unknown model {name!r}. Choose among {', '.join(MODELS)}.")


def _timm_resnet(repository: str, depths: Sequence[int], bottleneck: bool) -> bytes:
    from safetensors.numpy import load_file

    weights = load_file(_download(repository, "model.safetensors"))
    return resnet(depths, bottleneck, lambda name, _: weights[name]).SerializeToString()


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        raise InputError(f"cannot download {file} of {repository}: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--cache", type=Path, help=f"default: {default_cache()}")
    arguments = parser.parse_args()
    try:
        for name in arguments.names or MODELS:
            print(prepare(name, arguments.cache))
    except ModuleNotFoundError as error:
        print(f"Error: {error}. Install it with: pip install '.[models]'", file=sys.stderr)
        return MissingDependencyError.exit_code
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
