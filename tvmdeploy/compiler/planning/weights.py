"""The content of mod.params, which all the plans of a package share."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np


class Weights:
    def __init__(self, input_names: Iterable[str]) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # in the order of first use
        self._similar: dict[tuple[str, int], list[str]] = defaultdict(list)
        # For memory that has been seen, which is kept alive: the names that have its content.
        self._known: dict[Hashable, tuple[np.ndarray, list[str]]] = {}
        self._derived: dict[Hashable, str] = {}
        self._prefix = "p"
        for name in sorted(input_names, key=lambda name: len(name) - len(name.lstrip("_"))):
            if name.startswith(self._prefix):
                self._prefix = "_" + self._prefix

    def name_of(self, data: np.ndarray, is_free: Callable[[str], bool] = bool) -> str:
        """Equal elements are stored once, unless a plan needs another name for another block."""
        if (key := identity(data)) not in self._known:
            self._known[key] = (data, [])
        _, names = self._known[key]
        if not any(map(is_free, names)):
            names.append(self._search(data, is_free))
        return next(filter(is_free, names))

    def derived_name(self, recipe: Hashable) -> str:
        """Plans that derive a weight alike share it."""
        return self._derived.setdefault(recipe, f"{self._prefix}d{len(self._derived)}")

    def _search(self, data: np.ndarray, is_free: Callable[[str], bool]) -> str:
        content = _content(data)
        similar = self._similar[data.dtype.name, zlib.crc32(content.data)]
        for name in filter(is_free, similar):
            if np.array_equal(_content(self.arrays[name]), content):
                return name
        similar.append(f"{self._prefix}{len(self.arrays)}")
        self.arrays[similar[-1]] = data
        return similar[-1]


def identity(data: np.ndarray) -> Hashable:
    """Equal for views of the same elements of the same memory."""
    return data.__array_interface__["data"][0], data.dtype, data.shape, data.strides


def _content(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)
