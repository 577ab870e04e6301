"""The parts of softmax and layer norm that do not depend on who shares a row."""

from collections.abc import Callable
from typing import Any

from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.expressions import Expr, constant, intrinsic, offset_at, spread
from tvmdeploy.workloads.reductions import LayerNorm, RowWise

Vectors = Callable[[Expr, int], Expr]  # some lanes of a row, from a position on
_Reducer = Callable[[str, str, Any, Vectors], Expr]


def row_reader(work: RowWise, code: KernelBuilder, source: Buffer, row: Expr) -> Vectors:
    start = code.let(offset_at(work.rows, row))
    return lambda at, lanes: code.load(source, start + at, lanes)


def deviations_from(code: KernelBuilder, read: Vectors, mean: Expr) -> Vectors:
    return lambda at, lanes: code.let(read(at, lanes) - spread(mean, lanes))


def row_mean(work: LayerNorm, read: Vectors, reduce: _Reducer) -> Expr:
    return reduce("sum", "float32", work.length, read) / constant(work.length, "float32")


def row_scale(work: LayerNorm, code: KernelBuilder, deviations: Vectors, reduce: _Reducer) -> Expr:
    """1 / the standard deviation."""

    # The variance takes a second pass, as the mean square less the squared mean cancels badly.
    def square(at: Expr, lanes: int) -> Expr:
        value = code.let(deviations(at, lanes))
        return value * value

    variance = row_mean(work, square, reduce)
    return 1 / intrinsic("sqrt", variance + constant(work.epsilon, "float32"))
