"""The content of mod.params, which all the plans of a package share."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np


class Weights:
    def __init__(self, input_names: Iterable[str]) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # in the order of first use
        self._similar: dict[tuple[str, str, int], list[str]] = defaultdict(list)
        self._prefix = "p"
        for name in sorted(input_names, key=lambda name: len(name) - len(name.lstrip("_"))):
            if name.startswith(self._prefix):
                self._prefix = "_" + self._prefix

    def name_of(self, data: np.ndarray, device: str) -> str:
        """Equal elements are stored once for each device, since a name stands for one block."""
        content = _content(data)
        similar = self._similar[device, data.dtype.name, zlib.crc32(content.data)]
        for name in similar:
            if np.array_equal(_content(self.arrays[name]), content):
                return name
        similar.append(f"{self._prefix}{len(self.arrays)}")
        self.arrays[similar[-1]] = data
        return similar[-1]


def _content(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)
