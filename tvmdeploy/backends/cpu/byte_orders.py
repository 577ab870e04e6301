"""Finds orders of the depth in which x86's pmaddubsw cannot saturate.

It adds two products in int16. With unsigned bytes up to 255, that is exact if the positive weights
among them add up to at most 128, and the negative ones too. Trained weights break this often, but
within a block of 16 there is nearly always a way to pair them that suits a whole panel of columns.
Often the pairs can be paired again, so that two results may be added before they are widened.
"""

import hashlib
from typing import NamedTuple

import numpy as np

BLOCK = 16  # what one pshufb can reorder: four steps of two pairs each
PANEL = 16
_LIMIT = np.iinfo(np.int16).max // 255
_TAKEN = 1 << 11
_BATCH = 1024  # blocks whose search stays in the cache
_SAMPLES = 128
_KEPT_TABLES = 512

# Tuning, and the sharing of weights among variants, pack the same weight again and again.
_tables: dict[tuple[bytes, int], np.ndarray] = {}


class Orders(NamedTuple):
    """For each block."""

    places: np.ndarray  # which of its bytes comes first, second and so on
    joined: np.ndarray  # how many of its halves, from the start, may add their two steps in int16
    split: np.ndarray  # how many of its steps, from the end, have a pair that could saturate


def order_table(weight: np.ndarray) -> np.ndarray:
    """Of int8 [depth, columns], as int8 [panel, bytes].

    First come eight bytes for each block: its first eight places in their low halves, and the rest
    in their high halves. Then comes `joined + 4 * split` for each block, padded to whole int32.
    """
    key = (hashlib.sha1(np.ascontiguousarray(weight).data).digest(), len(weight))
    if key not in _tables:
        if len(_tables) >= _KEPT_TABLES:
            _tables.clear()
        blocks = _in_blocks(weight)
        places, joined, split = find_orders(blocks.reshape(-1, BLOCK, PANEL))
        nibbles = (places[:, : BLOCK // 2] | places[:, BLOCK // 2 :] << 4).reshape(len(blocks), -1)
        kinds = (joined + 4 * split).reshape(len(blocks), -1)
        kinds = np.pad(kinds, [(0, 0), (0, -kinds.shape[1] % 4)])
        _tables[key] = np.concatenate([nibbles, kinds], axis=1).view(np.int8)
    return _tables[key]


def sampled_orders(weight: np.ndarray) -> Orders:
    """Those of a few blocks, from all over the int8 [depth, columns]."""
    blocks = _in_blocks(weight)
    count = blocks.shape[0] * blocks.shape[1]
    picks = np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int)
    return find_orders(blocks[np.unravel_index(picks, blocks.shape[:2])])


def _in_blocks(weight: np.ndarray) -> np.ndarray:
    """[depth, columns] to [panel, block, depth of the block, column of the panel]."""
    depth, columns = weight.shape
    padded = np.pad(weight, [(0, 0), (0, -columns % PANEL)]) if columns % PANEL else weight
    return padded.reshape(depth // BLOCK, BLOCK, -1, PANEL).transpose(2, 0, 1, 3)


def find_orders(blocks: np.ndarray) -> Orders:
    """Of int8 [block, depth, column]."""
    found = [_search(blocks[at : at + _BATCH]) for at in range(0, len(blocks), _BATCH)]
    return Orders(*(np.concatenate(each).astype(np.uint8) for each in zip(*found, strict=True)))


def _search(blocks: np.ndarray) -> Orders:
    wide, each = blocks.astype(np.int16), np.arange(len(blocks))[:, None]
    loads = np.concatenate([np.maximum(wide, 0), np.maximum(-wide, 0)], axis=2)
    pairs, pair_peaks = _match(loads)
    quads, quad_peaks = _match(loads[each, pairs[..., 0]] + loads[each, pairs[..., 1]])
    joined = (quad_peaks <= _LIMIT).sum(1) // 2
    # The best quads come first, with their pairs in neighbouring steps. The worst pairs come last.
    quads = quads[each, quad_peaks.argsort(1)].reshape(-1, 2, 2, 2).swapaxes(2, 3).reshape(-1, 8)
    ranks = np.where(np.arange(8) < 4 * joined[:, None], -1, pair_peaks[each, quads])
    places = pairs[each, quads[each, ranks.argsort(1, kind="stable")]]
    return Orders(places.reshape(-1, BLOCK), joined, ((pair_peaks > _LIMIT).sum(1) + 1) // 2)


def _match(loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair the items of [block, item, lane]. Gives [block, pair, 2], and each pair's largest sum.

    The item with the fewest possible partners chooses first, and takes the one with the fewest.
    """
    count, items, _ = loads.shape
    loads, each = np.ascontiguousarray(loads.transpose(1, 2, 0)), np.arange(count)
    peaks = np.full((items, items, count), _TAKEN, np.int16)
    for item in range(1, items):
        peaks[item, :item] = peaks[:item, item] = (loads[:item] + loads[item]).max(1)
    fits = peaks <= _LIMIT
    choices = fits.sum(1, np.int16).T.copy()
    pairs = np.empty((count, items // 2, 2), np.intp)
    for pair in range(items // 2):
        first = choices.argmin(1)
        choices[each, first] = _TAKEN
        partners = fits[first, :, each]
        second = (choices - np.int16(items) * partners).argmin(1)
        choices[each, second] = _TAKEN
        choices -= partners
        choices -= fits[second, :, each]
        pairs[:, pair, 0], pairs[:, pair, 1] = first, second
    return pairs, peaks[pairs[..., 0], pairs[..., 1], each[:, None]]
