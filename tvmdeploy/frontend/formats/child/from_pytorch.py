"""Programs from torch.export.save, through PyTorch's own ONNX exporter."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import onnxscript  # noqa: F401 (torch imports it late, where a fault would look like the model's)
import torch
from torch.utils import _pytree as pytree

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.shapes import GivenShapes


def convert(file: Path, shapes: GivenShapes, output: Path) -> Original:
    try:
        with file.open("rb") as reader:
            program = torch.export.load(reader)
    except pickle.UnpicklingError as error:
        raise InputError(
            "it holds pickled objects, which can run code. Export it with tensors only."
        ) from error
    exported = torch.onnx.export(program, output_names=_output_names(program), verbose=False)
    # Weights go into a second file only if they do not fit in the first.
    exported.save(output)

    def run(_: list[np.ndarray]) -> list[np.ndarray]:
        arguments, keywords = program.example_inputs
        with torch.no_grad():
            return _arrays(program.module()(*arguments, **keywords))

    return Original("PyTorch", run, _arrays(program.example_inputs))


def _arrays(structure: Any) -> list[np.ndarray]:
    tensors = [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]
    # NumPy has no bfloat16.
    return [(t.float() if t.dtype == torch.bfloat16 else t).numpy(force=True) for t in tensors]


def _output_names(program: Any) -> list[str]:
    """The keys or fields of what `forward` returns. The exporter would use operators' names."""
    results = program.graph_signature.user_outputs
    structure = pytree.tree_unflatten(list(range(len(results))), program.call_spec.out_spec)
    taken = set(program.graph_signature.user_inputs)
    names = []
    for path, position in pytree.tree_flatten_with_path(structure)[0]:
        if results[position] is None:
            continue
        parts = [str(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k)))) for k in path]
        if not path or isinstance(path[0], pytree.SequenceKey):
            parts.insert(0, "output")
        name = "_".join(parts)
        while name in taken:
            name += "_output"
        taken.add(name)
        names.append(name)
    return names
