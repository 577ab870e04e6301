"""ONNX operators in terms of the graph's own operations."""

from tvmdeploy.frontend.converters import (
    block_quantized,
    checked_imports,
    determinant,
    elementwise,
    fourier,
    indexing,
    microsoft,
    microsoft_quantized,
    ngrams,
    padding,
    products,
    quantized,
    ranges,
    rearranging,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    slicing,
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
    | padding.CONVERTERS
    | ranges.CONVERTERS
    | slicing.CONVERTERS
    | products.CONVERTERS
    | quantized.CONVERTERS
    | recurrent.CONVERTERS
    | reductions.CONVERTERS
    | selection.CONVERTERS
    | resize.CONVERTERS
    | checked_imports.CONVERTERS
    | sequences.CONVERTERS
    | shapes.CONVERTERS
    | windows.CONVERTERS
)

MICROSOFT_CONVERTERS = (
    microsoft.CONVERTERS | microsoft_quantized.CONVERTERS | block_quantized.CONVERTERS
)

# These have operands of any narrow type, in ONNX Runtime's domain too.
DEQUANTIZERS = frozenset({"DequantizeLinear", "GatherBlockQuantized"})
# These take every type, and fold constant inputs themselves. A dequantized constant has to remember
# its integers; the others do no arithmetic.
MOVES_DATA_ONLY = DEQUANTIZERS.union(shapes.CONVERTERS, slicing.CONVERTERS, sequences.CONVERTERS)
# These check for themselves that their inputs are tensors of a supported type.
TAKES_SEQUENCES = frozenset({*sequences.CONVERTERS, "Identity", *DEQUANTIZERS})
