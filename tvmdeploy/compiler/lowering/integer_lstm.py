"""Lowers an LSTM whose state meets 8-bit weights."""

from collections.abc import Sequence

import numpy as np

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.sizes import Shape
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.sequential import IntegerLstm


def lower_integer_lstm(
    emitter: Emitter, op: ops.IntegerLstm, operands: Sequence[Tensor], shape: Shape
) -> View:
    given, first, *optional = (*operands[:2], *operands[5:])
    weights, scales, zeros = map(np.asarray, operands[2:5])
    hidden = weights.shape[-1]
    totals = weights.sum(3, np.int64) - hidden * zeros
    factors = np.stack([scales, zeros, totals], 2).astype(np.float32)
    matrix = weights.reshape(1, -1, hidden).swapaxes(1, 2)
    dot = emitter.backend.integer_dot(matrix, Access.of([(hidden, 1)]))
    steps, batch = given.shape[:2]
    has_peepholes = len(optional) > op.has_lengths
    workload = IntegerLstm(op.cell, steps, batch, hidden, dot, has_peepholes, op.has_lengths)
    tensors = (x if isinstance(x, View) else x.copy() for x in (given, first, factors, *optional))
    output = View.new("float32", shape)
    return emitter.run(
        workload, list(map(emitter.row_major, tensors)), output, output.axes, weights
    )
