"""Describes how a constant weight is packed, so that one packing can be derived from another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tvmdeploy.sizes import round_up


class Packing(ABC):
    """A frozen description of what a kernel wants made of some [batch, depth, columns] matrices."""

    @property
    @abstractmethod
    def layout(self) -> "Layout":
        """The rearrangement that comes first."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The elements of the result."""

    @abstractmethod
    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """The flat result. The matrices' depth may have several axes."""

    def result_type(self, dtype: str) -> str:
        return dtype


@dataclass(frozen=True)
class Layout(Packing):
    """[batch, depth, columns] as [batch, panel, group of the depth, column, member of the group].

    A vector holds `lanes` columns of one group, and a panel is whole vectors wide.
    """

    shape: tuple[int, int, int]
    width: int  # the columns of a panel
    lanes: int  # the last panel is padded with zeros to a multiple of this
    group: int = 1
    run: int = 0  # each run of this much depth is padded to whole groups; 0 for the whole depth
    # For each place of a vector, which of its [column, member] it holds, if they are not in order.
    order: tuple[int, ...] = ()
    by_runs: bool = False  # each run has panels of its own, like a batch

    @property
    def layout(self) -> "Layout":
        return self

    @property
    def padded_columns(self) -> int:
        return round_up(self.shape[2], self.lanes)

    @property
    def padded_depth(self) -> int:
        run = self.run or self.shape[1]
        return self.shape[1] // run * round_up(run, self.group)

    @property
    def size(self) -> int:
        return self.shape[0] * self.padded_depth * self.padded_columns

    @property
    def has_runs(self) -> bool:
        """Whether the ends of the runs show in the result."""
        return self.by_runs or self.padded_depth > self.shape[1]

    @property
    def significant_run(self) -> int:
        return self.run if self.run and self.has_runs else self.shape[1]

    def is_same(self, other: "Layout") -> bool:
        """Whether both put every element in the same place."""
        return self._simplest == other._simplest

    @property
    def _simplest(self) -> "Layout":
        columns = self.padded_columns
        width, lanes = min(self.width, columns), self.lanes if self.order else columns
        return replace(self, width=width, lanes=lanes, run=self.significant_run)

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        (batch, depth, columns), run = self.shape, self.significant_run
        if run % self.group:
            runs = matrices.reshape(batch, -1, run, columns)
            matrices = np.pad(runs, [(0, 0), (0, 0), (0, -run % self.group), (0, 0)])
        if self.by_runs:
            batch, depth = batch * (depth // run), round_up(run, self.group)
        else:
            depth = self.padded_depth
        groups = matrices.reshape(batch, depth // self.group, self.group, columns).swapaxes(2, 3)
        packed = np.zeros((batch, depth * self.padded_columns), matrices.dtype)
        for start in range(0, columns, self.width):
            part = groups[:, :, start : start + self.width]
            stop = start + round_up(part.shape[2], self.lanes)
            panel = packed[:, start * depth : stop * depth]
            panel.reshape(*groups.shape[:2], -1, self.group)[:, :, : part.shape[2]] = part
        if self.order:
            packed = packed.reshape(-1, len(self.order)).take(self.order, axis=1)
        return packed.reshape(-1)


def order_of(places: np.ndarray) -> tuple[int, ...]:
    """A `Layout`'s order, from the numbers of a vector's elements after their rearrangement."""
    return tuple(places.reshape(-1).tolist())


@dataclass(frozen=True)
class Combined(Packing):
    """Each panel's depth is cut into equal runs, which are replaced by linear combinations of them.

    The sums are in float32, so those of small integers are exact.
    """

    panels: Layout  # its `run` is the length of those runs
    factors: tuple[tuple[float, ...], ...]  # a row for each combination, a column for each run
    dtype: str

    @property
    def layout(self) -> Layout:
        return self.panels

    @property
    def size(self) -> int:
        return self.panels.size // len(self.factors[0]) * len(self.factors)

    def result_type(self, dtype: str) -> str:
        return self.dtype

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        panels, factors = self.panels, np.array(self.factors, np.float32)
        plain = panels.pack(matrices).astype(np.float32, copy=False).reshape(panels.shape[0], -1)
        packed = np.empty((len(plain), self.size // len(plain)), self.dtype)
        outputs, runs = factors.shape
        width = panels.padded_columns if panels.by_runs else panels.width
        step = panels.padded_depth // runs * width
        for start in range(0, plain.shape[1] // runs, step):
            panel = plain[:, start * runs : (start + step) * runs].reshape(len(plain), runs, -1)
            sums = (factors @ panel).reshape(len(plain), -1)
            packed[:, start * outputs : (start + step) * outputs] = sums
        return packed.reshape(-1)


class Part(NamedTuple):
    matrices: np.ndarray  # [batch, any axes of the depth, columns], best a view of the model's own
    packing: Packing

    @property
    def dtype(self) -> str:
        return self.packing.result_type(self.matrices.dtype.name)

    @property
    def nbytes(self) -> int:
        return self.packing.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight that is not packed yet: its parts, one after another. `np.asarray` packs it."""

    parts: tuple[Part, ...]
    viewed_as: str | None = None  # the type that the kernel reads, if it is not the parts' own

    @staticmethod
    def of(matrices: np.ndarray, packing: Packing, viewed_as: str | None = None) -> "Packed":
        return Packed((Part(matrices, packing),), viewed_as)

    def __add__(self, other: "Packed") -> "Packed":
        return Packed(self.parts + other.parts, self.viewed_as)

    @property
    def dtype(self) -> str:
        return self.viewed_as or self.parts[0].dtype

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.parts) // np.dtype(self.dtype).itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        arrays = [packing.pack(matrices).view(self.dtype) for matrices, packing in self.parts]
        return np.asarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), dtype)
