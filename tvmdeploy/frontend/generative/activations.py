"""The rows that a generative model's products read while it writes, kept in a temporary file."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import ml_dtypes
import numpy as np

from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.own_text import write_text
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.frontend.quantizing.block_selection import Use
from tvmdeploy.frontend.quantizing.draft import attribute
from tvmdeploy.sizes import ceil_div

_MOST_ROWS = 512  # from one run; an encoder of audio has many more
_STORED = np.dtype(ml_dtypes.bfloat16)  # T5's activations overflow float16

Input = tuple[bool, str]  # whether it is in the encoder, and its name


def input_of(model: GenerativeModel, use: Use) -> Input | None:
    """The tensor whose rows a product multiplies by its weights."""
    if use.is_table or attribute(use.node, "transA", 0):
        return None
    return use.source is model.encoder, use.node.input[0]


class Activations:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pieces: dict[Input, list[tuple[int, int]]] = defaultdict(list)  # offset and length

    def record(self, model: GenerativeModel, inputs: set[Input], count: int, seed: int) -> None:
        """Has the model write `count` tokens."""
        names = [sorted(name for side, name in inputs if side == own) for own in (False, True)]
        reference = Reference(model, decoder_tensors=names[0], encoder_tensors=names[1])
        for step in write_text(reference, count, seed):
            self._add(reference.decoded, names[0], is_encoder=False)
            if step.source is not None:
                self._add(reference.encoded, names[1], is_encoder=True)
        self._file.flush()

    def rows(self, inputs: Sequence[Input], width: int) -> np.ndarray:
        pieces = (piece for each in inputs for piece in self._pieces[each])
        data = b"".join(os.pread(self._file.fileno(), size, start) for start, size in pieces)
        return np.frombuffer(data, _STORED).reshape(-1, width).astype(np.float32)

    def _add(
        self, tensors: Mapping[str, np.ndarray], names: Sequence[str], *, is_encoder: bool
    ) -> None:
        for name in names:
            rows = tensors[name].reshape(-1, tensors[name].shape[-1])
            data = rows[:: max(ceil_div(len(rows), _MOST_ROWS), 1)].astype(_STORED).tobytes()
            self._pieces[is_encoder, name].append((self._file.tell(), len(data)))
            self._file.write(data)
