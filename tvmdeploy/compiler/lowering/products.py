"""Chooses the workload for a matrix product."""

import math

import numpy as np

from tvmdeploy.backends.size_range import at_ample_sizes, at_typical_sizes
from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.sizes import Shape, Size, at_most, is_open, lower, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DenseGemm, Dots, Gemm, IntegerGemm, Matrices, narrower
from tvmdeploy.workloads.strassen_weights import is_dense
from tvmdeploy.workloads.workload import Workload

# Below these sizes, Strassen's additions outweigh the multiplications that they save.
_MIN_STRASSEN_ROWS = 32
_MIN_STRASSEN_SIDE = 128
# An open size is often this many times smaller than the typical one.
_SPREAD = 16
# Dot products and planar convolutions are for at most this many columns.
MAX_DOT_SIDE = 12
_CLEAR_GAIN = 0.92
_NEGLIGIBLE_CYCLES = 500


def product_with(
    emitter: Emitter, dtype: str, left: Matrices, which: Access, weight: np.ndarray, name: str
) -> Gemm:
    """The workload for a constant `weight` of [count, depth, columns]."""
    _, depth, columns = weight.shape
    suits_strassen = (
        emitter.backend.supports(DenseGemm)
        and emitter.allows_strassen
        and emitter.choices.allows_fast_products
        and dtype == weight.dtype.name == "float32"
        and left.batch.size == 1
        and _few(left.rows.size) >= _MIN_STRASSEN_ROWS
        and left.columns.is_contiguous
        and min(depth, columns) >= _MIN_STRASSEN_SIDE
        and depth % 2 == 0
        and is_dense(weight[0])
    )
    kind = DenseGemm if suits_strassen else Gemm
    return kind(dtype, left, columns, which, name=name, stored_as=narrower(weight, dtype))


def _few(rows: Size) -> float:
    """The fewest rows that are worth planning for."""
    return max(lower(rows), typical(rows) / _SPREAD)


def prefers(emitter: Emitter, special: Workload, usual: Gemm) -> bool:
    """Whether a workload for unusual shapes is clearly faster than the usual product."""

    def cycles(pair: tuple[Workload, Gemm]) -> list[float]:
        return [emitter.backend.cycles(each) for each in at_typical_sizes(pair)]

    own, other = cycles((special, usual))
    is_clear = own + _NEGLIGIBLE_CYCLES < _CLEAR_GAIN * other
    if is_clear and is_open(usual):
        own, other = cycles(at_ample_sizes((special, usual), [usual.left.rows.size]))
    return is_clear and own < other


def can_use(emitter: Emitter, special: type[Workload], dtype: str) -> bool:
    """Whether the back end has this optional workload, which computes only in float32."""
    return emitter.backend.supports(special) and dtype == "float32"


def integer_product(
    emitter: Emitter, left: Matrices, which: Access, weight: np.ndarray, name: str
) -> IntegerGemm:
    """The workload for a constant int8 `weight` of [count, depth, columns]."""
    product = IntegerGemm("int32", left, weight.shape[-1], which, name=f"int_{name}")
    return emitter.backend.integer_product(product, weight)


def _run_dots(
    emitter: Emitter, left: View, right: Tensor, output: View, usual: Gemm, own: list[int]
) -> bool:
    """Fill `output` by dot products, if that is faster. `own` has the axes that `right` has too."""
    batch, (depth, columns) = output.shape[:-2], right.shape[-2:]
    if not at_most(columns, MAX_DOT_SIDE) or not can_use(emitter, Dots, left.dtype):
        return False
    *batch_axes, row_axis, column_axis = output.axes
    by_column = [*range(len(right.shape) - 2), len(right.shape) - 1, len(right.shape) - 2]
    given = emitter.view(right, by_column)
    is_ready = given.is_contiguous_on(by_column[-1])
    stored = given if is_ready else View.new(given.dtype, given.shape, by_column)
    stored = stored.broadcast((*batch, depth, columns))
    many = usual.left
    few = Matrices(stored.access(own), stored.access([column_axis]), stored.access([row_axis]))
    rows = [*(axis for axis in batch_axes if axis not in own), row_axis]
    # A single column's results are stored as vectors down the rows.
    sides = (few, many) if columns == 1 else (many, few)
    dots = Dots(*sides, name="gemm", stored_as=usual.stored_as)
    if not (dots.is_possible and prefers(emitter, dots, usual)):
        return False
    if not is_ready:
        given = emitter.copy_in_order(given, by_column)
    inputs = [given, left] if columns == 1 else [left, given]
    emitter.run(dots, inputs, output, [*own, *rows, column_axis])
    return True


def lower_matmul(
    emitter: Emitter, left: Tensor, right: Tensor, shape: Shape, dtype: str, *, is_integer: bool
) -> View:
    *batch, _, columns = shape
    depth = left.shape[-1]
    left = emitter.forward(left)
    if is_integer and not left.is_contiguous_on(len(left.shape) - 1):
        left = emitter.row_major(left)
    left = left.broadcast((*shape[:-1], depth))
    *batch_axes, row_axis, depth_axis = left.axes
    # Number the distinct right matrices. Batch axes that share one are just more rows.
    numbering = View.new("int32", right.shape[:-2]).broadcast(tuple(batch))
    own = [axis for axis in batch_axes if numbering.strides[axis]]
    rows = [*(axis for axis in batch_axes if axis not in own), row_axis]
    matrices = Matrices(left.access(own), left.access(rows), left.access([depth_axis]))
    which: Access = numbering.access(own)
    output, walk = View.new(dtype, shape), [*own, *rows, depth_axis]
    if isinstance(right, np.ndarray):
        weight = right.reshape(math.prod(right.shape[:-2]), *right.shape[-2:])
        if is_integer:
            product = integer_product(emitter, matrices, which, weight, "gemm")
            return emitter.run(product, [left], output, walk, weight)
        workload = product_with(emitter, left.dtype, matrices, which, weight, "gemm")
        if _run_dots(emitter, left, right, output, workload, own):
            return output
        return emitter.run(workload, [left], output, walk, weight)
    right = emitter.forward(right)
    strided = Matrices(*map(right.access, (right.axes[:-2], right.axes[-2:-1], right.axes[-1:])))
    workload = Gemm(left.dtype, matrices, columns, which, strided)
    # Two computed matrices stay a plain product, which may be part of attention.
    if left.block.data is not None and _run_dots(emitter, left, right, output, workload, own):
        return output
    return emitter.run(workload, [left, right], output, walk)


def lower_table_matmul(
    emitter: Emitter, row: Tensor, weight: Tensor, shape: Shape, dtype: str
) -> View:
    """The table is left unpacked, so that the package holds it once."""
    left, table = emitter.row_major(row), emitter.view(weight, (1, 0))
    one, depth = Access.of([]), table.access([0])
    sides = Matrices(one, one, depth), Matrices(one, table.access([1]), depth)
    dots = Dots(*sides, stored_as=narrower(np.asarray(weight), dtype))
    if not (can_use(emitter, Dots, dtype) and dots.is_possible):
        return lower_matmul(emitter, row, weight, shape, dtype, is_integer=False)
    output = View.new(dtype, shape)
    return emitter.run(dots, [left, table], output, output.axes)
