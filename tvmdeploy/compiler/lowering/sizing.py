"""Lowers what sets, checks and reads open sizes."""

from collections.abc import Sequence

from tvmdeploy.compiler.lowering.emitter import Emitter, Tensor
from tvmdeploy.compiler.steps import RunnerStep
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.package.plan import CheckStep, ControlStep, RandomStep, SizeStep
from tvmdeploy.sizes import Check, Shape, Span, is_open, lower, maximum, minimum, symbols_in
from tvmdeploy.workloads.elementwise import Positions, Sizes


class Sizing:
    """Makes each check as soon as its symbols are set, so that no step can come before it."""

    def __init__(self, graph: Graph, emitter: Emitter) -> None:
        self._emitter = emitter
        computed = [symbol for node in graph.nodes for symbol in node.op.sets]
        emitter.symbols += computed
        self._unset = set(computed)
        checks = graph.checks + _broadcast_limits(graph)
        self._waiting = [(check, symbols_in(check)) for check in checks]
        self._check()

    def lower(self, node: Node, op: ops.SetSize, operands: Sequence[Tensor]) -> None:
        name = op.symbol.name
        step: ControlStep = RandomStep("random", (), (), name)
        if isinstance(op, ops.ReadSize):
            step = SizeStep("size", (), (), name, sources=node.sources)
        reads = [self._emitter.view(operand).region for operand in operands]
        self._emitter.steps.append(RunnerStep(step, node.sources, reads))
        self.note_set(node)

    def note_set(self, node: Node) -> None:
        self._unset.difference_update(node.op.sets)
        self._check()

    def _check(self) -> None:
        for check, symbols in self._waiting:
            if self._unset.isdisjoint(symbols):
                relation = (check.left, check.relation, check.right)
                step = CheckStep("check", (), (), *relation, check.message, check.sources)
                self._emitter.steps.append(RunnerStep(step, check.sources))
        self._waiting = [each for each in self._waiting if not self._unset.isdisjoint(each[1])]


def _broadcast_limits(graph: Graph) -> list[Check]:
    """A broadcast takes no memory, so nothing else keeps its size within a kernel's 32 bits."""
    message = "its result has too many elements"
    checks = {
        node.output.size: Check(node.output.size, "<=", MAX_ELEMENTS, message, node.sources)
        for node in graph.nodes
        if isinstance(node.op, ops.Broadcast)
    }
    return [check for check in checks.values() if check.outcome is None]


def lower_numbers(
    emitter: Emitter, op: ops.Sizes | ops.Positions, shape: Shape, dtype: str
) -> View:
    workload: Sizes | Positions
    if isinstance(op, ops.Sizes):
        workload, view = Sizes(op.values), View.new("int64", shape)
    else:
        workload, view = Positions(shape[0]), View.new("int32", shape)
    emitter.run(workload, [], view, view.axes)
    return view if view.dtype == dtype else emitter.map("cast", [view], shape, dtype)


def lower_slice(emitter: Emitter, x: View, axis: int, picks: Span) -> View:
    if picks.step > 0 and lower(picks.length) < 1:
        # A view that a run empties still has to lie within its block.
        picks = picks._replace(start=minimum(maximum(picks.start, 0), x.shape[axis]))
    if picks.step > 0 or not is_open(x.strides[axis]):
        return x.slice(axis, picks)
    # An open stride cannot run backwards, so the elements are looked up.
    shape = tuple(n if at == axis else 1 for at, n in enumerate(x.shape))
    positions = lower_numbers(emitter, ops.Positions(), (x.shape[axis],), "uint32")
    index = emitter.reshape(positions, shape).slice(axis, picks)
    return emitter.take(x, {axis: index}, (*x.shape[:axis], picks.length, *x.shape[axis + 1 :]))
