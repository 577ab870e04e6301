"""Sequences and optionals, which exist only at compile time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.converters.slicing import split_axis
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.size_facts import is_less, smaller
from tvmdeploy.frontend.size_tensors import read_sizes
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Size, Span, ceil_div, fixed, is_open, product


@dataclass(eq=False)
class TensorSequence(Value):
    items: list[Value] = field(default_factory=list)
    joined: Value | None = None  # in place of the items: what its one reader makes of them


@dataclass(eq=False, kw_only=True)
class _Chunks(Value):
    """A tensor that is split into an open number of items."""

    whole: Value
    axis: int
    width: Size
    keeps_axis: bool

    @property
    def count(self) -> Size:
        return ceil_div(self.whole.shape[self.axis], self.width)

    def item(self, graph: GraphBuilder, position: Size) -> Value:
        x, axis, start = self.whole, self.axis, position * self.width
        length = 1 if self.width == 1 else smaller(graph, self.width, x.shape[axis] - start)
        part = graph.slice(x, axis, Span(start, length))
        return (
            part if self.keeps_axis else graph.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])
        )


def sequence(items: list[Value]) -> Value:
    return TensorSequence((), "sequence", items=items)


def _items(node: OnnxNode) -> list[Value]:
    value = node[0]
    if isinstance(value, _Chunks):
        fixed(value.count, "the length of its sequence")
    if not isinstance(value, TensorSequence):
        raise ValueError("its input is not a sequence")
    return list(value.items)


def _insert(graph: GraphBuilder, node: OnnxNode) -> Value:
    items = _items(node)
    items.insert(node.ints(2, "position", [len(items)])[0], node[1])
    return sequence(items)


def _erase(graph: GraphBuilder, node: OnnxNode) -> Value:
    items = _items(node)
    del items[node.ints(1, "position", [-1])[0]]
    return sequence(items)


def _length(node: OnnxNode) -> Size:
    return given.count if isinstance(given := node[0], _Chunks) else len(_items(node))


def _at(graph: GraphBuilder, node: OnnxNode) -> Value:
    given, count = node[0], _length(node)
    if node[1].data is not None and not isinstance(given, _Chunks):
        return _items(node)[node.ints(1, "position")[0]]
    (position,) = node.sizes(graph, 1, "position", low=-MAX_ELEMENTS)
    for needed in (position + 1, -position):
        graph.require(needed, "<=", count, "its position is outside the sequence")
    position += count * is_less(graph, position, 0)
    if isinstance(given, _Chunks):
        return given.item(graph, position)
    items = _items(node)
    if len({(item.dtype, item.rank) for item in items}) != 1:
        raise ValueError("it picks at run time between items of different types or ranks")

    def picked(sizes: Sequence[Size]) -> Size:
        if len(set(sizes)) == 1:
            return sizes[0]
        return read_sizes(graph, gather(graph, graph.sizes(sizes), graph.sizes([position])))[0]

    shape = [picked(lengths) for lengths in zip(*(item.shape for item in items), strict=True)]
    start = picked(list(itertools.accumulate((item.size for item in items[:-1]), initial=0)))
    flat = graph.concat([graph.reshape(item, (item.size,)) for item in items], 0)
    return graph.reshape(graph.slice(flat, 0, Span(start, product(shape))), shape)


def _split(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, axis, split = node[0], node.axis(0), node.optional(1)
    if split is not None and split.rank:
        return sequence(split_axis(graph, x, axis, node.sizes(graph, 1, "split")))
    (width,) = node.sizes(graph, 1, "split", [1], low=1)
    graph.require(1, "<=", width, f"it cannot split into parts of length {width}")
    keeps_axis = split is not None or bool(node.attrs.get("keepdims", 1))
    chunks = _Chunks((), "open sequence", whole=x, axis=axis, width=width, keeps_axis=keeps_axis)
    if is_open(chunks.count):
        return chunks
    return sequence([chunks.item(graph, position) for position in range(fixed(chunks.count))])


def _concat(graph: GraphBuilder, node: OnnxNode) -> Value:
    if isinstance(given := node[0], TensorSequence) and given.joined:
        return given.joined
    if isinstance(given, _Chunks) and given.keeps_axis != bool(node.attrs.get("new_axis")):
        order = [axis for axis in range(given.whole.rank) if axis != given.axis]
        order.insert(axis := node.axis(0, given.whole.rank), given.axis)
        if axis == given.axis or not given.keeps_axis:
            return graph.transpose(given.whole, order)
    parts, is_new = _items(node), node.attrs.get("new_axis", 0)
    axis = node.axis(0, parts[0].rank + is_new)
    if is_new:
        parts = [graph.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return graph.concat(parts, axis)


def _is_present(node: OnnxNode) -> bool:
    value = node.optional(0)
    return value is not None and value.dtype != "empty optional"


CONVERTERS: dict[str, Converter] = {
    "SequenceEmpty": lambda g, n: sequence([]),
    "SequenceConstruct": lambda g, n: sequence(n.all_inputs()),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceLength": lambda g, n: g.sizes(_length(n)),
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
    "Optional": lambda g, n: n.optional(0) or Value((), "empty optional"),
    "OptionalHasElement": lambda g, n: Value.constant(_is_present(n)),
    "OptionalGetElement": lambda g, n: n[0],
}
