"""Lowers products with packed block weights."""

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.block_weights import BlockWeights
from tvmdeploy.graph.ir import Node
from tvmdeploy.sizes import product
from tvmdeploy.workloads.block_products import BlockGemm, Blocks, IntegerBlockGemm, RoundBlocks


class BlockProducts:
    """Products that share an input prepare it once."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._prepared: dict[tuple[View, Blocks, bool], View] = {}

    def lower(self, node: Node, op: ops.BlockMatmul, operands: list[Tensor]) -> View:
        emitter, weights = self._emitter, BlockWeights.of(node)
        x, *constants = map(emitter.view, operands)
        blocks = Blocks(op.bits, weights.block, weights.blocks)
        if (key := (x, blocks, op.rounds_input)) not in self._prepared:
            self._prepared[key] = self._prepare(*key)
        kind = IntegerBlockGemm if op.rounds_input else BlockGemm
        workload = kind(product(x.shape[:-1]), weights.columns, blocks, weights.zeros is not None)
        output = View.new("float32", node.output.shape)
        inputs = [self._prepared[key], *constants]
        return emitter.run(workload, inputs, output, output.axes)

    def _prepare(self, x: View, blocks: Blocks, rounds: bool) -> View:
        emitter, (*leading, depth) = self._emitter, x.shape
        if depth != blocks.depth:
            x = emitter.pad(x, [(0, 0)] * len(leading) + [(0, blocks.depth - depth)], 0, x.axes)
        x, rows = emitter.row_major(x), product(leading)
        if not rounds:
            return x
        records = View.new("int32", (rows, blocks.runs, blocks.record))
        return emitter.run(RoundBlocks(rows, blocks), [x], records, records.axes)
