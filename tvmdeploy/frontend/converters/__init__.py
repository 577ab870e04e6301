"""ONNX operators in terms of the graph's own operations."""

from tvmdeploy.frontend.converters import (
    elementwise,
    indexing,
    products,
    reductions,
    resize,
    scatter,
    sequences,
    shapes,
    windows,
)

CONVERTERS = (
    elementwise.CONVERTERS
    | indexing.CONVERTERS
    | products.CONVERTERS
    | reductions.CONVERTERS
    | resize.CONVERTERS
    | scatter.CONVERTERS
    | sequences.CONVERTERS
    | shapes.CONVERTERS
    | windows.CONVERTERS
)

# These do no arithmetic, take every type, and fold constant inputs themselves.
MOVES_DATA_ONLY = frozenset(shapes.CONVERTERS | sequences.CONVERTERS)
TAKES_SEQUENCES = frozenset({*sequences.CONVERTERS, "Identity"})
