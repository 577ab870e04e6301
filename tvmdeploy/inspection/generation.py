"""The facts that only a model or a package that generates tokens has, and its carried files."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.inspection.facts import GenerationFacts, Tensor
from tvmdeploy.package import Package
from tvmdeploy.package.encoding import damaged
from tvmdeploy.package.generation import Generation


def describe_generation(
    generation: Generation, cache: Sequence[Tensor], files: Iterable[str]
) -> GenerationFacts:
    """The shapes of `cache` are those of a full context."""
    sizes: Counter[str] = Counter()
    for block in cache:
        if block.dtype and block.shape and block.is_fixed:
            sizes[block.dtype] += math.prod(map(int, block.shape)) * np.dtype(block.dtype).itemsize
    return GenerationFacts(
        context=generation.context,
        chunk=generation.chunk,
        vocabulary=generation.vocabulary,
        source=generation.source,
        start_tokens=list(generation.start_tokens),
        stop_tokens=list(generation.stop_tokens),
        sampling=dict(vars(generation.sampling)),
        cache=list(cache),
        cache_bytes=dict(sizes),
        files=sorted(files),
    )


def file_destinations(package: Package, folder: Path) -> dict[str, Path]:
    """Where in `folder` each of the package's files belongs."""
    generation = package.manifest.generation
    if not (generation and generation.files):
        raise InputError(
            f"{package.path} carries no tokenizer. Only the package of a language or speech "
            "model does, so leave out --save-files."
        )
    for name in generation.files:
        if name in ("", "..") or Path(name).name != name or not name.isprintable():
            raise damaged(package.path, f"{name!r} is not a plain file name")
    return {name: folder / name for name in generation.files}
