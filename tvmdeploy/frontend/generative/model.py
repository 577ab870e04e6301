"""A model that generates tokens, as ONNX models that ONNX Runtime can run as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.package.generation import Generation


@dataclass(frozen=True)
class GenerativeModel:
    """The names of tensors and dimensions are those of `package.generation`.

    The decoder takes `tokens`, its caches and the encoder's outputs. It gives the last position's
    `logits`, and each cache with the new tokens appended. The `dims` of both sources bound every
    open dimension.
    """

    origin: Path  # what the user named
    decoder: ModelSource
    caches: Mapping[str, str]  # for each of the decoder's cache inputs, the output that extends it
    encoder: ModelSource | None
    generation: Generation  # without `files`
    files: Mapping[str, bytes]  # the tokenizer and the settings that the host needs, by name
    unquantized: "GenerativeModel | None" = None  # what `--quantize` made this one from
