"""ONNX operators in terms of the graph's own operations."""

from tvmdeploy.frontend.converters import (
    checked_imports,
    elementwise,
    indexing,
    products,
    recurrent,
    reductions,
    resize,
    selection,
    sequences,
    shapes,
    windows,
)

CONVERTERS = (
    elementwise.CONVERTERS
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

MICROSOFT_CONVERTERS = {"EmbedLayerNormalization": checked_imports.embed_layer_norm}

# These do no arithmetic, take every type, and fold constant inputs themselves.
MOVES_DATA_ONLY = frozenset(shapes.CONVERTERS | sequences.CONVERTERS)
TAKES_SEQUENCES = frozenset({*sequences.CONVERTERS, "Identity"})
