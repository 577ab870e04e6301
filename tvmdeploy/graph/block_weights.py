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
WORD_BYTES, WORD_BITS = 4, 32
# A core reads several distant runs of memory together about a quarter faster than a single one.
_STREAMS = 4


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """weight[k, column] = (level - middle - zero) * scale, where the middle level is 8 or 128.

    The depth is padded to whole blocks, and the columns to whole panels.
    """

    bits: int
    depth: int
    columns: int
    # int32 [stream, panel, block, line, PANEL]. A word holds consecutive levels of a column, the
    # first in its lowest bits. A block's words are dealt to the streams in turn.
    levels: np.ndarray
    scales: np.ndarray  # [panel, block, PANEL]
    zeros: np.ndarray | None  # like the scales; None if all are 0

    @staticmethod
    def pack(
        bits: int, depth: int, levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
    ) -> "BlockWeights":
        """From bytes [column, block, byte], and from scales and zeros [column, block]."""
        columns, blocks, length = levels.shape
        words = np.ascontiguousarray(levels).view("<i4")
        words = words.reshape(columns, blocks, -1, stream_count(length * 8 // bits, bits))
        streams = np.stack([_in_panels(each) for each in np.moveaxis(words, -1, 0)])
        scales = _narrowest(scales, "float16")
        if zeros is not None:
            zeros = _in_panels(_narrowest(zeros, "int8", "float16")) if zeros.any() else None
        return BlockWeights(bits, depth, columns, streams, _in_panels(scales), zeros)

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
        """Parts of one form side by side, each with the padding of its last panel."""
        scales = np.concatenate([part.scales for part in parts])
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return replace(
            parts[0],
            columns=(len(scales) - len(parts[-1].scales)) * PANEL + parts[-1].columns,
            levels=np.concatenate([part.levels for part in parts], axis=1),
            scales=scales,
            zeros=np.concatenate(zeros) if zeros else None,
        )

    @property
    def block(self) -> int:
        return len(self.levels) * int(self.levels.shape[3]) * WORD_BITS // self.bits

    @property
    def blocks(self) -> int:
        return int(self.scales.shape[1])

    @property
    def constants(self) -> list[Value]:
        arrays = (self.levels, self.scales, self.zeros)
        return [Value.constant(each) for each in arrays if each is not None]

    def dequantized(self, columns: np.ndarray | None = None) -> np.ndarray:
        """float32 [column, depth], of all the columns or of the numbered ones."""
        panel, lane = np.divmod(np.arange(self.columns) if columns is None else columns, PANEL)
        words = np.ascontiguousarray(np.moveaxis(self.levels[:, panel, ..., lane], 1, -1), "<i4")
        values = unpacked(words.view(np.uint8), self.bits).astype(np.float32)
        values = values.reshape(len(panel), self.blocks, self.block)
        values -= middle_level(self.bits)
        if self.zeros is not None:
            values -= self.zeros[panel, :, lane, None]
        values *= self.scales[panel, :, lane, None]
        return values.reshape(len(values), self.blocks * self.block)[:, : self.depth]


def stream_count(block: int, bits: int) -> int:
    return min(block * bits // WORD_BITS, _STREAMS)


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
