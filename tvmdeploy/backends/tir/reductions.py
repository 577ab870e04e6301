"""The pieces of a reduction that several templates share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import KernelBuilder, Variable
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    constant,
    constant_like,
    element_type,
    lanes_of,
    quotient,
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
    code: KernelBuilder, function: str, dtype: str, count: Size, term: Callable[[Expr, int], Expr]
) -> Expr:
    """Reduce `count` elements to a scalar. `term(start, lanes)` yields a vector of them."""
    lanes = code.machine.lanes(dtype)
    stride = lanes * _INDEPENDENT_CHAINS
    total = code.variable(identity(function, dtype, 1))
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

    def fixed_group(first: Expr, length: int) -> list[Expr]:
        chains = [code.variable(empty) for _ in range(min(length // lanes, _INDEPENDENT_CHAINS))]
        for start, span in code.chunks(length - length % lanes, stride):
            add(chains[: span // lanes], first + start)
        rest = length % lanes
        return merged(chains) + ([term(first + (length - rest), rest)] if rest else [])

    def open_group(first: Expr, length: Expr) -> list[Expr]:
        last, turns = code.variable(empty), code.let(quotient(length, stride))
        with code.when(turns > 0):
            chains = [code.variable(empty) for _ in range(_INDEPENDENT_CHAINS)]
            with code.loop(turns) as turn:
                add(chains, first + turn * stride)
            last.set(*merged(chains))
        for start, _ in code.vectors(length - turns * stride, lanes):
            add([last], first + turns * stride + start)
        return [last.get()]

    for group, length in code.pieces(count, stride * GROUP_TERMS):
        is_fixed = isinstance(length, int)
        for vector in (
            fixed_group(group, length) if is_fixed else open_group(group, as_index(length))
        ):
            total.set(combine(code, function, total.get(), across_lanes(code, function, vector)))
    return code.let(total.get())


def finish_reduction(work: Reduce, total: Expr) -> Expr:
    """A mean's total is divided by its number of terms. That of none is 0, as in ONNX Runtime."""
    if work.function != "mean":
        return total
    return tirx.Div(total, constant_like(total, maximum(work.reduced.size, 1)))
