"""How a run of indices maps to memory."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvmdeploy.sizes import OpenSize, Shape, Size, exact_quotient, product, typical


@dataclass(frozen=True)
class Access:
    """Maps the indices 0 to `size` - 1 to element offsets, through nested strided dimensions.

    `dims` holds (length, stride), outermost first. `of` drops and merges all that it can, so equal
    mappings compare equal.
    """

    dims: tuple[tuple[Size, Size], ...] = ()

    @staticmethod
    def of(dims: Iterable[tuple[Size, Size]]) -> "Access":
        merged: list[tuple[Size, Size]] = []
        for length, stride in dims:
            if length == 1:
                continue
            if merged and merged[-1][1] == length * stride:
                length *= merged.pop()[0]
            merged.append((length, stride))
        return Access(tuple(merged))

    @staticmethod
    def concat(parts: Iterable["Access"]) -> "Access":
        return Access.of(dim for part in parts for dim in part.dims)

    @property
    def size(self) -> Size:
        return product(length for length, _ in self.dims)

    @property
    def inner_stride(self) -> Size:
        return self.dims[-1][1] if self.dims else 0

    @property
    def is_linear(self) -> bool:
        return len(self.dims) <= 1

    @property
    def is_contiguous(self) -> bool:
        return not self.dims or (self.is_linear and self.inner_stride == 1)

    def split(self, sizes: Sequence[Size]) -> "list[Access] | None":
        """One access per axis of an index of shape `sizes`, or None if an axis cuts unevenly."""
        pending = list(reversed(self.dims))
        parts = []
        for size in sizes:
            taken = []
            while size not in (0, 1):
                if not pending:
                    return None
                length, stride = pending.pop()
                if (rest := exact_quotient(size, length)) is None:
                    if (inner := exact_quotient(length, size)) is None:
                        return None
                    pending.append((inner, stride))
                    length, stride, rest = size, stride * inner, 1
                taken.append((length, stride))
                size = rest
            parts.append(Access(tuple(taken)))
        return parts


def pitch(stride: Size) -> float:
    """Orders strides as they nest, even around an open length that is typically 1."""
    if isinstance(stride, OpenSize):
        return abs(typical(stride)) + 1 - 1 / (1 + max(map(len, stride.terms)))
    return abs(stride)


def common_shape(accesses: Iterable[Access]) -> Shape | None:
    """The coarsest shape in which every access is linear on every axis, if there is one."""
    cuts: dict[Size, None] = {1: None}
    for access in accesses:
        inner: Size = 1
        for length, _ in reversed(access.dims):
            inner *= length
            cuts[inner] = None
    ordered = sorted(cuts, key=lambda cut: -sum(exact_quotient(cut, n) is not None for n in cuts))
    shape = [exact_quotient(outer, inner) for outer, inner in itertools.pairwise(ordered)]
    return None if None in shape else tuple(n for n in shape if n is not None) or (1,)


# An axis that two operands share: its length, and its stride in each.
SharedAxis = tuple[Size, Size, Size]


def shared_axes(first: Access, second: Access) -> list[SharedAxis] | None:
    """The axes on which both accesses are evenly spaced, outermost first, if there are any."""
    shape = common_shape([first, second])
    if shape is None:
        return None
    ones, others = first.split(shape), second.split(shape)
    assert ones and others
    return [
        (n, a.inner_stride, b.inner_stride) for n, a, b in zip(shape, ones, others, strict=True)
    ]
