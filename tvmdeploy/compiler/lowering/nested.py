"""Lowers branches and loops. Each body is a program of its own, so nothing fuses across it.

Their results and state lie in row-major blocks on the CPU, which the bodies' last steps fill.
"""

from collections.abc import Callable, Sequence

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.steps import Head, NestedStep, Program, RunnerStep
from tvmdeploy.compiler.views import Block, Region, View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node
from tvmdeploy.package.plan import BranchStep, LoopStep, SizeStep
from tvmdeploy.sizes import Shape, Size, Symbol, product, symbols_in

# Lowers a graph over these inputs. Gives the emitter with its steps, and its results.
LowerBody = Callable[[Graph, Sequence[View]], tuple[Emitter, list[Tensor]]]


def lower_nested(
    emitter: Emitter, node: Node, operands: Sequence[Tensor], lower_body: LowerBody
) -> list[View]:
    results = [View.new(value.dtype, value.shape) for value in node.outputs]
    if isinstance(node.op, ops.Loop):
        step = _loop(emitter, node.op, operands, results, lower_body)
    else:
        assert isinstance(node.op, ops.Branch)
        step = _branch(emitter, node.op, operands, results, lower_body)
    emitter.steps.append(step)
    return results


def _branch(
    outer: Emitter,
    op: ops.Branch,
    operands: Sequence[Tensor],
    results: list[View],
    lower_body: LowerBody,
) -> NestedStep:
    inputs, programs = [outer.view(operand) for operand in operands], []
    for body in op.bodies:
        emitter, tensors = lower_body(body.graph, inputs)
        emitter.backend, emitter.sources = outer.backend, outer.sources
        for tensor, result in zip(tensors, results, strict=True):
            _store(emitter, tensor, result.block)
        _assign(emitter, body.assignments)
        programs.append(_program(outer, emitter, [result.block for result in results]))
    control = BranchStep("branch", (), (), op.condition, 0, 0)
    return NestedStep(control, outer.sources, *_regions(inputs, results), programs)


def _loop(
    outer: Emitter,
    op: ops.Loop,
    operands: Sequence[Tensor],
    results: list[View],
    lower_body: LowerBody,
) -> NestedStep:
    (body,), count = op.bodies, len(results) - len(op.places)
    state, collected = results[:count], results[count:]
    for first, carried in zip(operands, state, strict=False):
        _store(outer, first, carried.block)
    _assign(outer, op.first)
    inputs = [*state, *map(outer.view, operands[count:])]
    emitter, tensors = lower_body(body.graph, inputs)
    emitter.backend, emitter.sources = outer.backend, outer.sources
    emitter.steps.insert(0, _setting(emitter, *op.index))
    for piece, whole, place in zip(tensors[count:], collected, op.places, strict=True):
        _store(emitter, piece, whole.block, place * product(piece.shape[1:]))
    # All of the next state is complete before any of the current one is overwritten.
    carried_blocks = {each.block for each in state}
    changes = [
        (_apart(emitter, tensor, carried_blocks), carried)
        for tensor, carried in zip(tensors, state, strict=False)
        if not (isinstance(tensor, View) and tensor == carried)
    ]
    for tensor, carried in changes:
        _store(emitter, tensor, carried.block)
    _assign(emitter, body.assignments)
    kept = [tensor.block for tensor, _ in changes if isinstance(tensor, View)]
    program = _program(outer, emitter, [*kept, *(result.block for result in results)])
    control = LoopStep("loop", (), (), op.condition, 0)
    return NestedStep(control, outer.sources, *_regions(inputs, results), [program])


def _apart(emitter: Emitter, tensor: Tensor, blocks: set[Block]) -> Tensor:
    if isinstance(tensor, View) and tensor.block in blocks and product(tensor.shape):
        return emitter.copy(tensor, View.new(tensor.dtype, tensor.shape))
    return tensor


def _store(emitter: Emitter, tensor: Tensor, block: Block, start: Size = 0) -> None:
    shape: Shape = tuple(tensor.shape)
    if product(shape):
        emitter.copy(tensor, View(block, shape, View.new(block.dtype, shape).strides, start))


def _assign(emitter: Emitter, assignments: Sequence[tuple[Symbol, Size]]) -> None:
    """As if all at once: a value that an earlier assignment would change is put aside first."""
    settings, changed = [], set[Symbol]()
    for symbol, value in assignments:
        if not changed.isdisjoint(symbols_in(value)):
            aside = Symbol(f"{symbol.name}'", int(symbol.low), None, symbol.typical)
            emitter.symbols.append(aside)
            emitter.steps.append(_setting(emitter, aside, value))
            value = aside.size
        settings.append(_setting(emitter, symbol, value))
        changed.add(symbol)
    emitter.steps += settings


def _setting(emitter: Emitter, symbol: Symbol, value: Size) -> RunnerStep:
    step = SizeStep("size", (), (), symbol.name, value, emitter.sources)
    return RunnerStep(step, emitter.sources)


def _program(outer: Emitter, emitter: Emitter, kept: Sequence[Block]) -> Program:
    """Fusion leaves the `kept` blocks in place, as it does a model's outputs."""
    outer.symbols += emitter.symbols
    return Program({}, [Head("", block, block.shape) for block in kept], emitter.steps)


def _regions(inputs: Sequence[View], results: Sequence[View]) -> tuple[list[Region], list[Region]]:
    return [view.block.whole for view in inputs], [view.block.whole for view in results]
