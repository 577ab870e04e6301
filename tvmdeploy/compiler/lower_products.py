"""Chooses the template for a matrix product."""

import math

import numpy as np

from tvmdeploy.compiler.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph.ir import Shape
from tvmdeploy.kernels.access import Access
from tvmdeploy.kernels.cpu.gemm import Gemm, Matrices
from tvmdeploy.kernels.cpu.integer import IntegerGemm
from tvmdeploy.kernels.cpu.strassen import DenseGemm
from tvmdeploy.kernels.cpu.strassen_weights import is_dense
from tvmdeploy.kernels.halves import narrower

# Below these sizes, Strassen's additions outweigh the multiplications that they save.
_MIN_STRASSEN_ROWS = 32
_MIN_STRASSEN_SIDE = 128


def product_with(
    emitter: Emitter, dtype: str, left: Matrices, which: Access, weight: np.ndarray, name: str
) -> Gemm:
    """The template for a constant `weight` of [count, depth, columns]."""
    _, depth, columns = weight.shape
    suits_strassen = (
        emitter.machine.device == "cpu"
        and emitter.choices.allows_fast_products
        and dtype == weight.dtype.name == "float32"
        and left.batch.size == 1
        and left.rows.size >= _MIN_STRASSEN_ROWS
        and left.columns.is_contiguous
        and min(depth, columns) >= _MIN_STRASSEN_SIDE
        and depth % 2 == 0
        and is_dense(weight[0])
    )
    kind = DenseGemm if suits_strassen else Gemm
    return kind(dtype, left, columns, which, name=name, stored_as=narrower(weight, dtype))


def lower_matmul(emitter: Emitter, left: Tensor, right: Tensor, shape: Shape, dtype: str) -> View:
    *batch, _, columns = shape
    depth = left.shape[-1]
    left = emitter.forward(left)
    is_integer = left.dtype != dtype and dtype == "int32"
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
        weight = right.reshape(math.prod(right.shape[:-2]), depth, columns)
        if is_integer:
            product = IntegerGemm.of(emitter.machine, matrices, which, weight, "gemm")
            return emitter.run(product, [left], output, walk, weight)
        template = product_with(emitter, left.dtype, matrices, which, weight, "gemm")
        return emitter.run(template, [left], output, walk, weight)
    right = emitter.forward(right)
    strided = Matrices(*map(right.access, (right.axes[:-2], right.axes[-2:-1], right.axes[-1:])))
    template = Gemm(left.dtype, matrices, columns, which, strided)
    return emitter.run(template, [left, right], output, walk)
