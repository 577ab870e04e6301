"""Sizes that may be open until run time, and arithmetic on them.

A `Size` is an int, or a polynomial over symbols, rounded quotients and positive parts. Results are
canonical, and an int whenever they can be, so `a == b` says that two sizes are always equal, and
`a != b` only that they may differ. Likewise an open size is true, though it may turn out to be 0.

Open sizes have no `<`, since a question about them has two meanings. `at_most` proves a fact that
a result may rest on, and `typical` gives a number for choices that only affect speed.
"""

from tvmdeploy.sizes.algebra import (
    Atom,
    OpenSize,
    OpenSizeError,
    Positive,
    Quotient,
    Shape,
    Size,
    Symbol,
    at_most,
    ceil_div,
    exact_quotient,
    fixed,
    fixed_shape,
    kernel_reader,
    lower,
    maximum,
    minimum,
    product,
    round_up,
    typical,
    upper,
)
from tvmdeploy.sizes.records import Check, Span, evaluate, is_open, substitute, symbols_in

__all__ = [
    "Atom",
    "Check",
    "OpenSize",
    "OpenSizeError",
    "Positive",
    "Quotient",
    "Shape",
    "Size",
    "Span",
    "Symbol",
    "at_most",
    "ceil_div",
    "evaluate",
    "exact_quotient",
    "fixed",
    "fixed_shape",
    "is_open",
    "kernel_reader",
    "lower",
    "maximum",
    "minimum",
    "product",
    "round_up",
    "substitute",
    "symbols_in",
    "typical",
    "upper",
]
