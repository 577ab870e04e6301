"""Matrices of 4-bit or 8-bit weights, with a scale for each block of a column.

They have one layout on every CPU, in every configuration and for any number of rows. So a table
that is also a product's weight is stored once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node, Value
from tvmdeploy.sizes import fixed

PANEL = 16  # the columns that lie side by side: a cache line of words
WORD_BITS = 32


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """weight[k, column] = (level - middle - zero) * scale, where the middle level is 8 or 128.

    The depth is padded to whole blocks, and the columns to whole panels.
    """

    bits: int
    depth: int
    columns: int
    # int32 [panel, block, word, PANEL]. A word holds consecutive levels, the first in its low bits.
    levels: np.ndarray
    scales: np.ndarray  # [panel, block, PANEL]
    zeros: np.ndarray | None  # like the scales; None if all are 0

    @staticmethod
    def pack(
        bits: int, depth: int, levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
    ) -> "BlockWeights":
        """From bytes [column, block, byte], and from scales and zeros [column, block]."""
        words = np.ascontiguousarray(levels).view("<i4")
        scales = _narrowest(scales, "float16")
        if zeros is not None:
            zeros = _in_panels(_narrowest(zeros, "int8", "float16")) if zeros.any() else None
        return BlockWeights(bits, depth, len(words), _in_panels(words), _in_panels(scales), zeros)

    @staticmethod
    def of(product: Node) -> "BlockWeights":
        """Those of a `BlockMatmul`."""
        assert isinstance(product.op, ops.BlockMatmul)
        x, *constants = product.inputs
        levels, scales, *zeros = (np.asarray(each.data) for each in constants)
        sides = fixed(x.shape[-1]), fixed(product.output.shape[-1])
        return BlockWeights(product.op.bits, *sides, levels, scales, next(iter(zeros), None))

    @staticmethod
    def joined(parts: Sequence["BlockWeights"]) -> "BlockWeights":
        """Side by side, each with the padding of its last panel."""
        levels = np.concatenate([part.levels for part in parts])
        scales = np.concatenate([part.scales for part in parts])
        zeros = [np.zeros(p.scales.shape, np.int8) if p.zeros is None else p.zeros for p in parts]
        return replace(
            parts[0],
            columns=len(levels) * PANEL - -parts[-1].columns % PANEL,
            levels=levels,
            scales=scales,
            zeros=np.concatenate(zeros) if any(map(np.any, zeros)) else None,
        )

    @property
    def block(self) -> int:
        return int(self.levels.shape[2]) * WORD_BITS // self.bits

    @property
    def constants(self) -> list[Value]:
        arrays = (self.levels, self.scales, self.zeros)
        return [Value.constant(each) for each in arrays if each is not None]

    def dequantized(self, columns: np.ndarray | None = None) -> np.ndarray:
        """float32 [column, depth], of all the columns or of the numbered ones."""
        panel, lane = np.divmod(np.arange(self.columns) if columns is None else columns, PANEL)
        stored = np.ascontiguousarray(self.levels[panel, ..., lane], "<i4").view(np.uint8)
        values = unpacked(stored, self.bits).astype(np.float32)
        values -= middle_level(self.bits)
        if self.zeros is not None:
            values -= self.zeros[panel, :, lane, None]
        values *= self.scales[panel, :, lane, None]
        return values.reshape(len(values), values.shape[1] * self.block)[:, : self.depth]


def middle_level(bits: int) -> int:
    return 1 << bits - 1


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte of the last axis holds several numbers, the first in its lowest bits."""
    numbers = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return numbers.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _narrowest(numbers: np.ndarray, *dtypes: str) -> np.ndarray:
    """In the first of the types that holds them exactly, or else in float32."""
    numbers = numbers.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        narrowed = (numbers.astype(dtype) for dtype in dtypes)
        return next((each for each in narrowed if np.array_equal(each, numbers)), numbers)


def _in_panels(by_column: np.ndarray) -> np.ndarray:
    if missing := -len(by_column) % PANEL:
        by_column = np.pad(by_column, [(0, missing)] + [(0, 0)] * (by_column.ndim - 1))
    panels = by_column.reshape(-1, PANEL, *by_column.shape[1:])
    return np.ascontiguousarray(np.moveaxis(panels, 1, -1))
