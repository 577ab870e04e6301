"""Small tensors as sizes: known from the symbols, or else read from the data."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.frontend.size_facts import larger, smaller
from tvmdeploy.frontend.size_ratios import Ratio, truncated
from tvmdeploy.graph.builder import MOST_SIZES, GraphBuilder
from tvmdeploy.graph.ir import INTEGER_DTYPES, Value
from tvmdeploy.sizes import Size, Span, fixed

WHOLE_DTYPES = ("bool", *INTEGER_DTYPES)


@dataclass(frozen=True)
class Unread:
    """An element that only a run knows. Its copies name the same source, so it is read once."""

    source: Value
    position: int


@dataclass(frozen=True)
class Recipe:
    """How an element is computed. The builder's memo has the first that was computed so."""

    operation: Hashable
    operands: tuple[Hashable, ...]


def is_small(x: Value) -> bool:
    return isinstance(x.size, int) and x.size <= MOST_SIZES


def sizes_of(x: Value) -> np.ndarray | None:
    """`Value.as_sizes`, for small tensors only."""
    return x.as_sizes if is_small(x) else None


def elements_of(graph: GraphBuilder, x: Value) -> np.ndarray:
    """Each element of a small tensor as a `Size`, a `Ratio` or an `Unread`."""
    if (known := x.as_sizes) is not None:
        return known
    if x.data is not None:
        found = [Ratio.of(float(n)) or Unread(x, at) for at, n in enumerate(x.data.flat)]
    else:
        found = graph.memo.get(("elements", x)) or [Unread(x, at) for at in range(fixed(x.size))]
    return np.array([graph.memo.get(("read", each), each) for each in found], object).reshape(
        tuple(map(fixed, x.shape))
    )


def note_elements(graph: GraphBuilder, x: Value, elements: np.ndarray) -> None:
    """Remember what is known of `x`. None stands for nothing."""
    graph.memo["elements", x] = found = list(elements.flat)
    for at, each in enumerate(found):
        if each is None:
            found[at] = Unread(x, at)
        elif isinstance(each, Recipe):
            found[at] = graph.memo.setdefault(each, Unread(x, at))


def listed_sizes(graph: GraphBuilder, x: Value) -> list[Size | Unread]:
    """The elements of `x` as whole numbers, of which none has been read yet."""
    if (count := fixed(x.size, "the length of a list of sizes")) > MOST_SIZES and x.data is None:
        raise ValueError(f"it takes {count} sizes from the data, and at most {MOST_SIZES} work")
    found: list[Any] = list(elements_of(graph, x).flat)
    return [truncated(graph, each) if isinstance(each, Ratio) else each for each in found]


def tensor_of(graph: GraphBuilder, element: Size | Unread) -> Value:
    """As an int64 without axes."""
    if not isinstance(element, Unread):
        return graph.sizes(element)
    flat = graph.reshape(element.source, (element.source.size,))
    return graph.cast(graph.reshape(graph.slice(flat, 0, Span(element.position, 1)), ()), "int64")


def read(
    graph: GraphBuilder,
    element: Size | Unread,
    low: int = 0,
    high: Size | None = None,
    usual: int = 0,
) -> Size:
    """A run fails if an element that has to be read is outside the limits."""
    if not isinstance(element, Unread):
        return element
    if ("read", element) in graph.memo:
        return graph.memo["read", element]
    size = graph.read_size(tensor_of(graph, element), low, high, usual)
    if element.source.dtype in WHOLE_DTYPES:
        graph.memo["read", element] = size
    return size


def read_clamped(
    graph: GraphBuilder, element: Size | Unread, low: int, high: Size | None, usual: int = 0
) -> Size:
    """The element, or the limit that it passes."""
    element = graph.memo.get(("read", element), element)
    if not isinstance(element, Unread):
        size = larger(graph, element, low)
        return size if high is None else smaller(graph, size, high)
    if (key := ("clamped", element, low, high)) not in graph.memo:
        number = graph.apply("max", tensor_of(graph, element), low)
        number = number if high is None else graph.apply("min", number, high)
        graph.memo[key] = graph.read_size(number, low, high, usual)
    return graph.memo[key]


def read_sizes(graph: GraphBuilder, x: Value, low: int = 0) -> list[Size]:
    """All the elements of `x`. A run fails if one that has to be read is below `low`."""
    # What may be negative is an offset or a margin, which is usually small.
    return [read(graph, each, low, usual=int(low < 0)) for each in listed_sizes(graph, x)]
