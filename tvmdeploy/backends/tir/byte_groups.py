"""Deals the rows of a tile into groups of results that fill one vector of bytes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tvmdeploy.backends.tir.expressions import Expr, lanes_of, shuffle


class Piece(NamedTuple):
    """Neighbouring results of one row."""

    row: int
    start: int
    lanes: int


def single_vectors(rows: Sequence[Sequence[Expr]]) -> list[list[Piece]]:
    """A group for each vector as it is."""
    return [
        [Piece(row, sum(map(lanes_of, vectors[:at])), lanes_of(vector))]
        for row, vectors in enumerate(rows)
        for at, vector in enumerate(vectors)
    ]


def byte_groups(rows: Sequence[Sequence[Expr]], width: int) -> list[list[Piece]]:
    """Rows are cut into powers of two, and equal pieces of several rows make up `width` lanes."""
    by_length: dict[int, list[Piece]] = defaultdict(list)
    for row, vectors in enumerate(rows):
        start, count = 0, sum(map(lanes_of, vectors))
        while start < count:
            lanes = min(width, 1 << (count - start).bit_length() - 1)
            by_length[lanes].append(Piece(row, start, lanes))
            start += lanes
    return [
        pieces[at : at + width // lanes]
        for lanes, pieces in by_length.items()
        for at in range(0, len(pieces), width // lanes)
    ]


def cut(vectors: Sequence[Expr], start: int, lanes: int) -> Expr:
    """So many lanes from `start` on, of the vectors laid end to end."""
    parts = []
    for vector in vectors:
        own = range(max(start, 0), min(start + lanes, lanes_of(vector)))
        parts += [shuffle([vector], own)] if own else []
        start -= lanes_of(vector)
    return shuffle(parts, range(lanes))


def joined(parts: Sequence[Expr]) -> Expr:
    """Equal vectors end to end. The last is repeated up to a power of two, which LLVM likes."""
    parts = [*parts, *[parts[-1]] * ((1 << (len(parts) - 1).bit_length()) - len(parts))]
    return shuffle(parts, range(len(parts) * lanes_of(parts[0])))
