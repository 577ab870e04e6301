"""Collects the nodes of a graph under construction, with their checks and symbols."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import DTYPES, Node, Value
from tvmdeploy.sizes import (
    Check,
    OpenSize,
    Shape,
    Size,
    Symbol,
    fixed_shape,
    is_open,
    lower,
    product,
    symbols_in,
    typical,
    upper,
)

# Kernels index with 32 bits; the margin leaves room for padding and whole tiles.
MAX_ELEMENTS = 2**31 - 2**24
# What kernels are chosen for, where the data decide a size and nothing bounds it lower.
_TYPICAL_COUNT = 256


class TooLargeError(ValueError):
    """A tensor with more than MAX_ELEMENTS."""


def check_tensor(shape: Shape, dtype: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"tensors of type {dtype} are not supported")
    if min(map(upper, shape), default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative dimension")
    check_size(shape)


def check_size(shape: Sequence[Size]) -> None:
    """Call it before making a constant or a table whose size the model chooses."""
    if lower(product(shape)) > MAX_ELEMENTS:
        raise TooLargeError(f"the shape {list(shape)} has more than {MAX_ELEMENTS:,} elements")


@dataclass
class Region:
    """What was built apart from the graph, to become a body or to be adopted after all."""

    nodes: list[Node] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.checks: dict[tuple[Size, str, Size], Check] = {}
        self.sources: tuple[str, ...] = ()  # given to every node added from now on
        # For results that callers reuse. What a region adds to it ends with the region.
        self.memo: ChainMap[Any, Any] = ChainMap()
        # The symbols that broadcast if a run makes them 1. Others have to equal what they meet.
        self.loose: set[Symbol] = set()
        self._symbols = 0

    @contextmanager
    def region(self) -> Iterator[Region]:
        """Nodes and checks that are added inside go to the region, and not to the graph."""
        region, start, checks, sources = Region(), len(self.nodes), self.checks, self.sources
        self.checks, self.memo = {}, self.memo.new_child(region.memo)
        try:
            yield region
        finally:
            region.nodes, region.checks = self.nodes[start:], list(self.checks.values())
            del self.nodes[start:]
            self.checks, self.memo, self.sources = checks, self.memo.parents, sources

    def adopt(self, region: Region) -> None:
        self.nodes += region.nodes
        self.checks |= {(check.left, check.relation, check.right): check for check in region.checks}
        self.memo.update(region.memo)

    def add_node(
        self, op: ops.Op, inputs: Sequence[Value], results: Sequence[tuple[Shape, str]]
    ) -> list[Value]:
        node = Node(op, list(inputs), [], self.sources)
        for shape, dtype in results:
            check_tensor(shape, dtype)
            for length in shape:
                if isinstance(length, OpenSize):
                    self.require(0, "<=", length, "a dimension of its result is negative")
            node.outputs.append(Value(tuple(shape), dtype, producer=node))
        self.nodes.append(node)
        return [v if v.size else self.empty(v.shape, v.dtype) for v in node.outputs]

    def add(
        self, op: ops.Op, inputs: Sequence[Value], shape: Sequence[Size], dtype: str | None = None
    ) -> Value:
        """Add a node with one result, whose type is that of the first input unless given."""
        return self.add_node(op, inputs, [(tuple(shape), dtype or inputs[0].dtype)])[0]

    def empty(self, shape: Shape, dtype: str) -> Value:
        """A tensor with an axis of length 0. Its other axes may be open."""
        if not is_open(shape):
            return Value.empty(fixed_shape(shape), dtype)
        node = Node(ops.Broadcast(), [Value.constant(0, dtype)], [], self.sources)
        node.outputs.append(Value(shape, dtype, producer=node))
        self.nodes.append(node)
        return node.output

    def require(self, left: Size, relation: str, right: Size, message: str) -> None:
        """`left == right` or `left <= right`. `message` says what is wrong otherwise."""
        check = Check(left, relation, right, message, self.sources)
        if check.outcome is False:
            raise ValueError(message)
        if check.outcome is None:
            self.checks.setdefault((left, relation, right), check)

    def same(self, sizes: Sequence[Size], message: str) -> Size:
        """Require the sizes to be equal, and give the simplest spelling of them."""
        simplest = min(sizes, key=_complexity)
        for size in sizes:
            self.require(size, "==", simplest, message)
        return simplest

    def new_symbol(self, low: int = 0, limit: Size | None = None, usual: int = 0) -> Symbol:
        """One that a node is about to set. Kernels are chosen for its `usual` value."""
        self._symbols += 1
        usual = usual or min(_TYPICAL_COUNT, _TYPICAL_COUNT if limit is None else typical(limit))
        return Symbol(f"#{self._symbols}", low, limit, usual)


def is_computed(size: Size) -> bool:
    return any(symbol.name.startswith("#") for symbol in symbols_in(size))


def _complexity(size: Size) -> tuple[int, int, str]:
    if not isinstance(size, OpenSize):
        return (0, 0, "")
    return (1 + is_computed(size), len(size.key), str(size).rjust(16))
