"""Chooses the templates for reductions, scans, softmax, normalisation and top-k."""

from collections.abc import Sequence

import numpy as np

from tvmdeploy.compiler.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.ir import Shape
from tvmdeploy.kernels.cpu.reduce import Reduce
from tvmdeploy.kernels.cpu.rows import LayerNorm, Softmax
from tvmdeploy.kernels.cpu.scan import Scan
from tvmdeploy.kernels.cpu.top_k import TopK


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
    template = Reduce(x.dtype, function, x.access(kept), x.access(reduced))
    return emitter.run(template, [x], View.new(x.dtype, shape, x.memory_order()), kept)


def lower_scan(emitter: Emitter, x: View, axis: int, function: str) -> View:
    others, _ = _partition(x, [axis])
    inner = [other for other in others if x.strides[other] == 1][:1]
    outer = [other for other in others if other not in inner]
    template = Scan(x.dtype, function, x.access(outer), x.access([axis]), x.access(inner).size)
    order = [*outer, axis, *inner]
    return emitter.run(template, [x], View.new(x.dtype, x.shape, order), order)


def lower_softmax(emitter: Emitter, x: View, axes: Sequence[int], log: bool) -> View:
    if _has_rows(x, axes):
        kept, row = _partition(x, axes)
        template = Softmax(x.access(kept), x.access(row).size, log)
        return emitter.run(template, [x], View.new(x.dtype, x.shape, kept + row), kept + row)
    # Separate passes keep the vectors along the contiguous axis, with no transposition.
    peak = lower_reduce(emitter, x, axes, "max")
    exponentials = _like(emitter, "exp", _like(emitter, "subtract", x, peak))
    total = lower_reduce(emitter, exponentials, axes, "sum")
    if log:
        return _like(
            emitter, "subtract", _like(emitter, "subtract", x, peak), _like(emitter, "log", total)
        )
    return _like(emitter, "divide", exponentials, total)


def lower_normalize(emitter: Emitter, x: View, axes: Sequence[int], epsilon: float) -> View:
    if _has_rows(x, axes):
        kept, row = _partition(x, axes)
        template = LayerNorm(x.access(kept), x.access(row).size, epsilon)
        return emitter.run(template, [x], View.new(x.dtype, x.shape, kept + row), kept + row)
    deviation = _like(emitter, "subtract", x, lower_reduce(emitter, x, axes, "mean"))
    variance = lower_reduce(emitter, _like(emitter, "multiply", deviation, deviation), axes, "mean")
    spread = _like(emitter, "sqrt", _like(emitter, "add", variance, np.array(epsilon, x.dtype)))
    return _like(emitter, "divide", deviation, spread)


def lower_top_k(emitter: Emitter, x: View, axis: int, largest: bool, shape: Shape) -> View:
    kept, row = _partition(x, [axis])
    template = TopK(x.access(kept), x.access(row), shape[axis], largest)
    return emitter.run(template, [x], View.new("int64", shape, kept + row), kept + row)
