"""ONNX operators in terms of the graph's own operations."""

from tvmdeploy.frontend.converters import (
    checked_imports,
    determinant,
    elementwise,
    fourier,
    indexing,
    microsoft,
    ngrams,
    products,
    rearranging,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    windows,
)

CONVERTERS = (
    elementwise.CONVERTERS
    | determinant.CONVERTERS
    | fourier.CONVERTERS
    | ngrams.CONVERTERS
    | rearranging.CONVERTERS
    | sampling.CONVERTERS
    | indexing.CONVERTERS
    | products.CONVERTERS
    | recurrent.CONVERTERS
    | reductions.CONVERTERS
    | selection.CONVERTERS
    | resize.CONVERTERS
    | checked_imports.CONVERTERS
    | sequences.CONVERTERS
    | shapes.CONVERTERS
    | windows.CONVERTERS
)

MICROSOFT_CONVERTERS = microsoft.CONVERTERS

# These do no arithmetic, take every type, and fold constant inputs themselves.
MOVES_DATA_ONLY = frozenset(shapes.CONVERTERS | sequences.CONVERTERS)
TAKES_SEQUENCES = frozenset({*sequences.CONVERTERS, "Identity"})
