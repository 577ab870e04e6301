"""Chooses the workloads for reductions, scans, softmax, normalisation and top-k."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.lowering.products import can_use
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.sizes import Shape
from tvmdeploy.workloads.reductions import ByteSum, LayerNorm, Moments, Reduce, Scan, Softmax, TopK


def _partition(x: View, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    """The other axes and `axes`, each in memory order."""
    order = x.memory_order()
    return [a for a in order if a not in axes], [a for a in order if a in axes]


def _has_rows(x: View, axes: Sequence[int]) -> bool:
    return x.dtype == "float32" and x.access(_partition(x, axes)[1]).is_contiguous


def _like(emitter: Emitter, function: str, x: View, *others: Tensor) -> View:
    return emitter.map(function, [x, *others], x.shape, x.dtype)


def lower_reduce(emitter: Emitter, x: View, axes: Sequence[int], function: str) -> View:
    kept, reduced = _partition(x, axes)
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    workload = Reduce(x.dtype, function, x.access(kept), x.access(reduced))
    return emitter.run(workload, [x], View.new(x.dtype, shape, x.memory_order()), kept)


def lower_byte_sum(emitter: Emitter, x: View, op: ops.ByteSum, shape: Shape, dtype: str) -> View:
    kept, reduced = _partition(x, op.axes)
    workload = ByteSum(dtype, "sum", x.access(kept), x.access(reduced), op.zero)
    return emitter.run(workload, [x], View.new(dtype, shape, x.memory_order()), kept)


def lower_scan(emitter: Emitter, x: View, axis: int, function: str) -> View:
    others, _ = _partition(x, [axis])
    inner = [other for other in others if x.strides[other] == 1][:1]
    outer = [other for other in others if other not in inner]
    workload = Scan(x.dtype, function, x.access(outer), x.access([axis]), x.access(inner).size)
    order = [*outer, axis, *inner]
    return emitter.run(workload, [x], View.new(x.dtype, x.shape, order), order)


def lower_softmax(emitter: Emitter, x: View, axes: Sequence[int], log: bool) -> View:
    if _has_rows(x, axes):
        kept, row = _partition(x, axes)
        workload = Softmax(x.access(kept), x.access(row).size, log)
        return emitter.run(workload, [x], View.new(x.dtype, x.shape, kept + row), kept + row)
    # Separate passes keep the vectors along the contiguous axis, with no transposition.
    peak = lower_reduce(emitter, x, axes, "max")
    exponentials = _like(emitter, "exp", _like(emitter, "subtract", x, peak))
    total = lower_reduce(emitter, exponentials, axes, "sum")
    if log:
        return _like(
            emitter, "subtract", _like(emitter, "subtract", x, peak), _like(emitter, "log", total)
        )
    return _like(emitter, "divide", exponentials, total)


def lower_normalize(
    emitter: Emitter, x: View, axes: Sequence[int], epsilon: float, centred: bool
) -> View:
    if _has_rows(x, axes):
        kept, row = _partition(x, axes)
        workload = LayerNorm(x.access(kept), x.access(row).size, epsilon, centred)
        return emitter.run(workload, [x], View.new(x.dtype, x.shape, kept + row), kept + row)
    if centred and (moments := _moments_by_column(emitter, x, axes)):
        mean, variance, shape = moments
        scale = emitter.map(
            "divide",
            [np.ones((), x.dtype), _root(emitter, variance, epsilon)],
            variance.shape,
            x.dtype,
        )
        # A mean and a scale for every column keep the vectors long when a group has few channels.
        mean, scale = (
            each
            if each.shape == shape
            else emitter.copy_in_order(each.broadcast(shape), x.memory_order())
            for each in (mean, scale)
        )
        return _like(emitter, "multiply", _like(emitter, "subtract", x, mean), scale)
    if centred:
        x = _like(emitter, "subtract", x, lower_reduce(emitter, x, axes, "mean"))
    variance = lower_reduce(emitter, _like(emitter, "multiply", x, x), axes, "mean")
    return _like(emitter, "divide", x, _root(emitter, variance, epsilon))


def _root(emitter: Emitter, variance: View, epsilon: float) -> View:
    return _like(
        emitter, "sqrt", _like(emitter, "add", variance, np.array(epsilon, variance.dtype))
    )


def _moments_by_column(
    emitter: Emitter, x: View, axes: Sequence[int]
) -> tuple[View, View, Shape] | None:
    """The mean and the variance from one pass over `x`, and its shape without the rows.

    In memory, `x` must have kept axes, then the rows, which are reduced, then contiguous columns.
    """
    order = [axis for axis in x.memory_order() if x.shape[axis] not in (0, 1)]
    outer = list(takewhile(lambda axis: axis not in axes, order))
    rows = list(takewhile(lambda axis: axis in axes, order[len(outer) :]))
    columns = order[len(outer) + len(rows) :]
    if not (can_use(emitter, Moments, x.dtype) and columns and x.access(columns).is_contiguous):
        return None
    workload = Moments.of(x.access(outer), x.access(rows), x.access(columns).size)
    # The pieces take the place of the rows.
    shape = tuple(1 if axis in rows else n for axis, n in enumerate(x.shape))
    pieces = tuple(workload.pieces if axis == rows[0] else n for axis, n in enumerate(shape))
    walk = [0, *(axis + 1 for axis in x.memory_order())]
    planes = 2 + workload.is_weighted
    moments = emitter.run(workload, [x], View.new(x.dtype, (planes, *pieces), walk), walk)
    means, variances, *weights = (
        emitter.reshape(moments.slice(0, range(i, i + 1)), pieces) for i in range(planes)
    )
    if all(pieces[axis] == 1 for axis in axes):
        return means, variances, shape

    def average(values: View) -> View:
        weighted = _like(emitter, "multiply", values, *weights) if weights else values
        return lower_reduce(emitter, weighted, axes, "mean")

    mean = average(means)
    offsets = _like(emitter, "subtract", means, mean)
    squares = _like(emitter, "multiply_add", offsets, offsets, variances)
    return mean, average(squares), shape


def lower_top_k(emitter: Emitter, x: View, axis: int, largest: bool, shape: Shape) -> View:
    kept, row = _partition(x, [axis])
    workload = TopK(x.access(kept), x.access(row), shape[axis], largest)
    return emitter.run(workload, [x], View.new("int64", shape, kept + row), kept + row)
