"""Keeps the parts of a concatenation inside its block from the start.

Fusion writes a part in place if nothing else reads it. One with other readers is moved into the
block as soon as it is made, and they read it there, so that the move is all that reads the
original and fuses too. A concatenation that is itself a part grows in the outer one's block.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tvmdeploy.backends.backend import Backend
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.compiler.lowering.contents import NotingEmitter
from tvmdeploy.compiler.lowering.emitter import Tensor
from tvmdeploy.compiler.views import View
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, op_of
from tvmdeploy.sizes import Size, Span, product, typical
from tvmdeploy.workloads.access import pitch

# A part this many times smaller than its concatenation does not pay for keeping it all alive.
_MAX_GROWTH = 16
# The plan lists a block's writers for each reader, so it grows with the square of this.
_MAX_NESTING = 64


class _Slot(NamedTuple):
    concat: Node
    start: Size

    def within(self, block: View, part: Value) -> View:
        axis = _axis(self.concat)
        return block.slice(axis, Span(self.start, part.shape[axis]))


class Concats:
    def __init__(
        self, graph: Graph, backends: Mapping[Node, Backend], emitter: NotingEmitter
    ) -> None:
        self._emitter = emitter
        self._slots: dict[Value, _Slot] = {}
        self._blocks: dict[Node, View] = {}
        # For each value, the part that it is stored as: itself, or a concatenation's reshape.
        self._reshaped: dict[Value, Value] = {}
        self._unset = {symbol for node in graph.nodes for symbol in node.op.sets}
        self._ahead = deque(graph.nodes)
        readers = graph.readers()
        inside: dict[Value, int] = defaultdict(int)  # the levels of concatenation in each value
        for concat in (node for node in graph.nodes if isinstance(node.op, ops.Concat)):
            if readers[concat.output] == [None]:  # a model output has to be row-major
                self._blocks[concat] = View.new(concat.output.dtype, concat.output.shape)
            for part, start in _parts(concat):
                maker = part.producer
                if maker is None or part in self._slots:
                    continue
                source = part
                if isinstance(maker.op, ops.Reshape) and readers[maker.inputs[0]] == [maker]:
                    source = maker.inputs[0] if _is_concat(maker.inputs[0]) else part
                is_left_to_fusion = readers[part] == [concat] and not _is_concat(source)
                if is_left_to_fusion or inside[source] >= _MAX_NESTING:
                    continue
                if all(
                    node
                    and not isinstance(node.op, ops.Imported | ops.Nested)
                    and backends.get(node) == backends.get(concat)
                    for node in (source.producer, maker, *readers[part])
                ):
                    self._slots[part] = _Slot(concat, start)
                    self._reshaped[source] = part
                    inside[concat.output] = max(inside[concat.output], inside[source] + 1)

    def move_in(self, value: Value, view: View) -> View:
        """Where the readers of a value that was just made will find it."""
        self._reach(value.producer)
        if value not in self._slots:
            return view
        steps, order = self._emitter.steps, view.memory_order()
        is_fresh = steps and steps[-1].writes == [view.block.whole]
        if not (is_fresh and value.size == view.block.size and self._suits(value, order)):
            return view
        slot = self._slots[value]
        moved = self._emitter.copy(view, slot.within(self._block_of(slot.concat, order), value))
        self._emitter.note([value], [moved])
        return moved

    def lower(self, concat: Node, parts: Sequence[Tensor]) -> View:
        """One copy for each part that is not there yet, which fusion may leave to its producer."""
        self._reach(concat)
        axis, views = _axis(concat), [part for part in parts if isinstance(part, View)]
        longest = max(views, key=lambda view: pitch(view.shape[axis]), default=None)
        order = longest.memory_order() if longest else range(concat.output.rank)
        block = self._block_of(concat, order)
        start: Size = 0
        for value, part in zip(concat.inputs, parts, strict=True):
            target = _Slot(concat, start).within(block, value)
            if not (isinstance(part, View) and _is_same(part, target)):
                self._emitter.copy(part, target)
            start += value.shape[axis]
        return block

    def _reach(self, node: Node | None) -> None:
        """Note the symbols that are set before `node`."""
        while self._ahead[0] is not node:
            self._unset.difference_update(self._ahead.popleft().op.sets)

    def _block_of(self, concat: Node, order: Sequence[int]) -> View:
        """The first part to ask decides the memory order."""
        if concat not in self._blocks:
            value = concat.output
            own, inside = View.new(value.dtype, value.shape, order), None
            part = self._reshaped.get(value, value)
            if reshaped := own.reshape(part.shape):
                order = order if part is value else reshaped.memory_order()
                if self._suits(part, order):
                    slot = self._slots[part]
                    inside = slot.within(self._block_of(slot.concat, order), part).reshape(
                        own.shape
                    )
            self._blocks[concat] = inside or own
        return self._blocks[concat]

    def _suits(self, part: Value, order: Sequence[int]) -> bool:
        """Whether a part whose axes lie in `order` is better off inside its concatenation."""
        if part not in self._slots:
            return False
        concat = self._slots[part].concat
        whole, axis = concat.output, _axis(concat)
        if self._unset and not self._unset.isdisjoint(concat.symbols):
            return False
        own, size = View.new(part.dtype, part.shape, order), typical(part.size)
        if concat in self._blocks:
            if View.new(part.dtype, part.shape, self._blocks[concat].memory_order()).access(
                order
            ) != own.access(order):
                return False
        # A row-major part must not set the block's order: a larger part's kernel may want another.
        elif typical(whole.size) > _MAX_GROWTH * size or (
            own.is_row_major and any(typical(other.size) > size for other in concat.inputs)
        ):
            return False
        # Readers of a narrow part would mostly fetch its neighbours.
        run = typical(product(part.shape[a] for a in order[order.index(axis) :]))
        is_long = run == size or run * own.block.item_bytes >= CACHE_LINE_BYTES
        return is_long or 2 * size >= typical(whole.size)


def _is_concat(value: Value) -> bool:
    return op_of(value.producer, ops.Concat) is not None


def _axis(concat: Node) -> int:
    assert isinstance(concat.op, ops.Concat)
    return concat.op.axis


def _parts(concat: Node) -> Iterator[tuple[Value, Size]]:
    """Each part and its start. Slices that spell out a whole tensor count as that tensor."""
    axis, source = _axis(concat), None
    start: Size = 0
    covered: Size = 0
    for part in concat.inputs:
        maker, length = part.producer, part.shape[axis]
        if maker and isinstance(maker.op, ops.Slice) and maker.op.axis == axis:
            if maker.inputs[0] is not source or maker.op.picks.start == 0:
                source, covered = maker.inputs[0], 0
            if maker.op.picks != Span(covered, length):
                source = None
            covered += length
            if source and covered == source.shape[axis]:
                yield source, start + length - covered
        else:
            source = None
            yield part, start
        start += length


def _is_same(first: View, second: View) -> bool:
    return first.region == second.region and first.access(first.axes) == second.access(first.axes)
