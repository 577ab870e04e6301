"""Small tensors of whole numbers as sizes: known from the symbols, or else read from the data."""

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.sizes import Size, Span, fixed

# Larger tensors are data, and arithmetic on their elements one by one would be slow.
MOST_SIZES = 64


def is_open_sizes(x: Value) -> bool:
    return is_op(x.producer, ops.Sizes)


def sizes_of(x: Value) -> np.ndarray | None:
    """`Value.as_sizes`, for small tensors only."""
    return x.as_sizes if isinstance(x.size, int) and x.size <= MOST_SIZES else None


def read_sizes(graph: GraphBuilder, x: Value, low: int = 0) -> list[Size]:
    """All the elements of `x`. A run fails if one that has to be read is below `low`."""
    if (known := sizes_of(x)) is not None:
        return list(known.flat)
    count = fixed(x.size, "the length of a list of sizes")
    if count > MOST_SIZES:
        raise ValueError(f"it takes {count} sizes from the data, and at most {MOST_SIZES} work")
    for at in range(count):
        if ("size", x, at, low) not in graph.memo:
            element = graph.slice(graph.reshape(x, (count,)), 0, Span(at, 1))
            graph.memo["size", x, at, low] = graph.read_size(element, low)
    return [graph.memo["size", x, at, low] for at in range(count)]
