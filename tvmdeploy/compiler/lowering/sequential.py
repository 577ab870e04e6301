"""Lowers the operations whose every step depends on the one before."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmdeploy.backends.packing import Layout, Packed, order_of
from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import Block, View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node
from tvmdeploy.sizes import ceil_div, fixed, fixed_shape
from tvmdeploy.workloads.products import TileShape
from tvmdeploy.workloads.sequential import Compact, Recurrent, Scatter, Suppress
from tvmdeploy.workloads.workload import Workload


def lower_sequential(emitter: Emitter, node: Node, operands: Sequence[Tensor]) -> View:
    workload: Workload
    result = node.output
    if isinstance(node.op, ops.Compact):
        workload = Compact(result.size - 1)
    elif isinstance(node.op, ops.Scatter):
        (rows, width), updates = result.shape, node.inputs[1].size
        workload = Scatter(result.dtype, rows, updates, width, node.op.function)
    elif isinstance(node.op, ops.Suppress):
        images, classes, boxes = node.inputs[1].shape
        workload = Suppress(images, classes, boxes, result.shape[-1])
    else:
        assert isinstance(node.op, ops.Recurrent)
        workload, operands = _recurrent(emitter, node.op, result.dtype, operands)
    output = View.new(result.dtype, result.shape)
    return emitter.run(workload, [_dense(emitter, each) for each in operands], output, output.axes)


def _dense(emitter: Emitter, tensor: Tensor) -> View:
    return emitter.row_major(np.array(tensor) if isinstance(tensor, np.ndarray) else tensor)


def _recurrent(
    emitter: Emitter, op: ops.Recurrent, dtype: str, operands: Sequence[Tensor]
) -> tuple[Recurrent, list[Tensor]]:
    cell, has_lengths = op.cell, op.has_lengths
    given, first, weights, *rest = operands
    (steps, batch, *_), hidden = given.shape, fixed(given.shape[-1], "the hidden size")
    tile = emitter.backend.recurrent_tile(dtype, cell, batch, hidden)
    extras = fixed(rest[0].shape[1]) if len(rest) > has_lengths else 0
    packed = [_packed(emitter, weights, gates, tile) for gates in cell.phases]
    workload = Recurrent(dtype, cell, steps, batch, hidden, tile, extras, has_lengths)
    return workload, [given, first, *packed, *rest]


def _packed(emitter: Emitter, weights: Tensor, gates: range, tile: TileShape) -> View:
    """[direction, gate, unit, depth] to [direction, panel, depth, vector, gate, lane]."""
    directions, _, hidden, _ = fixed_shape(weights.shape)
    if isinstance(weights, np.ndarray):
        # The gates are the members of a group of the depth, and a panel counts as one vector.
        places = np.arange(tile.columns * len(gates)).reshape(tile.vectors, tile.lanes, -1)
        sides, width = (directions, hidden * len(gates), hidden), tile.columns
        layout = Layout(sides, width, width, len(gates), order=order_of(places.swapaxes(1, 2)))
        packed = Packed.of(weights[:, gates.start : gates.stop].transpose(0, 3, 1, 2), layout)
        return View.of(replace(Block.holding(np.asarray(packed)), packed=packed))
    panels = ceil_div(hidden, tile.columns)
    widths = [(0, 0), (0, 0), (0, panels * tile.columns - hidden), (0, 0)]
    shape = (directions, len(gates), panels, tile.vectors, tile.lanes, hidden)
    order = (0, 2, 5, 3, 1, 4)
    padded = emitter.pad(weights.slice(1, gates), widths, 0, weights.axes)
    return emitter.reshape(padded, shape).transpose(order)
