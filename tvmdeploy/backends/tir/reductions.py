"""The pieces of a reduction that several templates share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import KernelBuilder, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    constant,
    constant_like,
    element_type,
    lanes_of,
    quotient,
    remainder,
    shuffle,
)
from tvmdeploy.sizes import Size, maximum
from tvmdeploy.workloads.reductions import GROUP_TERMS, Reduce

_INDEPENDENT_CHAINS = 4


def identity(function: str, dtype: str, lanes: int) -> Expr:
    if function in ("max", "min"):
        low, high = (
            (-math.inf, math.inf)
            if dtype.startswith("float")
            else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        )
        return constant(low if function == "max" else high, dtype, lanes)
    return constant(1 if function == "product" else 0, dtype, lanes)


def combine(code: KernelBuilder, function: str, left: Expr, right: Expr) -> Expr:
    binary = {"sum": "add", "mean": "add", "product": "multiply"}.get(function, function)
    return functions.apply(code, binary, [left, right], element_type(left))


def across_lanes(code: KernelBuilder, function: str, vector: Expr) -> Expr:
    vector = code.let(vector)
    lanes = lanes_of(vector)
    if lanes == 1:
        return vector
    half = lanes // 2
    low, high = shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half))
    result = across_lanes(code, function, combine(code, function, low, high))
    return combine(code, function, result, shuffle([vector], [lanes - 1])) if lanes % 2 else result


def reduce_run(
    code: KernelBuilder,
    function: str,
    dtype: str,
    count: Size | Expr,
    term: Callable[[Expr, int], Expr],
) -> Expr:
    """Reduce `count` elements to a scalar. `term(start, lanes)` yields a vector of them."""
    lanes = code.machine.lanes(dtype)
    stride = lanes * _INDEPENDENT_CHAINS
    empty = identity(function, dtype, lanes)

    def add(chains: Sequence[Variable], start: Expr) -> None:
        for position, chain in enumerate(chains):
            value = code.filled(term(start + position * lanes, lanes), empty)
            chain.set(combine(code, function, chain.get(), value))

    def merged(chains: Sequence[Variable]) -> list[Expr]:
        vectors = [chain.get() for chain in chains]
        while len(vectors) > 1:
            vectors = [*vectors[2:], combine(code, function, vectors[0], vectors[1])]
        return vectors

    if not isinstance(count, int):
        vector, count = code.variable(empty), code.count(count)
        for first, turns in code.pieces(quotient(count, stride), GROUP_TERMS):
            chains = [code.variable(empty) for _ in range(_INDEPENDENT_CHAINS)]
            with code.loop(turns) as turn:
                add(chains, (first + turn) * stride)
            vector.set(combine(code, function, vector.get(), *merged(chains)))
        rest = code.let(remainder(count, stride))
        for start, _ in code.vectors(rest, lanes):
            add([vector], count - rest + start)
        return across_lanes(code, function, vector.get())
    total = code.variable(identity(function, dtype, 1))
    for group, length in code.chunks(count, stride * GROUP_TERMS):
        chains = [code.variable(empty) for _ in range(min(length // lanes, _INDEPENDENT_CHAINS))]
        for start, span in code.chunks(length - length % lanes, stride):
            add(chains[: span // lanes], group + start)
        vectors = merged(chains)
        if rest := length % lanes:
            vectors.append(term(group + (length - rest), rest))
        for each in vectors:
            total.set(combine(code, function, total.get(), across_lanes(code, function, each)))
    return code.let(total.get())


def finish_reduction(work: Reduce, total: Expr) -> Expr:
    """A mean's total is divided by its number of terms. That of none is 0, as in ONNX Runtime."""
    if work.function != "mean":
        return total
    return tirx.Div(total, constant_like(total, maximum(work.reduced.size, 1)))
