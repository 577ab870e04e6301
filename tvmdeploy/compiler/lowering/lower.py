"""Turns a graph into steps over strided views. This is where memory layouts are chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvmdeploy.backends.backend import Backend
from tvmdeploy.compiler.analysis.algorithms import FastProducts
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.failures import working_on
from tvmdeploy.compiler.lowering.attention import lower_attend
from tvmdeploy.compiler.lowering.block_products import BlockProducts
from tvmdeploy.compiler.lowering.concats import Concats
from tvmdeploy.compiler.lowering.contents import NotingEmitter
from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.lowering.half import lower_in_precision
from tvmdeploy.compiler.lowering.integer_lstm import lower_integer_lstm
from tvmdeploy.compiler.lowering.lookups import lower_take
from tvmdeploy.compiler.lowering.nested import lower_nested
from tvmdeploy.compiler.lowering.output_order import lookups_into_outputs
from tvmdeploy.compiler.lowering.products import lower_matmul, lower_table_matmul
from tvmdeploy.compiler.lowering.reductions import (
    lower_byte_sum,
    lower_normalize,
    lower_reduce,
    lower_scan,
    lower_softmax,
    lower_top_k,
)
from tvmdeploy.compiler.lowering.regions import lower_roi_align
from tvmdeploy.compiler.lowering.regrouping import Regrouping
from tvmdeploy.compiler.lowering.sequential import lower_sequential
from tvmdeploy.compiler.lowering.sizing import Sizing, lower_numbers, lower_slice
from tvmdeploy.compiler.lowering.windows import (
    lower_byte_pool,
    lower_conv,
    lower_integer_conv,
    lower_pool,
)
from tvmdeploy.compiler.steps import Head, ImportedStep, NestedStep, Program
from tvmdeploy.compiler.views import Block, View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import Span, symbols_in


def lower(
    graph: Graph,
    backends: Mapping[Node, Backend],
    cpu: Backend,
    choices: Choices,
    fast: FastProducts,
) -> Program:
    """Nodes that are not in `backends` run on the CPU."""
    inputs = {name: Block(value.dtype, value.shape) for name, value in graph.inputs.items()}
    lowering = _Lowering(backends, cpu, choices, fast)
    emitter, results = lowering.lower(graph, [View.of(block) for block in inputs.values()])
    heads = []
    # The caller may supply a head's memory, and a loop's blocks have to be able to grow.
    nested = (step for step in emitter.steps if isinstance(step, NestedStep))
    taken = {*inputs.values(), *(region.block for step in nested for region in step.writes)}
    for (name, value), result in zip(graph.outputs.items(), results, strict=True):
        if name in graph.state:
            continue
        emitter.sources = value.producer.sources if value.producer else (name,)
        emitter.backend = backends.get(value.producer, cpu) if value.producer else cpu
        if not value.size:
            block = Block(value.dtype, value.shape)
        elif isinstance(result, View) and _fills_block(result) and result.block not in taken:
            block = result.block
        else:
            block = emitter.copy(result, View.new(value.dtype, value.shape)).block
        taken.add(block)
        heads.append(Head(name, block, value.shape))
    lengths = (n for block in inputs.values() for n in block.shape)
    given = [symbol for n in lengths for symbol in sorted(symbols_in(n), key=str)]
    symbols = list(dict.fromkeys(given + emitter.symbols))
    state = {name: inputs.pop(name) for name in graph.state}
    return Program(inputs, heads, emitter.steps, emitter.convolutions, symbols, state)


@dataclass(frozen=True)
class _Lowering:
    backends: Mapping[Node, Backend]
    cpu: Backend
    choices: Choices
    fast: FastProducts

    def lower(self, graph: Graph, inputs: Sequence[View]) -> tuple[Emitter, list[Tensor]]:
        """The steps of the model's graph or of a body, and its results."""
        emitter = NotingEmitter(self.cpu, self.choices)
        views = dict(zip(graph.inputs.values(), inputs, strict=True))
        concats, regrouping = Concats(graph, self.backends, emitter), Regrouping(graph, emitter)
        row_major_lookups, sizing = lookups_into_outputs(graph), Sizing(graph, emitter)
        block_products = BlockProducts(emitter)

        def tensor(value: Value) -> Tensor:
            return views[value] if value.data is None else value.data

        for node in graph.nodes:
            emitter.sources, emitter.backend = node.sources, self.backends.get(node, self.cpu)
            emitter.allows_winograd = node in self.fast.winograd
            emitter.allows_strassen = node in self.fast.strassen
            operands = [tensor(value) for value in node.inputs]
            if node in row_major_lookups:
                operands[0] = emitter.row_major(operands[0])
            with working_on(node.sources):
                match node.op:
                    case ops.SetSize():
                        sizing.lower(node, node.op, operands)
                        continue
                    case ops.Nested():
                        emitter.backend = self.cpu
                        results = lower_nested(emitter, node, operands, self.lower)
                        sizing.note_set(node)
                    case ops.Imported():
                        results = _lower_imported(emitter, node, node.op, operands)
                    case ops.Reshape() | ops.Transpose():
                        results = [regrouping.lower(node, emitter.view(operands[0]))]
                    case ops.Store(axis, start):
                        results = [block := emitter.view(operands[0])]
                        rows = Span(start, node.inputs[1].shape[axis])
                        emitter.copy(operands[1], block.slice(axis, rows))
                    case ops.BlockMatmul():
                        results = [block_products.lower(node, node.op, operands)]
                    case ops.Concat():
                        results = [concats.lower(node, operands)]
                    case _:
                        results = [lower_in_precision(emitter, node, operands, _lower_node)]
                emitter.note(node.outputs, results)
                for value, view in zip(node.outputs, results, strict=True):
                    views[value] = concats.move_in(value, view)
        return emitter, [tensor(value) for value in graph.outputs.values()]


def _fills_block(view: View) -> bool:
    return view.is_row_major and view.region == view.block.whole and view.block.data is None


def _lower_node(emitter: Emitter, node: Node, operands: list[Tensor]) -> View:
    shape, dtype = node.output.shape, node.output.dtype
    if isinstance(node.op, ops.Sizes | ops.Positions):
        return lower_numbers(emitter, node.op, shape, dtype)
    x = operands[0]
    match node.op:
        case ops.Broadcast():
            return emitter.view(x).broadcast(shape)
        case ops.Slice(axis, picks):
            return lower_slice(emitter, emitter.view(x), axis, picks)
        case ops.Pad(widths, fill):
            x = emitter.view(x)
            return emitter.pad(x, widths, fill, x.memory_order())
        case ops.Table():
            return emitter.table(emitter.view(x), np.frombuffer(node.op.entries, dtype))
        case ops.Map(function):
            return emitter.map(function, operands, shape, dtype)
        case ops.Take(axes):
            return lower_take(emitter, x, dict(zip(axes, operands[1:], strict=True)), shape)
        case ops.TableMatmul():
            return lower_table_matmul(emitter, x, operands[1], shape, dtype)
        case ops.Matmul():
            is_integer = isinstance(node.op, ops.IntegerMatmul)
            return lower_matmul(emitter, x, operands[1], shape, dtype, is_integer=is_integer)
        case ops.IntegerConv(window, groups, zero):
            x = emitter.forward(x)
            return lower_integer_conv(emitter, x, operands[1], shape, window, groups, zero)
        case ops.Conv(window, groups):
            return lower_conv(emitter, x, operands[1], window, groups, shape)
        case ops.Pool(window, function):
            return lower_pool(emitter, x, window, function, shape)
        case ops.Reduce(axes, function):
            return lower_reduce(emitter, emitter.forward(x), axes, function)
        case ops.BytePool():
            return lower_byte_pool(emitter, emitter.forward(x), node.op, shape, dtype)
        case ops.ByteSum():
            return lower_byte_sum(emitter, emitter.forward(x), node.op, shape, dtype)
        case ops.Scan(axis, function):
            return lower_scan(emitter, emitter.forward(x), axis, function)
        case ops.Softmax(axes, log):
            return lower_softmax(emitter, emitter.forward(x), axes, log)
        case ops.Normalize(axes, epsilon, centred):
            return lower_normalize(emitter, emitter.forward(x), axes, epsilon, centred)
        case ops.Attend():
            return lower_attend(emitter, node.op, operands, shape)
        case ops.TopK(axis, largest):
            return lower_top_k(emitter, emitter.forward(x), axis, largest, shape)
        case ops.IntegerLstm():
            return lower_integer_lstm(emitter, node.op, operands, shape)
        case ops.RoiAlign():
            return lower_roi_align(emitter, node.op, operands, shape)
        case ops.Sequential():
            return lower_sequential(emitter, node, operands)
    raise AssertionError(f"no lowering for {node.op}")


def _lower_imported(
    emitter: Emitter, node: Node, op: ops.Imported, operands: list[Tensor]
) -> list[View]:
    reads = []
    for operand in operands:
        if isinstance(operand, np.ndarray):
            reads.append(Block.holding(np.array(operand, order="C", copy=None)).whole)
        elif operand.offset:  # TVM assumes 64-byte alignment, which an offset would break
            reads.append(emitter.copy_in_order(operand, operand.axes).region)
        else:
            reads.append(emitter.row_major(operand).region)
    results = [View.new(value.dtype, value.shape) for value in node.outputs]
    writes = [result.block.whole for result in results]
    emitter.steps.append(ImportedStep(op.function, emitter.backend, reads, writes, node.sources))
    return results
